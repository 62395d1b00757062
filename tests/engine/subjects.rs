//! Answers follow their service: they never go backwards, they stay up to date, and nothing pushes them out.

use std::time::Duration;

use dnsgate::{
    engine::{DoubtCause, Outcome},
    policy::{NeverStale, Policy},
    wire::rtype,
};
use hickory_proto::op::ResponseCode;
use rand::{RngExt, seq::IndexedRandom};

use crate::{
    WEB, each, fixture, only,
    simulation::{disturb, each_seed, random_wait},
    world::{Catalog, Conduct, Ended, Given, World, millis},
};

const DB: &str = "db.service.consul";

fn spellings(service: &str) -> [(String, u16); 6] {
    [
        (format!("{service}.service.consul"), rtype::A),
        (format!("{service}.service.consul"), rtype::SRV),
        (format!("{service}.service.dc1.consul"), rtype::A),
        (format!("primary.{service}.service.consul"), rtype::A),
        (format!("_{service}._tcp.service.consul"), rtype::SRV),
        (format!("_{service}._primary.dc1.consul"), rtype::SRV),
    ]
}

fn resolve(world: &mut World, (name, qtype): &(String, u16)) -> Ended {
    let serial = world.ask_as(fixture::client(0), name, *qtype);
    world.wait_for(serial)
}

fn resolve_all(world: &mut World, service: &str) -> [Ended; 6] {
    spellings(service).map(|question| resolve(world, &question))
}

fn in_dc1(policy: &mut Policy) {
    policy.zones[0].datacenter = Some("dc1".into());
}

fn begin_outage(world: &mut World) {
    world.set_all(Conduct::Closed);
}

/// The replies that hold an older version of a service than a client had been given before they were asked for,
/// although no good backend had given that version again.
fn gone_backwards(world: &World) -> Vec<&Ended> {
    let is_backwards = |later: &&Ended| {
        let Some(old) = later.given.as_ref().filter(|it| it.service.instances > 0) else {
            return false;
        };
        let service = Catalog::service_of(&old.name);
        world.ended.iter().any(|earlier| {
            let Some(new) = &earlier.given else {
                return false;
            };
            let is_given_again = || {
                world.given.iter().any(|again| {
                    (again.was_good, again.service) == (true, old.service)
                        && again.sent >= new.sent
                        && Catalog::service_of(&again.name) == service
                })
            };
            new.service.version > old.service.version
                && earlier.asked + earlier.took < later.asked
                && new.was_good
                && new.conduct == Conduct::Honest
                && (new.name == old.name || !new.name.contains("primary"))
                && Catalog::service_of(&new.name) == service
                && !is_given_again()
                && !looks_like_a_sample(world, new)
                && !is_forgotten(world, old)
        })
    };
    world.ended.iter().filter(is_backwards).collect()
}

/// Whether the gateway saw addresses exchanged for as many others, as under `a_record_limit`.
fn looks_like_a_sample(world: &World, new: &Given) -> bool {
    let previous = world.given.iter().rfind(|other| {
        (&other.name, other.qtype) == (&new.name, new.qtype)
            && other.sent < new.sent
            && other.service.version != new.service.version
            && other.service.instances > 0
    });
    new.qtype == rtype::A
        && previous.is_some_and(|it| it.service.instances == new.service.instances)
}

/// Whether a backend that fails its probe gave records that were seen to go before the gateway last started.
fn is_forgotten(world: &World, old: &Given) -> bool {
    let Some(start) = world.disk.crashes.iter().rfind(|at| **at <= old.sent) else {
        return false;
    };
    let showed_change = |other: &Given| {
        other.sent <= *start
            && other.service.version > old.service.version
            && Catalog::service_of(&other.name) == Catalog::service_of(&old.name)
    };
    old.conduct == Conduct::PartitionedAndFailingProbe && world.given.iter().any(showed_change)
}

