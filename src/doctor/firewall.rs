//! Whether other tables let DNS and the health probes through. An accept in ours cannot override their drop.

use std::net::IpAddr;

use super::{
    DoctorStep, Scene, Severity,
    exchanges::{self, ClientKind, SampleExchange},
    finding::shell_word,
    tables::{self, Ruleset},
};
use crate::{
    firewall::{
        NftError, TableListing,
        foreign::{Fate, ForeignTable, Packet, RulePlace},
    },
    policy::AccessList,
};

pub fn examine(scene: &Scene, ruleset: &Result<Ruleset, NftError>) -> DoctorStep {
    let mut step = DoctorStep::new("firewall");
    let health_check = exchanges::health_check(scene);
    admin_settings(&mut step, scene, health_check.as_ref());
    tables::warn_of_legacy(&mut step, "filter");
    let ruleset = match ruleset {
        Ok(ruleset) => ruleset,
        Err(error) => return tables::unreadable(step, scene, error),
    };
    let settings = &scene.config.nftables;
    let has_notrack = settings.enabled && settings.notrack
        || ruleset
            .ours
            .as_ref()
            .is_some_and(TableListing::untracks_dns_port);

    let mut samples = exchanges::dns(scene);
    let is_from_cloud = |exchange: &SampleExchange| exchange.origin == ClientKind::CloudForwarder;
    // A firewall that admits only the forwarders is a choice, not a fault.
    let admits_forwarders = samples.iter().any(|exchange| {
        is_from_cloud(exchange)
            && (scene.expects_forwarder() || !is_blocked(&ruleset.others, exchange))
    });
    if !scene.expects_forwarder() {
        samples.retain(|exchange| !is_from_cloud(exchange));
    }
    samples.extend(health_check);
    for table in &ruleset.others {
        tables::warn_if_unlisted(&mut step, table);
        for exchange in &samples {
            let severity = match exchange.origin {
                ClientKind::Neighbour if admits_forwarders => Severity::Warning,
                _ => Severity::Problem,
            };
            let is_untracked = has_notrack && can_be_untracked(exchange);
            judge(&mut step, table, exchange, is_untracked, severity);
        }
    }
    let evaded = drop_evaded_by_notrack(&ruleset.others, &samples);
    if has_notrack && let Some(place) = &evaded {
        step.warn(
            format!("{place} clashes with notrack: it no longer applies to DNS, so the clients that it blocks are answered"),
            "set nftables.notrack = false and reload, or take `ct state` out of the rules that decide on DNS",
        );
    }
    let is_clear = step.findings.is_empty();
    step = step.or_ok("no nftables rule drops DNS or the health probes");
    if is_clear && !has_notrack && (settings.enabled || scene.expects_forwarder()) {
        match evaded.or_else(|| drop_caused_by_notrack(&ruleset.others, &samples)) {
            Some(place) => step.ok(format!(
                "leave nftables.notrack off: {place} would clash with it"
            )),
            None => step.ok("no rule would clash with nftables.notrack"),
        }
    }
    step
}

fn admin_settings(step: &mut DoctorStep, scene: &Scene, health_check: Option<&SampleExchange>) {
    let listen = scene.config.admin.listen;
    // A listener takes one family only.
    let is_reached_at =
        |vip: &IpAddr| !listen.ip().is_loopback() && listen.is_ipv4() == vip.is_ipv4();
    let vips = scene.vips();
    if let Some(vip) = vips.first()
        && !vips.iter().any(is_reached_at)
    {
        let wildcard = if vip.is_ipv4() { "0.0.0.0" } else { "[::]" };
        step.warn(
            format!("health probes cannot reach /ready, since admin.listen is {listen}"),
            format!(
                "set admin.listen = \"{wildcard}:{}\" and restart",
                listen.port()
            ),
        );
    }
    let Some(health_check) = health_check else {
        return;
    };
    let probe = health_check.packet.source.ip();
    if !AccessList::new(&scene.config.admin.allow).contains(probe) {
        step.warn(
            format!("admin.allow refuses Google's health probes, such as {probe}"),
            "add the probes' range to admin.allow",
        );
    }
}

