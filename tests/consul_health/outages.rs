//! Faults in a cluster of three under steady queries, none of which may fail or be wrong.

use super::*;

/// Two gateways before the same servers, one with a watch and one without. Neither has last good answers.
struct Gateways {
    plain: Gateway,
    watching: Gateway,
}

impl Gateways {
    fn before(servers: &[Consul]) -> Self {
        let config = with_api(
            "consul",
            &servers.iter().map(Consul::dns).collect::<Vec<_>>(),
        );
        let config = config.replace("enabled = false", "max_stale = \"0s\"")
            + "discover = false\nwatch = true";
        let gateways = Self {
            plain: gateway_before(servers),
            watching: started(&config),
        };
        gateways.wait_all_good();
        gateways
    }

    fn each(&self) -> [&Gateway; 2] {
        [&self.plain, &self.watching]
    }

    #[track_caller]
    fn wait_all_good(&self) {
        self.each().into_iter().for_each(Gateway::wait_all_good);
        wait_watching(&self.watching);
    }

    #[track_caller]
    fn wait_reason(&self, server: &Consul, verdict: (&str, &str), words: &str) -> [Value; 2] {
        self.each()
            .map(|gateway| wait_reason(gateway, server.dns(), verdict, words))
    }

    fn steady_queries(&self, name: &'static str) -> [Load; 2] {
        self.each().map(|gateway| steady_queries(gateway, name))
    }

    #[track_caller]
    fn assert_all_answered(&self, loads: [Load; 2], address: &str) {
        loads
            .into_iter()
            .for_each(|load| assert_all_answered(load, address));
        assert!(self.watching.queries_ended("watched") > 0);
    }
}

#[test]
fn a_frozen_follower_a_killed_leader_and_a_lost_quorum() {
    if !require(&["consul"]) {
        return;
    }
    let mut servers = cluster();
    let gateways = Gateways::before(&servers);
    let loads = gateways.steady_queries(WEB);

    servers[1].signal("STOP");
    gateways.wait_reason(&servers[1], ("down", "frozen"), "accepts connections");
    servers[1].signal("CONT");
    gateways.wait_all_good();

    let leader = wait_for("a leader", || servers[0].leader());
    servers.sort_by_key(|server| server.ip != leader.ip());
    servers[0].kill();
    gateways.wait_reason(&servers[0], ("down", "port_closed"), "");
    wait_until("a new leader", || {
        servers[1].leader().is_some_and(|new| new != leader)
    });
    gateways.wait_reason(&servers[2], ("good", "healthy"), "");
    wait_watching(&gateways.watching);

    servers[1].kill();
    let [survivor, _] = gateways.wait_reason(
        &servers[2],
        ("stale", "lost_quorum"),
        "2 of its 3 servers and sees 1",
    );
    assert!(
        survivor["staleness_seconds"].as_f64() > Some(0.0),
        "{survivor}"
    );
    assert_eq!(
        gateways.each().map(|gateway| gateway.get("/ready").status),
        [200; 2]
    );
    wait_until("the watch to end", || {
        gateways.watching.metric("dnsgate_watch_active", &[]) == 0.0
    });
    gateways.assert_all_answered(loads, WEB_ADDRESS);

    // Restarted, it has never heard from a leader, and holds every query.
    servers[2].spawn();
    gateways.wait_reason(&servers[2], ("down", "lost_quorum"), "1 of its 3 servers");
}

#[test]
fn a_restarted_and_a_wiped_server_stay_out_while_they_replay_3000_entries() {
    if !require(&["consul"]) {
        return;
    }
    let mut servers = cluster_with_long_log();
    let gateways = Gateways::before(&servers);
    let loads = gateways.steady_queries(WEB);

    for (server, wipe) in [(1, false), (2, true)] {
        let server = &mut servers[server];
        let since = gateways
            .each()
            .map(|gateway| wait_healthy(gateway, server.dns())["since"].clone());
        if wipe {
            server.wipe();
        }
        // At once, so that the restart can fall between two probes.
        server.spawn();
        for (gateway, since) in gateways.each().into_iter().zip(since) {
            wait_until("it to go out and come back", || {
                wait_healthy(gateway, server.dns())["since"] != since
            });
            let reply = server.client(Transport::Udp).ask(WEB, RecordType::A);
            assert_eq!(reply.addresses(), [ip(MOVED)], "it was let in early");
        }
    }
    gateways.assert_all_answered(loads, MOVED);
}

