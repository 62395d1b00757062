//! Every error gives the place, the key, the value and the likely fix.

use crate::support::{command, in_own_network, run, run_ok};
use crate::{Setup, dnsgate};

#[track_caller]
fn assert_refused(cases: &[(&str, &[&str])]) {
    for (file, words) in cases {
        Setup::new(file).refused(words);
    }
}

fn backend(text: &str) -> String {
    format!("[[zones]]\nbackends = [\n  \"127.0.0.1\",\n  \"{text}\",\n]")
}

#[test]
fn unknown_keys_get_the_likely_one() {
    assert_refused(&[
        (
            "\n[server]\nwokers = 4",
            &[
                "dnsgate.toml, line 3",
                "server.wokers = 4",
                "did you mean workers?",
            ],
        ),
        (
            "[cache]\nMax-Stale = \"1h\"",
            &["line 2", "did you mean max_stale?"],
        ),
        (
            "[[zones]]\n[[zones]]\nbackend = \"a\"",
            &["line 3", "zones[1].backend", "did you mean backends?"],
        ),
        ("[[zone]]\nname = \"a\"", &["line 1", "did you mean zones?"]),
        ("workers = 2", &["line 1", "belongs under [server]"]),
        (
            "[[zones]]\n[zones.consul]\ndeadline = \"1s\"",
            &["line 3", "belongs under [[zones]]"],
        ),
        (
            "[consul]\ndiscover = true",
            &["line 1", "write [zones.consul]"],
        ),
        ("[log]\nzzz = 1", &["[log] takes level, format"]),
        ("[zones]\nname = \"consul\"", &["line 1", "double brackets"]),
        ("[zones.consul]\ndiscover = true", &["line 1", "[[zones]]"]),
        ("[[server]]\nworkers = 1", &["line 1", "write [server]"]),
        ("\"server.workers\" = 1", &["line 1", "unknown key"]),
    ]);
}

#[test]
fn bad_values_get_what_is_expected() {
    assert_refused(&[
        (
            "[server]\nworkers = 0",
            &["line 2", "server.workers = 0", "too small", "1 to 1024"],
        ),
        ("server.workers = -1", &["line 1", "= -1", "1 to 1024"]),
        (
            "server = { max_udp_size = 70000 }",
            &["line 1", "= 70000", "too large", "512 to 65507"],
        ),
        (
            "[[zones]]\ndeadline = 2",
            &["zones[0].deadline = 2", "\"2s\""],
        ),
        (
            "[[zones]]\ndeadline = \"49ms\"",
            &["too small", "50ms to 30s"],
        ),
        (
            "[[zones]]\ndeadline = \"soon\"",
            &["\"soon\"", "with a unit"],
        ),
        (
            "[[zones]]\nstrategy = \"hedged\"",
            &["did you mean \"hedge\"?"],
        ),
        ("[[zones]]\nkind = 1", &["one of consul, dns"]),
        (
            "[[zones]]\nname = \"*.consul\"",
            &["line 2", "not a domain name"],
        ),
        (
            "[[zones]]\nname = \"büro\"",
            &["not a domain name", "\"xn--bro-hoa\""],
        ),
        ("[cache]\nenabled = \"maybe\"", &["true or false"]),
        ("[cache]\nsize = \"lots\"", &["MiB"]),
        (
            "[limits]\nflights = 0",
            &["limits.flights = 0", "too small"],
        ),
        (
            "[server]\nallow = [\n\"10.0.0.0/8\",\n\"10.0.0.0/33\"]",
            &["line 4", "server.allow[1] = \"10.0.0.0/33\""],
        ),
        ("[server]\nlisten = [\":53\"]", &["\"0.0.0.0:53\""]),
        (
            "[admin]\nlisten = [\"127.0.0.1:1\"]",
            &["one value, not a list"],
        ),
        (
            "[nftables]\nrewrite_source = \"10.0.0.1/32\"",
            &["no port or prefix"],
        ),
        (
            "[encrypted]\nhttps_path = \"dns\"",
            &["starts with a slash"],
        ),
        (
            "[[zones]]\nconsul.http = \"ftp://a\"",
            &["http, https or unix"],
        ),
    ]);
}

