//! A small cloud. The test's own namespace is the network: it holds the forwarder's address, and its route to the VIP
//! is the load balancer. Each VM is a further namespace on its bridge.

use std::{
    fs,
    io::Write,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    process::{Child, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::Duration,
};

use serde_json::{Value, json};

use crate::support::*;

pub const VIP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 1, 0, 100));
pub const VIP6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd20, 2, 0, 0, 0, 0, 0, 0x100));
pub const FORWARDER: IpAddr = IpAddr::V4(Ipv4Addr::new(35, 199, 192, 5));
/// Google publishes no IPv6 range for its forwarders.
pub const FORWARDER6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd20, 0xc, 0, 0, 0, 0, 0, 5));
/// The network's own address in the VMs' subnet, which also serves as a client in the VPC.
pub const NEIGHBOUR: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 1, 0, 1));
pub const NEIGHBOUR6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd20, 1, 0, 0, 0, 0, 0, 1));
/// Outside the default allow list.
pub const STRANGER: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 9));
pub const NAME: &str = "consul.service.consul";

pub const ENABLED: &str = "[nftables]\nenabled = true\n";
pub const UNTRACKED: &str = "[nftables]\nenabled = true\nnotrack = true\n";
/// For `[server]`: tells `doctor` that Cloud DNS forwards here.
pub const CLOUD_DNS: &str = "cloud_ranges = ['35.199.192.0/19']\n";
/// The usual start-up script's tables.
pub const OLD_RECIPE: &str = "
table ip dnsnat {
    chain prerouting {
        type nat hook prerouting priority -100;
        meta l4proto { tcp, udp } th dport 53 redirect to :8600
    }
}
table ip clouddns {
    chain postrouting {
        type filter hook postrouting priority 300;
        ip daddr 35.199.192.0/19 udp sport 53 ip saddr set 10.1.0.100
    }
}";

/// Runs a test in the network. This call must be the whole of the test.
pub fn in_lab(body: impl FnOnce()) {
    if !require(&[
        "nft",
        "conntrack",
        "consul",
        "curl",
        "dig",
        "nsenter",
        "setpriv",
    ]) {
        return;
    }
    in_own_network(|| {
        skip_address_probing(&[]);
        ip(
            &[],
            "link add name vpc address 02:00:00:00:00:01 type bridge mcast_snooping 0",
        );
        ip(&[], "link set vpc up");
        ip(&[], &format!("address add {NEIGHBOUR}/24 dev vpc"));
        ip(&[], &format!("address add {NEIGHBOUR6}/64 dev vpc nodad"));
        for address in [FORWARDER, FORWARDER6, STRANGER] {
            ip(&[], &format!("address add {address} dev lo"));
        }
        body();
    });
}

fn ip(prefix: &[String], words: &str) {
    run_ok(command(prefix, "ip").args(words.split(' ')));
}

/// Duplicate address detection would hold IPv6 back for a second or two.
fn skip_address_probing(prefix: &[String]) {
    run_ok(
        command(prefix, "sh").args(["-c", "echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad"]),
    );
}

pub struct Vm {
    pub ip: IpAddr,
    pub ip6: IpAddr,
    pub prefix: Vec<String>,
    /// Keeps the namespace alive, and ends when its input closes, however the test ends.
    holder: Child,
}

impl Vm {
    /// A VM at 10.1.0.`number` that has both VIPs as local routes and gets their traffic.
    pub fn behind_balancer(number: u8) -> Self {
        let vm = Self::new(number);
        for vip in [VIP, VIP6] {
            vm.vip_route("add", vip);
        }
        vm.attract_traffic();
        vm
    }

