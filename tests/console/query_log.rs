//! `[query_log]`: the file, logrotate, and a real dnstap collector.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde_json::Value;

use super::*;

const TO_FILE: &str = "[query_log]\nfile = \"{dir}/queries.jsonl\"\n";
const TO_COLLECTOR: &str = "dnstap = \"unix://{dir}/dnstap.sock\"\n";

/// The whole lines of a file.
fn entries(path: &Path) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap_or_default();
    assert_harmless(&text);
    let lines = text
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    lines
        .map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}")))
        .collect()
}

fn wait_text(path: &Path, text: &str) {
    let has_text = || fs::read_to_string(path).is_ok_and(|contents| contents.contains(text));
    wait_until(&format!("{text} in {}", path.display()), has_text);
}

fn count(gateway: &Gateway, what: &str, destination: &str) -> usize {
    gateway.metric(
        &format!("dnsgate_query_log_{what}"),
        &[("destination", destination)],
    ) as usize
}

/// Asks for distinct names outside every zone, which need no backend, at up to 10,000 a second.
fn flood(gateway: &Gateway, queries: usize) {
    const BURST: usize = 100;
    let (mut connection, started) = (gateway.udp().connect().unwrap(), Instant::now());
    for first in (0..queries).step_by(BURST) {
        std::thread::sleep(
            (Duration::from_micros(100) * first as u32).saturating_sub(started.elapsed()),
        );
        (first..first + BURST).for_each(|index| {
            connection
                .send(&query(&format!("n{index}"), RecordType::A))
                .unwrap()
        });
        (0..BURST).for_each(|_| drop(connection.receive_bytes().unwrap()));
    }
}

/// Debian's `dnstap`, writing JSON to the file that is returned.
fn collector(folder: &Path, name: &str, listen: [&str; 2]) -> (Process, PathBuf) {
    let (path, mut dnstap) = (folder.join(name), command(&[], "dnstap"));
    dnstap
        .args(listen)
        .args(["-j", "-w", name])
        .current_dir(folder);
    (
        Process::spawn(&mut dnstap, &folder.join("collector.log")),
        path,
    )
}

#[test]
fn nothing_is_lost_at_a_high_rate_or_at_a_clean_stop() {
    if !require(&["dnstap"]) {
        return;
    }
    const QUERIES: usize = 10_000;
    let backend = tolerant_backend();
    let config = format!(
        "[server]\nidentity = \"gw-a\"\n{TO_FILE}{TO_COLLECTOR}{}",
        zone("consul", &[backend.addr])
    );
    let gateway = Gateway::new(&config);
    let (_collector, collected) = collector(gateway.dir(), "collected", ["-u", "dnstap.sock"]);
    wait_until("the collector's socket", || {
        gateway.dir().join("dnstap.sock").exists()
    });
    let gateway = gateway.spawned();
    gateway.wait_ready();
    gateway.udp().send(&hostile_query());
    flood(&gateway, QUERIES);
    gateway.tcp().assert_resolves("last.service.consul");
    gateway.signal("TERM");
    assert!(gateway.wait_exit().success());

    let logged = entries(&gateway.dir().join("queries.jsonl"));
    let names: BTreeSet<_> = logged
        .iter()
        .map(|entry| entry["name"].as_str().unwrap())
        .collect();
    assert_eq!((logged.len(), names.len()), (QUERIES + 2, QUERIES + 2));
    assert!(names.contains(HOSTILE_NAME));
    let last = logged
        .iter()
        .find(|entry| entry["name"] == "last.service.consul")
        .unwrap();
    let fields = ["transport", "type", "zone", "rcode", "outcome", "backend"]
        .map(|field| last[field].clone());
    assert_eq!(
        fields,
        [
            "tcp",
            "A",
            "consul",
            "NOERROR",
            "forwarded",
            &backend.addr.to_string()
        ]
    );

    wait_until("every message", || {
        fs::read_to_string(&collected)
            .unwrap()
            .matches('\n')
            .count()
            == QUERIES + 2
    });
    let messages = entries(&collected);
    let Some(over_tcp) = messages
        .iter()
        .find(|it| it["message"]["socket_protocol"] == "TCP")
    else {
        panic!()
    };
    let (message, address) = (
        &over_tcp["message"],
        address_of("last.service.consul").to_string(),
    );
    assert_eq!(
        [&over_tcp["identity"], &message["type"]],
        ["gw-a", "CLIENT_RESPONSE"]
    );
    assert_eq!(
        format!(
            "{}:{}",
            message["query_address"].as_str().unwrap(),
            message["query_port"]
        ),
        last["client"]
    );
    for entry in &messages {
        let message = &entry["message"];
        let asked = format!(
            "{}:{}",
            message["response_address"].as_str().unwrap(),
            message["response_port"]
        );
        assert_eq!(asked, gateway.addr.to_string(), "{entry}");
    }
    assert_line(
        message["response_message"].as_str().unwrap(),
        &["last.service.consul.", &address],
    );
}

