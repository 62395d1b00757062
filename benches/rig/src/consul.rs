//! Real Consul agents, their catalog, and queries for it with Zipf weights.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};

use crate::http;
use crate::lab::{Core, Lab, PROBE};
use crate::process::Process;

/// Of each service.
pub const INSTANCES: usize = 3;
/// A cluster's. Its ACLs allow everything until a scenario says otherwise.
const MASTER_TOKEN: &str = "be9c0000-0000-4000-8000-000000000001";
/// The instances of [`fill`] are spread over this many nodes.
const NODES: usize = 500;

pub fn name(service: usize) -> String {
    format!("app-{service}.service.consul")
}

/// The ports that all agents of one cluster use, each at its own address.
struct Ports([u16; 4]);

impl Ports {
    fn fresh(lab: &Lab) -> Self {
        Self([(); 4].map(|()| lab.fresh_address().port()))
    }

    fn spawn(&self, lab: &Lab, host: u8, flags: &[&str], more: &str) -> Result<Process> {
        let (ip, [dns, http, serf, server]) = (Ipv4Addr::new(127, 0, 0, host), self.0);
        let config = format!(
            "disable_update_check = true
disable_host_node_id = true
log_level = \"err\"
node_name = \"bench-{host}\"
bind_addr = \"{ip}\"
client_addr = \"{ip}\"
connect {{ enabled = false }}
ports {{ dns = {dns}, http = {http}, serf_lan = {serf}, server = {server}, serf_wan = -1, grpc = -1 }}
{more}"
        );
        let mut command = lab.command(Core::Any, "consul");
        command.arg("agent").args(flags).arg("-config-file");
        command.arg(lab.write(&format!("consul-{host}.hcl"), &config)?);
        let mut agent = Process::spawn(
            command,
            (ip, dns).into(),
            lab.path(&format!("consul-{host}.log")),
        )?;
        agent.http = Some((ip, http).into());
        Ok(agent)
    }
}

/// Starts a lone server with `services` services of its own, and waits until every instance resolves.
pub fn start(lab: &Lab, services: usize) -> Result<Process> {
    let mut config = String::new();
    for service in 0..services {
        for instance in 1..=INSTANCES {
            config += &format!(
                "services {{ id = \"app-{service}-{instance}\", name = \"app-{service}\", \
                 address = \"10.0.{service}.{instance}\", port = 80 }}\n"
            );
        }
    }
    let mut consul = Ports::fresh(lab).spawn(lab, 1, &["-dev"], &config)?;
    consul.await_answer(PROBE, 1)?;
    for service in 0..services {
        consul.await_answer(&name(service), INSTANCES as u16)?;
    }
    Ok(consul)
}

/// Starts three servers, and waits until each lists all three.
pub fn cluster(lab: &Lab) -> Result<Vec<Process>> {
    let ports = Ports::fresh(lab);
    let serf = ports.0[2];
    let spawn = |host| {
        let config = format!(
            "server = true
bootstrap_expect = 3
data_dir = \"/dev/shm/consul-{serf}-{host}\"
retry_join = [\"127.0.0.1:{serf}\", \"127.0.0.2:{serf}\"]
retry_interval = \"1s\"
performance {{ raft_multiplier = 1 }}
acl {{ enabled = true, default_policy = \"allow\", tokens {{ master = \"{MASTER_TOKEN}\" }} }}
"
        );
        ports.spawn(lab, host, &[], &config)
    };
    let mut servers = (1..=3).map(spawn).collect::<Result<Vec<_>>>()?;
    servers
        .iter_mut()
        .try_for_each(|server| server.await_answer(PROBE, 3))?;
    Ok(servers)
}

pub fn api(agent: &Process) -> Result<SocketAddr> {
    agent.http.context("it has no HTTP API")
}

pub fn put(agent: &Process, path: &str, body: &str) -> Result<()> {
    http::request(
        api(agent)?,
        "PUT",
        &format!("/v1/{path}?token={MASTER_TOKEN}"),
        body,
    )
    .map(drop)
}

/// One instance and its check, as the catalog holds them. Registering it again changes only what differs.
#[derive(Clone)]
pub struct Instance {
    pub id: String,
    pub service: String,
    pub node: String,
    pub node_address: Ipv4Addr,
    /// Without it, the node's.
    pub address: Option<Ipv4Addr>,
    pub status: &'static str,
    pub output: String,
}

impl Instance {
    /// A passing instance of `service` that has its node's address.
    pub fn on_node(service: &str, node: usize) -> Self {
        Self {
            id: format!("{service}-{node}"),
            service: service.into(),
            node: format!("node-{node}"),
            node_address: Ipv4Addr::new(10, 1, (node >> 8) as u8, node as u8),
            address: None,
            status: "passing",
            output: String::new(),
        }
    }

    /// One of those that [`fill`] registers.
    pub fn numbered(number: usize) -> Self {
        Self::on_node(&format!("app-{}", number / INSTANCES), number % NODES)
    }

    pub fn register(&self, agent: &Process) -> Result<()> {
        let Self {
            id,
            service,
            node,
            node_address,
            address,
            status,
            output,
        } = self;
        let address = address
            .map(|address| address.to_string())
            .unwrap_or_default();
        let body = format!(
            r#"{{"Node": "{node}", "Address": "{node_address}",
            "Service": {{"ID": "{id}", "Service": "{service}", "Address": "{address}", "Port": 80}},
            "Check": {{"CheckID": "{id}", "Name": "up", "ServiceID": "{id}",
            "Status": "{status}", "Output": "{output}"}}}}"#
        );
        put(agent, "catalog/register", &body)
    }

    pub fn deregister(&self, agent: &Process) -> Result<()> {
        put(
            agent,
            "catalog/deregister",
            &format!(r#"{{"Node": "{}", "ServiceID": "{}"}}"#, self.node, self.id),
        )
    }
}

/// Registers `services` services, each instance with a check.
pub fn fill(agent: &Process, services: usize) -> Result<()> {
    (0..services * INSTANCES).try_for_each(|number| Instance::numbered(number).register(agent))
}

/// Numbers from 0 to 1, the same in every run.
pub fn random_shares() -> impl Iterator<Item = f64> {
    let mut state = 1_u64;
    std::iter::repeat_with(move || {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 32) as f64 / (1_u64 << 32) as f64
    })
}

/// Names in which the service of rank k has weight 1/k.
pub fn zipf_names(services: usize) -> impl Iterator<Item = String> {
    let mut total = 0.0;
    let bounds: Vec<f64> = (1..=services)
        .map(|rank| {
            total += 1.0 / rank as f64;
            total
        })
        .collect();
    random_shares().map(move |share| name(bounds.partition_point(|bound| *bound < share * total)))
}