    pub fn new(number: u8) -> Self {
        let holder = command(&[], "unshare")
            .args(["--net", "cat"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let namespace = format!("/proc/{}/ns/net", holder.id());
        let own = fs::read_link("/proc/self/ns/net").unwrap();
        wait_until("a new namespace", || {
            fs::read_link(&namespace).unwrap() != own
        });
        let vm = Self {
            ip: Ipv4Addr::new(10, 1, 0, number).into(),
            ip6: format!("fd20:1::{number}").parse().unwrap(),
            prefix: vec!["nsenter".into(), format!("--net={namespace}")],
            holder,
        };
        skip_address_probing(&vm.prefix);
        ip(
            &[],
            &format!(
                "link add name vm{number} master vpc type veth peer name eth0 netns {}",
                vm.holder.id()
            ),
        );
        ip(&[], &format!("link set vm{number} up"));
        vm.ip("link set lo up");
        vm.ip("link set eth0 mtu 1460 up");
        vm.ip(&format!("address add {}/24 dev eth0", vm.ip));
        vm.ip(&format!("address add {}/64 dev eth0 nodad", vm.ip6));
        for router in [NEIGHBOUR, NEIGHBOUR6] {
            vm.ip(&format!("route add default via {router}"));
        }
        // The kernel notices a link's carrier up to a second late, and drops packets until then.
        for address in [vm.ip, vm.ip6] {
            let closed = Client::new(Transport::Udp, SocketAddr::new(address, 9))
                .timeout(Duration::from_millis(100));
            let is_refused =
                |error: std::io::Error| error.kind() == std::io::ErrorKind::ConnectionRefused;
            wait_until("the VM's link", || {
                closed.try_ask(NAME, RecordType::A).is_err_and(is_refused)
            });
        }
        vm
    }

    pub fn ip(&self, words: &str) {
        ip(&self.prefix, words);
    }

    /// As a host with containers does.
    pub fn forward_packets(&self) {
        run_ok(command(&self.prefix, "sh").args(["-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"]));
    }

    /// As the guest agent does it. `verb` is `add` or `delete`.
    pub fn vip_route(&self, verb: &str, vip: IpAddr) {
        self.ip(&format!("route {verb} local {vip} dev eth0 proto 66"));
    }

    /// Makes the load balancer choose this VM.
    pub fn attract_traffic(&self) {
        self.route_vips_from(&[]);
    }

    pub fn route_vips_from(&self, prefix: &[String]) {
        ip(prefix, &format!("route replace {VIP} via {}", self.ip));
        ip(prefix, &format!("route replace {VIP6} via {}", self.ip6));
    }

    /// Runs an nft script, and returns what it prints, without counter values.
    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        writeln!(file, "{script}").unwrap();
        run_ok(
            command(&self.prefix, "nft")
                .args(["--stateless", "--file"])
                .arg(file.path()),
        )
    }

    /// The gateway's table, or nothing.
    pub fn table(&self) -> String {
        run(command(&self.prefix, "nft").args(["--stateless", "list", "table", "inet", "dnsgate"]))
            .stdout
    }

    /// Waits until the table is the one that stays, after any handover.
    pub fn wait_serving(&self) -> String {
        let passing = ["handover", "leaving", "bypass"];
        let is_final = |table: &String| {
            !table.is_empty() && !passing.iter().any(|chain| table.contains(chain))
        };
        wait_for("the serving table", || Some(self.table()).filter(is_final))
    }

    pub fn tracked_dns_flows(&self) -> usize {
        let list = |family| {
            run_ok(command(&self.prefix, "conntrack").args(["--dump", "--family", family]))
        };
        (list("ipv4") + &list("ipv6"))
            .lines()
            .filter(|flow| flow.contains("port=53 "))
            .count()
    }

    /// An agent on this VM, on the usual ports of every address. It resolves [`NAME`] to the VM.
    pub fn consul(&self) -> Consul {
        usual_consul(&self.prefix, self.ip, json!({ "client_addr": "0.0.0.0" }))
    }

    /// A gateway on port 53 of every address, not yet started. `config` begins inside `[server]`.
    pub fn gateway(&self, config: &str) -> Gateway {
        Gateway::new(&self.config(config)).prefix(&self.prefix)
    }

    pub fn config(&self, config: &str) -> String {
        let listen = if config.contains("listen =") {
            ""
        } else {
            "listen = ['0.0.0.0:53', '[::]:53']"
        };
        format!("[admin]\nlisten = '0.0.0.0:9153'\n[server]\n{listen}\n{config}")
    }

    pub fn start(&self, config: &str) -> Gateway {
        started(self.gateway(config))
    }

    /// The prefix of a process that has only the given capabilities, such as `+net_admin`, or `-all`.
    pub fn unprivileged(&self, capabilities: &str) -> Vec<String> {
        let words = format!(
            "setpriv --securebits=+noroot --inh-caps={capabilities} --ambient-caps={capabilities}"
        );
        self.prefix
            .iter()
            .cloned()
            .chain(words.split(' ').map(String::from))
            .collect()
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.holder.wait();
    }
}

pub fn started(gateway: Gateway) -> Gateway {
    let gateway = gateway.spawned();
    gateway.wait_ready();
    gateway
}

/// Runs a command that must succeed, and returns what it prints.
#[track_caller]
pub fn cli(gateway: &Gateway, words: &str) -> String {
    run_ok(&mut gateway.command(&words.split(' ').collect::<Vec<_>>()))
}

/// An agent where the default configuration expects one, in the test's own namespace.
pub fn loopback_consul(config: Value) -> Consul {
    usual_consul(&[], Ipv4Addr::LOCALHOST.into(), config)
}

fn usual_consul(prefix: &[String], ip: IpAddr, mut config: Value) -> Consul {
    config["bootstrap"] = json!(true);
    config["ports"] = json!({ "dns": 8600, "http": 8500 });
    let consul = Consul::new(config).placed(prefix, ip).spawned();
    consul.wait_ready();
    consul
}

/// Consul somewhere in the network, quick to start, and the `[[zones]]` table that names it.
pub fn remote_consul() -> (Consul, String) {
    let consul = Consul::dev(json!({ "client_addr": "0.0.0.0" }));
    (
        consul,
        zone("consul", &[SocketAddr::new(NEIGHBOUR, Consul::DNS_PORT)]),
    )
}

/// Its socket is connected, so like Cloud DNS it takes a reply only from the address that it asked.
pub fn client(transport: Transport, from: IpAddr, to: IpAddr) -> Client {
    Client::new(transport, SocketAddr::new(to, 53)).source(from)
}

#[track_caller]
pub fn assert_resolves(from: IpAddr, to: IpAddr) {
    for transport in TRANSPORTS {
        let reply = client(transport, from, to).ask(NAME, RecordType::A);
        assert!(
            !reply.addresses().is_empty(),
            "{from} to {to} over {transport:?}: {reply:?}"
        );
    }
}

#[track_caller]
pub fn assert_unanswered(from: IpAddr, to: IpAddr) {
    for transport in TRANSPORTS {
        let reply = client(transport, from, to)
            .timeout(Duration::from_millis(250))
            .try_ask(NAME, RecordType::A);
        assert!(
            reply.is_err(),
            "{from} to {to} over {transport:?}: {reply:?}"
        );
    }
}

/// Whether the gateway or Consul itself has the VIP's port 53: only the gateway refuses a foreign name.
#[track_caller]
pub fn assert_reaches_gateway(expected: bool) {
    for transport in TRANSPORTS {
        let rcode = client(transport, FORWARDER, VIP)
            .ask("elsewhere.test", RecordType::A)
            .rcode();
        assert_eq!(
            rcode,
            if expected {
                ResponseCode::Refused
            } else {
                ResponseCode::ServFail
            },
            "{transport:?}"
        );
    }
}

/// A UDP client of the VIP that keeps its port, and so stays in one tracked flow.
pub struct OnePort(Connection);

impl OnePort {
    pub fn connect() -> Self {
        Self(client(Transport::Udp, FORWARDER, VIP).connect().unwrap())
    }

