//! The files in `dnsgate.d`.

use std::{fs, os::unix::fs::symlink};

use crate::Setup;

const MAIN: &str = "[server]\nworkers = 1\ndrain = \"3s\"\nallow = [\"::1\", \"::2\"]\n[[zones]]\nname = \"consul\"\n";
const RESOLVER: &str = "[[zones]]\nname = \".\"\nkind = \"dns\"\nbackends = \"10.0.0.2\"\n";
const RECORD: &str = "[[records]]\nname = \"db\"\nvalues = \"192.0.2.8\"\n";

impl Setup {
    fn with_drop_in(self, name: &str, text: impl AsRef<[u8]>) -> Self {
        let folder = self.folder.path().join("dnsgate.d");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(name), text).unwrap();
        self
    }
}

#[test]
fn tables_merge_in_order_and_zones_and_records_are_added() {
    let split = Setup::new(format!("{MAIN}{RECORD}"))
        .with_drop_in(
            "20-b.TOML",
            format!(
                "\u{feff}server.workers = 3\r\n{}",
                RECORD.replace("db", "web")
            ),
        )
        .with_drop_in(
            "10-a.toml",
            format!("[server]\nworkers = 2\nallow = \"::3\"\n{RESOLVER}"),
        )
        .with("DNSGATE_ZONES__1__DEADLINE", "1s");
    let server = "[server]\nworkers = 3\ndrain = \"3s\"\nallow = \"::3\"\n";
    let whole = format!(
        "{server}[[zones]]\n{RESOLVER}deadline = \"1s\"\n{RECORD}{}",
        RECORD.replace("db", "web")
    );
    assert_eq!(split.printed(), Setup::new(whole).printed());
    assert!(
        split
            .check(&[])
            .stdout
            .contains("with dnsgate.d/10-a.toml\n  with dnsgate.d/20-b.TOML\n")
    );
}

#[test]
fn leftovers_are_ignored_and_a_mistaken_name_is_mentioned() {
    let names = [
        "a.toml~",
        "a.toml.dpkg-old",
        "a.toml.rpmnew",
        ".a.toml.swp",
        "._a.toml",
        "#a.toml#",
        "a.conf",
    ];
    let setup = names.iter().fold(Setup::new(MAIN), |setup, name| {
        setup.with_drop_in(name, "not TOML")
    });
    symlink(
        "user@host.1234",
        setup.folder.path().join("dnsgate.d/.#a.toml"),
    )
    .unwrap();
    assert_eq!(setup.printed(), Setup::new(MAIN).printed());
    assert_eq!(
        setup.check(&[]).stderr,
        "warning: dnsgate.d/a.conf is not read; a drop-in's name ends in .toml\n"
    );
}

#[test]
fn every_message_names_the_file_and_line_that_it_is_about() {
    let cases: [(&str, &[&str]); 7] = [
        (
            "\n[server\n",
            &["dnsgate.d/a.toml, line 2", "not valid TOML"],
        ),
        (
            "\n[[zones]]\ndeadline = 2",
            &["dnsgate.d/a.toml, line 3: zones[0].deadline"],
        ),
        (
            "\n[[zones]]\nname = \"b\"\nfallback = \"c\"",
            &["dnsgate.d/a.toml, line 4: zones[0].fallback"],
        ),
        (
            "[[zones]]\n[[zones]]\nname = \"Consul.\"",
            &[
                "dnsgate.d/a.toml, line 3: zones[1].name",
                "earlier zone",
                "dnsgate.toml, line 6",
            ],
        ),
        (
            "[[records]]\nname = \"a\"\nvalues = \"x\"",
            &["dnsgate.d/a.toml, line 3: records[0].values[0]"],
        ),
        (
            "\nserver.allow = []",
            &["dnsgate.d/a.toml, line 2: server.allow"],
        ),
        (
            "[zones.consul]\nwatch = true",
            &["dnsgate.d/a.toml, line 1", "[[zones]]"],
        ),
    ];
    for (text, words) in cases {
        let setup = Setup::new(format!("{MAIN}{RECORD}")).with_drop_in("a.toml", text);
        setup
            .with_drop_in("b.toml", format!("server.workers = 2\n{RESOLVER}"))
            .refused(words);
    }
    let setup = Setup::new("\ncache.size = 1").with_drop_in("a.toml", "cache.persist = false");
    setup.refused(&["dnsgate.toml, line 2: cache.size"]);
    symlink("absent", setup.folder.path().join("dnsgate.d/b.toml")).unwrap();
    setup.refused(&["dnsgate.d/b.toml is a link to nothing"]);
}

#[test]
fn the_default_zone_stays_unless_a_drop_in_brings_a_consul_zone() {
    let with = |drop_in: &str| Setup::new("# no zones").with_drop_in("a.toml", drop_in);
    let reverse = "[[zones]]\nname = '10.in-addr.arpa'\n";
    let own = "[[zones]]\nname = 'dc1.consul'\n";
    for (drop_in, whole) in [
        (RESOLVER, format!("[[zones]]\n{RESOLVER}")),
        (reverse, format!("[[zones]]\n{reverse}")),
        (own, own.into()),
    ] {
        assert_eq!(with(drop_in).printed(), Setup::new(whole).printed());
    }
    let whole = Setup::new(format!("[[zones]]\nbackends = '10.0.0.11'\n{RESOLVER}"));
    for variable in ["DNSGATE_ZONES__0__BACKENDS", "DNSGATE_ZONES__BACKENDS"] {
        let split = with(RESOLVER).with(variable, "10.0.0.11");
        assert_eq!(split.printed(), whole.printed());
    }
}

#[test]
fn a_drop_in_that_names_a_zone_merges_into_it() {
    let main = format!("{RESOLVER}[[zones]]\nbackends = '10.0.0.11'\nconsul.max_lag = '9s'\n");
    let more = "[[zones]]\nname = 'Consul.'\nrequired = true\nconsul.datacenter = 'dc1'\n";
    let split = Setup::new(&main).with_drop_in("a.toml", more);
    let whole = main + &more["[[zones]]\n".len()..];
    assert_eq!(split.printed(), Setup::new(whole).printed());

    split
        .with_drop_in(
            "b.toml",
            "[[zones]]\nexclude = '10.0.0.0/8'\nfallback = 'x'",
        )
        .refused(&["dnsgate.d/b.toml, line 3: zones[0].fallback"]);
}

#[test]
fn the_control_socket_is_found_in_a_drop_in_even_beside_a_broken_one() {
    let setup = Setup::new(MAIN)
        .with_drop_in("a.toml", "admin.socket = \"gw.sock\"")
        .with_drop_in("b.toml", [0xff]);
    assert_eq!(
        setup.source().load_admin().unwrap().socket,
        setup.folder.path().join("dnsgate.d/gw.sock")
    );
}
