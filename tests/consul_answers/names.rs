//! Aliases, fixed records, access by zone and fallbacks, before a real agent.

use hickory_proto::rr::rdata::{CNAME, PTR, TXT};
use serde_json::json;

use crate::gateway_and_consul;
use crate::support::*;

const ALIAS: &str = "aliases = ['sd.example.com']\n";

/// Every record as text, in order of text.
fn records(reply: &Reply) -> [Vec<String>; 3] {
    [&reply.answers, &reply.authorities, &reply.additionals].map(|section| {
        // An SOA's serial is the time.
        let text = |record: &Record| match &record.data {
            RData::SOA(soa) => format!("{} SOA {} {}", record.name, soa.mname, soa.rname),
            _ => record.to_string(),
        };
        let mut texts: Vec<_> = section.iter().map(text).collect();
        texts.sort();
        texts
    })
}

fn traced(gateway: &Gateway, arguments: &[&str]) -> String {
    let finished = gateway.cli(&[&["trace"], arguments].concat());
    assert!(finished.status.success(), "{}", finished.stderr);
    finished.stdout
}

fn fixed(name: &str, rtype: &str, values: &str) -> String {
    format!("[[records]]\nname = '{name}'\ntype = '{rtype}'\nvalues = [{values}]\n")
}

#[test]
fn an_alias_answers_as_its_zone_does_with_every_name_translated() {
    if !require(&["consul"]) {
        return;
    }
    let (gateway, consul) = gateway_and_consul(ALIAS);
    consul.register("web", "web-1", "10.3.0.1", &["v1"]);
    consul.register("web", "web-2", "10.3.0.2", &[]);
    consul.register("db", "db-1", "web-2.node.consul", &[]);
    (0..300).for_each(|index| {
        consul.register(
            "many",
            &format!("n{index}"),
            &format!("10.4.{}.{}", index / 200, index % 200),
            &[],
        )
    });
    let questions = [
        ("web.service", RecordType::A),
        ("v1.web.service.dc1", RecordType::SRV),
        ("db.service", RecordType::A),
        ("web.service", RecordType::AAAA),
        ("nothing.service", RecordType::A),
        ("service", RecordType::A),
        ("many.service", RecordType::SRV),
    ];
    for (label, qtype) in questions {
        let [own, aliased] = ["consul", "sd.example.com"]
            .map(|suffix| gateway.tcp().ask(&format!("{label}.{suffix}"), qtype));
        let expected = records(&own).map(|section| {
            section
                .iter()
                .map(|record| record.replace("consul.", "sd.example.com."))
                .collect::<Vec<_>>()
        });
        assert_eq!(
            (aliased.rcode(), aliased.truncation),
            (own.rcode(), false),
            "{label} {qtype}"
        );
        assert_eq!(records(&aliased), expected, "{label} {qtype}");
    }

    let reply = gateway
        .udp()
        .ask("V1.Web.SERVICE.sd.Example.com", RecordType::SRV);
    assert!(
        reply.answers[0]
            .name
            .eq_case(&name("V1.Web.SERVICE.sd.Example.com")),
        "{reply:?}"
    );
    let RData::SRV(srv) = &reply.answers[0].data else {
        panic!("{reply:?}")
    };
    assert_eq!(
        gateway
            .udp()
            .ask(&srv.target.to_ascii(), RecordType::A)
            .addresses()[0]
            .to_string(),
        "10.3.0.1"
    );

    let text = traced(&gateway, &["web.service.sd.example.com"]);
    assert!(
        text.contains("stands for web.service.consul") && !text.contains("warning"),
        "{text}"
    );
}

#[test]
fn a_name_that_an_alias_makes_too_long_gets_an_error() {
    if !require(&["consul"]) {
        return;
    }
    let long = vec!["a".repeat(58); 4].join(".");
    let (gateway, consul) = gateway_and_consul(&format!("aliases = ['c', '{long}']"));
    consul.register("web", "a-node-with-a-long-name", "10.3.0.1", &[]);
    assert_eq!(
        gateway
            .udp()
            .ask(&format!("web.service.{long}"), RecordType::A)
            .addresses()
            .len(),
        1
    );
    for (qname, qtype) in [
        (format!("web.service.{long}"), RecordType::SRV),
        (format!("{long}.abcd.service.c"), RecordType::A),
    ] {
        assert_eq!(
            gateway.udp().ask(&qname, qtype).rcode(),
            ResponseCode::YXDomain,
            "{qname}"
        );
    }
    assert_eq!(gateway.queries_ended("name_too_long"), 2);
}

