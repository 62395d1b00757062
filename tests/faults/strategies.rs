//! Which backends are asked, and whose word wins.

use std::time::Duration;

use crate::support::*;
use crate::{LONG_DEADLINE, PROMPTLY, WEB, answer_as, ask_new_names, total_queries};

const STRATEGIES: [&str; 3] = ["strategy = 'hedge'", "strategy = 'race'", "strategy = 'ordered'"];

fn delay_queries(backend: &Backend, milliseconds: u64) {
    backend.script(move |request| Response::after(Duration::from_millis(milliseconds), request.healthy()));
}

#[test]
fn a_quick_error_never_beats_a_slower_answer() {
    on_each_transport(|transport| {
        for strategy in STRATEGIES {
            let (gateway, [a, b]) = Gateway::with_backends(strategy);
            a.script(|request| request.reply(ResponseCode::ServFail));
            delay_queries(&b, 50);
            ask_new_names(gateway.client(transport), 100, 100).assert_all(Outcome::is_right);
            assert_ne!(a.queries(), 0, "{strategy}");
        }
    });
}

#[test]
fn a_late_backend_is_overtaken() {
    on_each_transport(|transport| {
        let (gateway, [a, _b]) = Gateway::with_backends(&format!("{LONG_DEADLINE}strategy = 'ordered'"));
        delay_queries(&a, 5000);
        ask_new_names(gateway.client(transport), 20, 100)
            .assert_all(|outcome| outcome.is_right() && outcome.latency < PROMPTLY);
        assert_ne!(gateway.metric("dnsgate_hedges_total", &[]), 0.0);
    });
}

#[test]
fn asking_a_second_backend_does_not_give_up_on_the_first() {
    on_each_transport(|transport| {
        let (gateway, [a, b]) = Gateway::with_backends(&format!("{LONG_DEADLINE}strategy = 'ordered'"));
        delay_queries(&a, 1000);
        b.script(|_| Response::silence());
        gateway.client(transport).assert_resolves(WEB);
        assert_ne!(b.queries(), 0);
    });
}

#[test]
fn the_default_prefers_the_faster_backend() {
    let (gateway, [slow, fast]) = Gateway::with_backends("");
    slow.fault(Fault::Slow(Duration::from_millis(100)));
    ask_new_names(gateway.udp(), 200, 100).assert_all(Outcome::is_right);
    assert!(slow.queries() * 4 < fast.queries(), "{} slow, {} fast", slow.queries(), fast.queries());
}

#[test]
fn the_default_spreads_queries_over_equal_backends() {
    let (gateway, backends) = Gateway::with_backends::<3>("");
    for backend in &backends {
        backend.fault(Fault::Slow(Duration::from_millis(20)));
    }
    ask_new_names(gateway.udp(), 600, 200).assert_all(Outcome::is_right);
    let shares = backends.each_ref().map(Backend::queries);
    assert!(shares.iter().all(|&share| share >= 60), "{shares:?}");
}

#[test]
fn race_asks_as_many_as_its_fanout() {
    for fanout in [2, 3] {
        let (gateway, backends) = Gateway::with_backends::<4>(&format!("strategy = 'race'\nfanout = {fanout}"));
        ask_new_names(gateway.udp(), 100, 200).assert_all(Outcome::is_right);
        wait_until("the losers to count their queries", || total_queries(&backends) >= fanout * 100);
        assert!(total_queries(&backends) < fanout * 100 + 50, "{} queries", total_queries(&backends));
    }
}

#[test]
fn ordered_uses_the_first_healthy_backend() {
    let (gateway, backends) = Gateway::with_backends::<3>("strategy = 'ordered'");
    let wait_for_winner = |winner: &'static str| {
        wait_until(&format!("the {winner} backend to win"), || {
            let is_winners = |outcome: &Outcome| outcome.reply.as_ref().unwrap().addresses() == [address_of(winner)];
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
        for (confirm, rcode) in [(true, ResponseCode::NoError), (false, ResponseCode::NXDomain)] {
            let (gateway, [a, _b]) =
                Gateway::with_backends(&format!("strategy = 'ordered'\nconfirm_nxdomain = {confirm}"));
            a.script(|request| request.negative(ResponseCode::NXDomain, 0));
            // On a busy machine B may now and then come first, or too late.
            let outcomes = ask_new_names(gateway.client(transport), 40, 100);
            let agreeing = outcomes.iter().filter(|outcome| outcome.rcode() == Some(rcode)).count();
            assert!(agreeing >= 30, "{agreeing} of 40 were {rcode}");
            assert_eq!(gateway.metric("dnsgate_second_opinions_total", &[]) > 0.0, confirm);
        }
    });
}

#[test]
fn a_name_confirmed_absent_is_not_confirmed_each_time() {
    let (gateway, backends) = Gateway::with_backends::<3>("");
    Load::of(100, gateway.udp(), 200, |_| "missing.service.consul".into())
        .finish()
        .assert_all(|outcome| outcome.rcode() == Some(ResponseCode::NXDomain));
    assert!(total_queries(&backends) <= 125, "{} upstream queries", total_queries(&backends));
    assert_ne!(gateway.metric("dnsgate_second_opinions_total", &[]), 0.0);
}