/// Drops the packets that match any of these rules, in the test's own namespace. No rules heal the network.
fn drop_packets(rules: &[String]) {
    let rules: String = rules.iter().map(|rule| format!("{rule} drop;")).collect();
    let table = format!(
        "table ip fault {{ chain input {{ type filter hook input priority 0; {rules} }}; }}"
    );
    run_ok(command(&[], "nft").arg(format!("table ip fault; delete table ip fault; {table}")));
}

#[test]
fn a_partitioned_server_is_not_asked_while_the_catalog_changes() {
    if !require(&["consul", "nft"]) {
        return;
    }
    in_own_network(|| {
        let servers = cluster();
        let (majority, alone) = (&servers[..2], &servers[2]);
        let gateways = Gateways::before(&servers);
        let loads = gateways.steady_queries(WEB);

        let ports = format!("th dport {{ {}, {} }}", Consul::RPC_PORT, Consul::SERF_PORT);
        drop_packets(&["saddr", "daddr"].map(|side| format!("ip {side} {} {ports}", alone.ip)));
        gateways.wait_reason(alone, ("stale", "cut_off"), "cut off from the leader");
        gateways.assert_all_answered(loads, WEB_ADDRESS);

        register_surely(&majority[0], "web", MOVED);
        register_surely(&majority[0], "new", "10.9.0.3");
        majority.iter().for_each(|server| {
            wait_answer(
                server.client(Transport::Udp),
                "new.service.consul",
                "10.9.0.3",
            )
        });
        wait_answer(gateways.watching.udp(), "new.service.consul", "10.9.0.3");
        wait_answer(gateways.watching.udp(), WEB, MOVED);
        let (moved, new) = (
            gateways.steady_queries(WEB),
            gateways.steady_queries("new.service.consul"),
        );
        moved[0].wait_for_more(100);
        assert_eq!(
            alone
                .client(Transport::Udp)
                .ask(WEB, RecordType::A)
                .addresses(),
            [ip(WEB_ADDRESS)]
        );

        // In the election that follows all are stale, but not equally so.
        majority[0].signal("STOP");
        gateways.wait_reason(&majority[0], ("down", "frozen"), "");
        gateways
            .each()
            .into_iter()
            .for_each(|gateway| drop(gateway.wait_state(alone.dns(), "down")));
        gateways.assert_all_answered(moved, MOVED);
        gateways.assert_all_answered(new, "10.9.0.3");
    });
}

#[test]
fn a_server_that_hears_its_leader_but_lacks_entries_lags_or_replays() {
    if !require(&["consul", "nft"]) {
        return;
    }
    in_own_network(|| {
        let mut servers = cluster();
        let gateways = Gateways::before(&servers);
        let loads = gateways.steady_queries(WEB);

        // Heartbeats are small, and have a connection of their own.
        drop_packets(&[format!(
            "ip daddr {} tcp dport {} meta length > 800",
            servers[2].ip,
            Consul::RPC_PORT
        )]);
        servers[0].register("large", "large-1", "10.9.0.4", &[&"tag".repeat(500)]);
        gateways.wait_reason(&servers[2], ("stale", "lagging"), "behind its leader");

        servers[2].wipe();
        servers[2].spawn();
        gateways.wait_reason(
            &servers[2],
            ("down", "replaying"),
            "still replaying its log",
        );
        let newcomer = gateway_before(&servers[2..]);
        wait_reason(&newcomer, servers[2].dns(), ("down", "replaying"), "");
        assert_eq!(newcomer.get("/ready").status, 503);

        drop_packets(&[]);
        gateways.wait_reason(&servers[2], ("good", "healthy"), "");
        gateways.assert_all_answered(loads, WEB_ADDRESS);
    });
}