#[test]
fn fixed_records_are_answered_inside_and_outside_the_zones() {
    if !require(&["consul"]) {
        return;
    }
    let settings = [
        ALIAS.to_owned(),
        fixed("db.service.consul", "A", "'192.0.2.8', '192.0.2.9'"),
        fixed("db.service.consul", "SRV", "'1 1 5432 db.service.consul'"),
        fixed("db.service.consul", "TXT", "'owner=storage; tier=1'"),
        fixed("www.example.org", "CNAME", "'shop.example.org'"),
        fixed("shop.example.org", "CNAME", "'web.service.sd.example.com'"),
        fixed("8.2.0.192.in-addr.arpa", "PTR", "'db.service.consul'"),
    ];
    let (gateway, consul) = gateway_and_consul(&settings.concat());
    consul.register("web", "web-1", "10.3.0.1", &[]);
    consul.register("db", "db-1", "2001:db8::1", &[]);
    consul.register("legacy", "legacy-1", "www.example.org", &[]);
    let answers = |qname: &str, qtype| {
        let reply = gateway.udp().ask(qname, qtype);
        assert_eq!(reply.rcode(), ResponseCode::NoError, "{reply:?}");
        reply
            .answers
            .iter()
            .map(|record| record.data.to_string())
            .collect::<Vec<_>>()
            .join(", ")
    };
    let orders = [(); 2].map(|()| {
        gateway
            .udp()
            .ask("DB.service.consul", RecordType::A)
            .addresses()
    });
    assert!(
        orders[0].len() == 2 && orders[0].iter().eq(orders[1].iter().rev()),
        "{orders:?}"
    );
    assert_eq!(answers("db.service.consul", RecordType::AAAA), "");
    assert_eq!(
        answers("db.service.consul", RecordType::TXT),
        "owner=storage; tier=1"
    );
    assert_eq!(
        answers("db.service.sd.example.com", RecordType::SRV),
        "1 1 5432 db.service.sd.example.com."
    );
    assert_eq!(
        answers("8.2.0.192.in-addr.arpa", RecordType::PTR),
        "db.service.consul."
    );
    assert_eq!(
        answers("www.example.org", RecordType::CNAME),
        "shop.example.org."
    );
    let chain = "shop.example.org., web.service.sd.example.com., 10.3.0.1";
    assert_eq!(answers("www.example.org", RecordType::A), chain);
    assert_eq!(
        answers("legacy.service.consul", RecordType::A),
        format!("www.example.org., {chain}")
    );
    assert_eq!(
        gateway
            .udp()
            .ask("other.example.org", RecordType::A)
            .rcode(),
        ResponseCode::Refused
    );

    for qname in ["db.service.consul", "www.example.org"] {
        let text = traced(&gateway, &[qname]);
        assert!(
            text.contains("[[records]]") && !text.contains("problem") && !text.contains("warning"),
            "{text}"
        );
    }

    gateway.write_config(&zone("consul", &[consul.dns()]));
    assert!(gateway.cli(&["reload"]).status.success());
    assert_eq!(
        answers("db.service.consul", RecordType::AAAA),
        "2001:db8::1"
    );
}

