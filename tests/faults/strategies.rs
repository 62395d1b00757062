//! Which backends are asked, and whose word wins.

use crate::support::*;
use crate::{answer_as, ask_new_names, total_queries};

#[test]
fn race_asks_as_many_as_its_fanout() {
    for fanout in [2, 3] {
        let (gateway, backends) =
            Gateway::with_backends::<4>(&format!("strategy = 'race'\nfanout = {fanout}"));
        ask_new_names(gateway.udp(), 100, 200).assert_all(Outcome::is_right);
        wait_until("the losers to count their queries", || {
            total_queries(&backends) >= fanout * 100
        });
        assert!(
            total_queries(&backends) < fanout * 100 + 50,
            "{} queries",
            total_queries(&backends)
        );
    }
}

#[test]
fn ordered_uses_the_first_healthy_backend() {
    let (gateway, backends) = Gateway::with_backends::<3>("strategy = 'ordered'");
    let wait_for_winner = |winner: &'static str| {
        wait_until(&format!("the {winner} backend to win"), || {
            let is_winners = |outcome: &Outcome| {
                outcome.reply.as_ref().unwrap().addresses() == [address_of(winner)]
            };
            let outcomes = ask_new_names(gateway.udp(), 20, 200);
            outcomes.assert_all(Outcome::resolved);
            outcomes.iter().all(is_winners)
        });
    };
    for (backend, label) in backends.iter().zip(["first", "second", "third"]) {
        answer_as(backend, label, 0);
    }
    wait_for_winner("first");
    backends[0].kill();
    wait_for_winner("second");
    backends[0].heal();
    answer_as(&backends[0], "first", 0);
    wait_for_winner("first");
}

#[test]
fn nxdomain_gets_a_second_opinion_unless_that_is_turned_off() {
    on_each_transport(|transport| {
        for (confirm, rcode) in [
            (true, ResponseCode::NoError),
            (false, ResponseCode::NXDomain),
        ] {
            let (gateway, [a, _b]) = Gateway::with_backends(&format!(
                "strategy = 'ordered'\nconfirm_nxdomain = {confirm}"
            ));
            a.script(|request| request.negative(ResponseCode::NXDomain, 0));
            // On a busy machine B may now and then come first, or too late.
            let outcomes = ask_new_names(gateway.client(transport), 40, 100);
            let agreeing = outcomes
                .iter()
                .filter(|outcome| outcome.rcode() == Some(rcode))
                .count();
            assert!(agreeing >= 30, "{agreeing} of 40 were {rcode}");
            assert_eq!(
                gateway.metric("dnsgate_second_opinions_total", &[]) > 0.0,
                confirm
            );
        }
    });
}
