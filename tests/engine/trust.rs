//! Whose word is believed, and what ends a stored answer.

use std::time::Duration;

use dnsgate::{backend::Health, engine::Outcome, policy::Strategy, wire::rtype};
use hickory_proto::op::ResponseCode;

use crate::{
    WEB, each, fixture, only,
    world::{Conduct, Ended, World, millis},
};

/// `max_lag`, and the rounds that must then agree.
pub const STALE_WITHIN: Duration = millis(5100);

fn is_nxdomain(ended: &Ended) -> bool {
    ended.rcode() == ResponseCode::NXDomain
}

fn rounds(world: &World) -> usize {
    world.probes[..3].iter().map(|probes| probes.rounds).sum()
}

#[test]
fn a_restarted_cluster_never_brings_back_an_old_address() {
    for seed in 0..20 {
        let mut world = World::new(seed, |_| {});
        world.change(WEB, 1);
        world.resolve(WEB);
        (0..3).for_each(|agent| world.restart(agent, millis(10 + 40 * seed), millis(3000)));
        let ended = world.load(400, 40, |_| WEB.into());
        each(&ended, |ended| ended.version() == Some(1));
        assert!(ended[399].is_right());
    }
}

#[test]
fn a_replaying_agents_records_are_given_when_nothing_is_stored_and_are_not_stored() {
    let mut world = World::new(0, only(1));
    world.restart(0, millis(10), millis(3000));
    world.pass(millis(100));
    assert_eq!(world.resolve(WEB).addresses(), 1);
    world.set(0, Conduct::Error(2));
    assert_eq!(world.resolve(WEB).rcode(), ResponseCode::ServFail);
}

#[test]
fn the_last_good_answer_outlasts_every_agent_going_blind() {
    for seed in 0..20 {
        let mut world = World::new(seed, |_| {});
        world.resolve(WEB);
        world.set_all(Conduct::Blind);
        each(&world.load(300, 50, |_| WEB.into()), Ended::is_last_good);
    }
}

#[test]
fn a_removed_service_is_gone_at_once_and_stays_gone_in_an_outage() {
    let mut world = World::new(0, |_| {});
    world.resolve(WEB);
    world.change(WEB, 0);
    let ended = world.resolve(WEB);
    assert!(is_nxdomain(&ended) && ended.took < millis(10), "{ended:?}");
    world.set_all(Conduct::Frozen);
    each(&world.load(50, 10, |_| WEB.into()), |ended| {
        ended.rcode() == ResponseCode::ServFail
    });
}

#[test]
fn a_name_that_had_records_is_not_denied_while_one_good_backend_has_it() {
    for seed in 0..20 {
        let mut world = World::new(seed, |_| {});
        world.resolve(WEB);
        for agent in (0..3).filter(|agent| *agent != seed as usize % 3) {
            world.agents[agent].only_for = WEB;
            world.set_unseen(agent, Conduct::Blind);
        }
        // Answers for other names end each blinded agent's retest, so that it is believed again.
        let name = |index| match index % 10 {
            0 => WEB.into(),
            _ => format!("other{index}.service.consul"),
        };
        each(&world.load(300, 10, name), Ended::is_right);
    }
}

#[test]
fn servfail_ends_a_reverse_name_only_if_its_agent_then_passes_a_round() {
    const ADDRESS: &str = "1.0.0.10.in-addr.arpa";
    for confirm in [true, false] {
        let mut world = World::new(0, |policy| {
            policy.zones[0].name = "10.in-addr.arpa".parse().unwrap();
            policy.zones[0].confirm_nxdomain = confirm;
        });
        world.resolve(ADDRESS);
        world.set_all(Conduct::Error(2));
        each(&world.load(50, 10, |_| ADDRESS.into()), Ended::is_last_good);
        world.set_all(Conduct::Honest);
        world.pass(millis(5000));
        world.change(ADDRESS, 0);
        let ended = world.resolve(ADDRESS);
        assert!(
            ended.outcome == Outcome::BackendError && ended.took < millis(20),
            "{ended:?}"
        );
        world.set_all(Conduct::Frozen);
        assert_eq!(world.resolve(ADDRESS).rcode(), ResponseCode::ServFail);
    }
}