#[test]
fn reverse_names_fall_back_and_a_zone_stays_closed_to_other_clients() {
    if !require(&["consul"]) {
        return;
    }
    let (consul, resolver, insider) = (
        Consul::dev(json!({})),
        Backend::start(),
        Loopback::reserve(),
    );
    let gateway = Gateway::start(&format!(
        "{}{}fallback = '.'\n{}kind = 'dns'\nprobe = 'probe.test'\nallow = ['{}/32']",
        zone("consul", &[consul.dns()]),
        zone("10.in-addr.arpa", &[consul.dns()]),
        zone(".", &[resolver.addr]),
        insider.ip
    ));
    gateway.wait_all_good();
    consul.register("web", "web-1", "10.3.0.1", &[]);
    consul.register("db", "db-1", "db.corp.test", &[]);
    resolver.script(|request| match request.name.as_str() {
        "9.0.3.10.in-addr.arpa" => request.answer([record(
            &request.name,
            300,
            RData::PTR(PTR(name("printer.corp.test"))),
        )]),
        reverse if reverse.ends_with(".arpa") => request.negative(ResponseCode::NXDomain, 300),
        _ => request.addresses(300, [address_of(&request.name)]),
    });
    let (inside, outside) = (gateway.udp().source(insider.ip), gateway.udp());
    let target = |client: Client, qname: &str| {
        let reply = client.ask(qname, RecordType::PTR);
        reply
            .answers
            .first()
            .map(|record| record.data.to_string())
            .ok_or(reply.rcode())
    };

    // Twice, so that the second round meets stored answers.
    for _ in 0..2 {
        assert_eq!(
            target(inside, "1.0.3.10.in-addr.arpa").unwrap(),
            "web-1.node.dc1.consul."
        );
        assert_eq!(
            target(inside, "9.0.3.10.in-addr.arpa").unwrap(),
            "printer.corp.test."
        );
        assert_eq!(
            target(inside, "8.0.3.10.in-addr.arpa"),
            Err(ResponseCode::NXDomain)
        );
        assert_eq!(
            inside.ask("db.service.consul", RecordType::A).addresses(),
            [address_of("db.corp.test")]
        );

        assert_eq!(
            target(outside, "1.0.3.10.in-addr.arpa").unwrap(),
            "web-1.node.dc1.consul."
        );
        assert!(target(outside, "9.0.3.10.in-addr.arpa").is_err());
        assert_eq!(
            outside.ask("db.corp.test", RecordType::A).rcode(),
            ResponseCode::Refused
        );
        let cname = record(
            "db.service.consul",
            0,
            RData::CNAME(CNAME(name("db.corp.test"))),
        );
        assert_eq!(
            outside.ask("db.service.consul", RecordType::A).answers,
            [cname]
        );
    }

    let text = traced(&gateway, &["10.3.0.9", "--client", &insider.ip.to_string()]);
    assert!(
        text.contains("fallback")
            && text.contains("printer.corp.test")
            && !text.contains("problem"),
        "{text}"
    );
    let text = traced(&gateway, &["db.corp.test", "--client", "127.0.0.1"]);
    assert!(text.contains("outside the allow list of zone ."), "{text}");
}

/// The rcode, and then the data of each answer.
fn summary(client: Client, qname: &str, qtype: RecordType) -> String {
    let reply = client.ask(qname, qtype);
    let data = reply
        .answers
        .iter()
        .map(|record| format!(" {}", record.data));
    format!("{:?}{}", reply.rcode(), data.collect::<String>())
}

/// The owner and the TTL of a denial's SOA.
fn soa(client: Client, qname: &str, qtype: RecordType) -> (String, u32) {
    let reply = client.ask(qname, qtype);
    let [soa] = &reply.authorities[..] else {
        panic!("{reply:?}")
    };
    (soa.name.to_ascii(), soa.ttl)
}

/// Returns the command's warnings.
fn set_override(gateway: &Gateway, words: &str) -> String {
    let line = format!("override set {words} --for 1h");
    let finished = gateway.cli(&line.split(' ').collect::<Vec<_>>());
    assert!(finished.success(), "{finished}");
    finished.stderr
}

