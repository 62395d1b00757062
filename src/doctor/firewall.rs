//! Whether other tables let DNS and the health probes through. An accept in ours cannot override their drop.

use std::net::IpAddr;

use super::{
    Level, Scene, Step,
    flows::{self, Client, Flow},
    ruleset::{Fate, ForeignTable},
    tables::{self, Kernel},
};
use crate::{firewall::NftError, policy::AccessList};

pub fn examine(scene: &Scene, kernel: &Result<Kernel, NftError>) -> Step {
    let mut step = Step::new("firewall");
    admin_settings(&mut step, scene);
    tables::legacy(&mut step, "filter");
    let kernel = match kernel {
        Ok(kernel) => kernel,
        Err(error) => return tables::unreadable(step, error),
    };
    let settings = &scene.config.nftables;
    let has_notrack = settings.enabled && settings.notrack || kernel.counts("untracked_in");
    let flows: Vec<_> = flows::dns(scene)
        .into_iter()
        .chain(flows::health_checks(scene))
        .collect();
    for table in &kernel.others {
        tables::unlisted(&mut step, table);
        for flow in &flows {
            let is_dns = flow.client != Client::HealthCheck;
            let is_untracked = has_notrack && is_dns && flow.packet.port_before_nat.is_none();
            // A firewall that admits only the forwarders is a choice, not a fault.
            let is_optional = flow.client == Client::Neighbour
                && flows
                    .iter()
                    .any(|other| other.client == Client::CloudForwarder);
            judge(
                &mut step,
                table,
                flow,
                is_untracked,
                if is_optional {
                    Level::Warning
                } else {
                    Level::Failure
                },
            );
        }
    }
    step.or_ok("no nftables rule drops DNS or the health probes")
}

fn admin_settings(step: &mut Step, scene: &Scene) {
    let admin = &scene.config.admin;
    // A listener takes one family only.
    let is_reached_at =
        |vip: &IpAddr| !admin.listen.ip().is_loopback() && admin.listen.is_ipv4() == vip.is_ipv4();
    let vips = scene.vips();
    if let Some(vip) = vips.first().filter(|_| !vips.iter().any(is_reached_at)) {
        let wildcard = if vip.is_ipv4() { "0.0.0.0" } else { "[::]" };
        step.warn(
            format!(
                "health probes cannot reach /ready, since admin.listen is {}",
                admin.listen
            ),
            format!(
                "set admin.listen = \"{wildcard}:{}\" and restart",
                admin.listen.port()
            ),
        );
    }
    let allow = AccessList::new(&admin.allow);
    for flow in flows::health_checks(scene)
        .iter()
        .filter(|flow| !allow.contains(flow.packet.source.ip()))
    {
        let message = format!(
            "admin.allow refuses Google's health probes, such as {}",
            flow.packet.source.ip()
        );
        step.warn(
            message,
            "add the probes' range to admin.allow, unless this is another cloud",
        );
    }
}

fn judge(step: &mut Step, table: &ForeignTable, flow: &Flow, is_untracked: bool, level: Level) {
    let tracked = table.obstacles(&flow.packet);
    let actual = if is_untracked {
        table.obstacles(&flow.packet.untracked())
    } else {
        tracked.clone()
    };
    let (client, is_blocked) = (flow.client, actual.iter().any(Fate::is_certain));
    // Each obstacle gets its own remedy, since a firewall may stop both the query and the reply.
    for fates in actual.into_iter().zip(tracked) {
        match fates {
            (Fate::Certain(place), Fate::Never | Fate::Possible(_)) => step.fail(
                format!("{place} clashes with notrack: it drops DNS, which is then neither new nor established"),
                format!("set nftables.notrack = false and reload, or: {}", place.opening()),
            ),
            (Fate::Certain(place), Fate::Certain(_)) => {
                step.report(level, format!("{place} blocks {client}"), place.opening());
            }
            (Fate::Possible(place), _) if !is_blocked => {
                let hint = if is_untracked { "; if it accepts DNS by state, set nftables.notrack = false" } else { "" };
                step.warn(
                    format!("{place} may block {client}: the table has conditions that cannot be judged from here"),
                    format!("read `{}`{hint}", table.listing_command()),
                );
            }
            _ => {}
        }
    }
}
