//! Aliases, CNAMEs, access by zone and fallbacks, while backends fail.

use dnsgate::{
    backend::{Health, Verdict},
    engine::{Client, Outcome, Transport},
    policy::{AccessList, Policy, Strategy, ZoneKind},
    wire::rtype,
};
use hickory_proto::op::ResponseCode;

use crate::{
    WEB, each,
    fixture::{self, backend_address},
    world::{Conduct, Ended, World, millis},
};

const ALIASED_WEB: &str = "web.service.sd.test";
const CNAME: &str = "cname.service.consul";
const RESOLVER: usize = 3;

/// Consul has the alias `sd.test`, and a resolver has the zone `example`, which only 10.1.0.0/16 may use.
pub fn add_names(policy: &mut Policy) {
    let mut resolver = policy.zones[0].clone();
    (resolver.name, resolver.kind) = ("example".parse().unwrap(), ZoneKind::Dns);
    resolver.backends = vec![Verdict::new(backend_address(RESOLVER), Health::Good)];
    resolver.allow = Some(AccessList::new(&["10.1.0.0/16".parse().unwrap()]));
    policy.zones[0].aliases = vec!["sd.test".parse().unwrap()];
    policy.zones.push(resolver);
}

fn with_fallback() -> World {
    World::new(0, |policy| {
        add_names(policy);
        policy.zones[0].fallback = Some(policy.zones[1].name.clone());
    })
}

pub fn insider() -> Client {
    Client {
        peer: ([10, 1, 0, 1], 40_000).into(),
        transport: Transport::Tcp,
        ..fixture::client(0)
    }
}

fn resolve_inside(world: &mut World, name: &str) -> Ended {
    let serial = world.ask_as(insider(), name, rtype::A);
    world.wait_for(serial)
}

#[test]
fn both_spellings_share_flights_stored_answers_and_the_watch() {
    let mut world = World::new(0, add_names);
    world.watch(0);
    world.pass(millis(10));
    let serials = [WEB, ALIASED_WEB].map(|name| world.ask(name));
    assert_eq!(
        serials.map(|serial| world.wait_for(serial).outcome),
        [Outcome::Forwarded, Outcome::Coalesced]
    );
    world.load(5, 100, |_| WEB.into());
    assert_eq!(world.resolve(ALIASED_WEB).outcome, Outcome::Watched);
    assert_eq!(world.upstream_queries(), 6);
    world.set_all(Conduct::Closed);
    world.pass(millis(3000));
    assert!(world.resolve(ALIASED_WEB).is_last_good());
}

#[test]
fn clients_that_share_a_flight_each_get_as_much_of_a_chain_as_they_may_see() {
    for insider_first in [true, false] {
        let mut world = World::new(0, add_names);
        let mut clients = [insider(), fixture::client(0)];
        clients.rotate_left(insider_first.into());
        let serials = clients.map(|client| world.ask_as(client, CNAME, rtype::A));
        let ended = serials.map(|serial| world.wait_for(serial));
        assert_eq!(
            ended.map(|ended| ended.reply.answers.len()),
            if insider_first { [1, 2] } else { [2, 1] }
        );
    }
}

#[test]
fn a_chain_is_whole_from_last_good_answers_within_the_usual_wait() {
    let mut world = World::new(0, add_names);
    resolve_inside(&mut world, CNAME);
    world.set_all(Conduct::Frozen);
    let ended = resolve_inside(&mut world, CNAME);
    assert!(
        ended.is_last_good() && ended.addresses() == 1 && ended.took <= millis(425),
        "{ended:?}"
    );
}

#[test]
fn a_second_lookup_does_not_extend_the_deadline_nor_shorten_anothers() {
    let mut world = World::new(0, add_names);
    (0..3).for_each(|agent| world.set_unseen(agent, Conduct::Slow(1500)));
    world.set_unseen(RESOLVER, Conduct::Slow(1000));
    let chained = world.ask_as(insider(), CNAME, rtype::A);
    world.pass(millis(1600));
    assert!(resolve_inside(&mut world, "web0.example").is_right());
    let chained = world.wait_for(chained);
    assert_eq!(
        (chained.rcode(), chained.took),
        (ResponseCode::ServFail, millis(1990))
    );
}

