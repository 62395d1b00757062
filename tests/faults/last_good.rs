//! Last good answers (RFC 8767): only when backends fail.

use crate::support::*;
use crate::{WEB, answer_as};

const STALE_ANSWER: u16 = 3;

fn fail_queries(backend: &Backend) {
    backend.script(|request| request.reply(ResponseCode::ServFail));
}

fn is_last_good(outcome: &Outcome) -> bool {
    let is_marked =
        |reply: &Reply| reply.extended_error() == Some(STALE_ANSWER) && reply.answers[0].ttl <= 30;
    outcome.is_right() && outcome.reply.as_ref().is_ok_and(is_marked)
}

#[test]
fn a_passing_servfail_gives_the_last_good_answer_and_is_not_stored() {
    on_each_transport(|transport| {
        let (gateway, [backend]) = Gateway::with_backends("");
        let client = gateway.client(transport);
        assert_eq!(client.ask(WEB, RecordType::A).extended_error(), None);

        fail_queries(&backend);
        Load::of(3, client, 100, |_| WEB.into())
            .finish()
            .assert_all(is_last_good);
        assert_eq!(
            client.ask("new.service.consul", RecordType::A).rcode(),
            ResponseCode::ServFail
        );

        answer_as(&backend, "moved", 0);
        for qname in [WEB, "new.service.consul"] {
            let reply = client.ask(qname, RecordType::A);
            assert_eq!(
                (reply.addresses(), reply.extended_error()),
                (vec![address_of("moved")], None),
                "{reply:?}"
            );
        }
    });
}

#[test]
fn a_believed_nxdomain_ends_them() {
    on_each_transport(|transport| {
        let (gateway, [backend]) = Gateway::with_backends("");
        let client = gateway.client(transport);
        client.assert_resolves(WEB);
        backend.script(|request| request.negative(ResponseCode::NXDomain, 0));
        // The name is gone for every type, whichever one showed it.
        assert_eq!(
            client.ask(WEB, RecordType::SRV).rcode(),
            ResponseCode::NXDomain
        );

        fail_queries(&backend);
        let reply = client.ask(WEB, RecordType::A);
        assert!(reply.answers.is_empty(), "{reply:?}");
    });
}

#[test]
fn they_can_be_turned_off() {
    for setting in ["[cache]\nenabled = false", "[cache]\nmax_stale = '0s'"] {
        let (gateway, [backend]) = Gateway::with_backends(setting);
        gateway.udp().assert_resolves(WEB);
        fail_queries(&backend);
        assert_eq!(
            gateway.udp().ask(WEB, RecordType::A).rcode(),
            ResponseCode::ServFail,
            "{setting}"
        );
    }
}