/// `nftables.notrack` covers only DNS, and not DNS that is redirected, since NAT needs connection tracking.
fn can_be_untracked(exchange: &SampleExchange) -> bool {
    exchange.origin != ClientKind::HealthCheck && exchange.packet.port_before_nat.is_none()
}

fn is_blocked(tables: &[ForeignTable], exchange: &SampleExchange) -> bool {
    tables.iter().any(|table| table.drops(&exchange.packet))
}

/// The first rule that blocks some client, from wherever, only while its queries are tracked.
fn drop_evaded_by_notrack(
    tables: &[ForeignTable],
    samples: &[SampleExchange],
) -> Option<RulePlace> {
    for exchange in samples {
        if !can_be_untracked(exchange) || exchange.origin == ClientKind::ThisHost {
            continue;
        }
        let query = Packet::from_anyone(exchange.packet.protocol, exchange.packet.destination);
        if let Some(place) = tables
            .iter()
            .find_map(|table| table.drop_evaded_by_notrack(&query))
        {
            return Some(place);
        }
    }
    None
}

/// The first rule that may drop untracked DNS, in tables that are known to pass it while it is tracked.
fn drop_caused_by_notrack(
    tables: &[ForeignTable],
    samples: &[SampleExchange],
) -> Option<RulePlace> {
    for exchange in samples.iter().filter(|exchange| can_be_untracked(exchange)) {
        let untracked = exchange.packet.untracked();
        for fate in tables.iter().flat_map(|table| table.fates(&untracked)) {
            if let Fate::Certain(place) | Fate::Possible(place) = fate {
                return Some(place);
            }
        }
    }
    None
}

fn judge(
    step: &mut DoctorStep,
    table: &ForeignTable,
    exchange: &SampleExchange,
    is_untracked: bool,
    severity: Severity,
) {
    let SampleExchange { origin, packet } = exchange;
    let actual = if is_untracked {
        packet.untracked()
    } else {
        packet.clone()
    };
    let is_blocked = table.drops(&actual);
    let (fates, fates_if_tracked) = (table.fates(&actual), table.fates(packet));
    // Each obstacle gets its own remedy, since a firewall may stop both the query and the reply.
    for (fate, if_tracked) in fates.into_iter().zip(fates_if_tracked) {
        match (fate, if_tracked) {
            (Fate::Certain(place), Fate::Certain(_)) => {
                step.report(severity, format!("{place} blocks {origin}"), accept_command(&place));
            }
            (Fate::Certain(place), _) => step.fail(
                format!("{place} clashes with notrack: it drops DNS, which is then neither new nor established"),
                format!("set nftables.notrack = false and reload, or: {}", accept_command(&place)),
            ),
            (Fate::Possible(place), _) if !is_blocked => {
                let hint = if is_untracked { "; if it accepts DNS by state, set nftables.notrack = false" } else { "" };
                step.warn(
                    format!("{place} may block {origin}: the table has conditions that cannot be judged from here"),
                    format!("read `{}`{hint}", tables::listing_command(table)),
                );
            }
            _ => {}
        }
    }
}

/// The command that lets the packets through at this place, whatever their state.
fn accept_command(place: &RulePlace) -> String {
    let RulePlace {
        family,
        table,
        chain,
        port,
        ..
    } = place;
    let field = if place.is_outbound { "sport" } else { "dport" };
    if place.is_iptables && shell_word(chain) == *chain {
        let insertion =
            format!("{family}tables-nft -t {table} -I {chain} -p $p --{field} {port} -j ACCEPT");
        format!("sudo sh -c 'for p in udp tcp; do {insertion}; done'")
    } else {
        let rule = format!("meta l4proto {{ tcp, udp }} th {field} {port} accept");
        format!(
            "sudo nft insert rule {} '{rule}'",
            tables::chain_path(place)
        )
    }
}
