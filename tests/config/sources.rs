//! The ways to write a setting, and which source wins.

use std::fs;

use dnsgate::{config::Source, policy::ZoneKind};

use crate::Setup;

const TWO_ZONES: &str = "[[zones]]\nname = \".\"\nkind = \"dns\"\nbackends = [\"10.0.0.2\"]\n[[zones]]\nname = \"consul\"\n";

#[test]
fn looser_spellings_mean_the_same() {
    for (loose, clean) in [
        (
            "\u{feff}[server]\r\n\tworkers = 3 # three\r\n",
            "server.workers = 3",
        ),
        ("server.workers = \"3\"", "server.workers = 3"),
        ("cache.enabled = \"No\"", "cache.enabled = false"),
        (
            "server.allow = [\"10.1.2.3\", \" ::1 \"]",
            "server.allow = [\"10.1.2.3/32\", \"::1/128\"]",
        ),
        (
            "server.allow = \"10.1.2.3/8, ::ffff:1.2.3.0/120\"",
            "server.allow = [\"10.0.0.0/8\", \"1.2.3.0/24\"]",
        ),
        (
            "server.listen = \"[::1]\"",
            "server.listen = [\"[::1]:53\"]",
        ),
        ("cache.max_stale = 0", "cache.max_stale = \"0s\""),
        ("cache.size = \"1.5 mib\"", "cache.size = 1572864"),
        ("log.format = \"JSON\"", "log.format = \"json\""),
        (
            "zones = [{ name = \"DC1.Consul.\", probe = \"A.b\" }]",
            "[[zones]]\nname = \"dc1.consul\"\nprobe = [\"a.b\"]",
        ),
        (
            "[[zones]]\nconsul.http = \"10.0.0.1:8500\"",
            "[[zones]]\nconsul.http = \"http://10.0.0.1:8500\"",
        ),
    ] {
        let printed = Setup::new(loose).printed();
        assert_eq!(printed, Setup::new(clean).printed());
        assert_ne!(printed, Setup::new("").printed());
        assert_eq!(printed, Setup::new(&printed).printed());
    }
}

#[test]
fn relative_paths_start_from_the_files_folder() {
    let setup = Setup::new("server.state_dir = \"state\"\nnftables.program = \"nft\"");
    let config = setup.source().load().unwrap();
    assert_eq!(config.server.state_dir, setup.folder.path().join("state"));
    assert_eq!(config.nftables.program, Some("nft".into()));
}

#[test]
fn variables_override_the_file_key_by_key() {
    let mixed = Setup::new(format!(
        "[server]\nworkers = 1\ndrain = \"3s\"\nallow = [\"::1\"]\n{TWO_ZONES}"
    ))
    .with("DNSGATE_SERVER__WORKERS", "4")
    .with("DNSGATE_SERVER__ALLOW", "10.0.0.0/8, 127.0.0.1")
    .with("DNSGATE_SERVER__LISTEN", "[::1]:5353,[::2]:5353")
    .with("DNSGATE_RATE_LIMIT__EXEMPT", "")
    .with(
        "DNSGATE_ZONES__1__BACKENDS",
        "[\"10.0.0.11\", \"10.0.0.12\"]",
    )
    .with("DNSGATE_ZONES__1__CONSUL__DATACENTER", "1.10")
    .with("DNSGATE_ZONES__2__NAME", "lan")
    .with("DNSGATE_SERVICE_HOST", "not ours");
    let file = r#"
        rate_limit.exempt = []
        server.workers = 4
        server.drain = "3s"
        server.allow = ["10.0.0.0/8", "127.0.0.1"]
        server.listen = ["[::1]:5353", "[::2]:5353"]
        zones = [
            { name = ".", kind = "dns", backends = ["10.0.0.2"] },
            { backends = ["10.0.0.11", "10.0.0.12"], consul.datacenter = "1.10" },
            { name = "lan" },
        ]"#;
    assert_eq!(mixed.printed(), Setup::new(file).printed());
}

#[test]
fn variables_reach_the_only_zone_or_replace_them_all() {
    let expected = Setup::new("[[zones]]\nbackends = [\"10.0.0.11\"]").printed();
    assert_eq!(
        Setup::new("")
            .with("DNSGATE_ZONES__BACKENDS", "10.0.0.11")
            .printed(),
        expected
    );
    assert_eq!(
        Setup::new(TWO_ZONES)
            .with("DNSGATE_ZONES", "[{backends = [\"10.0.0.11\"]}]")
            .printed(),
        expected
    );
}

#[test]
fn more_than_ten_zones_keep_their_order() {
    let file: String = (0..12)
        .map(|index| format!("[[zones]]\nname = \"z{index}\"\n"))
        .collect();
    let config = Setup::new(file)
        .with("DNSGATE_ZONES__10__NAME", "ten")
        .effective();
    assert_eq!(
        [2, 10, 11].map(|index| config["zones"][index]["name"].as_str().unwrap()),
        ["z2", "ten", "z11"]
    );
}

