//! Random histories, each from a seed. The world checks every reply.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use dnsgate::{
    backend::{Health, Verdict},
    engine::{Client, Transport},
    policy::{Policy, Strategy, ZoneKind},
    wire::rtype,
};
use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

use crate::{
    fixture::{self, backend_address},
    names::{add_names, insider},
    world::{AGENTS, Conduct, Ended, Exception, MANY, World, millis},
};

/// `seeds`, or the range in `DNSGATE_SEEDS`, such as `5000..9000`.
pub fn each_seed(seeds: Range<u64>, mut history: impl FnMut(u64)) {
    let chosen = std::env::var("DNSGATE_SEEDS").ok().map(|range| {
        let (first, end) = range
            .split_once("..")
            .expect("DNSGATE_SEEDS is a range, such as 0..100");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let fails = |&seed: &u64| {
        catch_unwind(AssertUnwindSafe(|| history(seed)))
            .inspect_err(|_| eprintln!("in seed {seed}"))
            .is_err()
    };
    let failed: Vec<_> = chosen.unwrap_or(seeds).filter(fails).take(10).collect();
    assert!(failed.is_empty(), "the first failing seeds are {failed:?}");
}

/// Any zones, members and options, under caps small enough to be reached.
fn random_policy(rng: &mut StdRng) -> Policy {
    let mut policy = fixture::policy();
    (
        policy.limits.flights,
        policy.limits.waiters,
        policy.limits.backend_attempts,
    ) = (8, 12, 5);
    policy.cache = policy.cache.filter(|_| rng.random_bool(0.8));
    let consul = policy.zones.remove(0);
    for (name, kind) in [
        ("consul", ZoneKind::Consul),
        ("example", ZoneKind::Dns),
        ("dc2.consul", ZoneKind::Consul),
    ] {
        let mut zone = consul.clone();
        (zone.name, zone.kind, zone.backends) = (name.parse().unwrap(), kind, Vec::new());
        for index in 0..AGENTS {
            let mut backend = Verdict::new(backend_address(index), Health::Good);
            (backend.drained, backend.preferred) = (rng.random_bool(0.1), rng.random_bool(0.8));
            zone.backends
                .extend(rng.random_bool(0.6).then_some(backend));
        }
        zone.strategy = *[Strategy::Hedge, Strategy::Race, Strategy::Ordered]
            .choose(rng)
            .unwrap();
        zone.deadline = millis(*[100, 700, 2000].choose(rng).unwrap());
        zone.min_ttl = millis(*[0, 0, 300].choose(rng).unwrap());
        zone.confirm_nxdomain = rng.random_bool(0.8);
        policy.zones.extend(rng.random_bool(0.85).then_some(zone));
    }
    policy
}

/// One agent heals, restarts, or gets a fault.
pub fn disturb(world: &mut World, agents: usize) {
    let (agent, closed_for) = (
        world.rng.random_range(..agents),
        millis(world.rng.random_range(5..800)),
    );
    let (fault, replays_for) = (
        *Conduct::FAULTS.choose(&mut world.rng).unwrap(),
        millis(world.rng.random_range(..2000)),
    );
    match world.rng.random_range(0..10) {
        0..4 => world.set(agent, Conduct::Honest),
        4 => world.restart(agent, closed_for, replays_for),
        _ => world.set(agent, fault),
    }
}

pub fn random_wait(world: &mut World) {
    let micros = *[0, 0, 300, 4000, 30_000, 250_000, 900_000]
        .choose(&mut world.rng)
        .unwrap();
    world.pass(Duration::from_micros(micros));
}

/// Mostly A, as clients ask.
fn ask_any_type(world: &mut World, client: Client, name: &str) {
    let types = [
        rtype::A,
        rtype::A,
        rtype::A,
        rtype::SRV,
        rtype::AAAA,
        rtype::TXT,
    ];
    let qtype = *types.choose(&mut world.rng).unwrap();
    // No datagram holds a large answer.
    let transport = if name.starts_with("large") {
        Transport::Tcp
    } else {
        client.transport
    };
    world.ask_as(
        Client {
            transport,
            ..client
        },
        name,
        qtype,
    );
}

/// Counts how often each exception was needed.
#[derive(Default)]
struct Excuses {
    queries: usize,
    needed: BTreeMap<Exception, usize>,
}

impl Excuses {
    fn count(&mut self, ended: &[Ended]) {
        self.queries += ended.len();
        for exception in ended.iter().filter_map(|ended| ended.exception) {
            *self.needed.entry(exception).or_default() += 1;
        }
    }

    #[track_caller]
    fn assert_within_ceilings(&self) {
        let Self { queries, needed } = self;
        println!("of {queries} queries: {needed:?}");
        for (exception, count) in needed {
            assert!(
                count * 10_000 <= exception.ceiling() * queries,
                "{count} of {queries} queries needed {exception:?}"
            );
        }
    }
}

#[test]
fn every_exception_is_documented() {
    for exception in Exception::ALL {
        let row = format!("\n| {}", exception.documented_as());
        assert!(
            include_str!("../../docs/failures.md").contains(&row),
            "{exception:?}"
        );
    }
}

#[test]
fn the_promises_hold_under_any_settings_and_reloads() {
    let (mut excuses, mut right) = (Excuses::default(), 0);
    each_seed(0..300, |seed| {
        let mut world = World::with_verdict(Health::Unprobed, fixture::policy(), seed);
        for step in 0..80 {
            if step == 0 || world.rng.random_bool(0.04) {
                let policy = random_policy(&mut world.rng);
                world.reload(|settings| *settings = policy);
            }
            if world.rng.random_bool(0.15) {
                disturb(&mut world, AGENTS);
            }
            let rng = &mut world.rng;
            let label = ["web", "web", "kept", "missing", "cname", "cycle"]
                .choose(rng)
                .unwrap();
            let zone = [
                "service.consul",
                "service.consul",
                "service.dc2.consul",
                "example",
            ]
            .choose(rng)
            .unwrap();
            let name = format!("{label}{}.{zone}", rng.random_range(0..3));
            ask_any_type(&mut world, fixture::client(0), &name);
            random_wait(&mut world);
        }
        world.come_to_rest();
        excuses.count(&world.ended);
        right += world.ended.iter().filter(|ended| ended.is_right()).count();
    });
    excuses.assert_within_ceilings();
    let asked = excuses.queries;
    assert!(
        right * 3 > asked,
        "only {right} of {asked} answers were right, so little was tested"
    );
}

const NAMES: [&str; 6] = ["web0", "web1", "web2", "kept0", "missing0", "large0"];

/// The default settings before three agents, while the catalog changes and everything else goes wrong.
fn history(seed: u64) -> Vec<Ended> {
    let mut world = World::new(seed, |_| {});
    if seed % 2 == 1 {
        world.watch(0);
    }
    for _ in 0..150 {
        let name = format!("{}.service.consul", NAMES.choose(&mut world.rng).unwrap());
        let rng = &mut world.rng;
        let instances = if name.starts_with("large") {
            [1, MANY, MANY]
        } else {
            [0, 1, 3]
        };
        let (instances, time) = (
            *instances.choose(rng).unwrap(),
            millis(rng.random_range(400..3000)),
        );
        match rng.random_range(0..200) {
            0..12 => disturb(&mut world, 3),
            // `web0` is never removed, so its last good answer is always owed.
            12..28 => world.change(&name, instances.max(name.starts_with("web0").into())),
            28 => (0..3).for_each(|agent| world.restart(agent, millis(50), time)),
            29 => world.set_all(Conduct::Blind),
            30 => world.set_all(Conduct::Frozen),
            31..35 => world.set_all(Conduct::Honest),
            35 => world.pause(time),
            36 => world.reload(|policy| policy.zones[0].backends.rotate_left(1)),
            37 => world.reload(|policy| policy.cache.as_mut().unwrap().bytes ^= 48 << 20),
            38 => drop(world.flush(&name)),
            39 => world
                .watcher
                .iter_mut()
                .for_each(|watcher| watcher.is_deaf = !watcher.is_deaf),
            _ => {}
        }
        ask_any_type(&mut world, fixture::client(0), &name);
        random_wait(&mut world);
    }
    world.come_to_rest();
    world.ended
}

fn check_histories(seeds: Range<u64>) {
    let (mut outcomes, mut excuses) = (BTreeSet::new(), Excuses::default());
    each_seed(seeds, |seed| {
        let ended = history(seed);
        outcomes.extend(ended.iter().map(|ended| ended.outcome.as_str()));
        excuses.count(&ended);
    });
    excuses.assert_within_ceilings();
    for outcome in [
        "forwarded",
        "coalesced",
        "cached",
        "watched",
        "stale",
        "timeout",
        "backend_error",
    ] {
        assert!(
            outcomes.contains(outcome),
            "no query ended as {outcome}, so that was not tested"
        );
    }
}

#[test]
fn the_promises_hold_while_the_catalog_changes_first_seeds() {
    check_histories(0..150);
}

#[test]
fn the_promises_hold_while_the_catalog_changes_further_seeds() {
    check_histories(150..300);
}

#[test]
fn the_promises_hold_through_aliases_cnames_and_fallbacks_and_no_zone_leaks() {
    let (mut excuses, mut from_closed_zone) = (Excuses::default(), 0);
    each_seed(0..100, |seed| {
        let mut world = World::new(seed, |policy| {
            add_names(policy);
            policy.zones[0].fallback = (seed % 2 == 0).then(|| policy.zones[1].name.clone());
        });
        for _ in 0..100 {
            if world.rng.random_bool(0.1) {
                disturb(&mut world, 4);
            }
            let rng = &mut world.rng;
            let label = ["web0", "kept0", "missing0", "cname0", "cycle"]
                .choose(rng)
                .unwrap();
            let zone = ["service.consul", "service.sd.test", "example"]
                .choose(rng)
                .unwrap();
            let client = if rng.random() {
                insider()
            } else {
                fixture::client(0)
            };
            ask_any_type(&mut world, client, &format!("{label}.{zone}"));
            random_wait(&mut world);
        }
        world.come_to_rest();
        excuses.count(&world.ended);
        from_closed_zone += world
            .ended
            .iter()
            .filter(|it| it.backend() == Some(3) && !it.name.ends_with("example"))
            .count();
    });
    excuses.assert_within_ceilings();
    assert_ne!(
        from_closed_zone, 0,
        "no query reached the other zone, so little was tested"
    );
}

/// No probe ever notices here, so this is blame and hedging alone.
#[test]
fn while_one_backend_is_right_every_query_is() {
    each_seed(0..Conduct::FAULTS.len() as u64 * 3, |seed| {
        let mut world = World::new(seed, |_| {});
        let (fault, variant) = (
            Conduct::FAULTS[seed as usize / 3 % Conduct::FAULTS.len()],
            seed % 3,
        );
        let (queries, per_second) = if variant == 1 {
            (1000, 20_000)
        } else {
            (400, 100)
        };
        world.load_new_names(50, per_second);
        world.set_unseen(0, fault);
        // Two agents that both deny a name are believed.
        if variant == 2 && fault != Conduct::Blind {
            world.set_unseen(1, fault);
        }
        let name = |index| {
            format!(
                "{}{index}.service.consul",
                if index % 25 == 0 { "missing" } else { "web" }
            )
        };
        for ended in world.load(queries, per_second, name) {
            assert!(
                ended.is_right() && ended.took < millis(1000),
                "{fault:?}: {ended:?}"
            );
        }
        // A truncated answer has to be fetched again.
        let upstream = world.upstream_queries();
        assert!(
            upstream <= 50 + queries * 5 / 4 || fault == Conduct::Truncating,
            "{fault:?}: {upstream} upstream"
        );
        world.come_to_rest();
    });
}
