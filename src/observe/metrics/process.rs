//! What this process takes of the host.

use std::fs;

use rustix::time::{ClockId, clock_gettime};

use super::Page;

/// Leaves out whatever `/proc` does not tell.
pub fn write(page: &mut Page) {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    let cpu_seconds = cpu.tv_sec as f64 + cpu.tv_nsec as f64 / 1e9;
    page.counter(
        "dnsgate_process_cpu_seconds_total",
        "User and system CPU time.",
    )
    .set(cpu_seconds);

    let status = read("/proc/self/status");
    let bytes = |label| number_after(&status, label).map(|kibibytes| kibibytes * 1024);
    let max_fds = rlimit::Resource::NOFILE.get_soft().ok();
    for (name, help, value) in [
        (
            "dnsgate_process_resident_memory_bytes",
            "Resident memory.",
            bytes("VmRSS:"),
        ),
        (
            "dnsgate_process_virtual_memory_bytes",
            "Virtual memory.",
            bytes("VmSize:"),
        ),
        (
            "dnsgate_process_open_fds",
            "Open file descriptors.",
            open_fds(),
        ),
        (
            "dnsgate_process_max_fds",
            "The limit on open file descriptors.",
            max_fds,
        ),
        (
            "dnsgate_process_threads",
            "Threads.",
            number_after(&status, "Threads:"),
        ),
        (
            "dnsgate_process_start_time_seconds",
            "When the process started.",
            start_time(),
        ),
    ] {
        if let Some(value) = value {
            page.gauge(name, help).set(value);
        }
    }
}

/// The program's name is in these files, and need not be UTF-8.
fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn number_after(text: &str, label: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(label))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

fn open_fds() -> Option<u64> {
    // From Linux 6.2 the folder's size is the count, which saves listing thousands of connections.
    match fs::metadata("/proc/self/fd").ok()?.len() {
        0 => Some(fs::read_dir("/proc/self/fd").ok()?.count() as u64),
        count => Some(count),
    }
}

/// In seconds since 1970.
fn start_time() -> Option<u64> {
    // proc_pid_stat(5) numbers it 22, and the program's name, which ends at the last ")", 2.
    const START_FIELD_AFTER_NAME: usize = 19;
    let stat = read("/proc/self/stat");
    let after_name = stat.rsplit_once(')')?.1;
    let ticks_since_boot: u64 = after_name
        .split_whitespace()
        .nth(START_FIELD_AFTER_NAME)?
        .parse()
        .ok()?;
    let boot = number_after(&read("/proc/stat"), "btime")?;
    Some(boot + ticks_since_boot / rustix::param::clock_ticks_per_second())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn every_figure_is_there_in_its_unit() {
        let mut page = Page::default();
        write(&mut page);
        let text = page.finish();
        let value = |name| number_after(&text, &format!("dnsgate_process_{name} ")).expect(name);
        assert!(
            (1 << 20..value("virtual_memory_bytes")).contains(&value("resident_memory_bytes")),
            "{text}"
        );
        assert!(
            (3..=value("max_fds")).contains(&value("open_fds")),
            "{text}"
        );
        assert!(value("threads") >= 1, "{text}");
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!(
            (now - 3600..=now + 1).contains(&value("start_time_seconds")),
            "{text}"
        );
    }
}
