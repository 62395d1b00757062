//! Which addresses the gateway answers on, and which one a reply leaves from.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use crate::{lab::*, support::*};

/// Enough queries at once for their replies to leave as segmented messages.
const BURST: usize = 8;

/// Asks `count` times from a socket that takes a reply from anywhere, and says where all the replies came from.
fn reply_source(from: IpAddr, to: IpAddr, count: usize) -> IpAddr {
    let socket = UdpSocket::bind((from, 0)).unwrap();
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let query = query(NAME, RecordType::A).to_vec().unwrap();
    for _ in 0..count {
        socket.send_to(&query, (to, 53)).unwrap();
    }
    let receive = |_| {
        let mut bytes = vec![0; 1500];
        let (length, source) = socket.recv_from(&mut bytes).unwrap();
        assert!(
            !Reply::decode(bytes[..length].to_vec())
                .unwrap()
                .addresses()
                .is_empty()
        );
        source
    };
    let sources: Vec<_> = (0..count).map(receive).collect();
    assert_eq!(sources, vec![SocketAddr::new(sources[0].ip(), 53); count]);
    sources[0].ip()
}

#[test]
fn each_reply_leaves_from_the_address_asked() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vms = [Vm::behind_balancer(10), Vm::behind_balancer(11)];
        // The second has no table, for the answers must not depend on one.
        let _gateways = [
            vms[0].start(&format!("{ENABLED}{zone}")),
            vms[1].start(&zone),
        ];
        let vpc_client = Vm::new(20);
        for vm in &vms {
            vm.attract_traffic();
            vm.route_vips_from(&vpc_client.prefix);
            for to in [VIP, vm.ip, VIP6, vm.ip6] {
                let forwarder = if to.is_ipv4() { FORWARDER } else { FORWARDER6 };
                assert_eq!(reply_source(forwarder, to, BURST), to);
                for transport in ["+notcp", "+tcp"] {
                    for printed in [
                        dig(
                            &[],
                            SocketAddr::new(to, 53),
                            &["-b", &forwarder.to_string(), transport, NAME],
                        ),
                        dig(
                            &vpc_client.prefix,
                            SocketAddr::new(to, 53),
                            &[transport, NAME],
                        ),
                    ] {
                        assert!(printed.contains("ANSWER SECTION"), "{printed}");
                        assert!(printed.contains(&format!("SERVER: {to}#53")), "{printed}");
                    }
                }
            }
        }
    });
}

#[test]
fn the_rewrite_changes_the_source_for_its_clients_alone() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        for (vip, own, forwarder, neighbour, clients) in [
            (VIP, vm.ip, FORWARDER, NEIGHBOUR, ""),
            (
                VIP6,
                vm.ip6,
                FORWARDER6,
                NEIGHBOUR6,
                "rewrite_clients = ['fd20:c::/64']",
            ),
        ] {
            let gateway = vm.start(&format!(
                "{ENABLED}rewrite_source = '{vip}'\n{clients}\n{zone}"
            ));
            vm.wait_serving();
            assert_resolves(forwarder, vip);
            assert_resolves(neighbour, own);
            assert_eq!(reply_source(forwarder, own, 1), vip);
            assert!(
                !client(Transport::Tcp, forwarder, own)
                    .ask(NAME, RecordType::A)
                    .addresses()
                    .is_empty()
            );
            let rewritten = || {
                gateway.metric(
                    "dnsgate_nftables_packets_total",
                    &[("counter", "rewritten")],
                )
            };
            wait_until("the counter", || rewritten() == 1.0);

            // The kernel's counter starts again with the table; the metric goes on.
            vm.nft("flush ruleset");
            vm.wait_serving();
            assert_eq!(reply_source(forwarder, own, 1), vip);
            wait_until("the counter", || rewritten() == 2.0);
            assert_eq!(reply_source(forwarder, own, BURST), vip);
            gateway.signal("TERM");
            gateway.wait_exit();
        }
    });
}

