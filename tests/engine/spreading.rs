//! Which backends are asked, and what overload and failing names may cost.

use dnsgate::{engine::Outcome, policy::Strategy};
use hickory_proto::op::ResponseCode;

use crate::{
    WEB, each, only,
    world::{Conduct, Ended, World, millis},
};

fn ordered(backends: usize) -> World {
    World::new(0, |policy| {
        only(backends)(policy);
        policy.zones[0].strategy = Strategy::Ordered;
    })
}

/// Every agent has this fault for the names that contain `part`.
fn fail_names(
    world: &mut World,
    agents: std::ops::Range<usize>,
    part: &'static str,
    fault: Conduct,
) {
    for agent in agents {
        world.agents[agent].only_for = part;
        world.set_unseen(agent, fault);
    }
}

#[test]
fn healthy_backends_share_the_queries_at_one_each() {
    let mut world = World::new(0, |_| {});
    world.load_new_names(1000, 1000);
    assert_eq!(world.upstream_queries(), 1000);
    assert!(world.agents[..3].iter().all(|agent| agent.queries > 250));
}

#[test]
fn the_faster_backend_is_preferred() {
    let mut world = World::new(0, only(2));
    world.set(0, Conduct::Slow(100));
    each(&world.load_new_names(200, 100), Ended::is_right);
    assert!(
        world.agents[0].queries < 20,
        "{} slow queries",
        world.agents[0].queries
    );
}

#[test]
fn a_quick_error_never_beats_a_slower_answer() {
    for strategy in [Strategy::Hedge, Strategy::Race, Strategy::Ordered] {
        let mut world = ordered(2);
        world.reload(|policy| policy.zones[0].strategy = strategy);
        world.set_unseen(0, Conduct::Error(2));
        world.set(1, Conduct::Slow(50));
        each(&world.load_new_names(100, 100), Ended::is_right);
        assert_ne!(world.agents[0].queries, 0, "{strategy:?}");
    }
}

#[test]
fn a_late_backend_is_overtaken_but_not_given_up() {
    let mut world = ordered(2);
    world.set_unseen(0, Conduct::Slow(1000));
    let overtaken = world.resolve(WEB);
    assert!(
        overtaken.backend() == Some(1) && overtaken.took < millis(28),
        "{overtaken:?}"
    );
    world.set_unseen(1, Conduct::Frozen);
    assert_eq!(world.resolve("web1.service.consul").backend(), Some(0));
}

#[test]
fn slow_errors_do_not_stop_the_next_query_from_failing_over() {
    let mut world = ordered(2);
    (0..2).for_each(|agent| world.set_unseen(agent, Conduct::Frozen));
    assert_eq!(world.resolve(WEB).rcode(), ResponseCode::ServFail);
    world.set(0, Conduct::Error(2));
    world.set(1, Conduct::Honest);
    each(&world.load(60, 20, |_| WEB.into()), Ended::is_right);
}

#[test]
fn traffic_leaves_a_backend_that_answers_only_its_probe_and_returns_with_it() {
    for fault in [Conduct::Frozen, Conduct::Error(2), Conduct::Blind] {
        let mut world = ordered(2);
        world.set_unseen(0, fault);
        each(&world.load_new_names(200, 100), Ended::is_right);
        assert!(
            (1..=8).contains(&world.agents[0].queries),
            "{fault:?}: asked {} times",
            world.agents[0].queries
        );
        world.set(0, Conduct::Honest);
        each(&world.load_new_names(500, 100)[400..], |ended| {
            ended.backend() == Some(0)
        });
    }
}

#[test]
fn a_drained_backend_is_asked_only_when_no_other_is_usable() {
    let mut world = ordered(2);
    world.reload(|policy| policy.zones[0].backends[0].drained = true);
    world.set(1, Conduct::Slow(300));
    each(&world.load_new_names(20, 100), Ended::is_right);
    assert_eq!(world.agents[0].queries, 0);
    world.set(1, Conduct::Closed);
    each(&world.load_new_names(20, 100), Ended::is_right);
}

#[test]
fn preferred_backends_are_asked_first_and_the_others_by_hedge() {
    let mut world = World::new(0, |policy| {
        policy.zones[0].backends[1..]
            .iter_mut()
            .for_each(|it| it.preferred = false)
    });
    each(&world.load_new_names(100, 100), |ended| {
        ended.backend() == Some(0)
    });
    world.set(0, Conduct::Frozen);
    each(&world.load_new_names(100, 100), |ended| {
        ended.is_right() && ended.took < millis(10)
    });
}

