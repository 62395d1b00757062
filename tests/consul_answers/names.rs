//! Aliases, fixed records, access by zone and fallbacks, before a real agent.

use hickory_proto::rr::rdata::{CNAME, PTR};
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