#[test]
fn a_bad_variable_is_named() {
    for (name, value, words) in [
        (
            "DNSGATE_SERVER__WORKERS",
            "many",
            "server.workers = \"many\"",
        ),
        ("DNSGATE_SERVER__WOKERS", "2", "did you mean workers?"),
        (
            "DNSGATE_SERVER_WORKERS",
            "2",
            "write DNSGATE_SERVER__WORKERS",
        ),
        (
            "DNSGATE_ZONES__BACKENDS",
            "10.0.0.1",
            "DNSGATE_ZONES__0__BACKENDS",
        ),
        (
            "DNSGATE_ZONES__CONSUL__PREFER_NODE_META__K8S",
            "a",
            "say which by its index",
        ),
        ("DNSGATE_ZONES__3__NAME", "lan", "zone 2 is not"),
        ("DNSGATE_ZONES__1__BACKENDS", "127.0.0.1:53", "own listener"),
    ] {
        Setup::new(TWO_ZONES)
            .with(name, value)
            .refused(&[&format!("{name}: "), words]);
    }
}

#[test]
fn the_backend_flag_goes_to_the_one_zone_that_it_can_mean() {
    let load = |file: &str, backend: &str| {
        let setup = Setup::new(file);
        Source {
            backends: vec![backend.parse().unwrap()],
            ..setup.source()
        }
        .load()
        .map_err(|error| error.to_string())
    };
    let zones = load(TWO_ZONES, "10.0.0.9").unwrap().zones;
    assert_eq!(
        zones
            .iter()
            .map(|zone| zone.backends[0].to_string())
            .collect::<Vec<_>>(),
        ["10.0.0.2", "10.0.0.9"]
    );
    assert!(
        load("[[zones]]\n[[zones]]\nname = \"lan\"", "10.0.0.9")
            .unwrap_err()
            .contains("which of the 2 zones")
    );
    assert!(
        load("", "127.0.0.1:53")
            .unwrap_err()
            .starts_with("--backend: ")
    );
}

#[test]
fn the_control_socket_is_found_in_a_broken_file() {
    let setup = Setup::new("");
    for fault in [
        "[cache]\nsize = \"lots\"",
        "listen = 5",
        "[cache\nsize = ",
        "listen = 127.0.0.1",
    ] {
        let file = format!("# [admin] is below\n[admin]\nsocket = \"/run/mine.sock\"\n{fault}");
        fs::write(setup.source().file.unwrap(), file).unwrap();
        assert!(setup.source().load().is_err());
        assert_eq!(
            setup.source().load_admin().unwrap().socket.to_str(),
            Some("/run/mine.sock"),
            "{fault}"
        );
    }
}

#[test]
fn a_zone_without_a_kind_gets_the_one_that_its_backends_show() {
    let file = |name: &str, backends: &str, more: &str| {
        let consul = "[[zones]]\nbackends = '10.0.0.11:8600, 10.0.0.12, 10.0.0.13:53'";
        Setup::new(format!(
            "{consul}\n[[zones]]\nname = '{name}'\nbackends = '{backends}'\n{more}"
        ))
    };
    for (name, backends, more, kind) in [
        (
            "corp.example",
            "10.0.0.2:53, ns.example:53",
            "",
            ZoneKind::Dns,
        ),
        (".", "10.0.0.2:53", "", ZoneKind::Dns),
        (".", "10.0.0.11:53", "", ZoneKind::Dns),
        (".", "10.0.0.11", "", ZoneKind::Consul),
        (".", "10.0.0.12:8600", "", ZoneKind::Consul),
        ("10.in-addr.arpa", "10.0.0.13:53", "", ZoneKind::Consul),
        ("10.in-addr.arpa", "10.0.0.2", "", ZoneKind::Consul),
        ("dc2.consul", "10.0.0.2:53", "", ZoneKind::Consul),
        (
            "sd.example",
            "10.0.0.2:53",
            "[zones.consul]",
            ZoneKind::Consul,
        ),
        (
            "sd.example",
            "10.0.0.2:53",
            "kind = 'consul'",
            ZoneKind::Consul,
        ),
    ] {
        let config = file(name, backends, more).source().load().unwrap();
        assert_eq!(config.zones[1].kind, kind, "{name} {backends} {more}");
    }
    file(".", "10.0.0.2", "").refused(&["line 3: zones[1].kind", "kind = \"dns\""]);
}

#[test]
fn the_digest_ignores_spelling_and_what_differs_between_hosts() {
    let digest = |file: &str| Setup::new(file).source().load().unwrap().digest();
    let plain = digest("[[zones]]\nbackends = '10.0.0.11'\n[zones.consul]");
    let other_host = "server = { listen = '10.0.0.5', identity = 'b', drain = 0 }\nadmin.listen = '10.0.0.5'\n\
        [[zones]]\nname = 'Consul.'\nbackends = ['10.0.0.11:8600']\nconsul.prefer_node_meta.zone = 'b'";
    assert_eq!(digest(other_host), plain);
    for change in [
        "server.allow = '10.0.0.0/8'",
        "records = [{ name = 'a', values = '10.0.0.1' }]",
    ] {
        let file = format!("{change}\n[[zones]]\nbackends = '10.0.0.11'\n[zones.consul]");
        assert_ne!(digest(&file), plain);
    }
}
