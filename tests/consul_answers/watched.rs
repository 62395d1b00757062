//! The watch, before a real server. `benches/compare busy` measures how soon a change shows.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::*;

const WEB: &str = "web.service.consul";
/// So that only the watch can end an answer.
const FOR_EVER: &str = "watch_max_age = \"1h\"\n";
const MASTER_TOKEN: &str = "5e1ec7ed-0000-4000-8000-000000000001";

/// Keys that follow belong to `[zones.consul]`.
fn watching(dns: SocketAddr, http: SocketAddr) -> String {
    format!(
        "{}[zones.consul]\nhttp = \"http://{http}\"\ndiscover = false\nwatch = true\n",
        zone("consul", &[dns])
    )
}

/// The scripted backend has no API, so it is never the watched one.
fn watching_one_of(consul: &Consul, other: &Backend) -> String {
    let api = format!(
        "[zones.consul]\nhttp = \"http://{}\"\ndiscover = false\nwatch = true\n",
        consul.http()
    );
    zone("consul", &[consul.dns(), other.addr]) + &api + FOR_EVER
}

pub fn gateway_watching(consul: &Consul, more: &str) -> Gateway {
    Gateway::start(&(watching(consul.dns(), consul.http()) + more))
}

/// The one instance of a service, with its check.
fn instance(service: &str, node_address: &str, address: &str, status: &str) -> Value {
    json!({
        "Node": "n", "Address": node_address,
        "Service": { "ID": "it", "Service": service, "Address": address },
        "Check": { "CheckID": "up", "Name": "up", "ServiceID": "it", "Status": status },
    })
}

fn register(consul: &Consul, entry: Value) {
    consul.api("PUT", "/v1/catalog/register", entry);
}

#[track_caller]
fn assert_has_address(gateway: &Gateway, name: &str) {
    let reply = gateway.udp().ask(name, RecordType::A);
    assert!(!reply.addresses().is_empty(), "{reply:?}");
}

fn generations(gateway: &Gateway) -> f64 {
    gateway.metric("dnsgate_watch_generations_total", &[])
}

/// Waits until `name` gets a watched answer with just this address, or with none.
#[track_caller]
fn wait_watched(gateway: &Gateway, name: &str, address: Option<&str>) {
    let expected = Vec::from_iter(address.map(|address| address.parse::<IpAddr>().unwrap()));
    wait_until(
        &format!("a watched answer with {address:?} for {name}"),
        || {
            let before = gateway.queries_ended("watched");
            let reply = gateway.udp().ask(name, RecordType::A);
            assert_ne!(reply.rcode(), ResponseCode::ServFail);
            reply.addresses() == expected && gateway.queries_ended("watched") > before
        },
    );
}

/// Waits until `WEB` is answered on the word of a watch of its own.
fn wait_service_watched(gateway: &Gateway) {
    wait_until("the service to be watched", || {
        assert_has_address(gateway, WEB);
        gateway.metric("dnsgate_watch_services", &[]) == 1.0
    });
    wait_watched(gateway, WEB, Some("10.9.0.1"));
}

#[track_caller]
fn wait_cause(gateway: &Gateway, cause: &str) -> Value {
    let watch = || gateway.status()["zones"][0]["watch"].clone();
    wait_for(&format!("the watch's cause to be {cause}"), || {
        Some(watch()).filter(|watch| watch["cause"] == cause)
    })
}

