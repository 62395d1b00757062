//! The machine and the set, one observation at a time.

use std::{
    net::SocketAddr,
    time::{Duration, Instant, SystemTime},
};

use super::*;
use crate::consul::ApiError;

const THRESHOLDS: Thresholds = Thresholds {
    rise: 2,
    fall: 2,
    max_lag: Duration::from_secs(2),
};

/// What a round sees, by letter:
///
/// - `g` all is well, `n` no leader, `b` five entries behind, `u` no word from the leader, `x` the API is closed,
///   `t` it times out, `0` it is not used;
/// - `s` silence with the API closed, `c` a closed port, `w` NXDOMAIN, `W` that with no leader, `f` a failed canary,
///   `-` nothing was sent.
fn observation(letter: char, round: Round) -> Observation {
    let failure = |health, cause| Err(Diagnosis::new(health, cause, ""));
    let (contact, probes) = match letter {
        's' => (Contact::Silent, failure(Health::Silent, Cause::NoReply)),
        'c' => (
            Contact::PortClosed,
            failure(Health::Silent, Cause::PortClosed),
        ),
        'w' | 'W' => (Contact::Replied, failure(Health::Wrong, Cause::Nxdomain)),
        '-' => (Contact::Unknown, failure(Health::Unprobed, Cause::Unprobed)),
        _ => (Contact::Replied, Ok(Duration::ZERO)),
    };
    let comparison = match letter {
        'n' | 'W' => Comparison::OutOfTouch(Diagnosis::new(Health::Stale, Cause::NoLeader, "")),
        'b' => Comparison::Lacks(5),
        'u' => Comparison::NoWordFromLeader,
        _ => Comparison::Lacks(0),
    };
    let reading = match letter {
        'x' | 's' | 'c' => Err(ApiError::Closed),
        't' => Err(ApiError::Timeout),
        _ => Ok(Reading {
            at: round.started,
            index: 10,
            last_contact: Some(Duration::ZERO),
            comparison,
            datacenter: None,
        }),
    };
    Observation {
        contact,
        probes,
        failed_canaries: Vec::from_iter(
            (letter == 'f').then(|| "web.service.consul".parse().unwrap()),
        ),
        edns: None,
        api: (letter != '0').then(|| ApiObservation {
            url: String::new(),
            reading,
        }),
    }
}

/// The health after each of these rounds, a second apart, by its first letter. `P` is replaying, and `X` silent.
fn healths_beside(peers: Peers, rounds: &str) -> String {
    let (mut machine, start) = (Machine::default(), Instant::now());
    let mut healths = String::new();
    for (second, letter) in (0..).zip(rounds.chars()) {
        let round = machine.begin_round(THRESHOLDS, start + Duration::from_secs(second));
        machine.observe(round, observation(letter, round), peers, THRESHOLDS);
        healths.push(char::from(b"GSURWBPX"[machine.health() as usize]));
    }
    healths
}

#[test]
fn rounds_move_the_health_by_the_rules() {
    for (rounds, expected, rule) in [
        (
            "gwgww",
            "GGGGW",
            "the first round decides, and later ones are counted",
        ),
        ("wgwgg", "WWWWG", "a backend rises by the count"),
        ("gngg", "GSSG", "Consul's own word lowers at once"),
        ("g---", "GGGG", "a probe that was not sent changes nothing"),
        ("gsswg", "GGXXW", "any replies end a silence"),
        (
            "gssnn",
            "GGXXS",
            "a silent agent that returns with no leader is stale",
        ),
        ("gssxx", "GGXXG", "a closed API shows no restart"),
        ("gcnnng", "GXXRRS", "a restarted agent needs a leader"),
        ("gcbbgg", "GXPPWG", "a restarted agent must catch up"),
        ("wWw", "WBW", "a failed probe does not hide an old catalog"),
        ("gbttt", "GSSSS", "an API that times out shows no recovery"),
        ("gbutt", "GSSSS", "nor after its leader's silence"),
        ("gttt", "GGGG", "nor does it show a fault"),
        ("gbgg", "GSSG", "an agent that has run all along only lags"),
    ] {
        assert_eq!(healths_beside(Peers::default(), rounds), expected, "{rule}");
    }
}

#[test]
fn a_restarted_agent_whose_catalog_cannot_be_checked_waits_out_the_longest_replay() {
    for unknown in ["x", "u"] {
        let healths = healths_beside(Peers::default(), &format!("gc{}", unknown.repeat(12)));
        assert_eq!(healths.rfind('R'), Some(11), "{healths}");
    }
}

#[test]
fn a_thawed_agent_is_complete_only_until_it_froze() {
    let (mut machine, start) = (Machine::default(), Instant::now());
    for (second, letter) in (0..).zip("gssnnn".chars()) {
        let round = machine.begin_round(THRESHOLDS, start + Duration::from_secs(second));
        machine.observe(
            round,
            observation(letter, round),
            Peers::default(),
            THRESHOLDS,
        );
    }
    let verdict = machine.verdict(Verdict::new(address(1), Health::Good));
    assert_eq!(
        (verdict.health, verdict.leader_contact),
        (Health::Stale, Some(start))
    );
}

