//! A real Consul agent. Tests that use one start with `require(&["consul"])`.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use hickory_proto::rr::RecordType;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::address::Loopback;
use super::client::{Client, Transport, dig};
use super::http::{HttpResponse, http_via};
use super::process::{Process, command, read_log, show_log_on_failure};
use super::wait::wait_until;

/// An agent in `dc1` on its own address. It is killed when dropped.
pub struct Consul {
    pub ip: IpAddr,
    /// The agent's configuration, read at each start.
    pub config: Value,
    in_memory: bool,
    prefix: Vec<String>,
    process: Option<Process>,
    _loopback: Loopback,
    dir: TempDir,
}

impl Consul {
    // Not Consul's usual ports, which a developer's own agent may hold on every address.
    pub const DNS_PORT: u16 = 18_600;
    pub const HTTP_PORT: u16 = 18_500;
    pub const SERF_PORT: u16 = 18_301;
    pub const RPC_PORT: u16 = 18_300;

    /// A lone server that keeps its state in memory, started and answering.
    #[track_caller]
    pub fn dev(config: Value) -> Self {
        let mut consul = Self::new(config);
        consul.in_memory = true;
        consul.spawn();
        consul.wait_ready();
        consul
    }

    /// Servers that have joined, elected a leader, and answer.
    #[track_caller]
    pub fn cluster(size: usize, config: Value) -> Vec<Self> {
        let mut servers: Vec<_> = (0..size).map(|_| Self::new(config.clone())).collect();
        let peers: Vec<_> = servers.iter().map(Self::join_address).collect();
        for server in &mut servers {
            server.config["bootstrap_expect"] = json!(size);
            server.config["retry_join"] = json!(peers);
            server.spawn();
        }
        for server in &servers {
            server.wait_ready();
        }
        servers
    }

    /// A server with its state on disk, not yet started. It elects nobody unless `config`,
    /// which is merged over the fixture's, has `bootstrap_expect` or `retry_join`.
    pub fn new(config: Value) -> Self {
        let loopback = Loopback::reserve();
        let dir = TempDir::with_prefix("consul-").unwrap();
        let mut merged = json!({
            "server": true,
            "datacenter": "dc1",
            "node_name": format!("node-{}", loopback.ip).replace('.', "-"),
            "data_dir": dir.path().join("data"),
            "log_level": "info",
            "disable_update_check": true,
            "disable_host_node_id": true,
            "connect": { "enabled": false },
            "performance": { "raft_multiplier": 1 },
            "retry_interval": "1s",
            "ports": {
                "dns": Self::DNS_PORT,
                "http": Self::HTTP_PORT,
                "serf_lan": Self::SERF_PORT,
                "server": Self::RPC_PORT,
                "serf_wan": -1,
                "grpc": -1,
            },
        });
        merge(&mut merged, config);
        Self {
            ip: loopback.ip,
            config: merged,
            in_memory: false,
            prefix: Vec::new(),
            process: None,
            _loopback: loopback,
            dir,
        }
    }

    /// Runs the agent at `ip` behind a prefix such as `ip netns exec vm1`, which may be empty.
    pub fn placed(mut self, prefix: &[impl AsRef<str>], ip: IpAddr) -> Self {
        self.prefix = prefix.iter().map(|word| word.as_ref().into()).collect();
        self.ip = ip;
        self
    }

    pub fn spawned(mut self) -> Self {
        self.spawn();
        self
    }

    /// Starts the agent without waiting for it, after killing an earlier one.
    pub fn spawn(&mut self) {
        self.kill();
        let mut config = json!({
            "bind_addr": self.ip, "advertise_addr": self.ip, "client_addr": self.ip,
        });
        merge(&mut config, self.config.clone());
        let file = self.dir().join("consul.json");
        fs::write(&file, config.to_string()).unwrap();
        let mut agent = command(&self.prefix, "consul");
        agent.arg("agent").args(self.in_memory.then_some("-dev"));
        agent.arg("-config-file").arg(file);
        self.process = Some(Process::spawn(&mut agent, &self.log_path()));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills the agent and deletes its state, but for the node's identity.
    pub fn wipe(&mut self) {
        self.kill();
        for part in ["raft", "serf"] {
            fs::remove_dir_all(self.dir().join("data").join(part)).unwrap();
        }
    }

    #[track_caller]
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("Consul was not spawned")
    }