/// Services change under every spelling and type, while agents fail and the gateway crashes.
fn history(seed: u64, loses_changes: bool) -> World {
    let mut world = World::new(seed, in_dc1);
    world.disk.loses_changes = loses_changes;
    if seed % 2 == 1 {
        world.watch(0);
    }
    world.refresh_in_background();
    let (services, mut instances) = (["web", "db"], [1; 2]);
    for service in services {
        resolve_all(&mut world, service);
    }
    world.save();
    for _ in 0..120 {
        let which = world.rng.random_range(..services.len());
        match world.rng.random_range(0..100) {
            0..8 => disturb(&mut world, 3),
            8..24 => {
                // An exchange of as many addresses, time after time, cannot be told from `a_record_limit`.
                instances[which] = (instances[which] + world.rng.random_range(1..3)) % 3;
                world.change(
                    &format!("{}.service.consul", services[which]),
                    instances[which],
                );
            }
            24..28 => begin_outage(&mut world),
            28..31 => {
                world.set(0, Conduct::Closed);
                world.set(1, Conduct::Closed);
            }
            31..33 => world.set(2, Conduct::Partitioned),
            45..47 => world.set(2, Conduct::PartitionedAndFailingProbe),
            47 => world.set_all(Conduct::FailingProbe),
            33..41 => world.set_all(Conduct::Honest),
            41..44 => world.crash(),
            44 => world.save(),
            _ => {}
        }
        let questions = spellings(services[which]);
        let (name, qtype) = questions.choose(&mut world.rng).unwrap();
        world.ask_as(fixture::client(0), name, *qtype);
        random_wait(&mut world);
    }
    world.come_to_rest();
    world
}

#[test]
fn answers_never_go_backwards_across_spellings_types_and_crashes() {
    let mut last_good = 0;
    each_seed(0..120, |seed| {
        let world = history(seed, false);
        let backwards = gone_backwards(&world);
        assert!(backwards.is_empty(), "{backwards:?}");
        last_good += world.ended.iter().filter(|it| it.is_last_good()).count();
    });
    assert!(
        last_good > 500,
        "only {last_good} last good answers, so little was tested"
    );
}

#[test]
fn they_would_if_a_crash_lost_the_changes() {
    assert!((0..120).any(|seed| !gone_backwards(&history(seed, true)).is_empty()));
}

#[test]
fn a_change_seen_in_one_spelling_ends_the_others_at_once_and_then_renews_them() {
    for (instances, knows_datacenter) in [(0, true), (0, false), (1, true), (1, false), (2, true)] {
        for time_to_renew in [Duration::ZERO, millis(300)] {
            let mut world = World::new(0, |policy| {
                policy.zones[0].datacenter = knows_datacenter.then(|| "dc1".into())
            });
            resolve_all(&mut world, "web");
            world.change(WEB, instances);
            let serial = world.ask(WEB);
            world.wait_exactly_for(serial);
            world.pass(time_to_renew);
            begin_outage(&mut world);
            let ended = resolve_all(&mut world, "web");
            each(&ended, |ended| ended.version() != Some(0));
            if instances > 0 && !time_to_renew.is_zero() {
                each(&ended, |ended| {
                    ended.is_last_good() && ended.version() == Some(1)
                });
            }
        }
    }
}

#[test]
fn a_change_in_size_ends_the_other_spellings_although_an_exchange_came_before_it() {
    let mut world = World::new(0, in_dc1);
    resolve_all(&mut world, "web");
    world.change(WEB, 1);
    resolve_all(&mut world, "web");
    world.change(WEB, 2);
    let serial = world.ask(WEB);
    world.wait_exactly_for(serial);
    begin_outage(&mut world);
    each(&resolve_all(&mut world, "web"), |ended| {
        ended.version() != Some(1)
    });
}

#[test]
fn what_proves_no_removal_costs_no_last_good_answer() {
    let mut world = World::new(0, in_dc1);
    resolve_all(&mut world, "web");
    resolve(&mut world, &("web.service.dc2.consul".into(), rtype::A));
    // The agents know neither this tag nor, like older ones, this way to name a datacenter.
    for name in ["missing.web.service.consul", "web.service.dc1.dc.consul"] {
        assert_eq!(world.resolve(name).rcode(), ResponseCode::NXDomain);
    }
    world.change("web.service.dc2.consul", 0);
    assert_eq!(
        world.resolve("web.service.dc2.consul").rcode(),
        ResponseCode::NXDomain
    );
    begin_outage(&mut world);
    each(&resolve_all(&mut world, "web"), Ended::is_last_good);
}

#[test]
fn a_wake_up_renews_every_spelling_with_no_client_asking_and_ends_any_ttl() {
    let mut world = World::new(0, |policy| {
        policy.zones[0].min_ttl = Duration::from_secs(15)
    });
    world.watch(0);
    resolve_all(&mut world, "web");
    world.pass(millis(1000));
    world.change(WEB, 1);
    world.pass(millis(80));
    assert_eq!(world.resolve(WEB).version(), Some(1));
    world.change(WEB, 2);
    world.pass(millis(1000));
    begin_outage(&mut world);
    each(&resolve_all(&mut world, "web"), |ended| {
        ended.version() == Some(2)
    });
}

