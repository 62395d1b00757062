//! Aliases, fallbacks, fixed records and the other keys of a whole network's names.

use std::time::Duration;

use crate::Setup;

const NETWORK: &str = include_str!("network.toml");
const RESOLVER: &str = "[[zones]]\nname = \".\"\nkind = \"dns\"\nbackends = \"10.0.0.2\"\n";

fn record(name: &str, rtype: &str, values: &str) -> String {
    format!("[[records]]\nname = \"{name}\"\ntype = \"{rtype}\"\nvalues = {values}\n")
}

fn record_data(file: &str) -> Vec<String> {
    let config = Setup::new(file).source().load().unwrap();
    config
        .record_sets()
        .flat_map(|set| {
            set.data()
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
        })
        .collect()
}

#[test]
fn a_networks_file_is_read_and_prints_as_itself() {
    let setup = Setup::new(NETWORK);
    assert_eq!(setup.check(&[]).stderr, "");
    let config = setup.source().load().unwrap();
    let consul = config.zones[0].consul.as_ref().unwrap();
    assert_eq!(
        (consul.watch, consul.watch_max_age),
        (true, Duration::from_secs(10))
    );
    assert_eq!(consul.prefer_node_meta["topology.zone"], "europe-west1-b");
    assert_eq!(config.zones[0].aliases[0].as_str(), "sd.example.com");
    assert_eq!(config.record_sets().count(), 6);
    assert_eq!(Setup::new(setup.printed()).printed(), setup.printed());
}

#[test]
fn values_are_read_as_people_type_them() {
    assert_eq!(
        record_data(&record("a", "a", "\"192.0.2.1, 192.0.2.2,192.0.2.1\"")),
        ["192.0.2.1", "192.0.2.2"]
    );
    assert_eq!(
        record_data(&record("a", "cname", "\" DB.example.com. \"")),
        ["db.example.com."]
    );
    assert_eq!(
        record_data(&record("a", "SRV", "\"1  2\\t80 db\"")),
        ["1 2 80 db."]
    );
    assert_eq!(
        record_data(&record("a", "TXT", "[\"v=1; a, b\", '\"c\" \"d\"']")),
        ["v=1; a, b", "cd"]
    );
    assert_eq!(
        record_data(&record("a", "TXT", &format!("\"{}\"", "x".repeat(600)))),
        ["x".repeat(600)]
    );
}

#[test]
fn wildcards_and_unusual_names_print_as_they_are_read() {
    let file = record(
        "*.Apps.example.",
        "CNAME",
        "\"orders:admin.service.consul\"",
    ) + &record("orders:admin.service.consul", "A", "\"192.0.2.1\"")
        + &record("consul", "ns", "\"gw.example\"");
    let setup = Setup::new(file);
    let config = setup.source().load().unwrap();
    assert!(setup.printed().contains("\"*.apps.example\""));
    let again = Setup::new(setup.printed()).source().load().unwrap();
    assert_eq!(again.records, config.records);
}

#[test]
fn bad_records_are_refused_at_their_line() {
    let cname = |name, target| record(name, "CNAME", &format!("\"{target}\""));
    let many = format!(
        "{:?}",
        (0..5000)
            .map(|n| format!("10.0.{}.{}", n / 256, n % 256))
            .collect::<Vec<_>>()
    );
    let cases: [(String, &[&str]); 17] = [
        (
            record("web-*.a", "A", "\"192.0.2.1\""),
            &["line 2", "whole first label"],
        ),
        (
            record("b.*.a", "A", "\"192.0.2.1\""),
            &["line 2", "whole first label"],
        ),
        (record("*.a", "NS", "\"b\""), &["line 2", "cannot have NS"]),
        (
            cname("a", "db.example.com:5432"),
            &["line 4", "one domain name"],
        ),
        (
            record("a", "A", "[\"192.0.2.1\",\n\"::1\"]"),
            &["line 5", "records[0].values[1] = \"::1\"", "AAAA"],
        ),
        (
            record("a", "A", "\"192.0.2.1 192.0.2.2\""),
            &["line 4", "one IPv4 address"],
        ),
        (
            record("a", "SRV", "\"1 1 70000 db\""),
            &["line 4", "priority, weight, port and target"],
        ),
        (record("a", "MX", "\"1 db\""), &["line 3", "A, AAAA, CNAME"]),
        (record("a", "A", "[]"), &["line 4", "at least one value"]),
        (record("a", "A", &many), &["line 4", "no DNS message holds"]),
        (
            record("10.0.0.5", "PTR", "\"db\""),
            &["line 2", "\"5.0.0.10.in-addr.arpa\""],
        ),
        (
            "[[records]]\nvalues = \"192.0.2.1\"".into(),
            &["line 1", "needs a name"],
        ),
        (cname("a", "192.0.2.1"), &["line 4", "one domain name"]),
        (
            cname("a", "b") + &cname("a", "c"),
            &["line 6", "one target", "line 2"],
        ),
        (
            cname("a", "b") + &record("A.", "TXT", "\"x\""),
            &["line 6", "no other record", "line 2"],
        ),
        (cname("a", "a"), &["line 4", "\"a\" -> \"a\""]),
        (
            cname("z", "a") + &cname("a", "b") + &cname("b", "a"),
            &["line 8", "cycle, \"a\" -> \"b\" -> \"a\";"],
        ),
    ];
    for (file, words) in cases {
        Setup::new(file).refused(words);
    }
}

