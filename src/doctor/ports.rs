//! Who holds the gateway's ports, and how much its sockets can queue.

use std::{
    collections::{BTreeSet, HashMap},
    fs, io,
    net::SocketAddr,
};

use bytesize::ByteSize;

use super::{
    AS_ROOT, DoctorStep, Scene, Severity,
    finding::{a_few, shell_word},
};
use crate::{
    config::AdminConfig,
    host::{
        DNS_PORT,
        sockets::{self, Listener, Owner, Protocol, ReceiveBuffer},
    },
};

/// What the kernel shows of this host's sockets. The maps are by inode.
pub struct HostSockets {
    pub listeners: io::Result<Vec<Listener>>,
    pub owners: HashMap<u64, Owner>,
    pub receive_buffers: HashMap<u64, ReceiveBuffer>,
    pub rmem_max: Option<u64>,
}

impl HostSockets {
    pub fn read() -> Self {
        let rmem_max = fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap_or_default();
        Self {
            listeners: sockets::listeners(),
            owners: sockets::owners(),
            receive_buffers: sockets::receive_buffers().unwrap_or_default(),
            rmem_max: rmem_max.trim().parse().ok(),
        }
    }

    pub fn known(&self) -> &[Listener] {
        self.listeners.as_deref().unwrap_or_default()
    }

    fn overlapping(&self, address: SocketAddr) -> impl Iterator<Item = &Listener> {
        self.known()
            .iter()
            .filter(move |socket| socket.overlaps(address))
    }

    /// Without root, other users' processes are hidden; a running gateway is then the likely holder.
    fn belongs_to_gateway(&self, socket: &Listener, scene: &Scene) -> bool {
        if scene.is_stopped() {
            return false;
        }
        match self.owners.get(&socket.inode) {
            Some(owner) => owner.name.starts_with("dnsgate"),
            None => true,
        }
    }

    /// `key` is the setting that names the address.
    fn report_holder(
        &self,
        step: &mut DoctorStep,
        severity: Severity,
        socket: &Listener,
        key: &str,
    ) {
        let address = socket.address;
        match self.owners.get(&socket.inode) {
            Some(Owner { name, pid }) => step.report(
                severity,
                format!("{} (pid {pid}) holds {address}", shell_word(name)),
                format!(
                    "give {key} another address or port, or stop that process once nothing depends on it; \
                     `systemctl status {pid}` names its unit"
                ),
            ),
            None => step.report(
                severity,
                format!("another process holds {address}"),
                format!("{AS_ROOT}  # to learn its name"),
            ),
        }
    }
}

/// `may_be_diverted` says that another table may send port 53 somewhere.
pub fn examine(scene: &Scene, sockets: &HostSockets, may_be_diverted: bool) -> DoctorStep {
    let mut step = DoctorStep::new("port");
    if let Err(error) = &sockets.listeners {
        step.warn(
            format!("cannot list this host's sockets: {error}"),
            "look at `sudo ss -lnptu`",
        );
        return step;
    }
    for &wanted in &scene.config.server.listen {
        dns_listener(&mut step, scene, sockets, wanted);
    }
    other_listeners(&mut step, scene, sockets);
    if !may_be_diverted {
        unserved_dns_port(&mut step, scene, sockets);
    }
    let stubs = sockets
        .known()
        .iter()
        .filter(|socket| socket.is_resolved_stub());
    let stubs: BTreeSet<_> = stubs.map(|stub| stub.address).collect();
    if !stubs.is_empty() {
        step.ok(format!(
            "systemd-resolved's {} are left to it",
            a_few(stubs)
        ));
    }
    step
}

fn dns_listener(step: &mut DoctorStep, scene: &Scene, sockets: &HostSockets, wanted: SocketAddr) {
    let (own, foreign): (Vec<_>, Vec<_>) = sockets
        .overlapping(wanted)
        .partition(|socket| sockets.belongs_to_gateway(socket, scene));
    for socket in &foreign {
        // Beside systemd-resolved the gateway binds address by address, and starts without one that is taken.
        let is_beside_resolved = wanted.is_ipv4()
            && wanted.ip().is_unspecified()
            && sockets.known().iter().any(|stub| {
                stub.is_resolved_stub()
                    && stub.protocol == socket.protocol
                    && stub.address.port() == wanted.port()
            });
        let held = socket.address.ip();
        let is_needed = held.is_unspecified() || held.is_loopback() || scene.vips().contains(&held);
        let severity = if is_beside_resolved && !is_needed {
            Severity::Warning
        } else {
            Severity::Problem
        };
        sockets.report_holder(step, severity, socket, "server.listen");
    }
    let lacks_family = wanted.is_ipv6() && !scene.local.hosts().any(|address| address.is_ipv6());
    if !own.is_empty() {
        let addresses: BTreeSet<_> = own.iter().map(|socket| socket.address).collect();
        step.ok(format!("dnsgate holds {}", a_few(addresses)));
    } else if lacks_family && wanted.ip().is_unspecified() {
        step.ok(format!("{wanted} is not needed, for this host has no IPv6"));
    } else if foreign.is_empty() && scene.status.is_ok() {
        step.warn(
            format!("the running gateway does not listen on {wanted}"),
            "sudo dnsgate reload, unless it runs with --listen",
        );
    } else if foreign.is_empty() {
        step.ok(format!("{wanted} is free"));
    }
}

