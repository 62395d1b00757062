//! Consul and a gateway, each on port 53 of its own address, in a network with no way out.

use std::{
    fmt::Debug,
    fs,
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    process::Command,
};

use serde_json::json;

use crate::support::*;

/// The address in `docs/clients.md`.
pub const GATEWAY: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 100));
pub const CONSUL: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 11));
/// Of the service `big`. `db` has two, which is fewer than Consul gives without EDNS.
pub const INSTANCES: usize = 100;

pub struct Site {
    pub gateway: Gateway,
    _consul: Consul,
}

/// Runs a test at the site. This call must be the whole of the test.
pub fn at_site(programs: &[&str], body: impl FnOnce(&Site)) {
    if !require(&[programs, &["consul", "mount"]].concat()) {
        return;
    }
    in_own_network(|| {
        // systemd-resolved asks nobody unless a link is up.
        let setup = format!(
            "ip link add name eth0 type veth peer name eth1 && ip link set eth0 up && ip link set eth1 up && \
             ip address add {GATEWAY}/24 dev eth0 && ip address add {CONSUL}/24 dev eth0"
        );
        run_ok(command(&[], "sh").args(["-c", &setup]));
        let config = json!({ "bootstrap": true, "ports": { "dns": 53 } });
        let consul = Consul::new(config).placed(&[] as &[&str], CONSUL).spawned();
        consul.wait_ready();
        consul.register("db", "db-1", "10.1.0.1", &["primary"]);
        consul.register("db", "db-2", "10.1.0.2", &[]);
        consul.register("six", "six-1", "fd00::6", &[]);
        let instances = (1..=INSTANCES).flat_map(|index| {
            let node = format!("big-{index}");
            [
                json!({ "Node": { "Verb": "set", "Node": { "Node": node, "Address": format!("10.2.0.{index}") } } }),
                json!({ "Service": { "Verb": "set", "Node": node, "Service": { "ID": "big", "Service": "big", "Port": 8080 } } }),
            ]
        });
        // Consul takes 64 operations at a time.
        for operations in instances.collect::<Vec<_>>().chunks(64) {
            consul.api("PUT", "/v1/txn", json!(operations));
        }
        let gateway = Gateway::start(&Site::gateway_config(""));
        body(&Site {
            gateway,
            _consul: consul,
        });
    });
}

impl Site {
    /// `more` is for the zone.
    pub fn gateway_config(more: &str) -> String {
        format!(
            "[server]\nlisten = ['{GATEWAY}:53']\n{}{more}",
            zone("consul", &[(CONSUL, 53).into()])
        )
    }

    /// Runs a client against each server, and returns the result that both must give.
    #[track_caller]
    pub fn same<T: PartialEq + Debug>(&self, client: impl Fn(IpAddr) -> T) -> T {
        let asked = || self.gateway.metric("dnsgate_queries_total", &[]);
        let (direct, before) = (client(CONSUL), asked());
        assert_eq!(client(GATEWAY), direct, "through the gateway, and directly");
        assert!(asked() > before, "the client did not use the gateway");
        direct
    }

    pub fn file(&self, name: &str, content: &str) -> PathBuf {
        let path = self.gateway.dir().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    /// A command that sees these files in place of the host's. One under `/run` hides the rest of that folder.
    pub fn with_files(
        &self,
        files: &[(&str, &str)],
        program: impl AsRef<std::ffi::OsStr>,
    ) -> Command {
        let mut script = String::from("set -e");
        for (index, (path, content)) in files.iter().enumerate() {
            let own = self
                .file(&format!("file-{index}"), content)
                .display()
                .to_string();
            script += &match path.strip_prefix("/run/") {
                Some(_) => format!("; mount -t tmpfs none /run; install -D -m 644 {own} {path}"),
                None => format!("; mount --bind {own} {path}"),
            };
        }
        let mut command = command(&[], "unshare");
        command
            .args(["--mount", "sh", "-c", &(script + "; exec \"$@\""), "sh"])
            .arg(program);
        command
    }
}

/// The configuration under a heading of `docs/clients.md`, for another server.
pub fn example(heading: &str, server: IpAddr) -> String {
    let (_, section) = include_str!("../../docs/clients.md")
        .split_once(&format!("\n## {heading}\n"))
        .unwrap();
    let (_, block) = section
        .split("```")
        .nth(1)
        .and_then(|block| block.split_once('\n'))
        .unwrap();
    block.replace(&GATEWAY.to_string(), &server.to_string())
}

pub fn sorted_lines(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort();
    lines
}