#[test]
fn a_quiet_catalog_is_hardly_asked_and_operators_see_why() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    (1..=3).for_each(|n| consul.register("web", &format!("web-{n}"), &format!("10.9.0.{n}"), &[]));
    prepare_query(&consul, "near", json!({ "Service": "web" }));
    let gateway = gateway_watching(&consul, FOR_EVER);
    let attempts = || gateway.metric("dnsgate_backend_attempts_total", &[]);

    for (qtype, records) in [
        (RecordType::A, 3),
        (RecordType::AAAA, 0),
        (RecordType::SRV, 3),
    ] {
        let replies = wait_for("under 5 of 100 queries to reach Consul", || {
            let before = attempts();
            let replies: Vec<_> = (0..100).map(|_| gateway.udp().ask(WEB, qtype)).collect();
            (attempts() - before < 5.0).then_some(replies)
        });
        for reply in &replies {
            assert_eq!(
                (reply.rcode(), reply.answers.len()),
                (ResponseCode::NoError, records)
            );
            assert!(
                reply.all_sections().all(|record| record.ttl == 0),
                "{reply:?}"
            );
        }
        let firsts = replies
            .iter()
            .filter_map(|reply| Some(reply.answers.first()?.data.to_string()));
        assert_eq!(
            firsts.collect::<BTreeSet<_>>().len(),
            records,
            "{qtype} records take turns at the front"
        );
    }

    let before = gateway.queries_ended("watched");
    (0..5).for_each(|_| assert_has_address(&gateway, "near.query.consul"));
    assert_eq!(
        gateway.queries_ended("watched"),
        before,
        "a prepared query was reused"
    );

    let watch = wait_cause(&gateway, "watching");
    assert!(
        watch["server"] == consul.dns().to_string() && watch["spared"].as_f64() > Some(0.0),
        "{watch}"
    );
    let shows = |arguments: &[&str], words: &str| {
        wait_until(&format!("{words:?} from {arguments:?}"), || {
            run_ok(&mut gateway.command(arguments)).contains(words)
        });
    };
    shows(
        &["status"],
        &format!("watching 1 service on {}", consul.dns()),
    );
    shows(&["status"], "of the last minute's queries spared");
    shows(&["trace", WEB], "is a watched one");
    let _load = Load::start(gateway.udp(), 100, |_| WEB.into());
    shows(&["tail", "-n", "1"], "udp watched");
}

#[test]
fn every_kind_of_change_ends_a_services_answers_and_no_change_of_another_does() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    let gateway = gateway_watching(&consul, FOR_EVER);
    wait_watched(&gateway, WEB, None);
    for (entry, expected) in [
        (instance("web", "10.9.0.1", "", "passing"), Some("10.9.0.1")),
        (instance("web", "10.9.0.1", "", "critical"), None),
        (instance("web", "10.9.0.1", "", "warning"), Some("10.9.0.1")),
        (instance("web", "10.9.0.2", "", "warning"), Some("10.9.0.2")),
        (
            instance("web", "10.9.0.2", "10.9.0.3", "warning"),
            Some("10.9.0.3"),
        ),
        (instance("web", "10.9.0.2", "", "passing"), Some("10.9.0.2")),
    ] {
        let before = generations(&gateway);
        register(&consul, entry.clone());
        wait_watched(&gateway, WEB, expected);
        wait_until(&format!("a wake-up for {entry}"), || {
            generations(&gateway) > before
        });
    }

    // A stall of this machine ends a watch too, hence more than one try.
    wait_until(
        "an answer to outlast the changes of another service",
        || {
            let before = gateway.queries_ended("watched");
            for host in 1..=20 {
                consul.register("other", "other-1", &format!("10.9.1.{host}"), &[]);
                assert_has_address(&gateway, WEB);
            }
            gateway.queries_ended("watched") == before + 20
        },
    );

    consul.deregister("n");
    wait_watched(&gateway, WEB, None);
}

/// The old address may be given for 2 s, and nothing else.
fn wait_moved_within_2_s(gateway: &Gateway) {
    let (changed, moved) = (Instant::now(), ["10.9.0.2".parse::<IpAddr>().unwrap()]);
    wait_until("the new address", || {
        let asked = changed.elapsed();
        let reply = gateway.udp().ask(WEB, RecordType::A);
        let is_new = reply.addresses() == moved;
        assert!(
            is_new || asked < Duration::from_secs(2) && reply.addresses().len() == 1,
            "after {asked:?}: {reply:?}"
        );
        is_new
    });
}

#[test]
fn a_silent_api_ends_reuse_without_waiting_for_a_probe() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    let proxy = ApiProxy::start(consul.ip, consul.http());
    let config = watching(consul.dns(), proxy.addr) + FOR_EVER;
    let gateway = Gateway::start(&(config + "[health]\ninterval = \"60s\"\ntimeout = \"10s\"\n"));
    wait_service_watched(&gateway);

    let silence = proxy.silence();
    register(&consul, instance("web", "10.9.0.2", "", "passing"));
    wait_moved_within_2_s(&gateway);
    let watch = wait_cause(&gateway, "api_unavailable");
    assert!(
        watch["server"].is_null() && watch["remedy"].is_string(),
        "{watch}"
    );
    assert_eq!(gateway.metric("dnsgate_watch_active", &[]), 0.0);

    drop(silence);
    wait_watched(&gateway, WEB, Some("10.9.0.2"));
}