    /// `"STOP"` freezes the agent and `"CONT"` thaws it.
    #[track_caller]
    pub fn signal(&self, signal: &str) {
        self.process().signal(signal);
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    fn log_path(&self) -> PathBuf {
        self.dir().join("log")
    }

    pub fn log(&self) -> String {
        read_log(&self.log_path())
    }

    fn port(&self, name: &str) -> SocketAddr {
        let port = self.config["ports"][name].as_u64().unwrap();
        SocketAddr::new(self.ip, port.try_into().unwrap())
    }

    pub fn dns(&self) -> SocketAddr {
        self.port("dns")
    }

    pub fn http(&self) -> SocketAddr {
        self.port("http")
    }

    /// What another agent puts in `retry_join`.
    pub fn join_address(&self) -> String {
        self.port("serf_lan").to_string()
    }

    pub fn client(&self, transport: Transport) -> Client {
        Client::new(transport, self.dns())
    }

    pub fn request(&self, method: &str, path: &str, body: &str) -> std::io::Result<HttpResponse> {
        http_via(&self.prefix, self.http(), method, path, body)
    }

    /// A call that must succeed. With ACLs on, add `?token=` to the path.
    #[track_caller]
    pub fn api(&self, method: &str, path: &str, body: Value) -> Value {
        let response = self.request(method, path, &body.to_string()).unwrap();
        assert_eq!(response.status, 200, "{method} {path}: {response:?}");
        serde_json::from_str(&response.body).unwrap_or(Value::Null)
    }

    /// Adds an instance, on a node of its own, to the catalog. Its port is 8080.
    #[track_caller]
    pub fn register(&self, service: &str, node: &str, address: &str, tags: &[&str]) {
        let entry = json!({
            "Node": node,
            "Address": address,
            "Service": { "Service": service, "Port": 8080, "Tags": tags },
        });
        self.api("PUT", "/v1/catalog/register", entry);
    }

    #[track_caller]
    pub fn deregister(&self, node: &str) {
        self.api("PUT", "/v1/catalog/deregister", json!({ "Node": node }));
    }

    /// Makes an ACL policy and a token that has only that policy, and returns the token's secret.
    /// The agent's default token must be allowed to write ACLs.
    #[track_caller]
    pub fn token_with_policy(&self, name: &str, rules: &str) -> String {
        let policy = json!({ "Name": name, "Rules": rules });
        self.api("PUT", "/v1/acl/policy", policy);
        let token = json!({ "Policies": [{ "Name": name }] });
        let token = self.api("PUT", "/v1/acl/token", token);
        token["SecretID"].as_str().unwrap().to_owned()
    }

    /// The leader's RPC address, as this agent sees it.
    pub fn leader(&self) -> Option<SocketAddr> {
        let response = self.request("GET", "/v1/status/leader", "").ok()?;
        serde_json::from_str(&response.body).ok()
    }

    #[track_caller]
    pub fn wait_leader(&self) {
        wait_until("Consul to know a leader", || {
            assert_eq!(self.process().exit_status(), None, "Consul ended");
            self.leader().is_some()
        });
    }

    /// Waits until the agent knows a leader and its DNS lists a server.
    #[track_caller]
    pub fn wait_ready(&self) {
        self.wait_leader();
        let domain = self.config["domain"].as_str().unwrap_or("consul");
        let servers = format!("consul.service.{domain}");
        wait_until("Consul to resolve its servers", || {
            if self.prefix.is_empty() {
                let reply = self.client(Transport::Udp).try_ask(&servers, RecordType::A);
                return reply.is_ok_and(|reply| !reply.answers.is_empty());
            }
            dig(&self.prefix, self.dns(), &[&servers]).contains("ANSWER SECTION")
        });
    }
}

impl Drop for Consul {
    fn drop(&mut self) {
        show_log_on_failure(format!("Consul at {}", self.ip), &self.log_path());
    }
}

fn merge(base: &mut Value, over: Value) {
    match over {
        Value::Object(keys) if base.is_object() => {
            for (key, value) in keys {
                merge(&mut base[key], value);
            }
        }
        other => *base = other,
    }
}
