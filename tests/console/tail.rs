use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    process::Stdio,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::*;

/// A `dnsgate tail` that has subscribed.
struct Tail {
    process: Process,
    log: NamedTempFile,
}

impl Tail {
    fn start(gateway: &Gateway, args: &[&str]) -> Self {
        let log = NamedTempFile::new().unwrap();
        let process = Process::spawn(
            &mut gateway.command(&[&["tail"], args].concat()),
            log.path(),
        );
        let tail = Self { process, log };
        wait_until("tail to print its first line", || {
            tail.text().contains('\n')
        });
        tail
    }

    fn text(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Its queries, once `--count` has ended it.
    fn finish(self) -> Vec<String> {
        assert!(self.process.wait_exit().success(), "{}", self.text());
        assert_harmless(&self.text());
        self.text().lines().skip(1).map(String::from).collect()
    }
}

#[test]
fn filters_select_by_name_client_type_and_rcode() {
    let backend = Backend::start();
    let gateway = gateway_before(&[&backend]);
    let other = Loopback::reserve();
    let client = other.ip.to_string();
    let expectations: [(&[&str], &[&str]); 5] = [
        (
            &["--name", "WEB"],
            &[
                "v1.Web.service.consul",
                "NOERROR",
                "forwarded",
                &backend.addr.to_string(),
            ],
        ),
        (
            &["--client", &client],
            &[&client, " tcp ", "db.service.consul"],
        ),
        (&["--type", "srv"], &["SRV", "db.service.consul"]),
        (
            &["--rcode", "servfail,refused"],
            &["REFUSED", "no_zone", "example.com"],
        ),
        (
            &["--name", "dc2.consul.", "--rcode", "NXDOMAIN"],
            &["missing.service.dc2.consul"],
        ),
    ];
    let tails = expectations.map(|(filter, parts)| {
        (
            Tail::start(&gateway, &[filter, &["-n", "1"]].concat()),
            parts,
        )
    });
    for near_miss in [
        "webby.service.consul",
        "missing.service.consul",
        "db.service.dc2.consul",
    ] {
        gateway.udp().ask(near_miss, RecordType::A);
    }
    for name in [
        "v1.Web.service.consul",
        "example.com",
        "missing.service.dc2.consul",
    ] {
        gateway.udp().ask(name, RecordType::A);
    }
    gateway
        .tcp()
        .source(other.ip)
        .ask("db.service.consul", RecordType::SRV);
    for (tail, parts) in tails {
        assert_line(&tail.finish().concat(), parts);
    }
    assert_line(
        &complaint(&gateway, &["tail", "--client", "10.0.0"]),
        &["expected an address or a network"],
    );
}

#[test]
fn a_service_is_found_in_every_spelling_by_tail_and_in_the_log() {
    let backend = tolerant_backend();
    let config = |aliases: &str| {
        format!(
            "{}aliases = [{aliases}]\n{}aliases = ['svc.test']\n{}kind = 'dns'\n\
             [[records]]\nname = 'www.corp.test'\ntype = 'CNAME'\nvalues = ['WEB.service.consul']\n\
             [query_log]\nfile = '{{dir}}/queries.jsonl'\n",
            zone("consul", &[backend.addr]),
            zone("service.dc2.consul", &[backend.addr]),
            zone("plain.test", &[backend.addr]),
        )
    };
    let gateway = Gateway::start(&config(""));
    let spellings = [
        "Web.Service.Consul",
        "_web._tcp.service.consul",
        "_web._v1.consul",
        "v1.2.web.service.dc3.consul",
        "web.connect.consul",
        "web.svc.test",
        "web.service.sd.test",
        "www.corp.test",
    ];
    let count = spellings.len().to_string();
    let tail = Tail::start(&gateway, &["--service", "WEB", "--json", "-n", &count]);
    gateway.write_config(&config("'sd.test'"));
    output(&gateway, &["reload"]);
    let others = [
        ("web.db.service.consul", json!("db")),
        ("web.node.consul", Value::Null),
        ("web.query.consul", Value::Null),
        ("web.service.plain.test", Value::Null),
        ("web.service.elsewhere", Value::Null),
    ];
    let ours = spellings.map(|name| (name, json!("web")));
    let all = [&others[..], &ours].concat();
    for (name, _) in &all {
        gateway.udp().ask(name, RecordType::A);
    }

    let assert_shows = |lines: &[String], expected: &[(&str, Value)]| {
        assert_eq!(lines.len(), expected.len(), "{lines:?}");
        for (name, service) in expected {
            let pair = [
                format!("\"name\":\"{name}\""),
                format!("\"service\":{service}"),
            ];
            assert_line(&lines.join("\n"), &[&pair[0], &pair[1]]);
        }
    };
    assert_shows(&tail.finish(), &ours);
    let logged = wait_for("the log", || {
        let text = fs::read_to_string(gateway.dir().join("queries.jsonl")).ok()?;
        let lines: Vec<_> = text.lines().map(String::from).collect();
        (text.ends_with('\n') && lines.len() >= all.len()).then_some(lines)
    });
    assert_shows(&logged, &all);
    assert_line(
        &complaint(&gateway, &["tail", "--service", "web.service.consul"]),
        &["own name"],
    );
}

#[test]
fn slow_shows_only_the_queries_that_took_that_long() {
    let backend = Backend::start();
    backend.script(|request| Response::after(Duration::from_millis(300), request.healthy()));
    let gateway = gateway_before(&[&backend]);
    let tail = Tail::start(&gateway, &["--slow", "250ms", "-n", "1"]);
    gateway.udp().ask("refused.at.once", RecordType::A);
    gateway.udp().ask("slow.service.consul", RecordType::A);
    assert_line(&tail.finish().concat(), &["slow.service.consul"]);
}

#[test]
fn a_hostile_name_is_one_harmless_line() {
    let backend = tolerant_backend();
    let gateway = gateway_before(&[&backend]);
    let text = Tail::start(&gateway, &["-n", "1", "--name", HOSTILE_NAME]);
    let json = Tail::start(&gateway, &["-n", "1", "--json"]);
    gateway.udp().send(&hostile_query());
    assert_line(&text.finish().concat(), &[HOSTILE_NAME]);
    let [line] = &json.finish()[..] else {
        panic!("not one line")
    };
    let query: Value = serde_json::from_str(line).unwrap();
    let fields = ["name", "type", "rcode", "zone", "transport", "backend"].map(|key| &query[key]);
    assert_eq!(
        json!(fields),
        json!([HOSTILE_NAME, "A", "NOERROR", "consul", "udp", backend.addr])
    );
}

#[test]
fn a_stalled_reader_loses_events_and_delays_no_query() {
    let backend = Backend::start();
    let gateway = gateway_before(&[&backend]);
    let tail = Tail::start(&gateway, &[]);
    tail.process.signal("STOP");
    let mut connection = gateway.udp().connect().unwrap();
    let refused = query("example.com", RecordType::A);
    // Well over what the socket and the queue hold between them.
    for _ in 0..12_000 {
        connection.send(&refused).unwrap();
        connection.receive().unwrap();
    }
    tail.process.signal("CONT");
    wait_until("every query to be shown or counted as skipped", || {
        let text = tail.text();
        let notices = text.lines().filter_map(|line| {
            line.strip_prefix("skipped ")?
                .split(' ')
                .next()?
                .parse::<usize>()
                .ok()
        });
        let skipped: usize = notices.sum();
        skipped > 0 && skipped + text.matches("example.com").count() == 12_000
    });
}

#[test]
fn watchers_are_capped_and_never_block_other_commands() {
    let backend = Backend::start();
    let mut gateway = gateway_before(&[&backend]);
    let mut tails: Vec<_> = (0..8).map(|_| Tail::start(&gateway, &[])).collect();
    assert_line(
        &complaint(&gateway, &["tail"]),
        &["already watching", "end one"],
    );
    assert_eq!(output(&gateway, &["reload"]), "reloaded\n");
    tails.pop();
    wait_until("the place to be free", || {
        gateway.cli(&["tail", "-n", "0"]).success()
    });

    gateway.udp().ask("web.service.consul", RecordType::A);
    wait_until("a query after the reload", || {
        tails[0].text().contains("web.service.consul")
    });
    gateway.kill();
    assert!(!tails[0].process.wait_exit().success());
    assert_line(&tails[0].text(), &["error:", "stopping or restarting"]);
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let backend = Backend::start();
    let gateway = gateway_before(&[&backend]);
    let errors = NamedTempFile::new().unwrap();
    let mut tail = gateway.command(&["tail"]);
    let mut tail = tail
        .stdout(Stdio::piped())
        .stderr(File::create(&errors).unwrap())
        .spawn()
        .unwrap();
    let _load = Load::start(gateway.udp(), 50, Load::new_names());
    BufReader::new(tail.stdout.take().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    assert!(tail.wait().unwrap().success());
    assert_eq!(
        fs::read_to_string(&errors).unwrap(),
        "watching queries; Ctrl-C stops\n"
    );
}