#[test]
fn a_silent_api_ends_an_answer_whatever_its_ttl() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({ "dns_config": { "service_ttl": { "*": "1h" } } }));
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    let proxy = ApiProxy::start(consul.ip, consul.http());
    let gateway =
        Gateway::start(&(watching(consul.dns(), proxy.addr) + "[health]\ninterval = \"60s\"\n"));
    wait_until("the service to be watched", || {
        assert_has_address(&gateway, WEB);
        gateway.metric("dnsgate_watch_services", &[]) == 1.0
    });
    assert_has_address(&gateway, WEB);

    let _silence = proxy.silence();
    register(&consul, instance("web", "10.9.0.2", "", "passing"));
    wait_moved_within_2_s(&gateway);
}

#[test]
fn a_change_shows_although_no_blocking_query_ever_returns() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    let proxy = ApiProxy::start(consul.ip, consul.http());
    proxy.script(|path| path.contains("index=").then(String::new));
    let gateway = Gateway::start(&(watching(consul.dns(), proxy.addr) + FOR_EVER));
    wait_service_watched(&gateway);
    wait_until("a blocking query", || {
        !proxy
            .requests_with("near=_agent&filter=Node.Node%3D%3D%22%22&index=")
            .is_empty()
    });
    register(&consul, instance("web", "10.9.0.2", "", "passing"));
    wait_moved_within_2_s(&gateway);
}

#[test]
fn an_instance_that_takes_another_name_wakes_no_watch_and_shows_by_age() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    let gateway = gateway_watching(&consul, "watch_max_age = \"1s\"\n");
    wait_service_watched(&gateway);
    register(&consul, instance("renamed", "10.9.0.1", "", "passing"));
    wait_until("the denial", || {
        gateway.udp().ask(WEB, RecordType::A).rcode() == ResponseCode::NXDomain
    });
}

#[test]
fn a_token_that_sees_nothing_misses_no_change_and_an_acl_change_shows_by_age() {
    if !require(&["consul"]) {
        return;
    }
    let tokens = json!({ "master": MASTER_TOKEN, "agent": MASTER_TOKEN });
    let consul = Consul::dev(
        json!({ "acl": { "enabled": true, "default_policy": "allow", "tokens": tokens } }),
    );
    let as_master =
        |path: &str, body| consul.api("PUT", &format!("/v1/acl/{path}?token={MASTER_TOKEN}"), body);
    let deny = |name: &str, resources: &[&str]| {
        let rules: String = resources
            .iter()
            .map(|resource| format!("{resource} {{ policy = \"deny\" }}\n"))
            .collect();
        as_master("policy", json!({ "Name": name, "Rules": rules }));
        json!({ "Policies": [{ "Name": name }] })
    };
    let token = as_master(
        "token",
        deny(
            "narrow",
            &["service \"web\"", "node \"n\"", "agent_prefix \"\""],
        ),
    );
    let config = watching(consul.dns(), consul.http());
    let gateway = Gateway::new(&(config.clone() + FOR_EVER));
    let gateway = gateway
        .env("CONSUL_HTTP_TOKEN", token["SecretID"].as_str().unwrap())
        .spawned();
    gateway.wait_ready();

    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    wait_watched(&gateway, WEB, Some("10.9.0.1"));
    wait_service_watched(&gateway);
    register(&consul, instance("web", "10.9.0.1", "", "critical"));
    wait_watched(&gateway, WEB, None);
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    wait_watched(&gateway, WEB, Some("10.9.0.1"));

    wait_service_watched(&gateway);
    gateway.write_config(&(config + "watch_max_age = \"2s\"\n"));
    run_ok(&mut gateway.command(&["reload"]));
    as_master(
        "token/00000000-0000-0000-0000-000000000002",
        deny("no-web", &["service \"web\""]),
    );
    wait_until("the denial", || {
        gateway.udp().ask(WEB, RecordType::A).rcode() == ResponseCode::NXDomain
    });
    wait_cause(&gateway, "unexplained_change");
}