fn other_listeners(step: &mut DoctorStep, scene: &Scene, sockets: &HostSockets) {
    let (admin, encrypted) = (scene.config.admin.listen, &scene.config.encrypted);
    for (key, addresses) in [
        ("admin.listen", &[admin][..]),
        ("encrypted.tls_listen", &encrypted.tls_listen),
        ("encrypted.https_listen", &encrypted.https_listen),
    ] {
        for &wanted in addresses {
            // The gateway starts without an admin listener that nobody asked for.
            let is_optional = wanted == admin && admin == AdminConfig::default().listen;
            let severity = if is_optional {
                Severity::Warning
            } else {
                Severity::Problem
            };
            for socket in sockets.overlapping(wanted) {
                if socket.protocol == Protocol::Tcp && !sockets.belongs_to_gateway(socket, scene) {
                    sockets.report_holder(step, severity, socket, key);
                }
            }
        }
    }
}

/// A passthrough load balancer and a cloud forwarder use no port but 53.
fn unserved_dns_port(step: &mut DoctorStep, scene: &Scene, sockets: &HostSockets) {
    let (server, nftables) = (&scene.config.server, &scene.config.nftables);
    let gateway_takes_it = nftables.enabled && nftables.redirect
        || server
            .listen
            .iter()
            .any(|listener| listener.port() == DNS_PORT);
    let is_held = sockets.known().iter().any(Listener::is_dns_server);
    let is_loopback_only = server
        .listen
        .iter()
        .all(|listener| listener.ip().is_loopback());
    if gateway_takes_it || is_held || is_loopback_only {
        return;
    }
    let message = "nothing on this host serves port 53";
    if scene.vips().is_empty() && !scene.is_behind_cloud_dns() {
        step.ok(format!(
            "{message}, so clients must name the gateway's port"
        ));
    } else {
        step.fail(
            format!("{message}, which is where the load balancer delivers"),
            "add \"0.0.0.0:53\" to server.listen and reload",
        );
    }
}

pub fn buffers(scene: &Scene, sockets: &HostSockets) -> DoctorStep {
    let mut step = DoctorStep::new("buffers");
    let mut ours = Vec::new();
    for &address in &scene.config.server.listen {
        for socket in sockets.overlapping(address) {
            if socket.protocol == Protocol::Udp && sockets.belongs_to_gateway(socket, scene) {
                ours.extend(sockets.receive_buffers.get(&socket.inode).copied());
            }
        }
    }
    let wanted = scene.config.server.receive_buffer;
    let raise = format!("sudo sysctl -w net.core.rmem_max={}", wanted.as_u64());
    let smallest = ours.iter().map(|buffer| ByteSize(buffer.bytes)).min();
    match (smallest, sockets.rmem_max.map(ByteSize)) {
        (Some(granted), _) if granted >= wanted => step.ok(format!("each UDP socket can queue {granted}")),
        (Some(granted), _) => step.warn(
            format!("the UDP receive buffers are clamped to {granted}, below server.receive_buffer ({wanted})"),
            format!("{raise}, or grant CAP_NET_ADMIN; then stop and start the gateway"),
        ),
        (None, Some(limit)) if limit >= wanted => step.ok(format!("net.core.rmem_max allows buffers of {wanted}")),
        (None, _) => step.ok(format!("buffers of {wanted} need CAP_NET_ADMIN, which the packaged unit grants")),
    }
    let drops: u64 = ours.iter().map(|buffer| buffer.drops).sum();
    if drops > 0 {
        step.warn(
            format!("the kernel dropped {drops} datagrams that the gateway did not read in time"),
            "raise server.receive_buffer or server.workers, or add a VM",
        );
    }
    step
}
