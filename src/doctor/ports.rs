//! Who holds the gateway's ports, and how much its sockets can queue.

use std::{
    collections::{BTreeSet, HashMap},
    fs, io,
};

use bytesize::ByteSize;

use super::{
    AS_ROOT, Level, Scene, Step,
    finding::{a_few, shell_word},
};
use crate::host::sockets::{self, Listener, Owner, Protocol};

/// What the kernel shows of this host's sockets. The maps are by inode.
pub struct Sockets {
    pub listeners: io::Result<Vec<Listener>>,
    pub owners: HashMap<u64, Owner>,
    pub receive_buffers: HashMap<u64, u64>,
    pub rmem_max: Option<u64>,
}

impl Sockets {
    pub fn read() -> Self {
        Self {
            listeners: sockets::listeners(),
            owners: sockets::owners(),
            receive_buffers: sockets::receive_buffers().unwrap_or_default(),
            rmem_max: fs::read_to_string("/proc/sys/net/core/rmem_max")
                .ok()
                .and_then(|text| text.trim().parse().ok()),
        }
    }
}

/// The `port` and `buffers` steps.
pub fn examine(scene: &Scene, sockets: &Sockets) -> (Step, Step) {
    let mut step = Step::new("port");
    let listeners = match &sockets.listeners {
        Ok(listeners) => listeners,
        Err(error) => {
            step.warn(
                format!("cannot list this host's sockets: {error}"),
                "look at `sudo ss -lnptu`",
            );
            return (step, buffers(scene, sockets, &[]));
        }
    };
    let owner = |listener: &Listener| sockets.owners.get(&listener.inode);
    // Without root, other users' processes are hidden; a running gateway is then the likely holder.
    let is_ours = |listener: &&Listener| {
        !scene.is_stopped() && owner(listener).is_none_or(|owner| owner.name.starts_with("dnsgate"))
    };
    let mut ours = Vec::new();
    for &wanted in &scene.config.server.listen {
        let holders = listeners
            .iter()
            .filter(|listener| listener.overlaps(wanted));
        let (own, foreign): (Vec<_>, Vec<_>) = holders.partition(is_ours);
        for listener in &foreign {
            let (who, remedy) = match owner(listener) {
                Some(owner) => (
                    format!("{} (pid {})", shell_word(&owner.name), owner.pid),
                    format!(
                        "stop it (`systemctl status {}` names its unit), or change server.listen",
                        owner.pid
                    ),
                ),
                None => (
                    "another process".into(),
                    format!("{AS_ROOT}  # to learn its name"),
                ),
            };
            // Under a wildcard, the gateway serves the addresses that are left.
            let held = listener.address.ip();
            let is_fatal =
                held.is_unspecified() || held == wanted.ip() || scene.vips().contains(&held);
            let level = if is_fatal {
                Level::Failure
            } else {
                Level::Warning
            };
            step.report(level, format!("{who} holds {}", listener.address), remedy);
        }
        let has_no_such_family =
            wanted.is_ipv6() && !scene.local.hosts().any(|address| address.is_ipv6());
        if !own.is_empty() {
            step.ok(format!(
                "dnsgate holds {}",
                a_few(own.iter().map(|one| one.address).collect::<BTreeSet<_>>())
            ));
        } else if has_no_such_family && wanted.ip().is_unspecified() {
            step.ok(format!("{wanted} is not needed, for this host has no IPv6"));
        } else if foreign.is_empty() && scene.status.is_ok() {
            step.warn(
                format!("the running gateway does not listen on {wanted}"),
                "sudo dnsgate reload, unless it runs with --listen",
            );
        } else if foreign.is_empty() {
            step.ok(format!("{wanted} is free"));
        }
        ours.extend(
            own.into_iter()
                .filter(|listener| listener.protocol == Protocol::Udp),
        );
    }
    let stubs: BTreeSet<_> = listeners
        .iter()
        .filter(|one| one.is_resolved_stub())
        .map(|one| one.address)
        .collect();
    if !stubs.is_empty() {
        step.ok(format!(
            "systemd-resolved's {} are left to it",
            a_few(stubs)
        ));
    }
    (step, buffers(scene, sockets, &ours))
}

fn buffers(scene: &Scene, sockets: &Sockets, ours: &[&Listener]) -> Step {
    let mut step = Step::new("buffers");
    let wanted = scene.config.server.receive_buffer;
    let raise = format!("sudo sysctl -w net.core.rmem_max={}", wanted.as_u64());
    let granted = ours
        .iter()
        .filter_map(|listener| sockets.receive_buffers.get(&listener.inode))
        .min()
        .copied();
    match (granted.map(ByteSize), sockets.rmem_max.map(ByteSize)) {
        (Some(granted), _) if granted >= wanted => step.ok(format!("each UDP socket can queue {granted}")),
        (Some(granted), _) => step.warn(
            format!("the UDP receive buffers are clamped to {granted}, below server.receive_buffer ({wanted})"),
            format!("{raise}, or grant CAP_NET_ADMIN; then stop and start the gateway"),
        ),
        (None, Some(limit)) if limit >= wanted => step.ok(format!("net.core.rmem_max allows buffers of {wanted}")),
        (None, Some(limit)) => step.warn(
            format!(
                "without CAP_NET_ADMIN, the UDP receive buffers will be clamped to {limit}, below \
                 server.receive_buffer ({wanted})"
            ),
            format!("use the packaged unit, which grants it, or: {raise}"),
        ),
        (None, None) => step.warn("net.core.rmem_max cannot be read here", "run this again once the gateway runs"),
    }
    let drops: u64 = ours.iter().map(|listener| listener.drops).sum();
    if drops > 0 {
        step.warn(
            format!("the kernel dropped {drops} datagrams that the gateway did not read in time"),
            "raise server.receive_buffer or server.workers, or add a VM",
        );
    }
    step
}