#[test]
fn a_drained_backend_does_not_decide_what_is_reused() {
    const KEPT: &str = "kept.service.consul";
    let mut world = World::new(0, |policy| {
        only(2)(policy);
        policy.zones[0].backends[0].drained = true;
    });
    world.set(1, Conduct::Partitioned);
    world.pass(STALE_WITHIN);
    assert_eq!(world.resolve(KEPT).backend(), Some(1));
    assert_eq!(world.resolve(KEPT).outcome, Outcome::Cached);
}

#[test]
fn a_backend_that_answers_only_over_tcp_can_confirm_a_removal() {
    let mut world = World::new(0, only(1));
    world.resolve(WEB);
    world.set(0, Conduct::Truncating);
    world.change(WEB, 0);
    assert!(is_nxdomain(&world.resolve(WEB)));
}

#[test]
fn a_thousand_removals_cost_a_few_rounds() {
    let mut world = World::new(0, |_| {});
    let name = |index| format!("web{index}.service.consul");
    world.load(1000, 10_000, name);
    (0..1000).for_each(|index| world.change(&name(index), 0));
    let before = rounds(&world);
    each(&world.load(1000, 200_000, name), is_nxdomain);
    assert!(
        rounds(&world) - before <= 20,
        "{} rounds",
        rounds(&world) - before
    );
}

#[test]
fn queries_from_before_the_first_verdicts_wait_for_a_good_backend() {
    for seed in 0..20 {
        let mut policy = fixture::policy();
        policy.zones[0].strategy = Strategy::Ordered;
        let mut world = World::with_verdict(Health::Unprobed, policy, seed);
        world.set(0, Conduct::Blind);
        each(&world.load_new_names(100, 1_000_000), |ended| {
            ended.is_right() && ended.took < millis(30)
        });
        assert_eq!(world.agents[0].queries, 0);
    }
}

#[test]
fn the_wait_for_verdicts_is_no_longer_than_for_a_last_good_answer() {
    let mut world = World::with_verdict(Health::Unprobed, fixture::policy(), 0);
    world.set_all(Conduct::Slow(900));
    world.pass(millis(20));
    world.set_all(Conduct::Honest);
    let ended = world.resolve(WEB);
    assert!(
        ended.is_right() && (millis(400)..millis(410)).contains(&ended.took),
        "{ended:?}"
    );
}

#[test]
fn a_stale_agent_cannot_deny_what_it_never_heard_of() {
    const NEW: &str = "missing-so-far.service.consul";
    let mut world = World::new(0, only(2));
    world.set(1, Conduct::Partitioned);
    world.change(NEW, 1);
    world.pass(STALE_WITHIN);
    assert!(world.resolve(NEW).is_right());
    world.set(0, Conduct::Closed);
    each(&world.load(40, 10, |_| NEW.into()), Ended::is_last_good);
}

#[test]
fn a_stale_agent_can_deny_what_was_removed_before_it_was_cut_off() {
    let mut world = World::new(0, only(1));
    world.resolve(WEB);
    world.change(WEB, 0);
    world.set(0, Conduct::Partitioned);
    world.pass(STALE_WITHIN);
    assert!(is_nxdomain(&world.resolve(WEB)));
}

#[test]
fn a_stale_agents_answer_is_not_reused_once_a_good_one_is_back() {
    const KEPT: &str = "kept.service.consul";
    let mut world = World::new(0, only(2));
    world.set(0, Conduct::Closed);
    world.set(1, Conduct::Partitioned);
    world.change(KEPT, 1);
    world.reload(|policy| policy.zones[0].min_ttl = millis(60_000));
    world.pass(STALE_WITHIN);
    assert_eq!(world.resolve(KEPT).version(), Some(0));
    world.set(0, Conduct::Honest);
    world.pass(millis(4000));
    assert_eq!(world.resolve(KEPT).version(), Some(1));
}

#[test]
fn an_answer_ends_the_nxdomain_of_every_type_of_its_name() {
    const KEPT: &str = "kept.service.consul";
    let mut world = World::new(0, |_| {});
    let ask = |world: &mut World, qtype| {
        let serial = world.ask_as(fixture::client(0), KEPT, qtype);
        world.wait_for(serial)
    };
    world.change(KEPT, 0);
    assert!(is_nxdomain(&ask(&mut world, rtype::TXT)));
    world.pass(millis(1500));
    assert!(is_nxdomain(&ask(&mut world, rtype::AAAA)));
    world.change(KEPT, 1);
    world.pass(millis(600));
    // This NODATA is as long as the NXDOMAIN that it replaces.
    assert!(!is_nxdomain(&ask(&mut world, rtype::TXT)));
    assert!(!is_nxdomain(&ask(&mut world, rtype::AAAA)));
}

