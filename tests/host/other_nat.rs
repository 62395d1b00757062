//! The gateway's table beside other programs' NAT on port 53.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::{doctor::*, lab::*, support::*};

const SERVICE: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 96, 0, 10));
const SERVICE6: &str = "fd20:96::10";
/// As kube-proxy translates a service's address and its node port, for pods and for the node itself.
const SERVICES: &str = "table inet proxy {
    chain services {
        ip daddr 10.96.0.10 meta l4proto { tcp, udp } th dport 53 dnat ip to 10.1.0.10:53
        ip6 daddr fd20:96::10 meta l4proto { tcp, udp } th dport 53 dnat ip6 to [fd20:1::10]:53
        meta l4proto { tcp, udp } th dport 30053 dnat ip to 10.1.0.10:53
    }
    chain pre { type nat hook prerouting priority -100; jump services; }
    chain out { type nat hook output priority -100; jump services; }
}";

fn route(address: impl ToString, via: IpAddr) {
    run_ok(command(&[], "ip").args([
        "route",
        "add",
        &address.to_string(),
        "via",
        &via.to_string(),
    ]));
}

fn local_status(vm: &Vm, server: SocketAddr, qname: &str) -> [String; 2] {
    ["+notcp", "+tcp"].map(|transport| {
        let printed = dig(&vm.prefix, server, &[transport, qname]);
        printed
            .split("status: ")
            .nth(1)
            .and_then(|rest| rest.split(',').next())
            .unwrap_or(&printed)
            .to_owned()
    })
}

#[test]
fn a_service_address_is_answered_while_the_old_redirect_stays_overridden() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let gateway = vm.start(UNTRACKED);
        vm.wait_serving();
        vm.nft(SERVICES);
        vm.nft(
            "table ip old { chain pre { type nat hook prerouting priority -90; udp dport 53 redirect to :8600; }; }",
        );
        route(SERVICE, vm.ip);
        route(SERVICE6, vm.ip6);
        let assert_translated = || {
            assert_resolves(NEIGHBOUR6, SERVICE6.parse().unwrap());
            assert_resolves(FORWARDER, SERVICE);
            for transport in TRANSPORTS {
                let reply =
                    Client::new(transport, SocketAddr::new(vm.ip, 30_053)).ask(NAME, RecordType::A);
                assert!(!reply.addresses().is_empty(), "{reply:?}");
            }
            assert_eq!(
                local_status(&vm, SocketAddr::new(SERVICE, 53), NAME),
                ["NOERROR"; 2]
            );
        };
        wait_until("the table to allow for local NAT", || {
            !vm.table().contains("queries from this host")
        });
        assert_translated();
        assert_reaches_gateway(true);

        // Other clients stay out of connection tracking, and what the rules remember is no edit to repair.
        assert_resolves(FORWARDER6, VIP6);
        let flows = run_ok(command(&vm.prefix, "conntrack").args(["--dump", "--family", "ipv6"]));
        assert!(
            flows.contains(SERVICE6) && !flows.contains(&FORWARDER6.to_string()),
            "{flows}"
        );
        cli(&gateway, "reload");
        assert!(vm.table().contains("35.199.192.5"));
        assert_eq!(gateway.metric("dnsgate_nftables_repairs_total", &[]), 0.0);
        Report::of(&gateway).expect_clean("table");

        cli(&gateway, "nft bypass");
        assert_translated();
    });
}

#[test]
fn a_redirect_of_this_hosts_own_queries_is_left_alone_and_reported() {
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let rule = "ip daddr 127.0.0.1 meta l4proto { tcp, udp } th dport 53 redirect to :8600";
        vm.nft(&format!(
            "table ip own {{ chain out {{ type nat hook output priority -100; {rule}; }}; }}"
        ));
        let gateway = vm.start(UNTRACKED);
        vm.wait_serving();
        let status = || local_status(&vm, "127.0.0.1:53".parse().unwrap(), "elsewhere.test");
        assert_eq!(status(), ["SERVFAIL"; 2], "only Consul says that");
        follow(
            &vm,
            Report::of(&gateway).expect("leftovers", "warning", "redirects this host's own DNS"),
        );
        assert_eq!(status(), ["REFUSED"; 2]);
    });
}

#[test]
fn a_port_that_docker_publishes_is_taken_only_by_notrack_and_doctor_names_it() {
    if !require(&["iptables-nft"]) {
        return;
    }
    in_lab(|| {
        let (_consul, zone) = remote_consul();
        let vm = Vm::behind_balancer(10);
        let iptables = |words: &str| {
            run_ok(
                command(&vm.prefix, "iptables-nft")
                    .args(["-t", "nat"])
                    .args(words.split(' ')),
            )
        };
        iptables("-N DOCKER");
        iptables("-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER");
        iptables("-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER");
        iptables(
            "-A DOCKER ! -i docker0 -p tcp --dport 8080 -j DNAT --to-destination 172.17.0.2:80",
        );
        let config = |table| format!("vips = ['{VIP}']\n{table}{zone}");
        let gateway = vm.start(&config(UNTRACKED));
        vm.wait_serving();
        Report::of(&gateway).expect_clean("leftovers");
        for address in ["0.0.0.0/0", "10.1.0.10"] {
            iptables(&format!(
                "-I DOCKER -d {address} ! -i docker0 -p udp --dport 53 -j DNAT --to 172.17.0.2:53"
            ));
            assert_resolves(FORWARDER, vm.ip);
            Report::of(&gateway).expect(
                "leftovers",
                "warning",
                "overrides a port that Docker publishes",
            );
            iptables("-D DOCKER 1");
        }

        // Another host stands for the container.
        let container = Backend::start_at(SocketAddr::new(NEIGHBOUR, 5353));
        vm.forward_packets();
        iptables("-A POSTROUTING -p udp --dport 5353 -j MASQUERADE");
        iptables(&format!(
            "-I DOCKER ! -i docker0 -p udp --dport 53 -j DNAT --to {}",
            container.addr
        ));
        drop(gateway);
        vm.nft("delete table inet dnsgate");
        let gateway = vm.start(&config(ENABLED));
        assert!(!vm.wait_serving().contains("chain"));
        client(Transport::Udp, FORWARDER, vm.ip).ask("web.service.consul", RecordType::A);
        assert_eq!(container.queries(), 1);
        let report = Report::of(&gateway);
        assert!(
            report
                .expect("leftovers", "warning", "Docker publishes")
                .starts_with("to keep that")
        );
    });
}