#[test]
fn an_override_pins_every_spelling_and_leaves_the_other_types_to_consul() {
    use RecordType::{A, AAAA, SRV, TXT};
    if !require(&["consul", "dig"]) {
        return;
    }
    let in_alias = fixed("master.pg.service.sd.example.com", "A", "'192.0.2.99'");
    let (mut gateway, mut consul) = gateway_and_consul(&format!("{ALIAS}{in_alias}"));
    consul.register("pg", "pg-1", "10.3.0.1", &["master"]);
    consul.register("orders:admin", "orders-1", "10.3.0.2", &[]);
    let spellings = [
        "master.pg.service.consul",
        "Master.PG.service.dc1.consul",
        "master.pg.service.dc1.dc.consul",
        "_pg._master.service.consul",
        "master.pg.service.sd.example.com",
        "master.pg.service.dc1.sd.example.com",
    ];
    let master = spellings[0];
    for (qname, qtype) in [("pg.service.consul", A), (spellings[1], A), (master, SRV)] {
        gateway.udp().ask(qname, qtype);
    }

    let warnings = set_override(&gateway, &format!("{master} A 192.0.2.1"));
    assert!(
        warnings.ends_with(": master.pg.service.consul SRV, pg.service.consul A\n"),
        "{warnings}"
    );
    let assert_pinned = |gateway: &Gateway, expected: &str| {
        for qname in spellings {
            assert_eq!(summary(gateway.udp(), qname, A), expected, "{qname}");
            assert_eq!(summary(gateway.udp(), qname, AAAA), "NoError", "{qname}");
        }
    };
    assert_pinned(&gateway, "NoError 192.0.2.1");
    assert_eq!(
        summary(gateway.udp(), master, SRV),
        "NoError 1 1 8080 pg-1.node.dc1.consul."
    );
    // Consul answers TXT with the addresses.
    assert_eq!(summary(gateway.udp(), master, TXT), "NoError");
    assert_eq!(
        summary(gateway.udp(), "pg.service.consul", A),
        "NoError 10.3.0.1"
    );

    set_override(&gateway, "pg-1.node.consul A 192.0.2.3");
    assert_eq!(
        gateway.udp().ask(master, SRV).additionals[0],
        a_record("pg-1.node.dc1.consul", 0, [192, 0, 2, 3].into())
    );
    set_override(&gateway, "orders:admin.service.consul A 192.0.2.4");

    consul.deregister("pg-1");
    for (qname, qtype) in [(master, SRV), ("pg.service.dc1.consul", A)] {
        wait_until("NODATA", || {
            summary(gateway.udp(), qname, qtype) == "NoError"
        });
    }

    set_override(&gateway, &format!("{} A 192.0.2.2", spellings[5]));
    consul.kill();
    gateway.signal("TERM");
    gateway.wait_exit();
    gateway.spawn();
    wait_until("the gateway", || gateway.udp().try_ask(master, A).is_ok());
    assert_pinned(&gateway, "NoError 192.0.2.2");
    let printed = dig(
        &[],
        gateway.addr,
        &["+short", "orders:admin.service.consul"],
    );
    assert_eq!(printed.trim(), "192.0.2.4");
    assert!(gateway.cli(&["override", "remove", master]).success());
    assert_eq!(
        summary(gateway.udp(), spellings[4], A),
        "NoError 192.0.2.99"
    );
}

#[test]
fn a_chain_that_consul_completes_obeys_overrides_records_and_access() {
    if !require(&["consul"]) {
        return;
    }
    let (consul, insider) = (Consul::dev(json!({})), Loopback::reserve());
    let gateway = Gateway::start(&format!(
        "{}{ALIAS}{}allow = ['{}/32']\n{}",
        zone("consul", &[consul.dns()]),
        zone("node.dc1.consul", &[consul.dns()]),
        insider.ip,
        fixed("cache.service.consul", "A", "'192.0.2.8'"),
    ));
    gateway.wait_all_good();
    consul.register("db", "db-1", "10.3.0.1", &[]);
    consul.register("cache", "cache-1", "10.3.0.2", &[]);
    consul.register("orders", "orders-1", "db.service.consul", &[]);
    consul.register("sessions", "sessions-1", "cache.service.consul", &[]);
    consul.register("admin", "admin-1", "db-1.node.dc1.consul", &[]);
    let (inside, outside) = (gateway.udp().source(insider.ip), gateway.udp());
    assert_eq!(
        summary(outside, "orders.service.consul", RecordType::A),
        "NoError db.service.consul. 10.3.0.1"
    );

    set_override(&gateway, "db.service.consul A 192.0.2.1");
    for suffix in ["consul", "sd.example.com"] {
        for (client, service, target, address) in [
            (outside, "orders", "db.service", " 192.0.2.1"),
            (outside, "sessions", "cache.service", " 192.0.2.8"),
            (inside, "admin", "db-1.node.dc1", " 10.3.0.1"),
            (outside, "admin", "db-1.node.dc1", ""),
        ] {
            assert_eq!(
                summary(
                    client,
                    &format!("{service}.service.{suffix}"),
                    RecordType::A
                ),
                format!("NoError {target}.{suffix}.{address}")
            );
        }
    }
    let addresses_of_targets = |client: Client| {
        client
            .ask("db.service.consul", RecordType::SRV)
            .additionals
            .len()
    };
    assert_eq!([inside, outside].map(addresses_of_targets), [1, 0]);
}