#[test]
fn a_collector_that_is_absent_or_restarts_is_reconnected_and_gets_what_it_missed() {
    if !require(&["dnstap"]) {
        return;
    }
    let (gateway, [_backend]) =
        Gateway::with_backends("[query_log]\ndnstap = \"tcp://{ip}:16000\"");
    let address = format!("{}:16000", gateway.addr.ip());
    for name in ["first", "second"] {
        wait_until("the failure", || count(&gateway, "up", "dnstap") == 0);
        assert_line(
            &output(&gateway, &["status"]),
            &["query log", "FAILS", "start the collector"],
        );
        gateway
            .udp()
            .assert_resolves(&format!("{name}.service.consul"));
        let (_collector, collected) = collector(gateway.dir(), name, ["-l", &address]);
        wait_until("the connection", || count(&gateway, "up", "dnstap") == 1);
        // A machine that stalls for seconds makes the gateway give the entry up, and then it must say so.
        if count(&gateway, "dropped_total", "dnstap") == 0 {
            wait_text(&collected, &format!("{name}.service.consul"));
        }
    }
}

#[test]
fn a_file_that_takes_nothing_delays_no_query_and_each_entry_is_written_or_counted() {
    // More than the one worker's queue holds.
    const QUERIES: usize = 66_000;
    let backend = Backend::start();
    let gateway = Gateway::new(&format!(
        "[server]\nworkers = 1\n{TO_FILE}{}",
        zone("consul", &[backend.addr])
    ));
    // Opening a pipe blocks until it has a reader.
    let pipe = gateway.dir().join("queries.jsonl");
    run_ok(command(&[], "mkfifo").arg(&pipe));
    let gateway = gateway.spawned();
    gateway.wait_ready();
    let (mut connection, bytes) = (
        gateway.udp().connect().unwrap(),
        query("n", RecordType::A).to_vec().unwrap(),
    );
    for _ in 0..QUERIES / 100 {
        (0..100).for_each(|_| connection.send_bytes(&bytes).unwrap());
        (0..100).for_each(|_| drop(connection.receive_bytes().unwrap()));
    }
    let dropped = count(&gateway, "dropped_total", "file");
    assert!(dropped > 0);
    assert_line(
        &output(&gateway, &["status"]),
        &["query log", &format!("{dropped} dropped")],
    );

    let reader = std::thread::spawn(move || fs::read_to_string(pipe).unwrap().lines().count());
    wait_until("the queue to be written", || {
        count(&gateway, "written_total", "file") == QUERIES - dropped
    });
    drop(gateway);
    assert_eq!(reader.join().unwrap(), QUERIES - dropped);
}

#[test]
fn the_shipped_logrotate_rule_loses_no_line() {
    if !require(&["logrotate", "root"]) {
        return;
    }
    let (gateway, [_backend]) = Gateway::with_backends(TO_FILE);
    let rule =
        include_str!("../../packaging/dnsgate.logrotate").replace("dnsgate dnsgate", "root root");
    fs::write(
        gateway.dir().join("rule"),
        rule.replace("/var/log/dnsgate", gateway.dir().to_str().unwrap()),
    )
    .unwrap();
    let load = Load::start(gateway.udp(), 200, Load::new_names());
    let files = ["queries.jsonl", "queries.jsonl.1"].map(|name| gateway.dir().join(name));
    wait_text(&files[0], "name");
    run_ok(
        command(&[], "logrotate")
            .args(["--force", "--state", "rotations", "rule"])
            .current_dir(gateway.dir()),
    );
    wait_text(&files[0], "name");
    output(&gateway, &["reload"]);
    let sent = load.stop().len();
    wait_until("every line", || {
        count(&gateway, "written_total", "file") == sent
    });
    assert_eq!(
        files.iter().map(|path| entries(path).len()).sum::<usize>(),
        sent
    );
}

#[test]
fn a_reload_turns_the_log_on_and_off_and_refuses_a_file_that_cannot_be_opened() {
    let (gateway, [backend]) = Gateway::with_backends("");
    let (path, zone) = (
        gateway.dir().join("queries.jsonl"),
        zone("consul", &[backend.addr]),
    );
    fs::write(&path, "{\"torn\":").unwrap();
    gateway.udp().assert_resolves("before.service.consul");
    gateway.write_config(&format!("{TO_FILE}{zone}"));
    output(&gateway, &["reload"]);
    gateway.write_config(&format!("[query_log]\nfile = \"{{dir}}/no/log\"\n{zone}"));
    assert_line(
        &complaint(&gateway, &["reload"]),
        &["query_log.file", "create its folder"],
    );
    gateway.udp().assert_resolves("during.service.consul");
    gateway.write_config(&zone);
    output(&gateway, &["reload"]);
    gateway.udp().assert_resolves("after.service.consul");

    wait_text(&path, "during");
    let text = fs::read_to_string(&path).unwrap();
    let [_torn, line] = text.lines().collect::<Vec<_>>()[..] else {
        panic!("{text}")
    };
    assert_eq!(
        serde_json::from_str::<Value>(line).unwrap()["name"],
        "during.service.consul"
    );
    assert!(gateway.status()["query_log"][0].is_null());
}