#[test]
fn a_server_that_hears_of_a_removal_first_is_not_blamed() {
    let mut world = World::new(0, |_| {});
    world.watch(0);
    world.load(100, 100, |_| WEB.into());
    world.set(1, Conduct::Lagging);
    world.set(2, Conduct::Lagging);
    world.change(WEB, 0);
    world.pass(millis(80));
    each(&world.load(15, 100, |_| WEB.into()), |ended| {
        ended.addresses() == 1
    });
    assert!(world.count(|zone| zone.second_opinions) > 0 && world.blames() == 0);
    world.pass(millis(300));
    assert_eq!(world.resolve(WEB).rcode(), ResponseCode::NXDomain);
}

#[test]
fn a_change_of_one_service_ends_no_answer_of_another() {
    let mut world = World::new(0, |_| {});
    world.watch(0);
    world.load(100, 100, |_| WEB.into());
    // From here on the catalog is not still, and only the service's own watch counts.
    world.change(DB, 1);
    world.load(10, 100, |_| WEB.into());
    let before = world.upstream_queries();
    for _ in 0..100 {
        world.change(DB, 1);
        world.pass(millis(10));
        assert_eq!(world.resolve(WEB).outcome, Outcome::Watched);
    }
    assert_eq!(world.upstream_queries(), before);
}

#[test]
fn what_no_watch_covers_is_renewed_within_30_s_on_a_fixed_budget_and_in_use_comes_first() {
    const NAMES: usize = 2500;
    let name = |index: usize| format!("web{index}.service.consul");
    let mut world = World::new(0, |_| {});
    world.refresh_in_background();
    world.load(NAMES, 20_000, name);
    (0..NAMES)
        .step_by(100)
        .for_each(|index| world.change(&name(index), 2));
    world.pass(Duration::from_secs(14));
    assert_eq!(
        world.upstream_queries(),
        NAMES,
        "none is asked again within 15 s"
    );
    world.pass(Duration::from_secs(16));
    let is_renewed = |world: &World, name: &str, version| {
        let mut given = world.given.iter();
        given.any(|given| given.name == name && given.service.version == version)
    };
    assert!(
        (0..NAMES)
            .step_by(100)
            .all(|index| is_renewed(&world, &name(index), 1))
    );

    world.load_new_names(4000, 20_000);
    world.load(2, 100, |_| WEB.into());
    world.change(WEB, 2);
    let before = world.upstream_queries();
    world.pass(Duration::from_secs(17));
    assert!(world.upstream_queries() - before <= 18 * 200);
    assert!(is_renewed(&world, WEB, 1));
}

#[test]
fn an_answer_is_renewed_only_while_clients_have_used_it_within_max_stale() {
    let mut world = World::new(0, |policy| {
        policy.cache.as_mut().unwrap().max_stale = Duration::from_secs(40)
    });
    world.refresh_in_background();
    world.resolve(WEB);
    world.pass(Duration::from_secs(120));
    assert_eq!(world.upstream_queries(), 3);
    world.engine.store().drop_expired(world.now);
    assert_eq!(world.engine.stats(world.now).cache.bytes, 0);
}

#[test]
fn a_stale_server_loses_to_what_the_good_ones_last_said() {
    let mut world = World::new(0, in_dc1);
    for name in [WEB, DB, "quiet.service.consul"] {
        world.resolve(name);
    }
    world.set(2, Conduct::Partitioned);
    world.pass(crate::trust::STALE_WITHIN);
    world.change(WEB, 1);
    world.change(DB, 0);
    assert_eq!(
        [WEB, DB].map(|name| world.resolve(name).version()),
        [Some(1); 2]
    );
    world.save();
    world.set(0, Conduct::Closed);
    world.set(1, Conduct::Closed);
    for _ in ["before a crash", "after it"] {
        world.pass(millis(2000));
        for _ in 0..2 {
            assert_eq!(
                [WEB, DB].map(|name| world.resolve(name).version()),
                [Some(1); 2]
            );
        }
        for service in ["web", "db"] {
            each(&resolve_all(&mut world, service), |ended| {
                ended.version() != Some(0)
            });
        }
        assert_eq!(
            world.resolve("quiet.service.consul").outcome,
            Outcome::Forwarded
        );
        world.crash();
    }
}

#[test]
fn an_answer_that_a_stale_server_has_confirmed_keeps_its_rank_through_a_restart() {
    let mut world = World::new(0, only(2));
    world.resolve(WEB);
    world.set(1, Conduct::Partitioned);
    world.pass(crate::trust::STALE_WITHIN);
    world.change(WEB, 2);
    world.resolve(WEB);
    world.set(0, Conduct::Partitioned);
    world.pass(crate::trust::STALE_WITHIN);
    world.barred = Some(1);
    assert_eq!(world.resolve(WEB).outcome, Outcome::Forwarded);
    world.barred = None;
    world.save();
    world.set(0, Conduct::Closed);
    world.crash();
    assert_eq!(world.resolve(WEB).version(), Some(1));
}

