//! Whether queries come, whether they have an address to come to, and whether the process is fit to answer.

use std::{io, net::IpAddr, time::Duration};

use humantime::format_duration;
use ipnet::IpNet;

use super::{AS_ROOT, Scene, Step, finding::a_few, flows};
use crate::{admin::socket::ClientError, policy::AccessList};

/// Cloud DNS caches for a minute at most, so a zone in use is heard from more often than this.
const LONG_SILENCE: Duration = Duration::from_secs(600);

pub fn forwarder(scene: &Scene) -> Step {
    let mut step = Step::new("forwarder");
    let server = &scene.config.server;
    if server.cloud_ranges.is_empty() {
        return step.or_ok("server.cloud_ranges is empty, so no cloud forwarder is expected");
    }
    let allow = AccessList::new(&server.allow);
    let is_allowed =
        |range: &IpNet| allow.contains(range.network()) && allow.contains(range.broadcast());
    for range in server
        .cloud_ranges
        .iter()
        .filter(|range| !is_allowed(range))
    {
        step.warn(
            format!("server.allow lacks all or part of the cloud forwarders' range {range}, so queries are refused"),
            format!("add \"{range}\" to server.allow, or take it out of server.cloud_ranges"),
        );
    }
    let ranges = a_few(&server.cloud_ranges);
    let remedy = format!(
        "ask for a name in the zone from another VM; if that is not heard either, check the forwarding zone's target, \
         the load balancer's health check, and the VPC firewall rule for UDP and TCP 53 from {ranges}"
    );
    let seconds = |duration: Duration| format_duration(Duration::from_secs(duration.as_secs()));
    // With a worker stuck, the status holds no account of queries.
    let Some(status) = scene.status.as_ref().ok().filter(|status| status.live) else {
        step.warn(
            "only a working gateway knows when a cloud forwarder was last heard",
            "see the gateway step",
        );
        return step;
    };
    if let Some(ago) = status
        .last_cloud_query
        .map(|at| at.elapsed().unwrap_or_default())
    {
        let message = format!("a cloud forwarder was last heard {} ago", seconds(ago));
        if ago < LONG_SILENCE {
            step.ok(message)
        } else {
            step.warn(message, remedy)
        }
    } else {
        let uptime = seconds(status.started.elapsed().unwrap_or_default());
        step.warn(
            format!("no cloud forwarder ({ranges}) has been heard since the start, {uptime} ago"),
            remedy,
        );
    }
    step
}

pub fn vips(scene: &Scene, unreadable: Option<io::Error>) -> Step {
    let mut step = Step::new("vip");
    if let Some(error) = unreadable {
        step.warn(
            format!("cannot read the local routes: {error}"),
            "look at `ip route show table local`",
        );
        return step;
    }
    for vip in scene.vips() {
        let takes = |ip: IpAddr| ip == vip || ip.is_unspecified() && ip.is_ipv4() == vip.is_ipv4();
        let is_listened_on = scene
            .config
            .server
            .listen
            .iter()
            .any(|listener| takes(listener.ip()));
        if !is_listened_on {
            step.fail(
                format!("no address in server.listen covers {vip}"),
                format!("add {vip} or a wildcard to it"),
            );
        }
        if !scene.local.contains(vip) {
            let interface = flows::interface_towards(vip).unwrap_or_else(|| "lo".into());
            step.fail(
                format!("{vip} has no local route, so the kernel discards what the load balancer delivers"),
                format!(
                    "sudo systemctl restart google-guest-agent, or by hand: \
                     sudo ip route add local {vip} dev {interface} proto 66"
                ),
            );
        } else if is_listened_on {
            step.ok(format!("{vip} has its local route"));
        }
    }
    step.or_ok(
        "none is configured; name the load balancer's address in server.vips to have it checked",
    )
}

pub fn process(scene: &Scene) -> Step {
    let mut step = Step::new("gateway");
    let status = match &scene.status {
        Ok(status) => status,
        Err(error) => {
            match error {
                ClientError::NotRunning(path) => step.warn(
                    format!("not running: nothing listens at {}", path.display()),
                    "sudo systemctl start dnsgate",
                ),
                ClientError::Denied(path) => {
                    step.warn(format!("no permission to use {}", path.display()), AS_ROOT)
                }
                ClientError::Closed => step.warn(error, "run this again"),
                _ => step.fail(error, "sudo systemctl restart dnsgate"),
            }
            return step;
        }
    };
    if !status.live {
        step.fail("a worker is stuck", "sudo systemctl restart dnsgate");
    } else if status.ready {
        step.ok(format!(
            "dnsgate {} is running and ready: {}",
            status.version, status.reason
        ));
    } else if status.draining {
        step.warn(
            "running, but draining before a stop",
            "wait for it to stop, then: sudo systemctl start dnsgate",
        );
    } else {
        step.fail(
            format!("running, but not ready: {}", status.reason),
            "fix the backends below",
        );
    }
    if let Some(error) = status
        .last_reload
        .as_ref()
        .and_then(|reload| reload.error.as_ref())
    {
        step.warn(
            format!("the last reload failed, so older settings are in force: {error}"),
            "correct that, or restart if it says so; then: sudo dnsgate reload",
        );
    }
    step
}
