//! `backend`, `override` and `log-level`: what they change, what they refuse, and what outlasts a restart.

use std::{fs, net::IpAddr, os::unix::fs::MetadataExt};

use super::*;

const WEB: &str = "web.service.consul";

fn ask_new_names(gateway: &Gateway) {
    let names = Load::new_names();
    (0..20).for_each(|index| gateway.udp().assert_resolves(&names(index)));
}

fn addresses(gateway: &Gateway, name: &str) -> Vec<String> {
    let mut addresses: Vec<_> = gateway.udp().ask(name, RecordType::A).addresses();
    addresses.sort();
    addresses.iter().map(IpAddr::to_string).collect()
}

fn reload_and_restart(gateway: &mut Gateway) {
    output(gateway, &["reload"]);
    gateway.spawn();
    gateway.wait_ready();
    gateway.wait_all_good();
}

#[test]
fn a_drained_backend_is_probed_but_not_asked_until_it_is_resumed() {
    // The order makes the first the choice whenever it may be.
    let (mut gateway, [first, _second]) =
        Gateway::with_backends("strategy = \"ordered\"\n[log]\nlevel = \"error\"");
    let (address, ip) = (first.addr.to_string(), first.addr.ip().to_string());
    assert_line(
        &output(&gateway, &["backend", "drain", &ip]),
        &["drained", &address],
    );
    let uid = format!("uid={}", gateway.config_path().metadata().unwrap().uid());
    wait_until("the audit line", || {
        has_line(&gateway.log(), &["drained", &address, &uid])
    });

    reload_and_restart(&mut gateway);
    let probes = first.probes();
    ask_new_names(&gateway);
    wait_until("another probe", || first.probes() > probes);
    assert_eq!(first.queries(), 0);
    assert_line(&output(&gateway, &["status"]), &[&address, "good, drained"]);
    assert_line(&output(&gateway, &["trace", WEB]), &["Drained", &address]);
    let traced = first.queries();
    assert_eq!(
        gateway.metric("dnsgate_backend_drained", &[("backend", &address)]),
        1.0
    );

    assert_line(
        &output(&gateway, &["backend", "resume", &address, "--wait", "30s"]),
        &["resumed", &address],
    );
    ask_new_names(&gateway);
    assert!(first.queries() > traced);
    reload_and_restart(&mut gateway);
    assert_eq!(gateway.metric("dnsgate_backend_drained", &[]), 0.0);
}

#[test]
fn draining_the_last_usable_backend_warns_and_it_still_answers() {
    let (gateway, [only, dead]) = Gateway::with_backends("");
    dead.kill();
    gateway.wait_state(dead.addr, "down");
    let drained = gateway.cli(&["backend", "drain", &only.addr.to_string()]);
    assert!(drained.success(), "{drained}");
    assert_line(
        &drained.stderr,
        &["warning", "last usable backend of zone consul"],
    );
    ask_new_names(&gateway);

    let resume = [
        "backend",
        "resume",
        &dead.addr.to_string(),
        "--wait",
        "100ms",
    ];
    assert_line(
        &complaint(&gateway, &resume),
        &[&dead.addr.to_string(), "is still down"],
    );
}

#[test]
fn an_override_of_each_type_is_answered_and_shown_until_it_is_removed() {
    let (mut gateway, [backend]) = Gateway::with_backends("");
    let set = |words: &[&str]| {
        output(
            &gateway,
            &[&["override", "set"], words, &["--for", "1h"]].concat(),
        )
    };
    set(&["Web.Service.Consul.", "a", "192.0.2.1", "192.0.2.2"]);
    set(&[WEB, "AAAA", "2001:db8::1"]);
    set(&[WEB, "SRV", "1", "2", "8080", WEB]);
    set(&[WEB, "TXT", "one \x1b[2J text; whole"]);
    set(&["www.service.consul", "CNAME", WEB]);

    reload_and_restart(&mut gateway);
    for (name, rtype, expected) in [
        (WEB, RecordType::AAAA, "2001:db8::1"),
        (WEB, RecordType::SRV, "1 2 8080 web.service.consul."),
        (WEB, RecordType::TXT, "one \x1b[2J text; whole"),
        (
            "www.service.consul",
            RecordType::CNAME,
            "web.service.consul.",
        ),
    ] {
        assert_eq!(
            gateway.tcp().ask(name, rtype).answers[0].data.to_string(),
            expected
        );
    }
    for name in [WEB, "www.service.consul"] {
        assert_eq!(addresses(&gateway, name), ["192.0.2.1", "192.0.2.2"]);
    }
    assert_eq!(
        (backend.queries(), gateway.queries_ended("override")),
        (0, 6)
    );
    assert_eq!(gateway.metric("dnsgate_overrides_active", &[]), 5.0);
    for command in [&["override", "list"][..], &["status"]] {
        assert_line(&output(&gateway, command), &[WEB, "192.0.2.1, 192.0.2.2"]);
    }
    assert_line(
        &output(&gateway, &["trace", WEB]),
        &["override", "192.0.2.1"],
    );
    let load = Load::start(gateway.udp(), 50, |_| WEB.into());
    assert_line(&output(&gateway, &["tail", "-n", "1"]), &[WEB, "override"]);
    load.stop();

    output(&gateway, &["override", "remove", WEB]);
    gateway.udp().assert_resolves(WEB);
    assert_eq!(gateway.metric("dnsgate_overrides_active", &[]), 1.0);
}

