//! DNS survives its own files, and says when a valid one does harm.

use std::fs;

use crate::support::*;

const WEB: &str = "web.service.consul";

fn append(gateway: &Gateway, text: &str) {
    let path = gateway.config_path();
    fs::write(&path, fs::read_to_string(&path).unwrap() + text).unwrap();
}

fn saved_file(gateway: &Gateway) -> std::path::PathBuf {
    let files = fs::read_dir(gateway.dir().join("state")).unwrap();
    let mut paths = files.map(|entry| entry.unwrap().path());
    paths
        .find(|path| path.to_string_lossy().contains("/configuration-"))
        .unwrap()
}

#[test]
fn a_start_after_a_typo_runs_the_last_configuration_and_says_so() {
    let (mut gateway, [backend]) = Gateway::with_backends("# the password is hunter2\n");
    let more = zone("other", &[backend.addr]) + "kind = 'consul'\n";
    let good = zone("consul", &[backend.addr]) + &more + "# hunter2\n";
    gateway.write_config(&good);
    assert!(gateway.cli(&["reload"]).success());
    let digest = gateway.status()["config_digest"].clone();
    let saved = fs::read_to_string(saved_file(&gateway)).unwrap();
    assert!(saved.starts_with("{\"version\":1,") && !saved.contains("hunter2"));

    for typo in ["[cache\n", "[cache]\nsiz = 1\n"] {
        gateway.write_config(&good);
        append(&gateway, typo);
        gateway.spawn();
        gateway.wait_ready();
        gateway.udp().assert_resolves("web.service.other");
        assert_eq!(gateway.status()["config_digest"], digest);
        assert_eq!(gateway.metric("dnsgate_last_reload_successful", &[]), 0.0);
        let status = gateway.cli(&["status"]).stdout;
        assert!(
            status.contains("last configuration that ran") && status.contains("dnsgate.toml, line"),
            "{status}"
        );
        assert!(!gateway.cli(&["check"]).success());
    }
    assert!(gateway.log().contains("last configuration that ran"));

    gateway.write_config(&zone("consul", &[backend.addr]));
    assert!(gateway.cli(&["reload"]).success());
    assert_eq!(gateway.metric("dnsgate_last_reload_successful", &[]), 1.0);
    let changed = gateway.status()["config_digest"].clone();
    assert_ne!(changed, digest);
    let label = [("digest", changed.as_str().unwrap())];
    assert_eq!(gateway.metric("dnsgate_config_info", &label), 1.0);
}

#[test]
fn only_the_same_path_has_a_last_configuration() {
    let (mut gateway, _backends) = Gateway::with_backends::<1>("");
    gateway.kill();
    append(&gateway, "[cache\n");
    let other = gateway.dir().join("other.toml");
    fs::copy(gateway.config_path(), &other).unwrap();
    let mut start = command(&[], env!("CARGO_BIN_EXE_dnsgate"));
    let process = Process::spawn(
        start.args(["run", "--config"]).arg(other),
        &gateway.dir().join("other.log"),
    );
    assert_eq!(process.wait_exit().code(), Some(78));
}

#[test]
fn the_saved_configuration_of_version_1_still_opens() {
    let (mut gateway, [backend]) = Gateway::with_backends("");
    let sample = include_str!("../samples/configuration.json")
        .replace("/etc/dnsgate", gateway.dir().to_str().unwrap())
        .replace(
            "/var/lib/dnsgate",
            gateway.dir().join("state").to_str().unwrap(),
        )
        .replace("/run/dnsgate", gateway.dir().to_str().unwrap())
        .replace("10.0.0.5:53", &gateway.addr.to_string())
        .replace("10.0.0.5:9153", &gateway.admin.to_string())
        .replace("10.0.0.11:8600", &backend.addr.to_string());
    fs::write(saved_file(&gateway), sample).unwrap();
    append(&gateway, "[cache\n");
    gateway.spawn();
    gateway.wait_ready();
    let reply = gateway.udp().ask("web.service.sd.example", RecordType::A);
    assert_eq!(reply.addresses(), [address_of(WEB)]);
}

