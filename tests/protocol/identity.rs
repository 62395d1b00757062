//! Which gateway answered: NSID and `id.server`.

use hickory_proto::rr::DNSClass;
use hickory_proto::rr::rdata::opt::{EdnsCode, EdnsOption, NSIDPayload};

use crate::support::*;

fn asking_nsid(qname: &str) -> Message {
    let mut message = query(qname, RecordType::A);
    message
        .edns
        .as_mut()
        .unwrap()
        .options_mut()
        .insert(EdnsOption::NSID(NSIDPayload::new([]).unwrap()));
    message
}

fn nsid(reply: &Reply) -> Option<&[u8]> {
    match reply.edns.as_ref()?.option(EdnsCode::NSID)? {
        EdnsOption::NSID(payload) => Some(payload.as_ref()),
        _ => None,
    }
}

fn id_server() -> Message {
    let mut message = query("ID.server", RecordType::TXT);
    message.queries[0].query_class = DNSClass::CH;
    message
}

#[test]
fn dig_sees_the_identity_both_ways() {
    if !require(&["dig"]) {
        return;
    }
    let (gateway, [_backend]) = Gateway::with_backends("[server]\nidentity = 'gw-a'");
    for transport in ["+notcp", "+tcp"] {
        assert_eq!(
            dig(
                &[],
                gateway.addr,
                &[transport, "+short", "id.server", "CH", "TXT"]
            ),
            "\"gw-a\"\n"
        );
        for qname in [
            "web.service.consul",
            "missing.service.consul",
            "elsewhere.test",
        ] {
            let printed = dig(&[], gateway.addr, &[transport, "+nsid", qname]);
            assert!(printed.contains("NSID: 67 77 2d 61"), "{printed}");
        }
    }
    assert_eq!(gateway.queries_ended("identity"), 2);
    assert_eq!(
        nsid(&gateway.udp().ask("web.service.consul", RecordType::A)),
        None,
        "it was not asked for"
    );
}

#[test]
fn it_is_given_only_if_set_and_only_to_allowed_clients() {
    for setting in ["", "[server]\nidentity = 'gw-a'\nallow = ['10.0.0.0/8']"] {
        let (gateway, [_backend]) = Gateway::with_backends(setting);
        assert_eq!(
            nsid(&gateway.udp().send(&asking_nsid("web.service.consul"))),
            None
        );
        assert_eq!(
            gateway.udp().send(&id_server()).rcode(),
            ResponseCode::Refused
        );
    }
}

#[test]
fn the_longest_identity_displaces_no_record() {
    let identity = "x".repeat(255);
    let (gateway, [backend]) =
        Gateway::with_backends(&format!("[server]\nidentity = '{identity}'"));
    backend.script(|request| request.opaque(0, 300));
    assert_eq!(
        gateway.udp().send(&id_server()).answers[0].data.to_string(),
        identity
    );
    for (offered, expected) in [(512, None), (1232, Some(identity.as_bytes()))] {
        let mut query = asking_nsid("web.service.consul");
        query.edns.as_mut().unwrap().set_max_payload(offered);
        let reply = gateway.udp().send(&query);
        assert_eq!(
            (reply.answers.len(), reply.truncation, nsid(&reply)),
            (1, false, expected)
        );
    }
}
