//! Last good answers across a restart.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::support::*;

const WEB: &str = "web.service.consul";
const DB: &str = "db.service.consul";
const STALE_ANSWER: u16 = 3;

fn file(gateway: &Gateway) -> PathBuf {
    gateway.dir().join("state/answers")
}

fn stop(gateway: &Gateway, signal: &str) {
    gateway.signal(signal);
    assert!(gateway.wait_exit().success());
}

/// A gateway that has answered `WEB` and `DB`.
fn with_answers(settings: &str) -> (Gateway, Backend) {
    let (gateway, [backend]) = Gateway::with_backends(settings);
    gateway.udp().assert_resolves(WEB);
    gateway.udp().assert_resolves(DB);
    (gateway, backend)
}

fn start_in_an_outage(gateway: &mut Gateway, backend: &Backend) {
    backend.kill();
    gateway.spawn();
    gateway.wait_live();
}

fn has_last_good(gateway: &Gateway, qname: &str) -> bool {
    let reply = gateway.udp().ask(qname, RecordType::A);
    if reply.rcode() == ResponseCode::ServFail {
        return false;
    }
    assert_eq!(
        (reply.addresses(), reply.extended_error()),
        (vec![address_of(qname)], Some(STALE_ANSWER))
    );
    true
}

#[test]
fn they_outlive_a_restart_and_a_stop_during_an_outage() {
    let (mut gateway, backend) = with_answers("");
    for signal in ["USR2", "TERM"] {
        stop(&gateway, signal);
        assert_eq!(
            file(&gateway).metadata().unwrap().permissions().mode() & 0o777,
            0o600
        );
        start_in_an_outage(&mut gateway, &backend);
        assert!(has_last_good(&gateway, WEB), "{signal}");
    }
}

#[test]
fn a_loaded_answer_is_never_fresh() {
    let (mut gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| request.addresses(3600, [address_of("before")]));
    gateway.udp().ask(WEB, RecordType::A);
    stop(&gateway, "TERM");
    backend.heal();
    gateway.spawn();
    gateway.wait_log("loaded the last good answers");
    gateway.wait_ready();
    gateway.udp().assert_resolves(WEB);
}

#[test]
fn what_is_answered_during_the_stop_is_saved_too() {
    let (mut gateway, backend) = with_answers("deadline = '8s'");
    backend.script(|request| Response::after(Duration::from_millis(300), request.healthy()));
    let mut connection = gateway.udp().connect().unwrap();
    connection
        .send(&query("late.service.consul", RecordType::A))
        .unwrap();
    wait_until("the query to be forwarded", || {
        backend
            .requests()
            .iter()
            .any(|it| it.name.starts_with("late"))
    });
    stop(&gateway, "USR2");
    start_in_an_outage(&mut gateway, &backend);
    assert!(has_last_good(&gateway, "late.service.consul"));
}

#[test]
fn they_age_while_the_process_is_down() {
    let (mut gateway, backend) = with_answers("[cache]\nmax_stale = '1s'");
    let expiry = Instant::now() + Duration::from_millis(1050);
    stop(&gateway, "TERM");
    wait_until("max_stale to pass", || Instant::now() > expiry);
    start_in_an_outage(&mut gateway, &backend);
    assert!(!has_last_good(&gateway, WEB));
}

#[test]
fn those_of_a_zone_that_points_elsewhere_are_dropped() {
    let [kept, old, new] = Backend::several();
    let config = |moved: &Backend| zone("consul", &[moved.addr]) + &zone("other", &[kept.addr]);
    let mut gateway = Gateway::start(&config(&old));
    gateway.wait_all_good();
    gateway.udp().assert_resolves(WEB);
    gateway.udp().assert_resolves("web.service.other");
    stop(&gateway, "TERM");
    gateway.write_config(&config(&new));
    kept.kill();
    start_in_an_outage(&mut gateway, &new);
    assert_eq!(
        [WEB, "web.service.other"].map(|qname| has_last_good(&gateway, qname)),
        [false, true]
    );
}

#[test]
fn a_reload_that_points_a_zone_elsewhere_drops_its_answers_for_good() {
    let [kept, old, new] = Backend::several();
    let config = |moved: &Backend| zone("consul", &[moved.addr]) + &zone("other", &[kept.addr]);
    let mut gateway = Gateway::start(&config(&old));
    gateway.wait_all_good();
    let names = [WEB, "web.service.other"];
    names
        .iter()
        .for_each(|qname| gateway.udp().assert_resolves(qname));
    kept.kill();
    new.kill();
    gateway.write_config(&config(&new));
    run_ok(&mut gateway.command(&["reload"]));
    assert_eq!(
        names.map(|qname| has_last_good(&gateway, qname)),
        [false, true]
    );
    stop(&gateway, "TERM");
    start_in_an_outage(&mut gateway, &new);
    assert_eq!(
        names.map(|qname| has_last_good(&gateway, qname)),
        [false, true]
    );
}

