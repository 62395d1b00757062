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

    let mut stat = None;
    let mut open_fds = None;
    if let Ok(process) = Process::myself() {
        stat = process.stat().ok();
        open_fds = process.fd_count().ok();
    }
    if let Some(stat) = &stat {
        page.gauge("dnsgate_process_resident_memory_bytes", "Resident memory.")
            .set(stat.rss * procfs::page_size());
        page.gauge("dnsgate_process_virtual_memory_bytes", "Virtual memory.")
            .set(stat.vsize);
    }
    if let Some(open_fds) = open_fds {
        page.gauge("dnsgate_process_open_fds", "Open file descriptors.")
            .set(open_fds);
    }
    if let Ok(max_fds) = rlimit::Resource::NOFILE.get_soft() {
        page.gauge(
            "dnsgate_process_max_fds",
            "The limit on open file descriptors.",
        )
        .set(max_fds);
    }
    if let Some(stat) = &stat {
        page.gauge("dnsgate_process_threads", "Threads.")
            .set(stat.num_threads);
        if let Ok(boot) = procfs::boot_time_secs() {
            page.gauge(
                "dnsgate_process_start_time_seconds",
                "When the process started.",
            )
            .set(boot + stat.starttime / procfs::ticks_per_second());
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