#[test]
fn consul_can_share_its_domain_with_a_resolver() {
    use RecordType::{A, AAAA, TXT as TEXT};
    if !require(&["consul"]) {
        return;
    }
    let (consul, resolver) = (
        Consul::dev(json!({ "domain": "example.com" })),
        Backend::start(),
    );
    let gateway = Gateway::start(&format!(
        "{}kind = 'consul'\naliases = ['sd.test']\nfallback = '.'\n{}kind = 'dns'\nprobe = 'probe.test'\n{}",
        zone("example.com", &[consul.dns()]),
        zone(".", &[resolver.addr]),
        fixed("gone.test", "CNAME", "'broken.test'"),
    ));
    gateway.wait_all_good();
    resolver.script(|request| {
        let denial = |rcode| {
            let mut reply = request.reply(rcode);
            reply.add_authority(soa_record(".", 3600));
            reply
        };
        match (request.name.as_str(), request.qtype) {
            ("broken.test", _) => request.reply(ResponseCode::ServFail),
            ("_dmarc.example.com", TEXT) => {
                let text = TXT::try_new(["v=DMARC1".as_bytes()].into_iter()).unwrap();
                request.answer([record(&request.name, 300, RData::TXT(text))])
            }
            ("example.com" | "ns.example.com" | "legacy.service.sd.test", A) => {
                request.addresses(300, [[192, 0, 2, 1].into()])
            }
            ("legacy.service.sd.test", _) => denial(ResponseCode::NoError),
            _ => denial(ResponseCode::NXDomain),
        }
    });
    // Twice, so that the second round meets stored answers.
    for _ in 0..2 {
        for (qname, qtype, expected) in [
            ("example.com", A, "NoError 192.0.2.1"),
            ("ns.example.com", A, "NoError 192.0.2.1"),
            ("_dmarc.example.com", TEXT, "NoError v=DMARC1"),
            ("legacy.service.sd.test", A, "NoError 192.0.2.1"),
            ("gone.test", A, "ServFail"),
        ] {
            assert_eq!(summary(gateway.udp(), qname, qtype), expected, "{qname}");
        }
        // A service that is registered a moment later must not stay hidden for the resolver's hour.
        for (qname, qtype, expected, owner) in [
            ("service.example.com", A, "NoError", "example.com."),
            ("new.service.example.com", A, "NXDomain", "example.com."),
            ("legacy.service.sd.test", AAAA, "NoError", "sd.test."),
        ] {
            assert_eq!(summary(gateway.udp(), qname, qtype), expected, "{qname}");
            assert_eq!(
                soa(gateway.udp(), qname, qtype),
                (owner.into(), 0),
                "{qname}"
            );
        }
    }
}

#[test]
fn a_delegated_alias_has_its_own_name_servers_soa_and_wildcard() {
    use RecordType::{A, NS, SOA};
    if !require(&["consul"]) {
        return;
    }
    let consul = Consul::dev(json!({}));
    let settings = [
        zone("dc1.consul", &[consul.dns()]),
        ALIAS.to_owned(),
        fixed("sd.example.com", "NS", "'gw.example.com'"),
        fixed("*.example.com", "A", "'192.0.2.1'"),
        fixed("*.service.dc1.consul", "A", "'192.0.2.2'"),
        fixed("master.pg.service.dc1.consul", "A", "'192.0.2.3'"),
    ];
    let gateway = Gateway::start(&settings.concat());
    gateway.wait_all_good();
    consul.register("web", "web-1", "10.3.0.1", &[]);
    for (qname, qtype, expected) in [
        ("sd.example.com", NS, "NoError gw.example.com."),
        // Consul names its servers for any name.
        ("service.sd.example.com", NS, "NoError"),
        ("a.b.example.com", A, "NoError 192.0.2.1"),
        ("web.service.sd.example.com", A, "NoError 10.3.0.1"),
        ("nothing.service.sd.example.com", A, "NoError 192.0.2.2"),
        ("nothing.node.sd.example.com", A, "NXDomain"),
        ("pg.service.sd.example.com", A, "NoError"),
        ("replica.pg.service.dc1.consul", A, "NXDomain"),
    ] {
        assert_eq!(summary(gateway.udp(), qname, qtype), expected, "{qname}");
    }
    assert_eq!(
        soa(gateway.udp(), "nothing.node.sd.example.com", A).0,
        "sd.example.com."
    );
    let reply = gateway.udp().ask("sd.example.com", SOA);
    assert_eq!(reply.answers[0].name, name("sd.example.com"));
    assert!(
        reply.authorities.is_empty() && reply.additionals.is_empty(),
        "{reply:?}"
    );

    let text = traced(&gateway, &["nothing.service.dc1.consul"]);
    assert!(
        text.contains("*.service.dc1.consul A 192.0.2.2") && !text.contains("problem"),
        "{text}"
    );
}
