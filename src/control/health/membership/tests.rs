use std::time::Duration;

use super::*;
use crate::{
    backend::Health,
    config::{Config, ConsulConfig, ZoneConfig},
    control::health::{
        finding::Finding, freshness::CatchUp, prepare, probe::Contact, round::HealthHistory,
    },
};

fn membership(zone: &str, backends: &[&str], earlier: Option<Membership>) -> Membership {
    let mut config = Config::default();
    config.server.state_dir = tempfile::tempdir().unwrap().path().into();
    config.zones = vec![ZoneConfig {
        name: zone.parse().unwrap(),
        backends: backends.iter().map(|text| text.parse().unwrap()).collect(),
        consul: Some(ConsulConfig {
            http: "http://127.0.0.1:1".parse().ok(),
            ..ConsulConfig::default()
        }),
        ..ZoneConfig::default()
    }];
    Membership::new(prepare(&config).unwrap().zones.remove(0), earlier)
}

/// A round that starts now.
fn round(finding: Finding) -> Round {
    let contact = if finding.health == Health::Silent {
        Contact::Silent
    } else {
        Contact::Replied
    };
    let (history, passed) = (HealthHistory::default(), finding.health.is_usable());
    Round {
        started: Instant::now(),
        history,
        finding,
        contact,
        catch_up: CatchUp::Done,
        passed,
    }
}

fn ips(list: &[&str]) -> Vec<IpAddr> {
    list.iter().map(|text| text.parse().unwrap()).collect()
}

fn addresses(membership: &Membership) -> Vec<String> {
    membership
        .members()
        .iter()
        .map(|member| member.report.address.to_string())
        .collect()
}

/// Each backend's cause, once each has passed its probe from the datacenter given for it.
fn causes(membership: &mut Membership, datacenters: &[&str]) -> Vec<&'static str> {
    for (address, datacenter) in addresses(membership).iter().zip(datacenters) {
        let mut history = HealthHistory::default();
        history.datacenter = Some(datacenter.to_string());
        membership.record(
            address.parse().unwrap(),
            Round {
                history,
                ..round(Finding::healthy())
            },
            false,
        );
    }
    membership
        .members()
        .iter()
        .map(|member| member.report.cause)
        .collect()
}

#[test]
fn only_a_current_list_removes_servers() {
    let mut membership = membership("consul", &["192.0.2.2:1053"], None);
    membership.set_servers(ips(&["192.0.2.2", "192.0.2.1"]), true);
    membership.set_servers(ips(&["192.0.2.3"]), false);
    assert_eq!(
        addresses(&membership),
        ["192.0.2.2:1053", "192.0.2.1:1053", "192.0.2.3:1053"]
    );
    membership.set_servers(ips(&["192.0.2.3"]), true);
    assert_eq!(addresses(&membership), ["192.0.2.2:1053", "192.0.2.3:1053"]);
}

#[test]
fn bind_addresses_and_the_gateways_own_listeners_are_skipped() {
    let mut membership = membership("consul", &["192.0.2.1:53"], None);
    membership.set_servers(
        ips(&[
            "0.0.0.0",
            "::",
            "::ffff:0.0.0.0",
            "127.0.0.9",
            "::1",
            "224.0.0.1",
            "127.0.0.53",
        ]),
        true,
    );
    assert_eq!(addresses(&membership), ["192.0.2.1:53", "127.0.0.53:53"]);
    assert_eq!(membership.report().notes.len(), 5);
}

#[test]
fn this_hosts_server_is_not_listed_again_beside_loopback() {
    let local: LocalAddresses = ["192.0.2.1/32".parse().unwrap()].into_iter().collect();
    for (backend, expected) in [("127.0.0.1", 2), ("192.0.2.9", 3)] {
        let mut membership = membership("consul", &[backend], None);
        membership.servers = ips(&["192.0.2.1", "192.0.2.2"]);
        assert_eq!(membership.candidates(&local).len(), expected);
    }
}

#[test]
fn a_huge_list_is_cut_and_noted() {
    let mut membership = membership("consul", &["192.0.2.1"], None);
    membership.set_servers(
        (0..=255).map(|host| [198, 51, 100, host].into()).collect(),
        true,
    );
    assert_eq!(membership.members().len(), MAX_BACKENDS);
    assert_eq!(
        membership.report().notes,
        ["only the first 64 backends are used"]
    );
}

