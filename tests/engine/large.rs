//! Answers that need fragments, on networks that drop either those or TCP.

use dnsgate::{engine::Outcome, policy::Strategy};

use crate::{
    WEB, each, only,
    world::{Conduct, Ended, World, millis},
};

const LARGE: &str = "large.service.consul";

fn tcp_fetches(world: &World) -> u64 {
    world.count(|zone| zone.tcp_fetches)
}

/// The agents treat only the names of the datacenter `far` in this way.
fn set_far(world: &mut World, conduct: Conduct) {
    for agent in 0..3 {
        world.agents[agent].only_for = ".far.";
        world.set_unseen(agent, conduct);
    }
}

fn far_name(index: usize) -> String {
    format!("web{index}.service.far.consul")
}

#[test]
fn an_answer_that_shrank_needs_no_tcp() {
    let mut world = World::new(0, only(1));
    assert_eq!(world.resolve(LARGE).addresses(), 300);
    world.change(LARGE, 2);
    world.set(0, Conduct::SilentOverTcp);
    each(&world.load(100, 50, |_| LARGE.into()), |ended| {
        ended.is_right() && ended.addresses() == 2
    });
}

#[test]
fn an_answer_whose_fragments_are_dropped_comes_over_tcp_and_then_without_the_wait() {
    // 80 addresses take just over 1,232 bytes.
    for (agents, addresses) in [(1, 80), (3, 80), (3, 300)] {
        let mut world = World::new(0, only(agents));
        world.change(LARGE, addresses);
        world.set_all(Conduct::DroppingFragments);
        for most in [260, 5, 5] {
            let ended = world.resolve(LARGE);
            assert!(ended.is_right() && ended.took <= millis(most), "{ended:?}");
            assert_eq!(ended.addresses(), usize::from(addresses));
        }
        assert_eq!(tcp_fetches(&world), 3);
        world.come_to_rest();
    }
}

#[test]
fn a_large_answer_outlasts_a_frozen_backend_where_fragments_are_dropped() {
    let mut world = World::new(0, |policy| policy.zones[0].strategy = Strategy::Ordered);
    world.set_all(Conduct::DroppingFragments);
    world.resolve(LARGE);
    world.set_unseen(0, Conduct::Frozen);
    let ended = world.resolve(LARGE);
    assert!(ended.is_right() && !ended.is_last_good(), "{ended:?}");
}

#[test]
fn a_large_answer_overrules_a_blinded_backend_where_fragments_are_dropped() {
    let mut world = World::new(0, |policy| policy.zones[0].strategy = Strategy::Ordered);
    world.set_all(Conduct::DroppingFragments);
    world.resolve(LARGE);
    world.set_unseen(0, Conduct::Blind);
    let ended = world.resolve(LARGE);
    assert!(ended.is_right() && !ended.is_last_good(), "{ended:?}");
}

#[test]
fn dropped_fragments_count_against_no_backend() {
    let mut world = World::new(0, |_| {});
    world.set_all(Conduct::DroppingFragments);
    for index in 0..10 {
        assert!(
            world
                .resolve(&format!("large{index}.service.consul"))
                .is_right()
        );
    }
    assert_eq!(world.blames(), 0);
}

#[test]
fn a_silent_datacenter_is_tried_over_tcp_once_a_second_so_that_its_large_names_come_back() {
    let mut world = World::new(0, |_| {});
    set_far(&mut world, Conduct::Frozen);
    world.load(5, 10, far_name);
    let at_first = tcp_fetches(&world);
    world.load(50, 10, |index| far_name(5 + index));
    // The load and its last deadline take 7 s.
    let tries = tcp_fetches(&world) - at_first;
    assert!((1..=7).contains(&tries), "{tries}");

    set_far(&mut world, Conduct::DroppingFragments);
    let ended = world.resolve("large.service.far.consul");
    assert!(ended.is_right(), "{ended:?}");
}

#[test]
fn a_far_datacenter_is_not_asked_over_tcp_for_being_slow() {
    let mut world = World::new(0, only(1));
    set_far(&mut world, Conduct::Slow(250));
    world.resolve(&far_name(0));
    let at_first = tcp_fetches(&world);
    each(
        &world.load(20, 5, |index| far_name(1 + index)),
        Ended::is_right,
    );
    assert_eq!(tcp_fetches(&world), at_first);
}

#[test]
fn a_try_over_tcp_that_hangs_holds_back_no_error() {
    let mut world = World::new(0, only(1));
    world.set_unseen(0, Conduct::Frozen);
    let query = world.ask(WEB);
    world.pass(millis(280));
    assert_eq!(tcp_fetches(&world), 1);
    world.set_unseen(0, Conduct::Error(2));
    let ended = world.wait_for(query);
    assert!(
        ended.outcome == Outcome::BackendError && ended.took < millis(400),
        "{ended:?}"
    );
    world.come_to_rest();
}

#[test]
fn a_try_over_tcp_that_hangs_does_not_keep_a_deaf_socket_in_use() {
    let mut world = World::new(0, only(1));
    world.load_new_names(50, 100);
    world.set(0, Conduct::SilentOverTcp);
    world.deafen_sockets();
    let ended = world.resolve(WEB);
    assert!(ended.is_right() && ended.took < millis(400), "{ended:?}");
}