/// Long enough for the probes to fail, and too short for the API to show a partition.
const PROBES_FAIL_WITHIN: Duration = millis(2100);

#[test]
fn the_answer_of_a_backend_that_fails_its_probe_becomes_the_last_good_one() {
    let mut world = World::new(0, only(1));
    resolve_all(&mut world, "web");
    world.set(0, Conduct::FailingProbe);
    world.pass(PROBES_FAIL_WITHIN);
    world.change(WEB, 2);
    assert!(world.resolve(WEB).is_right());
    for _ in ["before a crash", "after it"] {
        begin_outage(&mut world);
        let ended = world.resolve(WEB);
        assert!(
            ended.is_last_good() && ended.version() == Some(1),
            "{ended:?}"
        );
        world.crash();
    }
}

/// Agent 0 is good. Agent 1 fails its probe, and keeps the catalog as it is now.
fn with_a_cut_off_agent_that_fails_its_probe() -> World {
    let mut world = World::new(0, only(2));
    world.resolve(WEB);
    world.set(1, Conduct::FailingProbe);
    world.pass(PROBES_FAIL_WITHIN);
    world.set(1, Conduct::PartitionedAndFailingProbe);
    world
}

#[test]
fn a_backend_that_fails_its_probe_cannot_bring_back_what_another_spelling_has_ended() {
    let mut world = with_a_cut_off_agent_that_fails_its_probe();
    world.change(WEB, 2);
    let serial = world.ask_as(fixture::client(0), WEB, rtype::SRV);
    world.set(0, Conduct::Closed);
    assert_eq!(world.wait_for(serial).version(), Some(1));
    each(&world.load(10, 100, |_| WEB.into()), |ended| {
        ended.version() != Some(0)
    });
}

#[test]
fn a_removal_is_remembered_through_the_answers_of_backends_that_fail_their_probes() {
    let mut world = World::new(0, only(2));
    world.resolve(WEB);
    world.change(WEB, 2);
    world.resolve(WEB);
    world.set_all(Conduct::FailingProbe);
    world.pass(PROBES_FAIL_WITHIN);
    world.change(WEB, 3);
    assert_eq!(world.resolve(WEB).version(), Some(2));
    // No probe shows that it has gone back to the start of its log.
    world.agents[0].conduct = Conduct::Replaying;
    world.agents[1].conduct = Conduct::Replaying;
    assert_eq!(world.resolve(WEB).version(), Some(2));
}

#[test]
fn a_backend_that_fails_its_probe_and_is_known_to_be_behind_loses_to_a_saved_answer() {
    let mut world = with_a_cut_off_agent_that_fails_its_probe();
    world.change(WEB, 2);
    world.resolve(WEB);
    world.pass(crate::trust::STALE_WITHIN);
    world.save();
    world.set(0, Conduct::Closed);
    world.crash();
    assert_eq!(world.resolve(WEB).version(), Some(1));
    assert_eq!(world.resolve(DB).backend(), Some(1));
}

#[test]
fn a_backend_that_is_behind_is_still_asked_when_nothing_is_stored_and_no_other_has_records() {
    let mut world = with_a_cut_off_agent_that_fails_its_probe();
    world.set(0, Conduct::Blind);
    world.pass(crate::trust::STALE_WITHIN);
    assert_eq!(world.resolve(DB).backend(), Some(1));
}

#[test]
fn a_change_ends_the_other_spellings_once_a_good_backend_confirms_it() {
    let mut world = World::new(0, |policy| {
        in_dc1(policy);
        only(1)(policy);
    });
    resolve_all(&mut world, "web");
    world.set(0, Conduct::FailingProbe);
    world.pass(PROBES_FAIL_WITHIN);
    // The second change comes too soon for the other spellings to be fetched again.
    for instances in [2, 3] {
        world.change(WEB, instances);
        world.resolve(WEB);
        world.pass(millis(10));
    }
    world.resolve(WEB);
    world.reload(|policy| policy.zones[0].backends[0].address = fixture::backend_address(1));
    assert_eq!(world.resolve(WEB).backend(), Some(1));
    begin_outage(&mut world);
    each(&resolve_all(&mut world, "web"), |ended| {
        ended.version() != Some(1)
    });
}