#[test]
fn a_slow_datacenter_changes_neither_a_backends_latency_nor_its_hedge_delay() {
    for own in [Some("dc1"), None] {
        let mut world = World::new(0, |policy| {
            policy.zones[0].datacenter = own.map(String::from)
        });
        fail_names(&mut world, 0..3, ".dc2.", Conduct::Slow(150));
        let name = |index| format!("web{index}.service.dc{}.consul", 1 + index % 2);
        world.load(100, 100, name);
        let hedges = world.count(|zone| zone.hedges);
        each(&world.load(400, 100, name), Ended::is_right);
        assert_eq!(world.count(|zone| zone.hedges), hedges, "hedged in vain");
        for zone in world.engine.stats(world.now).zones.values() {
            for backend in zone.backends.values() {
                assert!(backend.recent_latency.unwrap() < millis(2), "{backend:?}");
            }
        }
        world.agents[0].only_for = "";
        world.set_unseen(0, Conduct::Frozen);
        each(&world.load_new_names(30, 100), |ended| {
            ended.took < millis(10)
        });
    }
}

#[test]
fn a_send_that_this_host_forbids_goes_elsewhere_and_blames_nobody() {
    let mut world = World::new(0, |_| {});
    world.barred = Some(0);
    each(&world.load_new_names(2000, 5000), Ended::is_right);
    assert_eq!(world.blames(), 0);
}

#[test]
fn a_datacenter_that_fails_everywhere_harms_no_other_name_and_blames_nobody() {
    for fault in [Conduct::Error(2), Conduct::Frozen] {
        let mut world = World::new(0, |policy| {
            (policy.limits.flights, policy.limits.backend_attempts) = (128, 96)
        });
        fail_names(&mut world, 0..3, ".dc2.", fault);
        let name = |index| {
            format!(
                "web{index}.service.{}.consul",
                if index % 10 == 9 { "dc1" } else { "dc2" }
            )
        };
        each(&world.load(1500, 250, name), |ended| {
            ended.is_right() == ended.name.contains("dc1")
        });
        assert_eq!(world.blames(), 0, "{fault:?}");
    }
}

#[test]
fn a_hanging_datacenter_makes_no_other_name_stale() {
    const REMOTE: &str = "web.service.dc2.consul";
    let mut world = World::new(0, only(1));
    world.resolve(WEB);
    world.resolve(REMOTE);
    fail_names(&mut world, 0..1, ".dc2.", Conduct::Frozen);
    assert!(world.resolve(REMOTE).is_last_good());
    fail_names(&mut world, 0..1, "", Conduct::Slow(40));
    assert!(world.resolve(WEB).is_right());
}

#[test]
fn dead_datacenters_leave_the_budget_that_local_names_need() {
    for seed in 0..3 {
        let mut world = World::new(seed, |_| {});
        fail_names(&mut world, 0..3, ".dead", Conduct::Frozen);
        let name = |index: usize| match index % 5 {
            0 => format!("web{index}.service.consul"),
            _ => format!("web{index}.service.dead{}.consul", index / 5 % 20),
        };
        for index in 0..1500 {
            world.ask(&name(index));
            world.pass(millis(2));
        }
        fail_names(&mut world, 0..1, "", Conduct::Frozen);
        let ended = world.load(1500, 500, |index| name(1500 + index));
        each(&ended, |ended| {
            ended.name.contains("dead") || ended.is_right() && ended.took < millis(500)
        });
    }
}

#[test]
fn overloaded_backends_are_back_to_normal_within_three_seconds() {
    let mut world = World::new(0, only(2));
    world.set_all(Conduct::Serving(200));
    let ended = world.load_new_names(10_000, 1000);
    let served = ended.iter().filter(|ended| ended.is_right()).count();
    assert!(
        served > 3400 && world.upstream_queries() < 5000,
        "{served} of {} served",
        world.upstream_queries()
    );
    each(&ended, |ended| {
        ended.is_right() || ended.outcome == Outcome::Shed || ended.outcome == Outcome::Timeout
    });

    let overload_ended = ended[9999].asked;
    let later = world.load_new_names(200, 50);
    each(&later, |ended| {
        ended.asked < overload_ended + millis(3000) || ended.is_right() && ended.took < millis(20)
    });
}

#[test]
fn a_burst_that_the_backends_can_work_off_is_not_shed() {
    let mut world = World::new(0, only(2));
    world.set_all(Conduct::Serving(1000));
    each(&world.load_new_names(1500, 1_000_000), Ended::is_right);
    assert!(world.upstream_queries() < 1500 * 5 / 4);
}
