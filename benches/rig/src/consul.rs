//! Real Consul agents, each on Consul's usual ports at an address of its own.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use crate::http;
use crate::lab::{Core, Lab};
use crate::process::{PROBE, Process, output_of};

const DNS_PORT: u16 = 8600;
pub const HTTP_PORT: u16 = 8500;
pub const HTTPS_PORT: u16 = 8501;
const FIRST_SERVER: u8 = 11;
const CLIENT_AGENT: u8 = 20;
/// Each takes three of the 64 operations that a transaction may have.
const INSTANCES_PER_TRANSACTION: usize = 21;

/// `benches/compare` makes this network local. A gateway treats agents on 127.0.0.0/8 as its own host's.
fn address_of(host: u8) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, host)
}

/// An instance of a service, alone on its node and with a passing check.
pub struct Instance {
    pub service: String,
    pub node: String,
    pub address: Ipv4Addr,
}

impl Instance {
    fn operations(&self) -> String {
        let Self {
            service,
            node,
            address,
        } = self;
        format!(
            r#"{{"Node": {{"Verb": "set", "Node": {{"Node": "{node}", "Address": "{address}"}}}}}},
            {{"Service": {{"Verb": "set", "Node": "{node}",
                "Service": {{"ID": "{service}", "Service": "{service}", "Port": 80}}}}}},
            {{"Check": {{"Verb": "set", "Check": {{"Node": "{node}", "CheckID": "up", "Name": "up",
                "ServiceID": "{service}", "Status": "passing"}}}}}}"#
        )
    }
}

pub struct Agent {
    pub process: Process,
    /// The file that [`Self::reload_with`] rewrites.
    more_settings: PathBuf,
}

/// Starts a cluster, and waits until each server lists them all.
pub fn start_servers(lab: &Lab, count: u8) -> Result<Vec<Agent>> {
    // A snapshot would fall into one subject's measurement and not into another's.
    let role =
        format!("server = true\nbootstrap_expect = {count}\nraft_snapshot_threshold = 10000000\n");
    let mut servers = Vec::new();
    for host in FIRST_SERVER..FIRST_SERVER + count {
        servers.push(Agent::spawn(lab, host, &role)?);
    }
    for server in &mut servers {
        server.process.await_answer(PROBE, count.into())?;
    }
    Ok(servers)
}

/// Starts a client agent that answers DNS from its own cache.
pub fn start_caching_agent(lab: &Lab) -> Result<Process> {
    let mut agent = Agent::spawn(lab, CLIENT_AGENT, "dns_config { use_cache = true }\n")?;
    agent.process.await_answer(PROBE, 1)?;
    Ok(agent.process)
}

impl Agent {
    fn spawn(lab: &Lab, host: u8, role: &str) -> Result<Self> {
        let (ip, name) = (address_of(host), format!("consul-{host}"));
        let data = format!("/dev/shm/{name}");
        // An earlier scenario may have left the folder.
        _ = fs::remove_dir_all(&data);
        let first_server = address_of(FIRST_SERVER);
        let (certificate, key) = (&lab.certificates.certificate, &lab.certificates.key);
        let config = format!(
            "disable_update_check = true
disable_host_node_id = true
log_level = \"err\"
node_name = \"{name}\"
data_dir = \"{data}\"
bind_addr = \"{ip}\"
client_addr = \"{ip}\"
retry_join = [\"{first_server}\"]
retry_interval = \"500ms\"
cert_file = {certificate:?}
key_file = {key:?}
ports {{ https = {HTTPS_PORT}, serf_wan = -1 }}
performance {{ raft_multiplier = 2 }}
telemetry {{ prometheus_retention_time = \"1h\", disable_hostname = true }}
{role}"
        );
        let more_settings = lab.write(&format!("{name}-more.hcl"), "")?;
        let mut command = lab.command(Core::Any, "consul");
        command.args(["agent", "-config-file"]);
        command.arg(lab.write(&format!("{name}.hcl"), &config)?);
        command.arg("-config-file").arg(&more_settings);
        let log = lab.path(&format!("{name}.log"));
        Ok(Self {
            process: Process::spawn(command, (ip, DNS_PORT).into(), log)?,
            more_settings,
        })
    }

    pub fn dns(&self) -> SocketAddr {
        self.process.address
    }

    fn request(&self, method: &str, path: &str, body: &str) -> Result<String> {
        let api = (self.dns().ip(), HTTP_PORT).into();
        http::request(api, method, &format!("/v1/{path}"), body)
    }

    pub fn register(&self, instances: &[Instance]) -> Result<()> {
        for instances in instances.chunks(INSTANCES_PER_TRANSACTION) {
            let operations: Vec<_> = instances.iter().map(Instance::operations).collect();
            self.request("PUT", "txn", &format!("[{}]", operations.join(",")))?;
        }
        Ok(())
    }

    pub fn move_node(&self, node: &str, address: Ipv4Addr) -> Result<()> {
        let body = format!(r#"{{"Node": "{node}", "Address": "{address}"}}"#);
        self.request("PUT", "catalog/register", &body)?;
        Ok(())
    }

    /// Adds `settings` to the agent's own, in place of any that were added before.
    pub fn reload_with(&self, settings: &str) -> Result<()> {
        fs::write(&self.more_settings, settings)?;
        self.process.signal(Signal::SIGHUP)
    }

    pub fn is_leader(&self) -> Result<bool> {
        let leader = self.request("GET", "status/leader", "")?;
        Ok(leader.contains(&format!("\"{}:", self.dns().ip())))
    }

    /// All that the agent has answered, by its own count: a subject's probes and background queries too.
    pub fn dns_queries(&self) -> Result<f64> {
        let page = self.request("GET", "agent/metrics?format=prometheus", "")?;
        let count = http::sum_samples(&page, "consul_dns_domain_query_count", "")?;
        ensure!(count > 0.0, "Consul's metrics do not count its DNS queries");
        Ok(count)
    }

    /// The API's connections, but for the rig's. One that its client has closed counts until Consul lets go.
    pub fn api_connections(&self) -> Result<usize> {
        let (ip, rig) = (self.dns().ip(), http::SOURCE);
        let filter = format!(
            "-Htn state established state close-wait \
             ( src {ip}:{HTTP_PORT} or src {ip}:{HTTPS_PORT} ) and not dst {rig}"
        );
        Ok(output_of(Command::new("ss").args(filter.split(' ')))?
            .lines()
            .count())
    }

    /// Runs `work` while every packet of the API is dropped, but for the rig's own.
    pub fn with_silent_api<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (ip, rig) = (self.dns().ip(), http::SOURCE);
        let table = format!(
            "table ip silence {{
                chain input {{
                    type filter hook input priority filter;
                    ip daddr {ip} tcp dport {{ {HTTP_PORT}, {HTTPS_PORT} }} ip saddr != {rig} drop
                    ip saddr {ip} tcp sport {{ {HTTP_PORT}, {HTTPS_PORT} }} ip daddr != {rig} drop
                }}
            }}"
        );
        output_of(Command::new("nft").arg(table))?;
        let result = work();
        output_of(Command::new("nft").arg("delete table ip silence"))?;
        result
    }

    pub fn while_frozen<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.process.signal(Signal::SIGSTOP)?;
        let result = work();
        self.process.signal(Signal::SIGCONT)?;
        result
    }
}
