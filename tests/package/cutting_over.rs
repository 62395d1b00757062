//! The sequences of `docs/clients.md`, run as written on a machine whose clients never stop asking.

use crate::container::{self, Container, Packages};
use crate::lab::*;
use crate::support::*;

const PAGE: &str = include_str!("../../docs/clients.md");

/// The shell blocks under a heading, with the lab's VIP.
fn steps<const N: usize>(heading: &str) -> [String; N] {
    let (_, rest) = PAGE.split_once(&format!("### {heading}\n")).unwrap();
    let section = rest.split("\n### ").next().unwrap();
    let blocks = section.split("```sh\n").skip(1);
    let scripts = blocks.map(|block| block.split("```").next().unwrap());
    let scripts = scripts.map(|script| script.replace("10.0.0.100", &VIP.to_string()));
    scripts.collect::<Vec<_>>().try_into().unwrap()
}

struct Machine<'a> {
    vm: &'a Vm,
    container: Container,
}

/// With Consul, and with the package and a list of names in root's folder.
fn on_machine(test: impl FnOnce(&Machine)) {
    if !container::available() {
        return;
    }
    in_lab(|| {
        let vm = Vm::behind_balancer(10);
        let _consul = vm.consul();
        let network = vm.prefix[1].replace("--net=", "--network-namespace-path=");
        let container = Container::boot_with(&[&network]);
        container.copy_in(&Packages::build(1).deb, "/root/dnsgate_test.deb");
        container.write("/root/names.txt", &format!("{NAME}\n{NAME} SRV\n"));
        test(&Machine { vm: &vm, container });
    });
}

impl Machine<'_> {
    /// With nobody there to answer a question.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.container
            .sh_ok(&format!("cd /root; exec </dev/null\n{script}"))
    }

    fn wait_ready(&self) {
        let ready = "curl --silent --fail 127.0.0.1:9153/ready";
        wait_until("the gateway", || self.container.sh(ready).success());
    }

    /// Only the gateway knows this name.
    fn mark_gateway(&self) {
        self.run("dnsgate override set marker.service.consul A 10.7.7.7 --for 30m");
    }

    #[track_caller]
    fn wait_served_by_gateway(&self, expected: bool) {
        for transport in TRANSPORTS {
            wait_until("port 53 to change hands", || {
                let reply =
                    client(transport, FORWARDER, VIP).ask("marker.service.consul", RecordType::A);
                reply.addresses().is_empty() != expected
            });
        }
    }

    fn wait_no_table(&self) {
        wait_until("the table to go", || self.vm.table().is_empty());
    }
}

#[test]
fn from_the_old_redirect_and_back_with_no_query_lost() {
    on_machine(|machine| {
        let [install, compare, switch, go_back, finish] = steps("From an nftables redirect");
        machine.vm.nft(OLD_RECIPE);
        let old_tables = machine.vm.nft("list ruleset");
        let traffic = Traffic::start(&TRANSPORTS);

        machine.run(&install);
        machine.wait_ready();
        machine.mark_gateway();
        let report = machine.run(&compare);
        assert!(
            report.contains("no rule would clash") && !report.contains("nft delete"),
            "{report}"
        );
        assert_eq!(machine.vm.nft("list ruleset"), old_tables);
        machine.wait_served_by_gateway(false);

        machine.run(&switch);
        machine.wait_served_by_gateway(true);
        machine.vm.wait_serving();
        machine.run(&go_back);
        machine.wait_served_by_gateway(false);
        machine.wait_no_table();
        assert_eq!(machine.vm.nft("list ruleset"), old_tables);

        machine.run(&switch);
        machine.vm.wait_serving();
        machine.run(&finish);
        machine.wait_served_by_gateway(true);
        assert_resolves(FORWARDER, machine.vm.ip);
        let report = machine.run("dnsgate doctor");
        assert!(report.ends_with("\n0 failures, 0 warnings"), "{report}");

        // SIGINT spares the test the drain.
        machine.run("dnsgate nft bypass; systemctl stop --no-block dnsgate");
        machine.run("systemctl kill --kill-who=main --signal=INT dnsgate; systemctl stop dnsgate");
        traffic.assert_nothing_lost();
    });
}

#[test]
fn from_dnsmasq_and_back_with_no_query_lost() {
    on_machine(|machine| {
        let [install, compare, switch, go_back, finish] = steps("From dnsmasq");
        // dnsmasq takes TCP only at an interface's address.
        machine.vm.ip(&format!("address add {VIP}/32 dev eth0"));
        let dnsmasq =
            "/usr/sbin/dnsmasq --keep-in-foreground --no-resolv --server=/consul/127.0.0.1#8600";
        machine.container.write(
            "/etc/systemd/system/dnsmasq.service",
            &format!("[Service]\nExecStart={dnsmasq}\n[Install]\nWantedBy=multi-user.target\n"),
        );
        machine.run("systemctl daemon-reload; systemctl enable --now dnsmasq");
        wait_until("dnsmasq", || {
            let reply = client(Transport::Udp, FORWARDER, VIP).try_ask(NAME, RecordType::A);
            reply.is_ok()
        });

        // Installed with no thought for the port, the service must not lie in wait for dnsmasq's next restart.
        let hasty = machine.run("dpkg --install dnsgate_test.deb 2>&1");
        assert!(hasty.contains("dnsgate doctor"), "{hasty}");
        assert_ne!(
            machine.container.property("dnsgate", "ActiveState"),
            "activating"
        );
        machine.run("dpkg --purge dnsgate");

        let traffic = Traffic::from_new_ports(&[Transport::Udp]);
        machine.run(&install);
        // dnsmasq forks for each connection, so these are fewer, and begin after the installation.
        let over_tcp = Load::start(client(Transport::Tcp, FORWARDER, VIP), 50, |_| NAME.into());
        machine.wait_ready();
        machine.mark_gateway();
        machine.run(&compare);
        machine.wait_served_by_gateway(false);

        let mut one_port = OnePort::connect();
        for (step, is_served_by_gateway) in [(&switch, true), (&go_back, false), (&switch, true)] {
            machine.run(step);
            machine.wait_served_by_gateway(is_served_by_gateway);
            wait_until("the client that keeps its port to follow", || {
                one_port.ask("marker.service.consul").addresses().is_empty() != is_served_by_gateway
            });
            traffic.flow();
            // The last step stops dnsmasq, which must have no clients left.
            over_tcp.wait_for_outcomes();
        }
        machine.run(&finish);
        machine.wait_no_table();
        machine.wait_served_by_gateway(true);
        assert!(!one_port.ask(NAME).addresses().is_empty());
        traffic.assert_nothing_lost();
        over_tcp.stop().assert_all(Outcome::resolved);
    });
}