#[test]
fn keys_that_contradict_each_other_are_named() {
    assert_refused(&[
        ("zones = []", &["line 1", "add a [[zones]]"]),
        (
            "[[zones]]\nbackends = []",
            &["line 2", "at least one backend"],
        ),
        (
            "[[zones]]\n[[zones]]\nname = \"Consul.\"",
            &["line 3", "zones[1].name", "earlier zone"],
        ),
        (
            "[server]\nlisten = []\nallow = []",
            &["line 2: server.listen", "line 3: server.allow"],
        ),
        ("[cache]\nsize = 64", &["line 2", "64B", "1MiB"]),
        (
            "[server]\nlisten = [\"0.0.0.0:53\", \"10.0.0.1\"]",
            &["listen[1]", "listen[0] already takes 0.0.0.0:53"],
        ),
        (
            "[admin]\nlisten = \"127.0.0.1:53\"",
            &["line 2", "admin.listen", "already takes"],
        ),
        (
            "[[zones]]\nkind = \"dns\"\nbackends = \"10.0.0.2\"\n[zones.consul]",
            &["line 4", "no Consul API"],
        ),
        (
            "[nftables]\nrewrite_source = \"fd00::1\"",
            &["line 2", "no IPv6 network"],
        ),
        (
            "[nftables]\nredirect = true",
            &["line 2", "port 53 already"],
        ),
        (
            "[encrypted]\ntls_listen = \"127.0.0.1\"",
            &["line 1: encrypted.cert_file", "encrypted.key_file"],
        ),
        (
            &format!("admin.socket = \"/{}\"", "a".repeat(107)),
            &["at most 107 bytes"],
        ),
    ]);
    Setup::new("[cache]\nenabled = false\nsize = 0").printed();
}

#[test]
fn the_unspecified_address_is_no_backend_in_any_spelling() {
    let spellings = "0.0.0.0 0.0.0.0:8600 :: [::] [::]:8600 ::ffff:0.0.0.0 [::ffff:0:0]:8600 0 0:8600 0x0 0.0 000.0.0.0";
    for spelling in spellings.split(' ') {
        Setup::new(backend(spelling)).refused(&[
            "line 4",
            "zones[0].backends[1]",
            spelling,
            "127.0.0.1",
        ]);
    }
}

#[test]
fn malformed_backends_are_not_taken_for_host_names() {
    for text in [
        "",
        "10.0.0.256",
        "10.1",
        "010.0.0.1",
        "a:0",
        "a:65536",
        "udp://a",
        "a#53",
        "224.0.0.1",
    ] {
        Setup::new(backend(text)).refused(&["line 4", "write"]);
    }
    Setup::new(backend("[fd00::1%2]:53")).refused(&["line 4", "only a link-local"]);
}

#[test]
fn a_backend_that_leads_back_to_the_gateway_is_refused() {
    for own in [
        "127.0.0.1:53",
        "127.9.9.9:53",
        "[::1]:53",
        "[::ffff:127.0.0.1]:53",
        "localhost:53",
    ] {
        Setup::new(backend(own)).refused(&["line 4", "own listener"]);
    }
    assert_refused(&[
        ("[[zones]]\nkind = \"dns\"", &["line 1", "own listener"]),
        (
            "server.listen = \"10.0.0.5:8600\"\n[[zones]]\nbackends = \"10.0.0.5\"",
            &["line 3", "own listener"],
        ),
        (
            &backend("consul.service.consul"),
            &["line 4", "lies in the zone \"consul\""],
        ),
        (
            "[[zones]]\nconsul.http = \"https://a.consul:8501\"",
            &["line 2", "lies in the zone"],
        ),
    ]);
    Setup::new(backend("127.0.0.53:53")).printed();
    Setup::new("[[zones]]\nname = \".\"\nkind = \"dns\"\nbackends = \"dns.example.com\"").printed();
}