#[test]
fn a_failed_canary_takes_nobody_out_and_lets_in_nobody_who_lacked_it() {
    let resolving = Peers {
        resolve_canaries: true,
        ..Peers::default()
    };
    assert_eq!(healths_beside(resolving, "gfff"), "GGGG");
    assert_eq!(healths_beside(Peers::default(), "wwff"), "WWWG");
    assert_eq!(healths_beside(resolving, "wwfffgg"), "WWWWWWG");
}

#[test]
fn a_request_is_served_only_by_a_round_that_begins_after_it() {
    let (mut machine, start) = (Machine::default(), Instant::now());
    let asked = start + Duration::from_millis(1);
    let thresholds = Thresholds {
        rise: 1,
        ..THRESHOLDS
    };
    let earlier = machine.begin_round(thresholds, start);
    machine.request_round(true, asked);
    machine.observe(
        earlier,
        observation('g', earlier),
        Peers::default(),
        thresholds,
    );
    assert_eq!(
        (machine.health(), machine.has_request()),
        (Health::Returning, true)
    );
    let later = machine.begin_round(thresholds, asked);
    assert!(machine.observe(later, observation('g', later), Peers::default(), thresholds));
    assert_eq!(
        (machine.health(), machine.has_request()),
        (Health::Good, false)
    );
}

fn address(index: usize) -> SocketAddr {
    ([192, 0, 2, index as u8], 8600).into()
}

/// One backend for each origin, after one round in which `edit` has changed its reading.
fn reports(
    rule: DatacenterRule,
    origins: &[BackendOrigin],
    letter: char,
    edit: impl Fn(usize, &mut Reading),
) -> Vec<BackendReport> {
    let mut set = BackendSet::default();
    set.datacenter_rule = rule;
    let listing = |(index, &origin)| Listing {
        address: address(index),
        origin,
        is_server: true,
        node: None,
        is_in_maintenance: false,
        is_preferred: true,
    };
    set.relist(origins.iter().enumerate().map(listing).collect());
    let now = Instant::now();
    for index in 0..origins.len() {
        let round = set
            .machine(address(index))
            .unwrap()
            .begin_round(THRESHOLDS, now);
        let mut seen = observation(letter, round);
        edit(index, seen.api.as_mut().unwrap().reading.as_mut().unwrap());
        set.observe(address(index), round, seen, THRESHOLDS);
    }
    set.report(SystemTime::now())
}

#[test]
fn the_datacenter_is_that_of_most_named_backends() {
    use BackendOrigin::{Catalog, Configured};
    for (zone, origins, datacenters, expected) in [
        ("consul", &[Configured; 3][..], "baa", "-++"),
        ("consul", &[Configured; 2], "ba", "+-"),
        ("c", &[Configured; 3], "bcc", "+++"),
        ("consul", &[Configured, Catalog, Catalog], "baa", "+--"),
        ("consul", &[Configured, Configured, Catalog], "abb", "+--"),
    ] {
        let rule = DatacenterRule::Majority {
            first_label: zone.into(),
        };
        let place = |index: usize, reading: &mut Reading| {
            reading.datacenter = Some(datacenters[index..=index].into())
        };
        let mark = |report: &BackendReport| {
            if report.cause == Cause::WrongDatacenter {
                '-'
            } else {
                '+'
            }
        };
        let marks: String = reports(rule, origins, 'g', place)
            .iter()
            .map(mark)
            .collect();
        assert_eq!(marks, expected, "{datacenters}");
    }
}

#[test]
fn a_backend_keeps_its_datacenter_when_its_api_is_given_up() {
    let mut machine = Machine::default();
    machine.catalog.datacenter = Some("dc2".into());
    let round = machine.begin_round(THRESHOLDS, Instant::now());
    machine.observe(round, observation('0', round), Peers::default(), THRESHOLDS);
    assert_eq!(machine.catalog.datacenter.as_deref(), Some("dc2"));
}

#[test]
fn of_stale_backends_only_the_most_recent_are_used() {
    let reports = reports(
        DatacenterRule::Any,
        &[BackendOrigin::Configured; 3],
        'n',
        |index, reading| {
            let (seconds, catalog_index) = [(0, 5), (60, 8), (61, 9)][index];
            reading.at += Duration::from_secs(seconds);
            reading.index = catalog_index;
        },
    );
    let healths: Vec<_> = reports.iter().map(|report| report.health).collect();
    assert_eq!(healths, [Health::Behind, Health::Stale, Health::Stale]);
}

#[test]
fn a_backend_of_another_datacenter_is_foreign_whatever_its_probes_say() {
    for (letter, cause) in [('g', Cause::WrongDatacenter), ('w', Cause::Nxdomain)] {
        let reports = reports(
            DatacenterRule::Exactly("dc1".into()),
            &[BackendOrigin::Configured],
            letter,
            |_, reading| reading.datacenter = Some("dc2".into()),
        );
        assert_eq!(
            (reports[0].health, reports[0].cause),
            (Health::Foreign, cause)
        );
    }
}