#[test]
fn nxdomain_gets_a_second_opinion_unless_that_is_turned_off() {
    for confirm in [true, false] {
        let mut world = World::new(0, |policy| {
            (policy.zones[0].strategy, policy.zones[0].confirm_nxdomain) =
                (Strategy::Ordered, confirm);
        });
        world.set_unseen(0, Conduct::Blind);
        each(&world.load_new_names(40, 100), |ended| {
            ended.is_right() == confirm
        });
        assert_eq!(world.count(|zone| zone.second_opinions) > 0, confirm);
    }
}

#[test]
fn a_name_confirmed_absent_is_not_confirmed_each_time_and_nobody_is_blamed() {
    let mut world = World::new(0, |_| {});
    each(
        &world.load(100, 100, |_| "missing.service.consul".into()),
        is_nxdomain,
    );
    assert_eq!((world.upstream_queries(), world.blames()), (101, 0));
}

#[test]
fn a_false_nxdomain_is_caught_even_by_a_slow_witness() {
    let mut world = World::new(0, |policy| {
        only(2)(policy);
        policy.zones[0].strategy = Strategy::Ordered;
    });
    world.set_unseen(0, Conduct::Blind);
    world.set_unseen(1, Conduct::Slow(300));
    assert!(is_nxdomain(&world.resolve(WEB)));
    world.pass(millis(300));
    assert_eq!(world.blames(), 1);
    each(&world.load_new_names(20, 10), Ended::is_right);
}

#[test]
fn a_flushed_answer_does_not_come_back_from_a_query_in_flight() {
    let mut world = World::new(0, only(1));
    world.resolve(WEB);
    world.set(0, Conduct::Slow(100));
    let earlier = world.ask(WEB);
    world.pass(millis(10));
    assert_eq!(world.flush("service.consul"), 1);
    assert!(world.wait_for(earlier).is_right());
    world.set(0, Conduct::Error(2));
    assert_eq!(world.resolve(WEB).rcode(), ResponseCode::ServFail);
}

#[test]
fn a_restored_answer_is_last_good_and_never_fresh() {
    const KEPT: &str = "kept.service.consul";
    let mut world = World::new(0, |_| {});
    world.resolve(KEPT);
    let saved: Vec<_> = world.engine.store().list(&[0], world.now).collect();
    world.engine = fixture::engine(fixture::policy(), 1, world.now);
    world.engine.outbox.event_detail = Some(dnsgate::engine::EventDetail::Summary);
    assert!(world.engine.store().restore(&saved[0], world.now));
    world.set_all(Conduct::Error(2));
    assert_eq!(world.resolve(KEPT).outcome, Outcome::Stale);
}

#[test]
fn a_watch_spares_consul_until_the_catalog_changes() {
    let mut world = World::new(0, |_| {});
    world.watch(1);
    world.load(100, 100, |_| WEB.into());
    assert_eq!(
        world.upstream_queries(),
        6,
        "one address must come the same six times"
    );
    each(&world.load(1000, 100, |_| WEB.into()), |ended| {
        ended.backend() == Some(1) && ended.reply.answers[0].ttl == 0
    });
    assert_eq!(world.upstream_queries(), 8, "once for each watch_max_age");
    world.change(WEB, 1);
    world.pass(millis(80));
    assert_eq!(world.resolve(WEB).version(), Some(1));
}

#[test]
fn a_watch_that_goes_deaf_ends_within_two_seconds() {
    let mut world = World::new(0, |_| {});
    world.watch(1);
    world.load(10, 100, |_| WEB.into());
    world.watcher.as_mut().unwrap().is_deaf = true;
    world.change(WEB, 1);
    let ended = world.load(300, 100, |_| WEB.into());
    assert_eq!(ended[0].outcome, Outcome::Watched);
    each(&ended[200..], |ended| {
        ended.version() == Some(1) && ended.outcome == Outcome::Forwarded
    });
}
