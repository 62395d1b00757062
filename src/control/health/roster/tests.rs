use super::*;
use crate::{
    config::{Config, ConsulConfig, ZoneConfig},
    control::health::prepare,
};

fn roster(zone: &str, backends: &[&str], earlier: Option<Roster>) -> Roster {
    let mut config = Config::default();
    config.server.state_dir = tempfile::tempdir().unwrap().path().into();
    config.zones = vec![ZoneConfig {
        name: zone.parse().unwrap(),
        backends: backends.iter().map(|text| text.parse().unwrap()).collect(),
        consul: Some(ConsulConfig { http: "http://127.0.0.1:1".parse().ok(), ..ConsulConfig::default() }),
        ..ZoneConfig::default()
    }];
    Roster::new(prepare(&config).unwrap().zones.remove(0), earlier)
}

fn ips(list: &[&str]) -> Vec<IpAddr> {
    list.iter().map(|text| text.parse().unwrap()).collect()
}

fn addresses(roster: &Roster) -> Vec<String> {
    roster.members().iter().map(|member| member.report.address.to_string()).collect()
}

/// Each backend's cause, once each has passed its probe from the datacenter given for it.
fn causes(roster: &mut Roster, datacenters: &[&str]) -> Vec<&'static str> {
    for (address, datacenter) in addresses(roster).iter().zip(datacenters) {
        let mut chart = Chart::default();
        chart.datacenter = Some(datacenter.to_string());
        roster.record(address.parse().unwrap(), chart, Finding::healthy());
    }
    roster.members().iter().map(|member| member.report.cause).collect()
}

#[test]
fn only_a_current_list_removes_servers() {
    let mut roster = roster("consul", &["192.0.2.2:1053"], None);
    roster.set_servers(ips(&["192.0.2.2", "192.0.2.1"]), true);
    roster.set_servers(ips(&["192.0.2.3"]), false);
    assert_eq!(addresses(&roster), ["192.0.2.2:1053", "192.0.2.1:1053", "192.0.2.3:1053"]);
    roster.set_servers(ips(&["192.0.2.3"]), true);
    assert_eq!(addresses(&roster), ["192.0.2.2:1053", "192.0.2.3:1053"]);
}

#[test]
fn bind_addresses_and_the_gateways_own_listeners_are_skipped() {
    let mut roster = roster("consul", &["192.0.2.1:53"], None);
    roster.set_servers(ips(&["0.0.0.0", "::", "::ffff:0.0.0.0", "127.0.0.9", "::1", "224.0.0.1", "127.0.0.53"]), true);
    assert_eq!(addresses(&roster), ["192.0.2.1:53", "127.0.0.53:53"]);
    assert_eq!(roster.report().notes.len(), 5);
}

#[test]
fn this_hosts_server_is_not_listed_again_beside_loopback() {
    let local: LocalAddresses = ["192.0.2.1/32".parse().unwrap()].into_iter().collect();
    for (backend, expected) in [("127.0.0.1", 2), ("192.0.2.9", 3)] {
        let mut roster = roster("consul", &[backend], None);
        roster.servers = ips(&["192.0.2.1", "192.0.2.2"]);
        assert_eq!(roster.candidates(&local).len(), expected);
    }
}

#[test]
fn a_huge_list_is_cut_and_noted() {
    let mut roster = roster("consul", &["192.0.2.1"], None);
    roster.set_servers((0..=255).map(|host| [198, 51, 100, host].into()).collect(), true);
    assert_eq!(roster.members().len(), MAX_BACKENDS);
    assert_eq!(roster.report().notes, ["only the first 64 backends are used"]);
}

#[test]
fn the_datacenter_is_that_of_most_named_backends() {
    let three = ["192.0.2.1", "192.0.2.2", "192.0.2.3"];
    let (right, wrong) = ("healthy", "wrong_datacenter");
    assert_eq!(causes(&mut roster("consul", &three, None), &["b", "a", "a"]), [wrong, right, right]);
    assert_eq!(causes(&mut roster("consul", &three[..2], None), &["b", "a"]), [right, wrong]);
    assert_eq!(causes(&mut roster("a.consul", &three, None), &["b", "c", "c"]), [right; 3]);

    let mut moved = roster("consul", &three[..1], None);
    moved.set_servers(ips(&three[1..]), true);
    assert_eq!(causes(&mut moved, &["b", "a", "a"]), [right, wrong, wrong]);
}

#[test]
fn a_reload_keeps_verdicts_addresses_and_servers() {
    let mut before = roster("consul", &["192.0.2.1", "agents.test"], None);
    before.set_host(&"agents.test".parse().unwrap(), Ok(ips(&["192.0.2.2"])));
    before.set_servers(ips(&["192.0.2.3"]), true);
    causes(&mut before, &["a"; 3]);
    let mut after = roster("consul", &["192.0.2.4", "agents.test"], Some(before));
    assert_eq!(addresses(&after), ["192.0.2.4:8600", "192.0.2.2:8600", "192.0.2.3:8600"]);
    assert_eq!(causes(&mut after, &[]), ["unprobed", "healthy", "healthy"]);
}

#[test]
fn of_stale_backends_only_the_most_recent_are_used() {
    let mut roster = roster("consul", &["192.0.2.1", "192.0.2.2", "192.0.2.3"], None);
    let now = Instant::now();
    for (address, (seconds, index)) in addresses(&roster).iter().zip([(0, 5), (60, 8), (61, 9)]) {
        let mut chart = Chart::default();
        (chart.history.leader_contact, chart.history.index) = (Some(now + Duration::from_secs(seconds)), Some(index));
        roster.record(address.parse().unwrap(), chart, Finding::new(Standing::Stale, "no_leader", ""));
    }
    let states: Vec<_> = roster.members().iter().map(|member| member.report.state()).collect();
    assert_eq!(states, ["down", "stale", "stale"]);
}
