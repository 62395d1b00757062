//! `dnsgate compare`, between real Consul, dnsmasq and gateways.

use std::{fs, net::SocketAddr, time::Duration};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// With no gateway's configuration or socket in reach.
fn compare(servers: &[SocketAddr], names: &str, flags: &[&str]) -> Finished {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("names");
    fs::write(&file, names).unwrap();
    let mut compare = command(&[], env!("CARGO_BIN_EXE_dnsgate"));
    compare
        .arg("compare")
        .args(servers.iter().map(SocketAddr::to_string));
    run(compare.arg("--names").arg(file).args(flags))
}

/// A line for each question that differs: its kind, the servers singled out, and the question.
#[track_caller]
fn differences(finished: &Finished) -> Vec<String> {
    assert_eq!(finished.status.code(), Some(1), "{finished}");
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    let mut lines = Vec::new();
    for group in report["differences"].as_array().unwrap() {
        for question in group["questions"].as_array().unwrap() {
            let line = format!(
                "{} {} {} {}",
                group["kind"], group["servers"], question["name"], question["type"]
            );
            lines.push(line.replace('"', ""));
        }
    }
    lines
}

fn consul_with(services: &[(&str, usize)], config: Value) -> Consul {
    let consul = Consul::dev(config);
    for (number, &(service, instances)) in services.iter().enumerate() {
        for index in 1..=instances {
            consul.register(
                service,
                &format!("{service}-{index}"),
                &format!("10.1.{number}.{index}"),
                &[],
            );
        }
    }
    consul
}

#[test]
fn explains_what_changes_from_dnsmasq_to_the_gateway() {
    if !require(&["consul", "dnsmasq"]) {
        return;
    }
    let consul = consul_with(&[("db", 2), ("web", 10), ("big", 100)], json!({}));
    let gateway = Gateway::start(&zone("consul", &[consul.dns()]));
    let loopback = Loopback::reserve();
    let (old, new) = (loopback.port(15_353), gateway.addr);
    let mut dnsmasq = command(&[], "dnsmasq");
    dnsmasq.args([
        "--keep-in-foreground",
        "--conf-file=/dev/null",
        "--pid-file=",
        "--no-resolv",
        "--no-hosts",
    ]);
    dnsmasq.args(["--bind-interfaces", "--host-record=printer.lan,10.9.0.1"]);
    dnsmasq
        .arg(format!("--listen-address={}", old.ip()))
        .arg(format!("--port={}", old.port()));
    dnsmasq.arg(format!(
        "--server=/consul/{}#{}",
        consul.ip,
        consul.dns().port()
    ));
    let _dnsmasq = Process::spawn(&mut dnsmasq, &gateway.dir().join("dnsmasq.log"));
    let client = Client::new(Transport::Udp, old).timeout(Duration::from_secs(1));
    wait_until("dnsmasq", || {
        client.try_ask("printer.lan", RecordType::A).is_ok()
    });

    let alike = "\u{feff}DB.service.consul.\r\n_db._tcp.service.consul srv\r\nnone.service.consul\r\nconsul SOA\r\n";
    let finished = compare(&[old, new], alike, &[]);
    assert!(
        finished.success() && finished.stdout.contains("agree on 4 questions"),
        "{finished}"
    );

    let names =
        format!("{alike}web.service.consul\nbig.service.consul\nprinter.lan\nservice.consul\n");
    assert_eq!(
        differences(&compare(&[old, new], &names, &["--json"])),
        [
            format!("only_some_answer [{old}] printer.lan A"),
            format!("needs_tcp [{new}] big.service.consul A"),
            format!("trimmed [{old}] web.service.consul A"),
            format!("empty_answer [{new}] service.consul A"),
        ]
    );
    let text = compare(&[old, new], &names, &[]).stdout;
    for part in [
        "3 of 10 ",
        "needs TCP",
        "A 10.9.0.1",
        "three to a client without EDNS",
        "differ on 4 of 8 questions",
    ] {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }

    // Each picks its own three records.
    let finished = compare(
        &[old, consul.dns()],
        "web.service.consul\nbig.service.consul\n",
        &[],
    );
    assert!(finished.success(), "{finished}");
}

