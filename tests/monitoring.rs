//! The metrics, their reference, the alert rules and the dashboard, held to each other and to a real Prometheus.

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use hickory_proto::rr::Name;
use serde_json::{Value, json};
use support::*;

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/monitoring");
const ALERTS: &str = include_str!("../packaging/monitoring/alerts.yml");
const MANUAL: &str = include_str!("../docs/monitoring.md");
/// Each metric's name, type and labels. Users' rules and dashboards depend on these.
const RELEASED: &str = include_str!("samples/metrics.txt");
const DASHBOARD: &str = include_str!("../packaging/monitoring/dashboard.json");
/// Labels whose values are a fixed list, however large the fleet or the catalog.
const BOUNDED_LABELS: [&str; 9] = [
    "cause",
    "counter",
    "destination",
    "outcome",
    "rcode",
    "result",
    "role",
    "transport",
    "type",
];

fn promtool(arguments: &[&str]) -> Command {
    let mut promtool = command(&[], "promtool");
    promtool.args(arguments).current_dir(MONITORING);
    promtool
}

fn assert_promtool_accepts(gateway: &Gateway) {
    let path = gateway.dir().join("page");
    let page = gateway.get("/metrics").body;
    fs::write(&path, &page).unwrap();
    let checked = run(promtool(&["check", "metrics"]).stdin(fs::File::open(path).unwrap()));
    assert!(
        checked.success() && checked.stdout.is_empty() && checked.stderr.is_empty(),
        "{checked}"
    );
    let mut seen = BTreeSet::new();
    for series in series(&page) {
        assert!(
            series.starts_with("dnsgate_") && seen.insert(series),
            "misnamed or repeated: {series}"
        );
    }
}

/// Each sample's name and labels.
fn series(page: &str) -> impl Iterator<Item = &str> {
    page.lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.rsplit_once(' ').unwrap().0)
}

/// Each metric's type and label names.
type Families<'a> = BTreeMap<&'a str, (&'a str, BTreeSet<&'a str>)>;

fn exported(page: &str) -> Families<'_> {
    let mut families = Families::new();
    for family in page.split("# TYPE ").skip(1) {
        let (heading, samples) = family.split_once('\n').unwrap();
        let (name, kind) = heading.split_once(' ').unwrap();
        let pairs = series(samples).flat_map(|series| series.split(['{', ',']).skip(1));
        let labels = pairs
            .map(|pair| pair.split_once('=').unwrap().0)
            .filter(|&label| label != "le");
        families.insert(name, (kind, labels.collect()));
    }
    families
}

fn released() -> Families<'static> {
    let mut families = Families::new();
    for line in RELEASED.lines() {
        let mut words = line.split(' ');
        let (name, kind) = (words.next().unwrap(), words.next().unwrap());
        families.insert(name, (kind, words.collect()));
    }
    families
}

/// Each `dnsgate_name{matchers}` in some PromQL.
fn selectors(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices("dnsgate_").map(|(start, _)| {
        let rest = &text[start..];
        let name = rest
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(rest.len());
        if rest[name..].starts_with('{') {
            &rest[..=rest.find('}').unwrap()]
        } else {
            &rest[..name]
        }
    })
}

struct Prometheus {
    address: SocketAddr,
    _process: Process,
}

impl Prometheus {
    fn scraping(gateway: &Gateway) -> Self {
        let config = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [format!("{MONITORING}/alerts.yml")],
            "scrape_configs": [{"job_name": "dnsgate", "static_configs": [{"targets": [gateway.admin]}]}],
        });
        fs::write(gateway.dir().join("prometheus.yml"), config.to_string()).unwrap();
        let address = SocketAddr::new(gateway.addr.ip(), 19_090);
        let mut prometheus = command(&[], "prometheus");
        prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"]);
        prometheus
            .arg(format!("--web.listen-address={address}"))
            .current_dir(gateway.dir());
        let process = Process::spawn(&mut prometheus, &gateway.dir().join("prometheus.log"));
        wait_until("Prometheus", || {
            http(address, "GET", "/-/ready", "").is_ok_and(|reply| reply.status == 200)
        });
        Self {
            address,
            _process: process,
        }
    }

    /// Waits until the expression gives series, every one of them a number, and returns their labels.
    #[track_caller]
    fn wait_for_data(&self, expression: &str) -> Vec<Value> {
        let query = url::form_urlencoded::Serializer::new(String::new())
            .append_pair("query", expression)
            .finish();
        wait_for(&format!("data for {expression}"), || {
            let reply = http(self.address, "GET", &format!("/api/v1/query?{query}"), "")
                .unwrap()
                .json();
            let result = reply["data"]["result"]
                .as_array()
                .unwrap_or_else(|| panic!("{expression}: {reply}"));
            let is_number = |series: &Value| {
                series["value"][1]
                    .as_str()
                    .unwrap()
                    .parse::<f64>()
                    .unwrap()
                    .is_finite()
            };
            let labels = result.iter().map(|series| series["metric"].clone());
            (!result.is_empty() && result.iter().all(is_number)).then(|| labels.collect())
        })
    }
}