#[test]
fn names_that_a_zone_denies_or_fails_go_to_its_fallback() {
    for fault in [Conduct::Blind, Conduct::Error(2), Conduct::Closed] {
        let mut world = with_fallback();
        (0..3).for_each(|agent| world.set_unseen(agent, fault));
        assert_eq!(
            resolve_inside(&mut world, WEB).backend(),
            Some(RESOLVER),
            "{fault:?}"
        );
        assert_eq!(
            world.resolve(WEB).addresses(),
            0,
            "{fault:?}: the fallback is closed to this client"
        );
    }
}

#[test]
fn a_last_good_answer_comes_before_the_fallback_whose_nxdomain_never_ends_it() {
    let mut world = with_fallback();
    world.resolve(WEB);
    (0..3).for_each(|agent| world.set(agent, Conduct::Error(2)));
    world.set_unseen(RESOLVER, Conduct::Blind);
    let other_type = world.ask_as(insider(), WEB, rtype::AAAA);
    assert_eq!(world.wait_for(other_type).rcode(), ResponseCode::NXDomain);
    let ended: Vec<_> = (0..5).map(|_| resolve_inside(&mut world, WEB)).collect();
    each(&ended, |ended| {
        ended.is_last_good() && ended.backend() != Some(RESOLVER)
    });
}

#[test]
fn a_fallbacks_answer_is_saved_and_restored() {
    let mut world = with_fallback();
    (0..3).for_each(|agent| world.set_unseen(agent, Conduct::Error(2)));
    resolve_inside(&mut world, WEB);
    let saved: Vec<_> = world.engine.store().list(&[0], world.now).collect();
    assert!(
        fixture::engine(world.engine.policy().clone(), 1, world.now)
            .store()
            .restore(&saved[0], world.now)
    );
}

/// No packet leaves the engine here, and the test plays the cloud.
#[test]
fn a_fallback_that_cloud_dns_sends_back_is_caught_at_once() {
    let mut policy = with_fallback().engine.policy().clone();
    policy.zones[0].backends.clear();
    policy.zones[1].backends = vec![Verdict::new(
        ([169, 254, 169, 254], 53).into(),
        Health::Good,
    )];
    policy.zones[1].allow = None;
    let now = std::time::Instant::now();
    let mut engine = fixture::engine(policy, 0, now);
    let forwarder = Client {
        peer: ([35, 199, 192, 5], 40_000).into(),
        ..fixture::client(0)
    };
    for hop in 0..2 {
        engine.handle_query(
            &fixture::query(hop, WEB),
            &forwarder,
            now + millis(hop.into()),
        );
    }
    assert_eq!(
        (
            engine.outbox.datagrams.items.len(),
            engine.outbox.replies.items.len()
        ),
        (1, 1)
    );
    let stats = engine.stats(now);
    assert!(
        stats
            .zones
            .values()
            .flat_map(|zone| zone.queries.keys())
            .all(|labels| labels.outcome == Outcome::Loop)
    );
}

#[test]
fn the_target_of_a_cname_is_hedged_within_the_deadline_of_the_first_zone() {
    let mut world = World::new(0, |policy| {
        add_names(policy);
        policy.zones[0].deadline = millis(100);
        policy.zones[1].strategy = Strategy::Ordered;
        let second = Verdict::new(backend_address(RESOLVER + 1), Health::Good);
        policy.zones[1].backends.push(second);
    });
    // A backend that has always been slow is given long before another is asked.
    world.set_unseen(RESOLVER, Conduct::Slow(150));
    world.set_unseen(RESOLVER + 1, Conduct::Slow(300));
    for index in 0..20 {
        resolve_inside(&mut world, &format!("web{index}.example"));
    }
    world.set_unseen(RESOLVER + 1, Conduct::Honest);
    let ended = resolve_inside(&mut world, CNAME);
    assert!(ended.is_right() && !ended.is_last_good(), "{ended:?}");
}
