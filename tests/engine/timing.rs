//! How long a client waits, and how old an answer may be.

use dnsgate::{engine::Outcome, policy::Strategy};
use hickory_proto::op::ResponseCode;

use crate::{
    WEB, each, only,
    world::{Conduct, Ended, World, millis},
};

const KEPT: &str = "kept.service.consul";

#[test]
fn a_stored_answer_counts_down_and_then_gives_way_to_a_new_one() {
    let mut world = World::new(0, |_| {});
    world.resolve(KEPT);
    world.change(KEPT, 1);
    let seen = [900, 1000, 100].map(|wait| {
        world.pass(millis(wait));
        let ended = world.resolve(KEPT);
        (ended.version().unwrap(), ended.reply.answers[0].ttl)
    });
    assert_eq!(seen, [(0, 2), (0, 1), (1, 2)]);
}

#[test]
fn a_busy_name_is_refreshed_before_it_expires_and_a_quiet_one_is_not() {
    let mut world = World::new(0, |_| {});
    world.resolve("kept-quiet.service.consul");
    world.resolve(KEPT);
    each(&world.load(1000, 100, |_| KEPT.into()), |ended| {
        ended.outcome == Outcome::Cached
    });
    assert_eq!(world.upstream_queries(), 2 + 6);
}

#[test]
fn a_name_whose_early_refresh_hangs_gets_its_last_good_answer_as_any_other() {
    let mut world = World::new(0, only(1));
    world.load(150, 100, |_| KEPT.into());
    world.set_unseen(0, Conduct::Frozen);
    let ended = world.load(300, 100, |_| KEPT.into());
    each(&ended, |ended| {
        ended.addresses() == 1 && ended.took <= millis(400)
    });
    assert!(ended[299].is_last_good() && world.count(|zone| zone.prefetches) == 1);
}

#[test]
fn last_good_answers_come_after_400_ms_at_first_and_at_once_later() {
    let mut world = World::new(0, |_| {});
    let name = |index| format!("web{index}.service.consul");
    world.load(20, 200, name);
    world.set_all(Conduct::Frozen);
    each(&world.load(20, 200, name), |ended| {
        ended.is_last_good() && ended.took == millis(400)
    });
    world.pass(millis(4000));
    each(&world.load(20, 200, name), |ended| {
        ended.is_last_good() && ended.took <= millis(25)
    });
}

#[test]
fn last_good_answers_end_at_max_stale() {
    let mut world = World::new(0, |policy| {
        policy.cache.as_mut().unwrap().max_stale = millis(2000)
    });
    world.resolve(WEB);
    world.set_all(Conduct::Error(2));
    world.pass(millis(1900));
    assert!(world.resolve(WEB).is_last_good());
    world.pass(millis(100));
    assert_eq!(world.resolve(WEB).rcode(), ResponseCode::ServFail);
}

#[test]
fn silence_gives_one_servfail_just_before_the_deadline() {
    let mut world = World::new(0, |policy| policy.zones[0].deadline = millis(1000));
    (0..3).for_each(|agent| world.set_unseen(agent, Conduct::Slow(2500)));
    let ended = world.resolve(WEB);
    assert_eq!((ended.outcome, ended.took), (Outcome::Timeout, millis(990)));
    world.come_to_rest();
}

#[test]
fn a_known_outage_fails_at_once_and_ends_before_the_probes_know() {
    let mut world = World::new(0, |_| {});
    world.set_all(Conduct::Frozen);
    world.pass(millis(4100));
    each(&world.load_new_names(100, 50), |ended| {
        ended.outcome == Outcome::Outage && ended.took <= millis(25)
    });
    world.set_all(Conduct::Honest);
    each(&world.load_new_names(100, 50)[6..], Ended::is_right);
}

#[test]
fn an_error_with_a_header_only_counts_at_once() {
    let mut world = World::new(0, only(1));
    world.set_unseen(0, Conduct::BareError);
    let ended = world.resolve(WEB);
    assert!(
        ended.outcome == Outcome::BackendError && ended.took <= millis(2),
        "{ended:?}"
    );
}