    pub fn try_ask(&mut self, name: &str) -> std::io::Result<Reply> {
        self.0.send(&query(name, RecordType::A))?;
        self.0.receive()
    }

    #[track_caller]
    pub fn ask(&mut self, name: &str) -> Reply {
        self.try_ask(name).expect("a reply to the port in use")
    }
}

/// The forwarder's queries to the VIP, never retried.
pub struct Traffic {
    loads: Vec<Load>,
    one_port: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Traffic {
    /// From new ports, and from one UDP port that it keeps.
    pub fn start(transports: &[Transport]) -> Self {
        let (running, stopped) = mpsc::channel();
        let asking = thread::spawn(move || {
            let mut client = OnePort::connect();
            while stopped.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
                assert!(!client.ask(NAME).addresses().is_empty());
            }
        });
        Self {
            one_port: Some((running, asking)),
            ..Self::from_new_ports(transports)
        }
    }

    /// As Cloud DNS and most resolvers ask.
    pub fn from_new_ports(transports: &[Transport]) -> Self {
        let load = |&transport| {
            let client = client(transport, FORWARDER, VIP).unused_ports();
            Load::start(client, 200, |_| NAME.into())
        };
        let traffic = Self {
            loads: transports.iter().map(load).collect(),
            one_port: None,
        };
        traffic.flow();
        traffic
    }

    /// Lets some queries meet the present state of things.
    pub fn flow(&self) {
        self.loads[0].wait_for_more(40);
        self.loads.iter().for_each(Load::wait_for_outcomes);
    }

    #[track_caller]
    pub fn assert_nothing_lost(self) {
        self.flow();
        if let Some((running, asking)) = self.one_port {
            drop(running);
            asking.join().unwrap();
        }
        for outcomes in self.loads.into_iter().map(Load::stop).collect::<Vec<_>>() {
            outcomes.assert_all(Outcome::resolved);
            println!("{} queries, none lost", outcomes.len());
        }
    }
}