#[test]
fn a_wildcard_listener_covers_the_hosts_addresses_and_vips() {
    in_own_network(|| {
        let backends =
            ["10.1.0.10:53", "10.1.0.100:53"].map(|address| Setup::new(backend(address)));
        for setup in &backends {
            setup.printed();
        }
        run_ok(command(&[], "ip").args(["address", "add", "10.1.0.10/32", "dev", "lo"]));
        run_ok(command(&[], "ip").args(["route", "add", "local", "10.1.0.100", "dev", "lo"]));
        for setup in &backends {
            setup.refused(&["own listener 0.0.0.0:53"]);
        }
    });
}

#[test]
fn syntax_errors_show_the_line_and_the_cause() {
    assert_refused(&[
        (
            "[server]\ndrain = 5s",
            &["line 2", "drain = 5s", "must be quoted"],
        ),
        ("[server]\ndrain = \"5s", &["line 2", "expected `\"`"]),
        (
            "[server]\ndrain = “5s”",
            &["line 2", "“5s”", "must be quoted"],
        ),
        ("[server]\ndrain\u{a0}= \"5s\"", &["line 2", "\\u{a0}"]),
        (
            "[server]\nallow = [10.0.0.0/8]",
            &["line 2", "needs quotes"],
        ),
        ("[server]\n[server]", &["line 2", "duplicate"]),
        ("[server]\nallow = [\"::1\" \"::2\"]", &["line 2", "comma"]),
        ("```toml\n[server]\n```", &["line 1", "```toml"]),
        ("[server]\rworkers = 1\r", &["line 1", "carriage return"]),
    ]);
}

#[test]
fn unreadable_files_are_named() {
    let utf16: Vec<_> = "\u{feff}[server]"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    Setup::new(utf16).refused(&["dnsgate.toml", "UTF-8"]);
    Setup::new("[[zones]]\nconsul.token_file = \"absent\"").refused(&["/absent"]);
    Setup::new("[encrypted]\ntls_listen = \"::1\"\ncert_file = \"a.pem\"\nkey_file = \"a.pem\"")
        .refused(&["/a.pem"]);
    for (path, words) in [
        ("/absent/dnsgate.toml", "check the path"),
        ("/", "TOML file in it"),
        ("/dev/zero", "4 MiB"),
    ] {
        let finished = run(dnsgate().args(["check", "--config", path]));
        assert!(
            !finished.success()
                && finished.stderr.contains(path)
                && finished.stderr.contains(words),
            "{finished}"
        );
    }
}

#[test]
fn problems_come_together_in_the_files_order_and_are_bounded() {
    let message = Setup::new("[server]\nworkers = 0\n[cache]\nsiz = 1").refused(&["2 problems"]);
    assert!(
        message.find("line 2").unwrap() < message.find("line 4").unwrap(),
        "{message}"
    );

    let many: String = (0..5000)
        .map(|index| format!("key{index} = \"{}\"\n", "x".repeat(500)))
        .collect();
    assert!(
        Setup::new(many)
            .refused(&["5000 problems", "and 4980 more"])
            .len()
            < 8000
    );
}

#[test]
fn messages_hold_no_secret_and_no_control_character() {
    for line in [
        "token = \"hunter2\"",
        "token = hunter2",
        "http = \"http://me:hunter2@a\"",
        "http = \"a?token=hunter2\"",
        "acl = 'hunter2 8f3c1d2e-5a6b-4c7d-9e0f-1a2b3c4d5e6f'",
        "hunter2 8f3c1d2e-5a6b-4c7d-9e0f-1a2b3c4d5e6f",
        "key_file = \"-----BEGIN PRIVATE KEY-----\\nhunter2\"",
    ] {
        let message = Setup::new(format!("[[zones]]\n[zones.consul]\n{line}")).refused(&["line 3"]);
        assert!(!message.contains("hunter2"), "{message}");
    }
    let message = Setup::new("\"\\u001b[2J\" = \"\\n\\u001b[2J\"").refused(&["line 1"]);
    assert!(
        !message.trim_end().contains(char::is_control),
        "{message:?}"
    );
}