#[test]
fn each_change_ends_by_itself() {
    let (gateway, [backend, _other]) = Gateway::with_backends("");
    for command in [
        &["backend", "drain", &backend.addr.to_string()][..],
        &["override", "set", WEB, "A", "192.0.2.1"],
        &["log-level", "debug"],
    ] {
        output(&gateway, &[command, &["--for", "300ms"]].concat());
    }
    wait_until("three ends", || {
        gateway.log().matches("its time is up").count() == 3
    });
    wait_until("the backend's answer", || {
        addresses(&gateway, WEB) == [address_of(WEB).to_string()]
    });
    let status = gateway.status();
    assert!(
        status["drains"][0].is_null()
            && status["overrides"][0].is_null()
            && status["log_level"].is_null()
    );
}

#[test]
fn a_log_level_outlasts_a_reload_and_the_configured_one_ends_it() {
    let (gateway, [backend]) = Gateway::with_backends("");
    output(&gateway, &["log-level", "DEBUG"]);
    output(&gateway, &["reload"]);
    assert_line(&output(&gateway, &["status"]), &["log level", "debug"]);
    gateway.udp().assert_resolves("loud.service.consul");
    gateway.wait_log("loud.service.consul");

    output(&gateway, &["log-level", "info"]);
    gateway.udp().assert_resolves("quiet.service.consul");
    output(&gateway, &["log-level", "warn"]);
    gateway.wait_log("set the log level warn");
    assert!(!gateway.log().contains("quiet"));

    output(&gateway, &["log-level", "info"]);
    gateway.write_config(&(zone("consul", &[backend.addr]) + "[log]\nlevel = \"debug\""));
    output(&gateway, &["reload"]);
    gateway.udp().assert_resolves("configured.service.consul");
    gateway.wait_log("configured.service.consul");
}

#[test]
fn a_mistake_is_named_and_changes_nothing() {
    let (gateway, [backend]) = Gateway::with_backends("");
    output(
        &gateway,
        &["override", "set", WEB, "A", "192.0.2.1", "--for", "1h"],
    );
    let in_force =
        || ["drains", "overrides", "log_level"].map(|field| gateway.status()[field].clone());
    let before = in_force();
    let ip = backend.addr.ip();
    for (command, words) in [
        (
            "backend drain 192.0.2.1",
            &*format!("not a backend; the backends are {}", backend.addr),
        ),
        (&format!("backend drain {ip}:53"), "not a backend"),
        ("backend drain 10.0.0", "10.0.0 is not a backend"),
        ("backend resume 192.0.2.1", "not a backend"),
        (&format!("backend drain {ip} --for 10"), "write it like 90s"),
        (&format!("backend drain {ip} --for 30M"), "months"),
        (&format!("backend drain {ip} --for 0s"), "zero"),
        (&format!("backend drain {ip} --for 999999999999d"), "a year"),
        ("override set web.service.consul A 192.0.2.2", "--for"),
        (
            "override set web.service.consul A 192.0.2.2 192.0.2.300 --for 1h",
            "\"192.0.2.300\" is not a valid A",
        ),
        (
            "override set web.service.consul MX mail --for 1h",
            "not one of the types",
        ),
        (
            "override set web.service.consul SRV 8080 web.node.consul --for 1h",
            "priority, weight, port and target",
        ),
        (
            "override set web.service.consul CNAME db.service.consul --for 1h",
            "no other record beside it",
        ),
        (
            "override set db.service.consul CNAME db.service.consul --for 1h",
            "leads back",
        ),
        (
            "override set web.service.consul A 192.0.2.2 --for 1h --ttl 30M",
            "months",
        ),
        (
            "override set web.service.consul A 192.0.2.2 --for 1h --ttl 2d",
            "the longest TTL",
        ),
        (
            "override set web.service.consul A 192.0.2.2 --for 1h --ttl 500ms",
            "whole number of seconds",
        ),
        (
            "override set web..consul A 192.0.2.2 --for 1h",
            "empty label",
        ),
        (
            "override set web.service.cosnul A 192.0.2.2 --for 1h",
            "in no zone",
        ),
        ("override remove db.service.consul", "has no override"),
        ("log-level loud", "possible values"),
    ] {
        assert_line(
            &complaint(&gateway, &Vec::from_iter(command.split(' '))),
            &[words],
        );
    }
    assert_eq!(in_force(), before);
}

#[test]
fn the_saved_file_of_this_version_is_read_and_a_damaged_one_is_set_aside() {
    let backend = Backend::start();
    let mut gateway = Gateway::new(&zone("consul", &[backend.addr]));
    let path = gateway.dir().join("state/interventions.json");
    fs::create_dir(path.parent().unwrap()).unwrap();
    let sample = include_str!("../samples/interventions.json");
    fs::write(&path, sample).unwrap();
    gateway.spawn();
    gateway.wait_ready();
    assert_eq!(addresses(&gateway, WEB), ["192.0.2.8"]);
    gateway.udp().assert_resolves("ended.service.consul");
    assert_line(
        &output(&gateway, &["status"]),
        &["drained", "10.0.0.11:8600", "user 1000"],
    );

    fs::write(&path, &sample[..sample.len() / 2]).unwrap();
    gateway.spawn();
    gateway.wait_ready();
    gateway.wait_log("interventions.json.unusable");
    gateway.udp().assert_resolves(WEB);
}

#[test]
fn a_change_that_cannot_be_saved_is_in_force_with_a_warning() {
    let (gateway, [_backend]) =
        Gateway::with_backends("[server]\nstate_dir = \"{dir}/dnsgate.toml/state\"");
    let set = gateway.cli(&["override", "set", WEB, "A", "192.0.2.1", "--for", "1h"]);
    assert!(set.success(), "{set}");
    assert_line(
        &set.stderr,
        &["a restart may undo it", "interventions.json"],
    );
    assert_eq!(addresses(&gateway, WEB), ["192.0.2.1"]);
}