#[test]
fn finds_the_gateway_with_an_override_and_the_one_with_a_last_good_answer() {
    if !require(&["consul"]) {
        return;
    }
    let consul = consul_with(&[("db", 1), ("web", 2), ("mail", 1)], json!({}));
    let config = zone("consul", &[consul.dns()]);
    let [first, second] = [(); 2].map(|()| Gateway::start(&config));
    let cut_off = Gateway::start(&zone("consul", &[second.addr]));
    for name in ["db", "web", "mail"] {
        for gateway in [&first, &cut_off] {
            gateway
                .udp()
                .ask(&format!("{name}.service.consul"), RecordType::A);
        }
    }
    // With no file, the questions are the ones that the gateway has stored.
    let against = |other: &Gateway| {
        first.cli(&[
            "compare",
            &first.addr.to_string(),
            &other.addr.to_string(),
            "--json",
        ])
    };
    let finished = against(&second);
    assert!(finished.success(), "{finished}");
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(report["agreed"]["with_records"], 3, "{finished}");

    run_ok(&mut second.command(&[
        "override",
        "set",
        "db.service.consul",
        "A",
        "10.9.9.9",
        "--for",
        "1h",
    ]));
    assert_eq!(
        differences(&against(&second)),
        [format!("override [{}] db.service.consul A", second.addr)]
    );

    drop(second);
    consul.deregister("web-2");
    assert_eq!(
        differences(&against(&cut_off)),
        [format!(
            "last_good_answer [{}] web.service.consul A",
            cut_off.addr
        )]
    );
}

#[test]
fn a_record_limit_is_told_from_a_difference() {
    if !require(&["consul"]) {
        return;
    }
    let consul = consul_with(
        &[("web", 30)],
        json!({ "dns_config": { "a_record_limit": 3 } }),
    );
    let server = consul.dns();
    assert_eq!(
        differences(&compare(
            &[server, server],
            "web.service.consul",
            &["--json"]
        )),
        [format!("changing [{server},{server}] web.service.consul A")]
    );
}

#[test]
fn asks_again_before_it_reports_and_minds_neither_order_case_nor_ttl() {
    let [steady, behind] = Backend::several();
    let answer = |request: &Request, ttl, targets: [&str; 2]| {
        let ptr = |target| RData::PTR(hickory_proto::rr::rdata::PTR(name(target)));
        request.answer(targets.map(|target| record(&request.name, ttl, ptr(target))))
    };
    steady.script(move |request| answer(request, 0, ["a.consul", "b.consul"]));
    let mut asked = 0;
    behind.script(move |request| {
        asked += 1;
        match asked {
            1..=3 => answer(request, 0, ["a.consul", "gone.consul"]),
            _ => answer(request, 60, ["B.Consul", "A.Consul"]),
        }
    });
    let finished = compare(&[steady.addr, behind.addr], "10.0.0.1", &[]);
    assert!(
        finished.success() && finished.stdout.contains("agreed when asked again"),
        "{finished}"
    );
}

#[test]
fn keeps_its_pace_and_prints_names_as_text() {
    let [one, other] = Backend::several();
    one.script(|request| request.negative(ResponseCode::NXDomain, 0));
    other.script(|request| request.negative(ResponseCode::NoError, 0));
    let names: String = (0..20)
        .map(|index| format!("\\027\\0912J{index}.consul\n"))
        .collect();
    let started = std::time::Instant::now();
    let finished = compare(&[one.addr, other.addr], &names, &["--rate", "12"]);
    // Sixty turns in all, the first at once.
    assert!(started.elapsed() >= Duration::from_secs(59) / 12);
    assert_eq!(finished.status.code(), Some(1), "{finished}");
    assert!(finished.stderr.contains("compared 0 of 20"), "{finished}");
    let text = finished.stdout;
    assert!(
        text.contains(r"\027\0912j0.consul A") && text.contains("and 5 more"),
        "{text}"
    );
    assert!(!text.contains('\x1b'), "{text:?}");
}

#[test]
fn an_error_has_its_own_exit_status_and_names_its_cause() {
    let backend = Backend::start();
    let loopback = Loopback::reserve();
    let (there, absent) = (backend.addr, loopback.port(15_353));
    let stopped = Gateway::new("");
    for (finished, cause) in [
        (
            compare(&[there, absent], "web.consul", &[]),
            &*format!("{absent} replies to nothing"),
        ),
        (
            compare(&[there, there], "web.consul\nweb.consul SVR", &[]),
            "names: line 2: \"SVR\"",
        ),
        (compare(&[there, there], "# none", &[]), "lists no name"),
        (compare(&[there], "web.consul", &[]), "two or more"),
        (
            stopped.cli(&["compare", &there.to_string(), &there.to_string()]),
            "no --names FILE",
        ),
    ] {
        assert_eq!(finished.status.code(), Some(2), "{finished}");
        assert!(
            finished.stdout.is_empty() && finished.stderr.contains(cause),
            "{finished}"
        );
    }
}