#[test]
fn a_watched_server_that_keeps_denying_what_another_has_is_blamed() {
    if !require(&["consul"]) {
        return;
    }
    // It stands for a follower that never hears of the removal.
    let (consul, follower) = (Consul::dev(json!({})), Backend::start());
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    let gateway = Gateway::start(&watching_one_of(&consul, &follower));
    gateway.wait_all_good();
    wait_watched(&gateway, WEB, Some("10.9.0.1"));

    wait_service_watched(&gateway);
    consul.deregister("n");
    wait_until("the blame", || {
        assert_has_address(&gateway, WEB);
        gateway.metric(
            "dnsgate_backend_blames_total",
            &[("backend", &consul.dns().to_string())],
        ) > 0.0
    });
}

#[test]
fn a_record_limit_keeps_its_spread_and_status_says_why() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({ "dns_config": { "a_record_limit": 1 } }));
    (1..=6).for_each(|n| consul.register("web", &format!("web-{n}"), &format!("10.9.0.{n}"), &[]));
    consul.register("single", "single-1", "10.9.1.1", &[]);
    let gateway = gateway_watching(&consul, "");
    wait_watched(&gateway, "single.service.consul", Some("10.9.1.1"));
    assert_eq!(gateway.udp().ask(WEB, RecordType::SRV).answers.len(), 6);
    wait_until("status to name the limit", || {
        assert_has_address(&gateway, WEB);
        gateway.status()["zones"][0]["watch"]["cause"] == "a_record_limit"
    });
    let ask = |_| gateway.udp().ask(WEB, RecordType::A).addresses();
    let addresses: Vec<_> = (0..300).flat_map(ask).collect();
    let repeats = addresses
        .windows(2)
        .filter(|pair| pair[0] == pair[1])
        .count();
    assert!(
        BTreeSet::from_iter(&addresses).len() == 6 && repeats < 100,
        "{addresses:?}"
    );
}

#[test]
fn a_service_that_outgrows_a_record_limit_is_not_pinned_to_one_address() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({ "dns_config": { "a_record_limit": 1 } }));
    consul.register("web", "web-1", "10.9.0.1", &[]);
    let gateway = gateway_watching(&consul, FOR_EVER);
    wait_service_watched(&gateway);
    (2..=60).for_each(|n| consul.register("web", &format!("web-{n}"), &format!("10.9.0.{n}"), &[]));
    let mut seen = BTreeSet::new();
    wait_until("most addresses to be given", || {
        seen.extend((0..20).flat_map(|_| gateway.udp().ask(WEB, RecordType::A).addresses()));
        seen.len() > 50
    });
}

#[test]
fn the_services_are_dealt_over_all_the_servers() {
    if !require(&["consul"]) {
        return;
    }
    let servers = Consul::cluster(3, json!({}));
    let names: Vec<_> = (0..60).map(|n| format!("web-{n}")).collect();
    names
        .iter()
        .for_each(|name| servers[0].register(name, "n", "10.9.0.1", &[]));
    let api = format!(
        "[zones.consul]\nhttp = \"http://{}\"\nwatch = true\n",
        servers[0].http()
    );
    let gateway = Gateway::start(&(zone("consul", &[servers[0].dns()]) + &api));
    wait_until("each server to watch some of them", || {
        for name in &names {
            gateway
                .udp()
                .ask(&format!("{name}.service.consul"), RecordType::A);
        }
        let watch = gateway.status()["zones"][0]["watch"].clone();
        let counts = watch["servers"].as_array().into_iter().flatten();
        let counts: Vec<_> = counts.filter_map(|it| it["services"].as_u64()).collect();
        counts.len() == 3 && counts.iter().sum::<u64>() == 60 && !counts.contains(&0)
    });
}