fn assert_dashboard_has_data(prometheus: &Prometheus) {
    let dashboard: Value = DASHBOARD.parse().unwrap();
    let mut substitutions = vec![
        ("$__rate_interval".to_owned(), "1m"),
        ("$__range".to_owned(), "1m"),
        ("$__interval".to_owned(), "1s"),
    ];
    for variable in dashboard["templating"]["list"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["type"] == "query")
    {
        let call = variable["query"]
            .as_str()
            .unwrap()
            .strip_prefix("label_values(")
            .unwrap();
        let (metric, label) = call.trim_end_matches(')').split_once(", ").unwrap();
        prometheus.wait_for_data(&format!("{metric}{{{label}!=\"\"}}"));
        substitutions.push((
            format!("${}", variable["name"].as_str().unwrap()),
            variable["allValue"].as_str().unwrap(),
        ));
    }
    let (rows, open): (Vec<_>, Vec<_>) = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .partition(|panel| panel["type"] == "row");
    assert!(open.len() <= 8 && rows.iter().all(|row| row["collapsed"] == true));
    let folded = rows
        .iter()
        .flat_map(|row| row["panels"].as_array().unwrap());
    for panel in open.into_iter().chain(folded) {
        for target in panel["targets"].as_array().unwrap() {
            let written = target["expr"].as_str().unwrap().to_owned();
            let expression = substitutions
                .iter()
                .fold(written, |text, (name, value)| text.replace(name, value));
            let found = prometheus.wait_for_data(&expression);
            // Without `@ end()`, each step of a graph would choose another ten.
            let is_capped = expression.contains("k(10, ") && expression.contains("@ end()");
            for label in found
                .iter()
                .flat_map(|labels| labels.as_object().unwrap().keys())
            {
                assert!(
                    is_capped || BOUNDED_LABELS.contains(&label.as_str()),
                    "a series for each {label} in {expression}"
                );
            }
            for placeholder in target["legendFormat"].as_str().unwrap().split("{{").skip(1) {
                let (label, _) = placeholder.split_once("}}").unwrap();
                assert!(
                    found.iter().all(|labels| labels[label].is_string()),
                    "no {label} in {expression}"
                );
            }
        }
    }
}

#[test]
fn prometheus_finds_data_for_every_alert_and_panel_and_the_reference_is_exact() {
    if !require(&["prometheus", "promtool", "consul", "nft", "openssl"]) {
        return;
    }
    in_own_network(|| {
        let ports = json!({ "serf_wan": 18_302 });
        let mut remote = Consul::dev(json!({ "datacenter": "dc2", "ports": ports }));
        let consul = Consul::dev(
            json!({ "ports": ports, "retry_join_wan": [format!("{}:18302", remote.ip)] }),
        );
        consul.register("web", "node1", "10.1.0.1", &[]);
        let gateway = Gateway::new(&format!(
            "[server]\nvips = [\"127.0.0.100\"]\ncloud_ranges = [\"127.0.0.0/8\"]\n[nftables]\nenabled = true\nnotrack = true\n\
             [metrics]\nservices = 5\n[query_log]\nfile = \"{{dir}}/queries.jsonl\"\n[encrypted]\n\
             tls_listen = [\"{{ip}}:853\"]\ncert_file = \"{{dir}}/cert.pem\"\nkey_file = \"{{dir}}/key.pem\"\n\
             {}[zones.consul]\nhttp = \"http://{}\"\ndiscover = false\nwatch = true",
            zone("consul", &[consul.dns()]),
            consul.http()
        ));
        let request = "req -x509 -nodes -days 20 -subj /CN=gateway -keyout key.pem -out cert.pem";
        run_ok(
            command(&[], "openssl")
                .args(request.split(' '))
                .current_dir(gateway.dir()),
        );
        let gateway = gateway.spawned();
        gateway.wait_ready();
        let prometheus = Prometheus::scraping(&gateway);
        // Before any query: what an alert watches must not first appear when it goes wrong. A jump in
        // `dnsgate_queries_total` needs earlier queries anyway, and a cause only ever silences an alert.
        let (after_queries, at_once): (Vec<_>, Vec<_>) = selectors(ALERTS)
            .filter(|selector| !selector.contains("cause="))
            .partition(|selector| selector.starts_with("dnsgate_queries_total"));
        for selector in at_once {
            prometheus.wait_for_data(selector);
        }
        prometheus.wait_for_data("up{job=\"dnsgate\"} == 1");

        let names = [
            "web.service.consul",
            "nothing.service.consul",
            "example.com",
        ];
        let load = Load::start(gateway.udp(), 100, move |index| {
            names[index % names.len()].into()
        });
        assert_dashboard_has_data(&prometheus);
        load.stop();
        for selector in after_queries {
            prometheus.wait_for_data(selector);
        }
        assert_promtool_accepts(&gateway);

        let page = gateway.get("/metrics").body;
        let (exported, released) = (exported(&page), released());
        for name in exported.keys().chain(released.keys()) {
            assert_eq!(
                exported.get(name),
                released.get(name),
                "{name}, as exported and in tests/samples/metrics.txt"
            );
        }

        prometheus
            .wait_for_data("ALERTS{alertname=\"DnsgateCertificateExpiring\", role=\"encrypted\"}");
        remote.kill();
        prometheus.wait_for_data("ALERTS{alertname=\"DnsgateDatacenterDown\", datacenter=\"dc2\"}");
        consul.signal("STOP");
        prometheus.wait_for_data("ALERTS{alertname=\"DnsgateZoneDown\", zone=\"consul\"}");
    });
}