#[test]
fn doubtful_settings_pass_with_a_warning() {
    let file = "server.allow = \"0.0.0.0/0\"\nnftables.drop_unlisted = true\n[[zones]]\nbackends = \"127.0.0.1:8500\"";
    let finished = Setup::new(file).check(&[]);
    assert!(finished.success(), "{finished}");
    assert!(
        ["0.0.0.0/0", "drop_unlisted", "HTTP port"]
            .iter()
            .all(|word| finished.stderr.contains(word)),
        "{finished}"
    );
    assert!(Setup::new("").check(&[]).stderr.contains("is empty"));
    assert_eq!(Setup::new("# the defaults").check(&[]).stderr, "");
}

#[test]
fn a_fallback_to_the_clouds_own_resolver_is_warned_of() {
    let zones = "[[zones]]\nrequired = true\nfallback = '.'\n[[zones]]\nname = '.'\nkind = 'dns'";
    let warnings = |resolver: &str| {
        Setup::new(format!("{zones}\nbackends = '{resolver}'"))
            .check(&[])
            .stderr
    };
    assert!(warnings("169.254.169.254").contains("its names loop"));
    assert_eq!(warnings("10.0.0.2"), "");
}

#[test]
fn a_closed_zone_inside_an_open_consul_zone_is_warned_of() {
    let warnings = |outer: &str| {
        let inner = "[[zones]]\nname = 'vault.service.consul'\nallow = '10.1.0.0/16'";
        let finished = Setup::new(format!("[[zones]]\n{outer}\n{inner}")).check(&[]);
        assert!(finished.success(), "{finished}");
        finished.stderr
    };
    assert!(warnings("").contains("by other names"));
    assert_eq!(warnings("allow = '10.1.2.0/24'"), "");
}

#[test]
fn a_token_file_holds_a_token_and_nothing_else() {
    const TOKEN: &str = "8f3c1d2e-5a6b-4c7d-9e0f-1a2b3c4d5e6f";
    let holding = |text: &str| {
        let setup = Setup::new("[[zones]]\nconsul.token_file = 'token'");
        std::fs::write(setup.folder.path().join("token"), text.replace('@', TOKEN)).unwrap();
        setup
    };
    for (text, cause) in [
        ("\"@\"", "quotes"),
        ("CONSUL_HTTP_TOKEN=@", "KEY=value"),
        ("{\"SecretID\":\"@\"}", "JSON"),
        ("null\n", "null"),
        ("${TOKEN}", "not expanded"),
        ("@\n@\n", "several lines"),
        ("\n", "empty"),
    ] {
        assert!(
            !holding(text)
                .refused(&["token_file", cause])
                .contains(TOKEN)
        );
    }
    for text in ["\u{feff} @\r\n", "c2VjcmV0IQ=="] {
        holding(text).printed();
    }

    let pasted = [
        Setup::new(format!("[[zones]]\nconsul.token_file = '{TOKEN}'")),
        Setup::new(format!(
            "[[zones]]\nconsul = {{ enabled = false, ca_file = '{TOKEN}' }}"
        )),
        Setup::new("").with("DNSGATE_ZONES__CONSUL__TOKEN_FILE", TOKEN),
        Setup::new("").with("CONSUL_HTTP_TOKEN_FILE", TOKEN),
    ];
    for setup in pasted {
        assert!(!setup.refused(&["the secret itself"]).contains(TOKEN));
    }
}
