//! Where a cloud resolver needs more than Consul gives.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hickory_proto::rr::rdata::opt::{ClientSubnet, EdnsCode, EdnsOption};
use hickory_proto::rr::rdata::{CNAME, PTR};
use serde_json::json;

use crate::support::*;
use crate::{gateway_and_consul, prepare_query};

#[test]
fn structural_names_exist() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul("");
    let of_one_datacenter = Gateway::start(&zone("dc1.consul", &[consul.dns()]));
    let in_dc1 = [
        "dc1.consul",
        "service.dc1.consul",
        "node.dc1.consul",
        "Query.DC1.consul",
        "_tcp.service.dc1.consul",
    ];
    let in_any = [
        "consul",
        "service.consul",
        "node.consul",
        "query.consul",
        "addr.consul",
        "_tcp.service.consul",
    ];

    for (gateway, names) in [
        (&gateway, &in_any[..]),
        (&gateway, &in_dc1),
        (&of_one_datacenter, &in_dc1),
    ] {
        for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
            for qname in names {
                let reply = client.ask(qname, RecordType::A);
                assert_eq!(
                    (reply.rcode(), reply.answers.len()),
                    (ResponseCode::NoError, 0),
                    "{reply:?}"
                );
                assert!(
                    matches!(
                        reply.authorities[..],
                        [Record {
                            data: RData::SOA(_),
                            ..
                        }]
                    ),
                    "{reply:?}"
                );
            }
            for absent in [
                "nothing.service.dc1.consul",
                "service.service.dc1.consul",
                "nobody.node.dc1.consul",
            ] {
                assert_eq!(
                    client.ask(absent, RecordType::A).rcode(),
                    ResponseCode::NXDomain,
                    "{absent}"
                );
            }
        }
    }
}

#[test]
fn a_label_that_is_no_datacenter_does_not_exist() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul("");
    consul.register("web", "web-1", "10.1.0.1", &[]);
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        for absent in [
            "web.consul",
            "service.web.consul",
            "_web._tcp.consul",
            "web.dc1.consul",
            "web.dc.consul",
        ] {
            assert_eq!(
                client.ask(absent, RecordType::A).rcode(),
                ResponseCode::NXDomain,
                "{absent}"
            );
        }
    }
    assert_eq!(gateway.blames(), 0);
}

#[test]
fn a_label_is_checked_once_and_a_check_that_hangs_leaves_consuls_answer() {
    let (gateway, [backend]) = Gateway::with_backends("[server]\nworkers = 1");
    let checks = Arc::new(AtomicUsize::new(0));
    let counted = checks.clone();
    backend.script_all(move |request| match request.name.as_str() {
        "consul.service.consul" => request.healthy().into(),
        "consul.service.far.consul" => Response::silence(),
        "consul.service.east.consul" | "consul.service.web.consul" => {
            counted.fetch_add(1, Ordering::Relaxed);
            let is_real = request.name.contains("east");
            if is_real {
                request.healthy()
            } else {
                request.negative(ResponseCode::NXDomain, 0)
            }
            .into()
        }
        _ => request.negative(ResponseCode::NXDomain, 0).into(),
    });
    for qtype in [RecordType::A, RecordType::AAAA, RecordType::NS] {
        assert_eq!(
            gateway.udp().ask("east.consul", qtype).rcode(),
            ResponseCode::NoError
        );
        assert_eq!(
            gateway.udp().ask("web.consul", qtype).rcode(),
            ResponseCode::NXDomain
        );
    }
    assert_eq!(checks.load(Ordering::Relaxed), 2);
    assert_eq!(
        gateway.udp().ask("far.consul", RecordType::A).rcode(),
        ResponseCode::NXDomain
    );
}

fn cname(owner: &str, target: &str) -> Record {
    record(owner, 0, RData::CNAME(CNAME(name(target))))
}

/// Consul with the service `db` at the host name `target`, beside a scripted zone `corp.test`.
fn service_by_host_name(target: &str) -> (Gateway, Consul, Backend) {
    let corp = Backend::start();
    let (gateway, consul) = gateway_and_consul(
        &(zone("corp.test", &[corp.addr]) + "kind = 'dns'\nprobe = 'probe.corp.test'"),
    );
    consul.register("db", "db-1", target, &[]);
    (gateway, consul, corp)
}

#[test]
fn a_cname_into_another_zone_is_completed() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul, corp) = service_by_host_name("alias.corp.test");
    corp.script(|request| match request.name.as_str() {
        "alias.corp.test" => request.answer([cname("alias.corp.test", "db-2.node.consul")]),
        _ => request.healthy(),
    });
    let address = "10.3.0.2".parse().unwrap();
    consul.register("other", "db-2", "10.3.0.2", &[]);
    let chain = [
        cname("db.service.consul", "alias.corp.test"),
        cname("alias.corp.test", "db-2.node.consul"),
        a_record("db-2.node.consul", 0, address),
    ];
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        let reply = client.ask("db.service.consul", RecordType::A);
        assert_eq!(
            (reply.rcode(), &reply.answers[..]),
            (ResponseCode::NoError, &chain[..]),
            "{reply:?}"
        );
    }
}