#[test]
fn every_metric_has_a_help_line_and_the_manual_names_every_outcome() {
    let backend = Backend::start();
    let page = Gateway::start(&zone("consul", &[backend.addr]))
        .get("/metrics")
        .body;
    assert_eq!(
        Vec::from_iter(exported(&page).keys()),
        Vec::from_iter(released().keys())
    );
    for name in released().into_keys().chain(selectors(MANUAL)) {
        assert!(page.contains(&format!("# HELP {name} ")), "{name}");
    }
    let outcomes = MANUAL
        .split("\n## ")
        .find(|section| section.starts_with("Outcomes"))
        .unwrap();
    for outcome in page
        .split("outcome=\"")
        .skip(1)
        .map(|rest| rest.split('"').next().unwrap())
    {
        assert!(
            outcomes.contains(&format!("`{outcome}`")),
            "docs/monitoring.md lacks the outcome {outcome}"
        );
    }
}

#[test]
fn every_alert_has_a_runbook_entry_and_passes_its_cases() {
    let after = |text: &'static str, prefix| -> BTreeSet<_> {
        text.lines()
            .filter_map(|line| line.trim_start().strip_prefix(prefix))
            .collect()
    };
    let alerts = after(ALERTS, "- alert: ");
    assert!((1..=25).contains(&alerts.len()));
    assert_eq!(alerts, after(include_str!("../docs/alerts.md"), "### "));
    assert_eq!(
        alerts,
        after(
            include_str!("../packaging/monitoring/alerts.test.yml"),
            "- alertname: "
        )
    );
    if require(&["promtool"]) {
        run_ok(&mut promtool(&["check", "rules", "alerts.yml"]));
        run_ok(&mut promtool(&["test", "rules", "alerts.test.yml"]));
    }
}

#[test]
fn each_query_is_counted_once_under_its_labels() {
    let backend = Backend::start();
    backend.script(|request| match request.name.split('.').next() {
        Some("kept") => request.addresses(600, [address_of(&request.name)]),
        Some("broken") => request.reply(ResponseCode::ServFail),
        _ => request.healthy(),
    });
    let gateway = Gateway::start(&zone("consul", &[backend.addr]));
    let (udp, tcp) = (gateway.udp(), gateway.tcp());
    let cases = [
        (
            udp,
            "kept.service.consul",
            RecordType::A,
            ["consul", "udp", "A", "NOERROR", "forwarded"],
        ),
        (
            tcp,
            "kept.service.consul",
            RecordType::A,
            ["consul", "tcp", "A", "NOERROR", "cached"],
        ),
        (
            udp,
            "missing.service.consul",
            RecordType::SRV,
            ["consul", "udp", "SRV", "NXDOMAIN", "forwarded"],
        ),
        (
            udp,
            "broken.service.consul",
            RecordType::AAAA,
            ["consul", "udp", "AAAA", "SERVFAIL", "backend_error"],
        ),
        (
            tcp,
            "web.service.consul",
            RecordType::Unknown(65_280),
            ["consul", "tcp", "other", "NOERROR", "forwarded"],
        ),
        (
            udp,
            "example.com",
            RecordType::A,
            ["", "udp", "A", "REFUSED", "no_zone"],
        ),
    ];
    for (client, name, qtype, values) in cases {
        client.ask(name, qtype);
        let labels: Vec<_> = ["zone", "transport", "type", "rcode", "outcome"]
            .into_iter()
            .zip(values)
            .collect();
        assert_eq!(
            gateway.metric("dnsgate_queries_total", &labels),
            1.0,
            "{labels:?}"
        );
    }
    assert_eq!(gateway.metric("dnsgate_queries_total", &[]), 6.0);
    assert_eq!(gateway.metric("dnsgate_outcomes_total", &[]), 6.0);
    assert_eq!(
        gateway.metric(
            "dnsgate_query_duration_seconds_count",
            &[("zone", "consul")]
        ),
        5.0
    );
    assert_eq!(gateway.metric("dnsgate_flights_total", &[]), 4.0);
    assert_eq!(
        gateway.metric("dnsgate_backend_attempts_total", &[]),
        backend.queries() as f64
    );
    assert_eq!(gateway.metric("dnsgate_tcp_connections_total", &[]), 2.0);
}

