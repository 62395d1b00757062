//! Answers go on when the host is short of something.

use std::net::TcpStream;

use crate::support::*;

const WEB: &str = "web.service.consul";

/// Runs the gateway at the end of a shell script.
fn start_after(script: &str, config: &str) -> Gateway {
    let script = format!("{script}; exec \"$@\"");
    let gateway = Gateway::new(config)
        .prefix(&["sh", "-c", &script, "sh"])
        .spawned()
        .prefix(&[] as &[&str]);
    gateway.wait_ready();
    gateway
}

#[test]
fn a_log_that_nobody_reads_stops_neither_answers_nor_a_stop() {
    let [good, failing] = Backend::several();
    let config = zone("consul", &[good.addr, failing.addr]) + "[log]\nlevel = 'debug'";
    let gateway = start_after("mkfifo pipe; exec 2<>pipe", &config);
    let long_name = vec!["x".repeat(60); 3].join(".") + ".service.consul";
    wait_until("lines to be dropped", || {
        (0..200).for_each(|_| gateway.udp().assert_resolves(&long_name));
        gateway.metric("dnsgate_log_lines_dropped_total", &[]) > 0.0
    });
    failing.kill();
    gateway.wait_state(failing.addr, "down");
    TRANSPORTS
        .into_iter()
        .for_each(|transport| gateway.client(transport).assert_resolves(WEB));
    assert!(
        gateway
            .cli(&["status"])
            .stdout
            .contains("log lines dropped")
    );
    gateway.signal("TERM");
    assert!(gateway.wait_exit().success());
}

#[test]
fn connection_caps_follow_a_low_limit_on_descriptors() {
    rlimit::increase_nofile_limit(4096).unwrap();
    let backend = Backend::start();
    let config = zone("consul", &[backend.addr]) + "[limits]\ntcp_idle_timeout = '2m'";
    let gateway = start_after("ulimit -n 512", &config);
    let _crowd: Vec<_> = (0..600)
        .flat_map(|_| [gateway.addr, gateway.admin])
        .map(|to| TcpStream::connect(to).unwrap())
        .collect();

    TRANSPORTS
        .into_iter()
        .for_each(|transport| gateway.client(transport).assert_resolves(WEB));
    assert_eq!(gateway.get("/ready").status, 200);
    run_ok(&mut gateway.command(&["reload"]));
    assert_eq!(
        gateway.metric(
            "dnsgate_host_shortages_total",
            &[("resource", "descriptors")]
        ),
        0.0
    );
    assert_eq!(
        gateway
            .log()
            .matches("512 file descriptors (RLIMIT_NOFILE)")
            .count(),
        1
    );
    assert!(gateway.cli(&["status"]).stdout.contains("RLIMIT_NOFILE"));
}

#[test]
fn a_lack_of_descriptors_is_the_hosts_problem_and_no_verdict_on_a_backend() {
    let (gateway, [backend]) = Gateway::with_backends("[health]\ninterval = '50ms'");
    let pid = gateway.process().pid() as i32;
    let (mut soft, mut hard) = (0, 0);
    rlimit::prlimit(
        pid,
        rlimit::Resource::NOFILE,
        None,
        Some((&mut soft, &mut hard)),
    )
    .unwrap();
    rlimit::prlimit(pid, rlimit::Resource::NOFILE, Some((3, hard)), None).unwrap();
    gateway.wait_log("this host ran out of file descriptors");
    for index in 0..10 {
        assert_eq!(
            gateway
                .udp()
                .ask(&format!("n{index}.{WEB}"), RecordType::A)
                .rcode(),
            ResponseCode::ServFail
        );
    }
    // More rounds than it takes to mark a backend down.
    std::thread::sleep(std::time::Duration::from_millis(300));
    rlimit::prlimit(pid, rlimit::Resource::NOFILE, Some((soft, hard)), None).unwrap();

    gateway.udp().assert_resolves(WEB);
    assert!(
        gateway
            .cli(&["status"])
            .stdout
            .contains("ran out of file descriptors")
    );
    assert_eq!(gateway.blames(), 0);
    assert!(!gateway.log().contains(&format!("{} is down", backend.addr)));
}