#[test]
fn https_carries_more_watches_than_consul_allows_connections() {
    if !require(&["consul"]) {
        return;
    }
    const SERVICES: usize = 300;
    let folder = tempfile::tempdir().unwrap();
    let ca = ConsulCa::create(folder.path(), "consul", &[]);
    let certificate = ca.server(&[]);
    let consul = Consul::dev(json!({
        "ports": { "https": 18_501 },
        "cert_file": certificate.cert_file,
        "key_file": certificate.key_file,
    }));
    let api = format!(
        "[zones.consul]\nhttp = \"https://{}:18501\"\nca_file = {:?}\ntls_server_name = \"server.dc1.consul\"\nwatch = true\n",
        consul.ip,
        ca.ca_file()
    );
    let gateway = Gateway::start(&(zone("consul", &[consul.dns()]) + &api + FOR_EVER));
    for number in 0..SERVICES {
        consul.register(&format!("web-{number}"), "n", "10.9.0.1", &[]);
        assert_has_address(&gateway, &format!("web-{number}.service.consul"));
    }
    wait_until("every service to be watched", || {
        gateway.metric("dnsgate_watch_services", &[]) == SERVICES as f64
    });
    consul.register("web-0", "n", "10.9.0.2", &[]);
    wait_until("every stored answer to follow its node", || {
        let stored = run_ok(&mut gateway.command(&["cache", "list"]));
        stored.matches("10.9.0.2").count() == SERVICES
    });
}

#[test]
fn a_restored_snapshot_is_a_new_answer() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::new(json!({ "bootstrap": true })).spawned();
    consul.wait_ready();
    let snapshot = |action| {
        let mut tool = command(&[], "consul");
        tool.args([
            "snapshot",
            action,
            "-http-addr",
            &consul.http().to_string(),
            "saved.snap",
        ]);
        run_ok(tool.current_dir(consul.dir()));
    };
    register(&consul, instance("web", "10.9.0.2", "", "passing"));
    snapshot("save");
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    let gateway = gateway_watching(&consul, FOR_EVER);
    wait_service_watched(&gateway);
    snapshot("restore");
    wait_watched(&gateway, WEB, Some("10.9.0.2"));
}

#[test]
fn a_drained_server_is_not_watched() {
    if !require(&["consul"]) {
        return;
    }
    let (consul, spare) = (Consul::dev(json!({})), Backend::start());
    register(&consul, instance("web", "10.9.0.1", "", "passing"));
    let gateway = Gateway::start(&watching_one_of(&consul, &spare));
    gateway.wait_all_good();
    wait_watched(&gateway, WEB, Some("10.9.0.1"));

    run_ok(&mut gateway.command(&["backend", "drain", &consul.dns().to_string()]));
    assert!(wait_cause(&gateway, "api_unavailable")["server"].is_null());
    gateway.udp().assert_resolves(WEB);
    run_ok(&mut gateway.command(&["backend", "resume", &consul.dns().to_string()]));
    wait_watched(&gateway, WEB, Some("10.9.0.1"));
}

#[test]
fn status_says_why_nothing_is_watched_and_a_reload_turns_the_watch_on_and_off() {
    if !require(&["consul"]) {
        return;
    }
    let server = Consul::dev(json!({}));
    server.register("web", "web-1", "10.9.0.1", &[]);
    let client =
        Consul::new(json!({ "server": false, "retry_join": [server.join_address()] })).spawned();
    let caching = Consul::dev(json!({ "dns_config": { "use_cache": true } }));
    let gateway = Gateway::start(&zone("consul", &[server.dns()]));
    let reload = |config: String| {
        gateway.write_config(&config);
        run_ok(&mut gateway.command(&["reload"]));
    };
    for (agent, cause) in [(&client, "no_server"), (&caching, "agent_cache")] {
        reload(watching(agent.dns(), agent.http()));
        let watch = wait_cause(&gateway, cause);
        assert!(
            run_ok(&mut gateway.command(&["status"])).contains(watch["remedy"].as_str().unwrap())
        );
    }

    reload(watching(server.dns(), server.http()) + FOR_EVER);
    wait_watched(&gateway, WEB, Some("10.9.0.1"));
    reload(zone("consul", &[server.dns()]));
    wait_until("the watch to end", || {
        gateway.status()["zones"][0]["watch"].is_null()
    });
    let before = gateway.queries_ended("watched");
    (0..5).for_each(|_| assert_has_address(&gateway, WEB));
    assert_eq!(gateway.queries_ended("watched"), before);
}
