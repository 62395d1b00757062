//! What this process takes of the host.

use procfs::process::Process;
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

    let process = Process::myself().ok();
    let stat = process.as_ref().and_then(|process| process.stat().ok());
    let stat = stat.as_ref();
    let open_fds = process.and_then(|process| process.fd_count().ok());
    let max_fds = rlimit::Resource::NOFILE.get_soft().ok();
    let start_time = match (stat, procfs::boot_time_secs()) {
        (Some(stat), Ok(boot)) => Some(boot + stat.starttime / procfs::ticks_per_second()),
        _ => None,
    };
    for (name, help, value) in [
        (
            "dnsgate_process_resident_memory_bytes",
            "Resident memory.",
            stat.map(|stat| stat.rss * procfs::page_size()),
        ),
        (
            "dnsgate_process_virtual_memory_bytes",
            "Virtual memory.",
            stat.map(|stat| stat.vsize),
        ),
        (
            "dnsgate_process_open_fds",
            "Open file descriptors.",
            open_fds.map(|count| count as u64),
        ),
        (
            "dnsgate_process_max_fds",
            "The limit on open file descriptors.",
            max_fds,
        ),
        (
            "dnsgate_process_threads",
            "Threads.",
            stat.map(|stat| stat.num_threads.cast_unsigned()),
        ),
        (
            "dnsgate_process_start_time_seconds",
            "When the process started.",
            start_time,
        ),
    ] {
        if let Some(value) = value {
            page.gauge(name, help).set(value);
        }
    }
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
        let value = |name| -> u64 {
            let label = format!("dnsgate_process_{name} ");
            let number = text.lines().find_map(|line| line.strip_prefix(&label));
            number.expect(name).parse().unwrap()
        };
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