#[test]
fn nxdomain_waits_100_ms_for_a_silent_witness() {
    for silent in [0, 1] {
        let mut world = World::new(0, |policy| {
            only(2)(policy);
            policy.zones[0].strategy = Strategy::Ordered;
        });
        world.set_unseen(silent, Conduct::Frozen);
        let ended = world.load(30, 100, |index| format!("missing{index}.service.consul"));
        each(&ended, |ended| {
            ended.is_right() && ended.took <= millis(130)
        });
    }
}

#[test]
fn a_name_that_keeps_failing_is_failed_here_for_a_second() {
    let mut world = World::new(0, |_| {});
    (0..3).for_each(|agent| world.set_unseen(agent, Conduct::Error(2)));
    each(&world.load(500, 100, |_| WEB.into()), |ended| {
        ended.outcome == Outcome::BackendError
    });
    assert_eq!(world.count(|zone| zone.flights), 2 + 4);
}

#[test]
fn a_better_verdict_ends_a_remembered_failure() {
    let mut world = World::new(0, only(1));
    world.set_unseen(0, Conduct::Error(2));
    world.load(10, 100, |_| WEB.into());
    assert_ne!(world.count(|zone| zone.remembered_failures), 0);
    world.reload(|policy| {
        policy.zones[0].backends = crate::fixture::policy().zones.remove(0).backends
    });
    assert!(world.resolve(WEB).is_right());
}

#[test]
fn a_failure_is_not_remembered_for_a_name_with_a_last_good_answer() {
    let mut world = World::new(0, only(1));
    world.resolve(WEB);
    world.set_unseen(0, Conduct::Error(2));
    world.load(10, 100, |_| WEB.into());
    world.set(0, Conduct::Honest);
    assert!(world.resolve(WEB).is_right());
}

#[test]
fn a_reply_that_waited_through_a_pause_goes_to_no_later_query_and_blames_nobody() {
    let mut world = World::new(0, |_| {});
    for _ in 0..5 {
        let earlier = world.ask(KEPT);
        world.pause(millis(3000));
        let later = world.resolve(KEPT);
        assert_eq!(later.given.unwrap().sent, later.asked);
        assert_eq!(world.wait_for(earlier).reply.answers[0].ttl, 0);
        world.pass(millis(2000));
    }
    assert_eq!((world.blames(), world.count(|zone| zone.hedges)), (0, 0));
}

#[test]
fn a_socket_that_has_gone_deaf_is_replaced_within_the_first_query() {
    let mut world = World::new(0, only(1));
    world.load_new_names(50, 100);
    world.deafen_sockets();
    let ended = world.load_new_names(100, 100);
    each(&ended, |ended| ended.is_right() && ended.took < millis(400));
    each(&ended[40..], |ended| ended.took < millis(5));
}

#[test]
fn a_shortage_on_this_host_blames_no_backend() {
    let mut world = World::new(0, |_| {});
    world.resolve(WEB);
    world.lacks_descriptors = true;
    each(&world.load(100, 100, |_| WEB.into()), Ended::is_last_good);
    world.lacks_descriptors = false;
    assert!(world.resolve(WEB).is_right() && world.blames() == 0);
}

#[test]
fn a_reload_resizes_the_store_and_keeps_what_fits() {
    let mut world = World::new(0, |policy| policy.cache.as_mut().unwrap().bytes = 1 << 20);
    let name = |index| format!("web{index}.service.consul");
    world.load(200, 1000, name);
    for bytes in [256 << 20, 2 << 20] {
        world.reload(|policy| policy.cache.as_mut().unwrap().bytes = bytes);
        let stored = world.engine.stats(world.now).cache;
        assert_eq!((stored.capacity_bytes, stored.names), (bytes, 200));
    }
    world.set_all(Conduct::Error(2));
    each(&world.load(200, 1000, name), Ended::is_last_good);
}