#[test]
fn a_file_that_has_lost_its_settings_is_invalid() {
    let backend = Backend::start();
    let gateway = Gateway::new(&zone("consul", &[backend.addr]));
    // An empty file cannot say where the state is.
    let state = gateway.dir().join("state");
    let mut gateway = gateway.env("DNSGATE_SERVER__STATE_DIR", state.to_str().unwrap());
    let drop_in = gateway.dir().join("dnsgate.d/a.toml");
    fs::create_dir(drop_in.parent().unwrap()).unwrap();
    fs::write(&drop_in, "cache.stale_ttl = '1s'").unwrap();
    gateway.spawn();
    gateway.wait_ready();
    let reload = |gateway: &Gateway| gateway.cli(&["reload", "--socket", "control.sock"]);

    fs::write(&drop_in, "\n").unwrap();
    assert!(
        reload(&gateway)
            .stderr
            .contains("a.toml is empty, though it had settings")
    );
    fs::write(&drop_in, "# not needed").unwrap();
    assert!(reload(&gateway).success());

    fs::write(gateway.config_path(), "").unwrap();
    for refused in [reload(&gateway), gateway.cli(&["check"])] {
        assert!(
            !refused.success() && refused.stderr.contains("had settings"),
            "{refused}"
        );
    }
    gateway.spawn();
    gateway.wait_ready();
    gateway.udp().assert_resolves(WEB);
}

#[test]
fn a_reload_names_the_clients_and_names_that_it_turns_away() {
    let [backend, resolver] = Backend::several();
    let (guest, consul) = (Loopback::reserve(), zone("consul", &[backend.addr]));
    let gateway = Gateway::start(&consul);
    for name in [WEB, "db.service.consul", "api.service.consul"] {
        gateway.udp().source(guest.ip).assert_resolves(name);
    }
    let warnings = |config: &str| {
        gateway.write_config(config);
        let reload = gateway.cli(&["reload"]);
        assert!(reload.success(), "{reload}");
        reload.stderr
    };
    let root = zone(".", &[resolver.addr]) + "kind = 'dns'\n";
    let (client, name) = (guest.ip.to_string(), ".service.consul".to_owned());
    for (config, words, example) in [
        (
            format!("{consul}[server]\nallow = '10.0.0.0/8'"),
            "server.allow now refuses",
            &client,
        ),
        (
            format!("{consul}allow = '10.0.0.0/8'"),
            "zone consul now refuses",
            &client,
        ),
        (zone("dc9.consul", &[backend.addr]), "refuses names", &name),
        (
            zone("dc9.consul", &[backend.addr]) + &root,
            "not Consul's",
            &name,
        ),
    ] {
        let said = warnings(&config);
        assert!(said.contains(words) && said.contains(example), "{said}");
        assert_eq!(warnings(&config), "");
        assert_eq!(
            warnings(&format!("{consul}[server]\nallow = '127.0.0.0/8'")),
            ""
        );
    }
}

#[test]
fn ready_needs_consul_and_serving_needs_something_to_answer_from() {
    let (resolver, held) = (Backend::start(), Loopback::reserve());
    let address = held.port(Consul::DNS_PORT);
    let zones = zone("consul", &[address]) + &zone(".", &[resolver.addr]);
    let mut gateway =
        Gateway::new(&(zones + "kind = 'dns'\n[health]\ninterval = '50ms'")).spawned();
    gateway.wait_live();
    gateway.wait_state(resolver.addr, "good");
    for route in ["/ready", "/serving"] {
        let reply = gateway.get(route);
        assert!(
            reply.status == 503 && reply.body.contains("zone consul"),
            "{}",
            reply.body
        );
    }

    let consul = Backend::start_at(address);
    gateway.wait_ready();
    gateway.udp().assert_resolves(WEB);
    consul.kill();
    gateway.wait_http("/ready", 503);
    assert_eq!(gateway.get("/serving").status, 200);

    gateway.signal("TERM");
    gateway.wait_exit();
    gateway.spawn();
    gateway.wait_live();
    assert_eq!(
        ["/ready", "/serving"].map(|route| gateway.get(route).status),
        [503, 200]
    );
}