#[test]
fn a_vip_is_served_whenever_its_route_exists() {
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::new(10);
        vm.attract_traffic();
        let gateway = vm.start(&format!("vips = ['{VIP}', '{VIP6}']\n{ENABLED}{zone}"));
        for (vip, forwarder) in [(VIP, FORWARDER), (VIP6, FORWARDER6)] {
            let is_present =
                || gateway.metric("dnsgate_vip_present", &[("address", &vip.to_string())]) == 1.0;
            let mentions = || gateway.log().matches(&vip.to_string()).count();
            assert!(!is_present());
            for _ in 0..2 {
                vm.vip_route("add", vip);
                assert_resolves(forwarder, vip);
                wait_until("the VIP to be reported present", is_present);
                let before = mentions();
                vm.vip_route("delete", vip);
                wait_until("the VIP to be reported absent", || {
                    !is_present() && mentions() > before
                });
            }
        }
    });
}

#[test]
fn the_defaults_serve_beside_systemd_resolved() {
    in_lab(|| {
        let stubs = ["127.0.0.53:53", "127.0.0.54:53"]
            .map(|address| Backend::start_at(address.parse().unwrap()));
        let _consul = loopback_consul(serde_json::json!({}));
        let config = "[server]\nlisten = ['0.0.0.0:53', '[::]:53']\n";
        let _gateway = Gateway::start(&format!("{config}{ENABLED}"));
        for address in [
            "127.0.0.1".parse().unwrap(),
            "::1".parse().unwrap(),
            NEIGHBOUR,
            NEIGHBOUR6,
        ] {
            assert_resolves(address, address);
        }

        for (later, verb) in [
            (VIP, "route add local"),
            (VIP6, "route add local"),
            ("10.9.0.1".parse().unwrap(), "address add"),
        ] {
            run_ok(command(&[], "ip").args(format!("{verb} {later} dev vpc").split(' ')));
            let from = if later.is_ipv4() {
                FORWARDER
            } else {
                FORWARDER6
            };
            for transport in TRANSPORTS {
                wait_until("the new address", || {
                    client(transport, from, later)
                        .try_ask(NAME, RecordType::A)
                        .is_ok()
                });
            }
        }

        // A firewall for which the resolver's traffic must stay tracked.
        let firewall = "table ip host { chain out { type filter hook output priority 0; \
                        ip saddr 127.0.0.52/30 ct state untracked drop; ip daddr 127.0.0.52/30 ct state untracked drop; }; }";
        run_ok(command(&[], "nft").arg(firewall));
        for stub in &stubs {
            for transport in TRANSPORTS {
                let reply = Client::new(transport, stub.addr).ask("example.test", RecordType::A);
                assert_eq!(reply.addresses(), [address_of("example.test")]);
            }
        }
    });
}

#[test]
fn a_backend_that_is_nowhere_or_the_gateway_itself_is_refused_or_skipped() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        for backend in [
            "0.0.0.0",
            "::",
            "::ffff:0.0.0.0",
            "127.0.0.1:53",
            "10.1.0.10:53",
            "10.1.0.100:53",
        ] {
            let checked = vm
                .gateway(&format!("[[zones]]\nbackends = ['{backend}']"))
                .cli(&["check"]);
            assert!(
                !checked.success() && checked.stderr.contains("backends"),
                "{backend}: {checked}"
            );
        }

        let (consul, zone) = remote_consul();
        consul.register("consul", "phantom", "0.0.0.0", &[]);
        let gateway = vm.start(&format!(
            "{zone}[zones.consul]\nhttp = 'http://{NEIGHBOUR}:{}'",
            Consul::HTTP_PORT
        ));
        wait_until("the server that Raft lists", || {
            gateway.backends().len() == 2
        });
        assert!(
            gateway
                .backends()
                .iter()
                .all(|backend| !backend["address"].to_string().contains("0.0.0.0"))
        );
    });
}

#[test]
fn a_backend_at_a_link_local_address_is_reached_through_its_interface() {
    in_lab(|| {
        run_ok(command(&[], "ip").args(["address", "add", "fe80::1/64", "dev", "vpc", "nodad"]));
        let _consul = remote_consul();
        let vm = Vm::behind_balancer(10);
        let backends = format!("['[fe80::1%eth0]:{}', 'fe80::1%eth7']", Consul::DNS_PORT);
        let gateway = vm.start(&format!("[[zones]]\nbackends = {backends}"));
        assert_resolves(FORWARDER, VIP);
        crate::doctor::Report::of(&gateway).expect(
            "backends",
            "warning",
            "there is no interface eth7",
        );
    });
}