#[test]
fn a_cname_whose_target_is_in_no_zone_is_left_alone() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, _consul, corp) = service_by_host_name("db.elsewhere.test");
    let reply = gateway.udp().ask("db.service.consul", RecordType::A);
    assert_eq!(
        reply.answers,
        [cname("db.service.consul", "db.elsewhere.test")]
    );
    assert_eq!((reply.rcode(), corp.queries()), (ResponseCode::NoError, 0));
}

#[test]
fn a_cname_loop_across_zones_ends() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, _consul, corp) = service_by_host_name("alias.corp.test");
    corp.script(|request| request.answer([cname(&request.name, "db.service.consul")]));
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        let reply = client.ask("db.service.consul", RecordType::A);
        assert!(
            reply.addresses().is_empty() && reply.answers.len() <= 16,
            "{reply:?}"
        );
    }
    assert!(
        (1..=32).contains(&corp.queries()),
        "{} queries for the alias",
        corp.queries()
    );
}

#[test]
fn reverse_zones_work() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    consul.register("web", "web-1", "10.1.0.7", &[]);
    consul.register("web", "web-6", "fd00::7", &[]);
    let zones =
        ["consul", "10.in-addr.arpa", "d.f.ip6.arpa"].map(|name| zone(name, &[consul.dns()]));
    let gateway = Gateway::start(&zones.concat());
    gateway.wait_all_good();

    let reverse = |address: &str| {
        hickory_proto::rr::Name::from(address.parse::<IpAddr>().unwrap()).to_ascii()
    };
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        // Consul 1.7 says SERVFAIL for an address it does not know, and that is not its fault.
        for _ in 0..20 {
            assert!(
                client
                    .ask(&reverse("10.9.9.9"), RecordType::PTR)
                    .answers
                    .is_empty()
            );
        }
        for (address, node) in [
            ("10.1.0.7", "web-1.node.dc1.consul"),
            ("fd00::7", "web-6.node.dc1.consul"),
        ] {
            let reply = client.ask(&reverse(address), RecordType::PTR);
            assert_eq!(
                reply.answers,
                [record(&reverse(address), 0, RData::PTR(PTR(name(node))))]
            );
        }
    }
    assert_eq!(gateway.blames(), 0);
}

#[test]
fn nearest_means_nearest_to_the_client() {
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    let config = zone("consul", &[consul.dns()]) + "client_subnet = true\nmin_ttl = '60s'";
    let gateway = Gateway::start(&config);

    // Two sites a second apart, each with a client's node and an instance.
    let sites = [
        ("east", Loopback::reserve(), "10.4.0.1", 0.0),
        ("west", Loopback::reserve(), "10.4.0.2", 1.0),
    ];
    for (site, client, instance, position) in &sites {
        consul.register("web", &format!("web-{site}"), instance, &[]);
        consul.register("app", &format!("app-{site}"), &client.ip.to_string(), &[]);
        for node in [format!("web-{site}"), format!("app-{site}")] {
            let vector = [*position; 8];
            let coordinate =
                json!({ "Vec": vector, "Error": 0.1, "Adjustment": 0, "Height": 0.001 });
            consul.api(
                "PUT",
                "/v1/coordinate/update",
                json!({ "Node": node, "Coord": coordinate }),
            );
        }
    }
    prepare_query(&consul, "near", json!({ "Service": "web", "Near": "_ip" }));
    wait_until("Consul to store the coordinates", || {
        let stored = consul
            .request("GET", "/v1/coordinate/nodes", "")
            .unwrap()
            .body;
        ["web-east", "app-east", "web-west", "app-west"]
            .iter()
            .all(|node| stored.contains(node))
    });

    for transport in TRANSPORTS.repeat(5) {
        for (site, client, instance, _) in &sites {
            let reply = gateway
                .client(transport)
                .source(client.ip)
                .ask("near.query.consul", RecordType::A);
            assert_eq!(
                reply.addresses()[0].to_string(),
                *instance,
                "from the {site}: {reply:?}"
            );
            assert_eq!(
                subnet(&reply),
                None,
                "the client sent no subnet, so it gets none back"
            );
        }
    }
}

fn subnet(message: &Message) -> Option<ClientSubnet> {
    match message.edns.as_ref()?.option(EdnsCode::Subnet)? {
        EdnsOption::Subnet(subnet) => Some(*subnet),
        _ => None,
    }
}

#[test]
fn the_client_subnet_is_added_only_to_prepared_queries_and_only_on_request() {
    let client = Loopback::reserve();
    for (setting, qname, added) in [
        ("client_subnet = true", "near.query.consul", true),
        ("client_subnet = true", "near.query.dc1.consul", true),
        ("client_subnet = true", "web.service.consul", false),
        ("", "near.query.consul", false),
    ] {
        let (gateway, [backend]) = Gateway::with_backends(setting);
        gateway.udp().source(client.ip).assert_resolves(qname);
        let sent = subnet(&backend.requests()[0].message).map(|subnet| subnet.addr());
        assert_eq!(sent, added.then_some(client.ip), "{qname} with {setting:?}");
    }
}