#[test]
fn a_service_that_returns_does_not_bring_back_its_removed_instances() {
    let mut world = with_a_cut_off_agent_that_fails_its_probe();
    world.change(WEB, 0);
    world.resolve(WEB);
    world.change(WEB, 2);
    let serial = world.ask_as(fixture::client(0), WEB, rtype::SRV);
    world.set(0, Conduct::Closed);
    assert_eq!(world.wait_for(serial).version(), Some(2));
    assert_ne!(world.resolve(WEB).version(), Some(0));
}

#[test]
fn an_instance_that_a_good_backend_has_given_again_is_back_in_every_spelling() {
    let mut world = with_a_cut_off_agent_that_fails_its_probe();
    world.set_unseen(0, Conduct::Blind);
    assert_eq!(world.resolve(WEB).rcode(), ResponseCode::NXDomain);
    world.set(0, Conduct::Honest);
    let serial = world.ask_as(fixture::client(0), WEB, rtype::SRV);
    world.agents[0].passes_probes = false;
    world.set(0, Conduct::Closed);
    assert!(world.wait_for(serial).is_right());
    assert!(world.resolve(WEB).is_right());
}

#[test]
fn what_is_learned_while_the_saved_answers_load_outlasts_them() {
    let mut world = World::new(0, in_dc1);
    for service in ["web", "db", "quiet"] {
        resolve_all(&mut world, service);
    }
    world.save();
    world.crash_without_loading();
    world.change(WEB, 0);
    world.change(DB, 2);
    assert_eq!(
        [WEB, DB].map(|name| world.resolve(name).version()),
        [Some(1); 2]
    );
    begin_outage(&mut world);
    world.load_saved();
    for _ in ["after the load", "after another crash"] {
        for service in ["web", "db"] {
            each(&resolve_all(&mut world, service), |ended| {
                ended.version() != Some(0)
            });
        }
        each(&resolve_all(&mut world, "quiet"), Ended::is_last_good);
        world.crash();
    }
}

#[test]
fn no_traffic_in_any_zone_pushes_out_a_service() {
    let mut world = World::new(0, |policy| {
        crate::names::add_names(policy);
        policy.zones.iter_mut().for_each(|zone| zone.allow = None);
        policy.zones[0].min_ttl = millis(300);
        policy.cache.as_mut().unwrap().bytes = 1 << 20;
    });
    let service = |index: usize| format!("web{index}.service.consul");
    world.load(200, 5000, service);
    for index in 0..2500 {
        let junk = [
            (format!("missing{index}.service.consul"), rtype::A),
            (format!("missing{index}.web0.service.consul"), rtype::A),
            (format!("any{index}.query.consul"), rtype::A),
            (format!("any{index}.example"), rtype::A),
            (service(0), 300 + index),
        ];
        for (name, qtype) in junk {
            world.ask_as(fixture::client(0), &name, qtype);
        }
        world.pass(millis(5));
    }
    let cache = world.engine.stats(world.now).cache;
    assert!((900_000..=1 << 20).contains(&cache.bytes), "{cache:?}");
    begin_outage(&mut world);
    each(&world.load(200, 5000, service), Ended::is_last_good);
}

#[test]
fn a_service_that_is_never_stale_is_watched_but_fails_in_an_outage() {
    let mut world = World::new(0, |policy| {
        policy.zones[0].never_stale = NeverStale::new(&["d*"])
    });
    world.watch(0);
    world.resolve(WEB);
    resolve_all(&mut world, "db");
    assert_eq!(
        world.load(100, 100, |_| DB.into())[99].outcome,
        Outcome::Watched
    );
    world.forget_last_good();
    begin_outage(&mut world);
    world.pass(millis(2000));
    each(&resolve_all(&mut world, "db"), |ended| {
        ended.rcode() == ResponseCode::ServFail
    });
    assert!(world.resolve(WEB).is_last_good());
}

#[test]
fn an_answer_that_changes_with_no_wake_up_stops_its_reuse_for_a_minute() {
    let mut world = World::new(0, |_| {});
    world.watch(0);
    world.load(100, 100, |_| WEB.into());
    world.change_unseen(WEB, 2);
    world.pass(Duration::from_secs(5));
    each(&world.load(150, 100, |_| WEB.into()), |ended| {
        ended.outcome == Outcome::Forwarded
    });
    let doubts = world.engine.store().survey_for_watch(world.now).doubts;
    assert!(matches!(&doubts[..], [doubt] if doubt.cause == DoubtCause::Unexplained));
    world.pass(Duration::from_secs(60));
    assert_eq!(
        world.load(10, 100, |_| WEB.into())[9].outcome,
        Outcome::Watched
    );
}