#[test]
fn the_datacenter_is_that_of_most_named_backends() {
    let three = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];
    let (right, wrong) = ("healthy", "wrong_datacenter");
    assert_eq!(
        causes(&mut membership("consul", &three, None), &["b", "a", "a"]),
        [wrong, right, right]
    );
    assert_eq!(
        causes(&mut membership("consul", &three[..2], None), &["b", "a"]),
        [right, wrong]
    );
    assert_eq!(
        causes(&mut membership("a.consul", &three, None), &["b", "c", "c"]),
        [right; 3]
    );

    let mut moved = membership("consul", &three[..1], None);
    moved.set_servers(ips(&three[1..]), true);
    assert_eq!(causes(&mut moved, &["b", "a", "a"]), [right, wrong, wrong]);
}

#[test]
fn a_reload_keeps_verdicts_addresses_and_servers() {
    let mut before = membership("consul", &["192.0.2.1", "agents.test"], None);
    before.set_host(&"agents.test".parse().unwrap(), Ok(ips(&["192.0.2.2"])));
    before.set_servers(ips(&["192.0.2.3"]), true);
    causes(&mut before, &["a"; 3]);
    let mut after = membership("consul", &["192.0.2.4", "agents.test"], Some(before));
    assert_eq!(
        addresses(&after),
        ["192.0.2.4:8600", "192.0.2.2:8600", "192.0.2.3:8600"]
    );
    assert_eq!(causes(&mut after, &[]), ["unprobed", "healthy", "healthy"]);
}

#[test]
fn of_stale_backends_only_the_most_recent_are_used() {
    let mut membership = membership("consul", &["192.0.2.1", "192.0.2.2", "192.0.2.3"], None);
    let now = Instant::now();
    for (address, (seconds, index)) in addresses(&membership)
        .iter()
        .zip([(0, 5), (60, 8), (61, 9)])
    {
        let mut history = HealthHistory::default();
        (history.catalog.leader_contact, history.catalog.index) =
            (Some(now + Duration::from_secs(seconds)), Some(index));
        let finding = Finding::new(Health::Stale, "no_leader", "");
        membership.record(
            address.parse().unwrap(),
            Round {
                history,
                ..round(finding)
            },
            false,
        );
    }
    let states: Vec<_> = membership
        .members()
        .iter()
        .map(|member| member.report.state())
        .collect();
    assert_eq!(states, ["down", "stale", "stale"]);
}

#[test]
fn silence_makes_a_backend_away_and_any_replies_bring_it_back() {
    use Health::{Good, Silent, Wrong};
    let mut membership = membership("consul", &["192.0.2.1"], None);
    let address = membership.members()[0].report.address;
    let after = [Good, Silent, Silent, Wrong, Good].map(|health| {
        let cause = if health == Wrong { "wrong" } else { "other" };
        membership.record(address, round(Finding::new(health, cause, "")), false);
        let report = &membership.members()[0].report;
        (report.health, report.away)
    });
    assert_eq!(
        after,
        [
            (Good, false),
            (Good, false),
            (Silent, true),
            (Silent, true),
            (Wrong, false)
        ]
    );
}

#[test]
fn a_request_is_served_by_the_first_round_that_starts_after_it_even_across_a_reload() {
    let mut before = membership("consul", &["192.0.2.1"], None);
    let (address, earlier) = (
        before.members()[0].report.address,
        round(Finding::healthy()),
    );
    let asked = earlier.started + Duration::from_nanos(1);
    before.request_round(address, true, asked);
    before.record(address, earlier, true);
    assert!(before.members()[0].report.away);

    let mut after = membership("consul", &["192.0.2.1"], Some(before));
    assert!(after.inputs(address).requested);
    after.record(
        address,
        Round {
            started: asked,
            ..round(Finding::healthy())
        },
        true,
    );
    let results: Vec<_> = after
        .take_results()
        .iter()
        .map(|result| (result.started, result.passed))
        .collect();
    assert_eq!(results, [(asked.into_std(), true)]);
    assert!(!after.inputs(address).requested);
}

#[test]
fn a_request_for_a_backend_that_is_gone_fails() {
    let mut before = membership("consul", &["192.0.2.1"], None);
    let address = before.members()[0].report.address;
    before.request_round(address, false, Instant::now());
    let mut after = membership("consul", &["192.0.2.2"], Some(before));
    after.request_round(address, false, Instant::now());
    assert_eq!(
        after
            .take_results()
            .iter()
            .map(|result| result.passed)
            .collect::<Vec<_>>(),
        [false; 2]
    );
}