#[test]
fn no_name_or_type_that_a_client_chooses_reaches_a_label() {
    if !require(&["promtool"]) {
        return;
    }
    let backend = Backend::start();
    let gateway = Gateway::start(&zone("consul", &[backend.addr]));
    let series_count = || series(&gateway.get("/metrics").body).count();
    let before = series_count();
    let odd = Name::from_labels([&b"\"}\n\\\x1b[2J\0\xffodd"[..], b"consul"]).unwrap();
    for qtype in 1000..1100 {
        let mut message = query("consul", RecordType::Unknown(qtype));
        message.queries[0].name = odd.clone();
        gateway.udp().send(&message);
    }
    assert_eq!(series_count(), before + 1);
    assert_promtool_accepts(&gateway);
    assert!(
        !gateway.get("/metrics").body.contains("odd")
            && !gateway.get("/status").body.contains("odd")
    );
}

#[test]
fn a_reload_keeps_counts_and_drops_the_series_of_what_it_removes() {
    let [kept, removed] = Backend::several();
    let gateway = Gateway::start(
        &(zone("consul", &[kept.addr, removed.addr]) + &zone("gone", &[removed.addr])),
    );
    gateway.wait_all_good();
    for name in [
        "a.service.consul",
        "b.service.consul",
        "c.service.consul",
        "a.service.gone",
    ] {
        gateway.udp().ask(name, RecordType::A);
    }
    let attempts = || {
        gateway.metric(
            "dnsgate_backend_attempts_total",
            &[("backend", &kept.addr.to_string())],
        )
    };
    let attempts_before = attempts();
    let mentions = || {
        let page = gateway.get("/metrics").body;
        [
            page.contains("\"gone\""),
            page.contains(&removed.addr.to_string()),
        ]
    };
    assert_eq!(mentions(), [true; 2]);

    gateway.write_config("no_such_key = true");
    gateway.signal("HUP");
    wait_until("the reload to fail", || {
        gateway.metric("dnsgate_last_reload_successful", &[]) == 0.0
    });
    gateway.write_config(&zone("consul", &[kept.addr]));
    run_ok(&mut gateway.command(&["reload"]));

    assert_eq!(mentions(), [false; 2]);
    assert_eq!(
        gateway.metric("dnsgate_queries_total", &[("zone", "consul")]),
        3.0
    );
    assert_eq!(attempts(), attempts_before);
    assert_eq!(gateway.metric("dnsgate_last_reload_successful", &[]), 1.0);
    for result in ["success", "failure"] {
        assert_eq!(
            gateway.metric("dnsgate_reloads_total", &[("result", result)]),
            1.0
        );
    }
}

#[test]
fn the_digest_of_overrides_follows_their_answers_alone() {
    let backend = Backend::start();
    let gateway = Gateway::start(&zone("consul", &[backend.addr]));
    let digest_after = |commands: &[&str]| {
        for command in commands {
            let words: Vec<_> = ["override"].into_iter().chain(command.split(' ')).collect();
            run_ok(&mut gateway.command(&words));
        }
        let page = gateway.get("/metrics").body;
        let digest = series(&page).find(|series| series.starts_with("dnsgate_overrides_info"));
        digest.unwrap().to_owned()
    };
    let none = digest_after(&[]);
    let first = digest_after(&[
        "set web.service.consul A 192.0.2.1 192.0.2.2 --for 1h",
        "set www.service.consul CNAME web.service.consul --for 1h",
    ]);
    let retyped = digest_after(&[
        "set www.service.consul CNAME WEB.service.consul. --for 2h",
        "set Web.Service.Consul. A 192.0.2.2,192.0.2.1 --for 2h",
    ]);
    let mistyped = digest_after(&["set web.service.consul A 192.0.2.1 192.0.2.3 --for 1h"]);
    let removed = digest_after(&["remove web.service.consul", "remove www.service.consul"]);
    assert_eq!((&first, &none), (&retyped, &removed));
    assert_eq!(BTreeSet::from([none, first, mistyped]).len(), 3);
}
