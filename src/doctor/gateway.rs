//! Whether queries come, whether they have an address to come to, and whether the process is fit to answer.

use std::{io, time::Duration};

use humantime::format_duration;

use super::{AS_ROOT, DoctorStep, Scene, finding::a_few};
use crate::{
    admin::socket::ClientError, firewall::listener_for, host::interface_towards, policy::AccessList,
};

/// Cloud DNS caches for a minute at most, so a zone in use is heard from more often than this.
const LONG_SILENCE: Duration = Duration::from_secs(600);

pub fn forwarder(scene: &Scene) -> DoctorStep {
    let mut step = DoctorStep::new("forwarder");
    if !scene.expects_forwarder() {
        return step;
    }
    let server = &scene.config.server;
    let allow = AccessList::new(&server.allow);
    for range in &server.cloud_ranges {
        if !allow.contains(range.network()) || !allow.contains(range.broadcast()) {
            step.warn(
                format!("server.allow lacks all or part of the cloud forwarders' range {range}, so queries are refused"),
                format!("add \"{range}\" to server.allow, or take it out of server.cloud_ranges"),
            );
        }
    }
    // With a worker stuck, the status holds no account of queries. The gateway step says what is wrong.
    let status = match &scene.status {
        Ok(status) if status.live => status,
        _ => return step,
    };
    let ranges = a_few(&server.cloud_ranges);
    let silent_since = status.last_cloud_query.unwrap_or(status.started);
    let silence = silent_since.elapsed().unwrap_or_default();
    let ago = format_duration(Duration::from_secs(silence.as_secs()));
    let message = match status.last_cloud_query {
        Some(_) => format!("a cloud forwarder was last heard {ago} ago"),
        None => format!("no cloud forwarder ({ranges}) has been heard since the start, {ago} ago"),
    };
    if silence < LONG_SILENCE {
        step.ok(message);
    } else {
        step.warn(
            message,
            format!(
                "ask for a name in the zone from another VM; if that is not heard either, check the forwarding zone's \
                 target, the load balancer's health check, and the VPC firewall rule for UDP and TCP 53 from {ranges}"
            ),
        );
    }
    step
}

pub fn vips(scene: &Scene, unreadable: Option<io::Error>) -> DoctorStep {
    let mut step = DoctorStep::new("vip");
    if let Some(error) = unreadable {
        step.warn(
            format!("cannot read the local routes: {error}"),
            "look at `ip route show table local`",
        );
        return step;
    }
    for vip in scene.vips() {
        let is_listened_on = listener_for(&scene.config.server.listen, vip).is_some();
        if !is_listened_on {
            step.fail(
                format!("no address in server.listen covers {vip}"),
                format!("add {vip} or a wildcard to it"),
            );
        }
        if !scene.local.contains(vip) {
            let interface = interface_towards(vip).unwrap_or_else(|| "lo".into());
            let by_hand = format!("sudo ip route add local {vip} dev {interface} proto 66");
            let remedy = if scene.is_behind_cloud_dns() {
                format!("sudo systemctl restart google-guest-agent, or by hand: {by_hand}")
            } else {
                format!("restart whatever adds the route, or by hand: {by_hand}")
            };
            step.fail(
                format!("{vip} has no local route, so the kernel discards what the load balancer delivers"),
                remedy,
            );
        } else if is_listened_on {
            step.ok(format!("{vip} has its local route"));
        }
    }
    step.or_ok(
        "none is configured; name the load balancer's address in server.vips to have it checked",
    )
}

pub fn process(scene: &Scene) -> DoctorStep {
    let mut step = DoctorStep::new("gateway");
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
    if let Some(error) = &status.credentials_error {
        step.fail(
            error.clone(),
            "mend that file; the gateway takes it up within seconds",
        );
    }
    if let Some(reload) = &status.last_reload
        && let Some(error) = &reload.error
    {
        step.warn(
            format!("the last reload failed, so older settings are in force: {error}"),
            "correct that, or restart if it says so; then: sudo dnsgate reload",
        );
    }
    step
}