#[test]
fn a_flushed_answer_does_not_come_back_after_a_crash() {
    let (mut gateway, backend) = with_answers("");
    stop(&gateway, "TERM");
    start_in_an_outage(&mut gateway, &backend);
    run_ok(&mut gateway.command(&["cache", "flush", WEB]));
    start_in_an_outage(&mut gateway, &backend);
    assert_eq!(
        [WEB, DB].map(|qname| has_last_good(&gateway, qname)),
        [false, true]
    );
}

#[test]
fn turning_it_off_removes_the_file() {
    let (mut gateway, backend) = with_answers("");
    stop(&gateway, "TERM");
    gateway.write_config(&(zone("consul", &[backend.addr]) + "[cache]\npersist = false"));
    start_in_an_outage(&mut gateway, &backend);
    assert!(!has_last_good(&gateway, WEB));
    stop(&gateway, "TERM");
    assert!(!file(&gateway).exists());
}

#[test]
fn a_cut_or_newer_file_is_reported_and_set_aside() {
    let (mut gateway, backend) = with_answers("");
    stop(&gateway, "TERM");
    let whole = fs::read(file(&gateway)).unwrap();
    for (bytes, cause) in [
        (&whole[..whole.len() - 9], "cut short"),
        (b"{\"version\":2}\n\xff", "has version 2"),
    ] {
        fs::write(file(&gateway), bytes).unwrap();
        start_in_an_outage(&mut gateway, &backend);
        gateway.wait_log(cause);
        assert!(!has_last_good(&gateway, WEB));
        assert_eq!(
            fs::read(file(&gateway).with_extension("unusable")).unwrap(),
            bytes
        );
    }
}

#[test]
fn a_file_that_cannot_take_in_the_last_changes_goes_with_them() {
    let (mut gateway, backend) = with_answers("");
    for index in 0..500 {
        let qname = format!("filler-{index}.service.consul");
        gateway.udp().assert_resolves(&qname);
    }
    stop(&gateway, "TERM");
    gateway.spawn();
    gateway.wait_log("loaded the last good answers");
    gateway.wait_ready();
    backend.script(|request| match request.name.as_str() {
        WEB | DB => request.addresses(0, [address_of("moved")]),
        _ => request.healthy(),
    });
    gateway.udp().ask(WEB, RecordType::A);
    let changes = file(&gateway).with_extension("changes");
    wait_until("the change to be saved", || changes.exists());

    // There is room for a few changes, and not for the whole file.
    let limit = "trap '' XFSZ && ulimit -f 32 && exec \"$@\"";
    gateway.kill();
    let gateway = gateway.prefix(&["sh", "-c", limit, "sh"]).spawned();
    gateway.wait_log("cannot save the last good answers");
    gateway.wait_ready();
    gateway.udp().ask(DB, RecordType::A);
    wait_until("the outdated file to go", || !file(&gateway).exists());
}

#[test]
fn a_full_or_read_only_disk_costs_one_warning() {
    if !require(&["root", "unshare"]) {
        return;
    }
    for (mount, is_full) in [
        (
            "-o size=4k tmpfs state && head -c 4096 /dev/zero >state/x",
            true,
        ),
        ("-r tmpfs state", false),
    ] {
        let backend = Backend::start();
        let script = format!("mkdir -p state && mount -t tmpfs {mount} && exec \"$@\"");
        let mut gateway = Gateway::new(&zone("consul", &[backend.addr]));
        gateway = gateway
            .prefix(&["unshare", "--mount", "sh", "-c", &script, "sh"])
            .spawned()
            .prefix(&[] as &[&str]);
        gateway.wait_ready();
        for _ in 0..2 {
            gateway.udp().assert_resolves(WEB);
            run_ok(&mut gateway.command(&["cache", "flush", DB]));
        }
        assert_eq!(
            gateway
                .cli(&["status"])
                .stdout
                .contains("ran out of disk space"),
            is_full
        );
        stop(&gateway, "TERM");
        assert_eq!(
            gateway
                .log()
                .matches("cannot save the last good answers")
                .count(),
            1
        );
    }
}