#[test]
fn zones_that_contradict_each_other_are_refused() {
    let cases: [(String, &[&str]); 9] = [
        (
            "[[zones]]\naliases = \"Consul.\"".into(),
            &["line 2", "aliases[0]", "has this name already"],
        ),
        (
            "[[zones]]\naliases = \"a\"\n[[zones]]\nname = \"a\"".into(),
            &["line 2", "line 4"],
        ),
        ("[[zones]]\naliases = \".\"".into(), &["line 2", "suffix"]),
        (
            "[[zones]]\naliases = \"a\"\nbackends = \"dns.a\"".into(),
            &["line 3", "lies in the zone \"a\""],
        ),
        (
            "[[zones]]\nfallback = \".\"".into(),
            &["line 2", "no zone has this name"],
        ),
        (
            "[[zones]]\nfallback = \"consul\"".into(),
            &["line 2", "cycle"],
        ),
        (
            format!("[[zones]]\nfallback = \".\"\n{RESOLVER}fallback = \"consul\""),
            &["line 2", "\"consul\" -> \".\""],
        ),
        (
            "[[zones]]\nallow = []".into(),
            &["line 2", "refuses every client"],
        ),
        (
            "[[zones]]\nexclude = \"127.0.0.0/8\"".into(),
            &["line 2", "no backend"],
        ),
    ];
    for (file, words) in cases {
        Setup::new(file).refused(words);
    }
}

#[test]
fn a_network_for_a_name_gets_its_reverse_zone() {
    for (network, suggested) in [
        ("10.0.0.0/8", "write \"10.in-addr.arpa\""),
        ("192.168/16", "write \"168.192.in-addr.arpa\""),
        (
            "172.16.0.0/12",
            "\"16.172.in-addr.arpa\" to \"31.172.in-addr.arpa\"",
        ),
        ("fd00::/8", "write \"d.f.ip6.arpa\""),
    ] {
        Setup::new(format!("[[zones]]\nname = \"{network}\"")).refused(&["line 2", suggested]);
    }
    Setup::new("[[zones]]\nname = \"0/25.2.0.192.in-addr.arpa\"").printed();
}

#[test]
fn a_zone_that_may_not_be_consuls_is_asked_for_its_kind() {
    let warnings = |keys| {
        Setup::new(format!("[[zones]]\nname = \"corp.example\"\n{keys}"))
            .check(&[])
            .stderr
    };
    for doubtful in ["backends = \"10.0.0.2\"", "backends = \"10.0.0.2:5353\""] {
        assert!(
            warnings(doubtful).starts_with("warning: dnsgate.toml, line 1: zones[0].kind"),
            "{doubtful}"
        );
    }
    for clear in [
        "kind = \"consul\"",
        "backends = \"10.0.0.2:8600\"",
        "[zones.consul]",
        "[[zones]]",
    ] {
        assert_eq!(warnings(clear), "", "{clear}");
    }
}

#[test]
fn collectors_and_metadata_are_checked() {
    Setup::new("query_log.dnstap = \"tcp://collector\"")
        .refused(&["line 1", "tcp://10.0.0.9:6000"]);
    Setup::new("query_log.dnstap = \"unix://run/dnstap.sock\"")
        .refused(&["unix:///run/dnstap.sock"]);
    Setup::new("[[zones]]\nconsul.prefer_node_meta = \"zone=b\"").refused(&["line 2", "in braces"]);
    Setup::new("server.identity = \"gw a\"").refused(&["no spaces"]);
}

#[test]
fn never_stale_takes_the_names_of_services() {
    let zone = |list: &str| Setup::new(format!("[[zones]]\nnever_stale = {list}"));
    let config = zone("'PG., Vault*'").source().load().unwrap();
    assert_eq!(config.zones[0].never_stale, ["pg", "vault*"]);
    zone("['pg.service.consul']").refused(&["line 2", "never_stale[0]", "the name alone"]);
    zone("['pg?']").refused(&["line 2", "\"vault*\""]);
    Setup::new(format!("{RESOLVER}never_stale = 'pg'")).refused(&["line 5", "no services"]);
}

#[test]
fn a_disabled_api_is_left_alone() {
    let setup = Setup::new("[[zones]]\n[zones.consul]\nenabled = false\ntoken_file = 'absent'");
    assert!(!setup.check(&[]).stdout.contains("catalog"));
    let printed = Setup::new(setup.printed());
    assert_eq!(printed.source().load().unwrap().zones[0].api(), None);
}
