//! A backend's answer arrives as it was given.

use hickory_proto::rr::rdata::opt::EdnsOption;
use hickory_proto::rr::rdata::{CNAME, NULL, SRV, TXT};

use crate::support::*;

/// Unlike `Record`'s own equality, this includes the TTL.
fn sections(message: &Message) -> [Vec<String>; 3] {
    [&message.answers, &message.authorities, &message.additionals]
        .map(|records| records.iter().map(Record::to_string).collect())
}

fn assert_unchanged(qtype: RecordType, answer: fn(&Request) -> Message) {
    on_each_transport(|transport| {
        let (gateway, [backend]) = Gateway::with_backends("");
        backend.script(answer);
        let reply = gateway.client(transport).ask("web.service.consul", qtype);
        let given = answer(&backend.requests()[0]);
        assert_eq!(reply.rcode(), given.response_code);
        assert_eq!(sections(&reply), sections(&given));
        assert_eq!(
            (
                reply.authoritative,
                reply.recursion_desired,
                reply.truncation
            ),
            (true, true, false)
        );
    });
}

#[test]
fn nxdomain_with_soa() {
    assert_unchanged(RecordType::A, |request| {
        request.negative(ResponseCode::NXDomain, 30)
    });
}

#[test]
fn nodata_with_soa() {
    assert_unchanged(RecordType::AAAA, |request| {
        request.negative(ResponseCode::NoError, 30)
    });
}

#[test]
fn nodata_without_soa() {
    assert_unchanged(RecordType::AAAA, |request| {
        request.reply(ResponseCode::NoError)
    });
}

#[test]
fn srv_with_additionals() {
    assert_unchanged(RecordType::SRV, |request| {
        let mut reply = request.reply(ResponseCode::NoError);
        for node in ["b.node.dc1.consul", "a.node.dc1.consul"] {
            reply.add_answer(record(
                &request.name,
                30,
                RData::SRV(SRV::new(1, 1, 8080, name(node))),
            ));
            reply.add_additional(a_record(node, 20, address_of(node)));
            reply.add_additional(record(
                node,
                10,
                RData::TXT(TXT::try_new([*b"rack=7"].into_iter()).unwrap()),
            ));
        }
        reply
    });
}

#[test]
fn a_lone_cname() {
    assert_unchanged(RecordType::A, |request| {
        request.answer([record(
            &request.name,
            30,
            RData::CNAME(CNAME(name("db.example.test"))),
        )])
    });
}

#[test]
fn an_unknown_type() {
    assert_unchanged(OPAQUE, |request| {
        // The data looks like a compression pointer, and must not be read as one.
        let rdata = NULL::with(vec![0xc0, 0x0c, 0xff, 0x00]);
        request.answer([record(
            &request.name,
            30,
            RData::Unknown {
                code: request.qtype,
                rdata,
            },
        )])
    });
}

#[test]
fn names_below_an_nxdomain_still_resolve() {
    let (gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| match request.name.as_str() {
        "service.consul" | "web.service.consul" => request.negative(ResponseCode::NXDomain, 300),
        _ => request.healthy(),
    });
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        assert!(
            client
                .ask("service.consul", RecordType::A)
                .answers
                .is_empty()
        );
        assert_eq!(
            client.ask("web.service.consul", RecordType::A).rcode(),
            ResponseCode::NXDomain
        );
        client.assert_resolves("db.service.consul");
        client.assert_resolves("v1.web.service.consul");
    }
}

#[test]
fn each_client_gets_its_own_letter_case_and_flags_from_a_stored_answer() {
    let (gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| request.addresses(300, [address_of(&request.name)]));
    gateway.udp().assert_resolves("web.service.consul");
    let fetches = backend.queries();
    for client in TRANSPORTS.map(|transport| gateway.client(transport)) {
        for qname in ["WEB.SERVICE.CONSUL", "wEb.SeRvIcE.cOnSuL"] {
            client.assert_resolves(qname);
        }
    }
    assert_eq!(backend.queries(), fetches);

    let mut iterative = query("web.service.consul", RecordType::A);
    iterative.metadata.recursion_desired = false;
    assert!(!gateway.udp().send(&iterative).recursion_desired);
}

#[test]
fn the_longest_suffix_chooses_the_zone() {
    let backends @ [all, dc2, rest] = &Backend::several();
    let gateway = Gateway::start(&format!(
        "{}kind = 'dns'\nprobe = 'probe.test'\n{}{}",
        zone(".", &[rest.addr]),
        zone("consul", &[all.addr]),
        zone("dc2.consul", &[dc2.addr]),
    ));
    gateway.wait_all_good();
    for (qname, owner) in [
        ("web.service.consul", all),
        ("web.service.dc1.consul", all),
        ("web.service.xdc2.consul", all),
        ("web.service.dc2.consul", dc2),
        ("db.service.DC2.Consul", dc2),
        ("example.test", rest),
    ] {
        gateway.udp().assert_resolves(qname);
        gateway.tcp().assert_resolves(qname);
        for backend in backends {
            let asked = backend
                .requests()
                .iter()
                .any(|request| request.name == qname.to_lowercase());
            assert_eq!(
                asked,
                backend.addr == owner.addr,
                "{qname} at {}",
                backend.addr
            );
        }
    }
}

#[test]
fn dig_accepts_the_answers() {
    if !require(&["dig"]) {
        return;
    }
    let (gateway, _backends) = Gateway::with_backends::<1>("");
    for option in [
        "+notcp",
        "+tcp",
        "+noedns",
        "+dnssec",
        "+nsid",
        "+padding=128",
        "+ednsopt=65001:00",
    ] {
        let printed = dig(&[], gateway.addr, &["+short", option, "web.service.consul"]);
        assert_eq!(
            printed.trim(),
            address_of("web.service.consul").to_string(),
            "{option}"
        );
    }
}

#[test]
fn one_client_never_sees_the_cookie_of_another() {
    let (gateway, [backend]) = Gateway::with_backends("");
    backend.script(|request| {
        let mut reply = request.addresses(300, [address_of(&request.name)]);
        reply.edns = request.message.edns.clone();
        reply
    });
    let mut with_cookie = query("web.service.consul", RecordType::A);
    with_cookie
        .edns
        .as_mut()
        .unwrap()
        .options_mut()
        .insert(EdnsOption::Unknown(10, b"a secret".to_vec()));
    assert_eq!(gateway.udp().send(&with_cookie).answers.len(), 1);
    for transport in TRANSPORTS {
        let reply = gateway
            .client(transport)
            .ask("web.service.consul", RecordType::A);
        assert_eq!(reply.edns.as_ref().unwrap().options().options, []);
    }
}
