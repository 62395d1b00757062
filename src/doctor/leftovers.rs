//! Other tables whose NAT takes port 53. A rule's removal is advised only when no client depends on that rule.
//!
//! Sample queries are walked through every other table, and each NAT rule that takes some is judged once. A rule is
//! harmless if it leads to the gateway, or serves only addresses that the gateway does not want. Any other rule is
//! either overridden by our table, or takes DNS past the gateway.

use std::net::SocketAddr;

use super::{
    DoctorStep, Scene, exchanges,
    tables::{self, Ruleset},
};
use crate::{
    firewall::{
        NftError,
        foreign::{Diversion, ForeignTable, NatTarget, Packet, RulePlace},
        listener_for,
    },
    host::{DNS_PORT, sockets::Listener},
};

/// The two tables of the usual start-up script that puts Consul behind a cloud forwarder.
const REDIRECT_TABLE: &str = "dnsnat";
const REWRITE_TABLE: &str = "clouddns";
const FOR_GOOD: &str = "  # also take it out of the start-up script or /etc/nftables.conf";
/// Without our table, a client that keeps its port stays redirected for as long as it goes on asking.
const AND_END_FLOWS: &str = "; then end the redirected flows with `conntrack -D -p udp --dport 53`";

/// A NAT rule, with the remote queries that it takes.
struct NatRule<'a> {
    table: &'a ForeignTable,
    diversion: Diversion,
    taken: Vec<&'a Packet>,
}

struct NatJudge<'a> {
    scene: &'a Scene,
    ruleset: &'a Ruleset,
    sockets: &'a [Listener],
}

pub fn examine(
    scene: &Scene,
    ruleset: &Result<Ruleset, NftError>,
    sockets: &[Listener],
) -> DoctorStep {
    let mut step = DoctorStep::new("leftovers");
    tables::warn_of_legacy(&mut step, "nat");
    let ruleset = match ruleset {
        Ok(ruleset) => ruleset,
        Err(error) => return tables::unreadable(step, scene, error),
    };
    let judge = NatJudge {
        scene,
        ruleset,
        sockets,
    };
    let (remote, local) = (exchanges::remote_dns(scene), exchanges::local_dns(scene));
    let mut is_gateway_in_charge = scene.is_ready() && !ruleset.is_bypassed();
    for table in &ruleset.others {
        tables::warn_if_unlisted(&mut step, table);
        for rule in nat_rules(scene, table, &remote) {
            is_gateway_in_charge &= judge.is_overridden(&rule);
            judge.remote(&mut step, &rule);
        }
        for rule in nat_rules(scene, table, &local) {
            judge.local(&mut step, &rule.diversion);
        }
    }
    for table in &ruleset.others {
        if table.name == REWRITE_TABLE && !table.is_inert() && is_gateway_in_charge {
            step.warn(
                format!(
                    "the leftover {table} rewrites the source of replies, which breaks cloud queries to this VM's \
                     own address; the gateway does not need it"
                ),
                format!("sudo nft delete table {} {REWRITE_TABLE}{FOR_GOOD}", table.family),
            );
        }
    }
    step.or_ok("no other table redirects DNS")
}

/// The table's rules that take any of `queries`. Doubtful rules are listed only if no rule is certain to take one.
fn nat_rules<'a>(
    scene: &Scene,
    table: &'a ForeignTable,
    queries: &'a [Packet],
) -> Vec<NatRule<'a>> {
    let mut rules: Vec<NatRule> = Vec::new();
    for query in queries {
        for diversion in table.diversions(query, &scene.local) {
            let is_same = |rule: &&mut NatRule| {
                let known = &rule.diversion.place;
                known.chain == diversion.place.chain && known.handle == diversion.place.handle
            };
            match rules.iter_mut().find(is_same) {
                Some(rule) => {
                    rule.diversion.is_certain |= diversion.is_certain;
                    rule.taken.push(query);
                }
                None => rules.push(NatRule {
                    table,
                    diversion,
                    taken: vec![query],
                }),
            }
        }
    }
    if rules.iter().any(|rule| rule.diversion.is_certain) {
        rules.retain(|rule| rule.diversion.is_certain);
    }
    rules
}

impl NatJudge<'_> {
    fn remote(&self, step: &mut DoctorStep, rule: &NatRule) {
        let Diversion {
            place,
            target,
            is_certain,
        } = &rule.diversion;
        let name = if place.table == REDIRECT_TABLE {
            rule.table.to_string()
        } else if place.is_dockers() {
            format!("a port that Docker publishes ({place})")
        } else {
            place.to_string()
        };
        let listeners = &self.scene.config.server.listen;
        let leads_to_gateway = listeners
            .iter()
            .any(|listener| *target == NatTarget::OwnPort(Some(listener.port())));
        if leads_to_gateway {
            return step.ok(format!("{name} sends port 53 to the gateway"));
        }
        let takes_wanted_query = rule
            .taken
            .iter()
            .any(|query| self.is_wanted(query.destination));
        if !takes_wanted_query {
            if *is_certain {
                step.ok(format!(
                    "{name} serves port 53 where the gateway does not listen, so leave it in place"
                ));
            }
            return;
        }
        if self.is_overridden(rule) {
            self.overridden(step, rule, &name);
        } else {
            self.in_force(step, rule, &name);
        }
    }

    /// Judges a rule that takes queries which the gateway should get.
    fn in_force(&self, step: &mut DoctorStep, rule: &NatRule, name: &str) {
        let Diversion {
            place,
            target,
            is_certain,
        } = &rule.diversion;
        let settings = &self.scene.config.nftables;
        let can_override = rule.taken.iter().any(|query| self.can_override(query));
        if settings.enabled && (settings.notrack || settings.redirect || can_override) {
            step.ok(format!(
                "{name} serves until the gateway is ready and table inet dnsgate overrides it"
            ));
        } else if !is_certain && !place.is_dockers() {
            step.warn(
                format!("{name} may redirect remote DNS: the table has conditions that cannot be judged here"),
                format!("read `{}`", tables::listing_command(rule.table)),
            );
        } else if let NatTarget::OwnPort(Some(port)) = *target
            && !self.is_listened_on(port)
        {
            step.fail(
                format!("{name} redirects remote DNS to port {port}, where nothing listens"),
                format!(
                    "start Consul, or: {}{AND_END_FLOWS}",
                    removal_command(place)
                ),
            );
        } else {
            let remedy = match target {
                _ if can_override => {
                    "to have the gateway take over, set nftables.enabled = true and reload"
                }
                NatTarget::OwnPort(_) => {
                    "open port 53 as the firewall step says, and set nftables.enabled = true; if another rule sends \
                     port 53 to a container, only nftables.notrack = true overrides both"
                }
                NatTarget::Elsewhere => {
                    "to keep that, give server.listen another address or port; to have the gateway take over, set \
                     nftables.enabled and nftables.notrack to true"
                }
            };
            step.warn(
                format!("{name} takes remote DNS past the gateway, though a query from this host may reach it"),
                remedy,
            );
        }
    }

    /// Judges a rule that our table comes before.
    fn overridden(&self, step: &mut DoctorStep, rule: &NatRule, name: &str) {
        let Diversion {
            place,
            target,
            is_certain,
        } = &rule.diversion;
        let serves_others = !rule
            .taken
            .iter()
            .all(|query| self.is_wanted(query.destination));
        if self.ruleset.is_bypassed() {
            step.ok(format!("the bypass overrides {name}"));
        } else if self.scene.is_stopped() {
            step.fail(
                format!("{name} would serve DNS while the gateway is stopped, but table inet dnsgate overrides it"),
                "sudo systemctl start dnsgate, or: sudo dnsgate nft remove",
            );
        } else if *target == NatTarget::Elsewhere {
            step.warn(
                format!("table inet dnsgate overrides {name}, which therefore gets no remote query"),
                "if it should, give server.listen another address, or turn off nftables.notrack and nftables.redirect",
            );
        } else if self.scene.is_ready() && *is_certain && !serves_others {
            step.warn(
                format!("{name} would redirect DNS past the gateway, but table inet dnsgate overrides it"),
                format!("once you need no way back: {}", removal_command(place)),
            );
        } else {
            step.ok(format!(
                "table inet dnsgate overrides {name} where the gateway listens"
            ));
        }
    }

    fn local(&self, step: &mut DoctorStep, diversion: &Diversion) {
        let place = &diversion.place;
        if !diversion.is_certain || place.is_dockers() {
            return;
        }
        let message = format!("{place} redirects this host's own DNS past the gateway");
        if self.scene.is_ready() {
            step.warn(
                message,
                format!("to have the gateway answer: {}", removal_command(place)),
            );
        } else {
            step.ok(message);
        }
    }

    fn is_listened_on(&self, port: u16) -> bool {
        self.sockets
            .iter()
            .any(|socket| socket.address.port() == port)
    }

    /// Whether the configuration has the gateway answer the queries to `asked`.
    fn is_wanted(&self, asked: SocketAddr) -> bool {
        let config = &self.scene.config;
        let is_redirected =
            config.nftables.enabled && config.nftables.redirect && asked.port() == DNS_PORT;
        let mut listeners = config.server.listen.clone();
        listeners.retain(|listener| is_redirected || listener.port() == asked.port());
        listener_for(&listeners, asked.ip()).is_some()
    }

    /// Whether our table, as the kernel has it now, comes before the rule.
    fn is_overridden(&self, rule: &NatRule) -> bool {
        let Some(ours) = &self.ruleset.ours else {
            return false;
        };
        let mut at_dns_port = rule
            .taken
            .iter()
            .filter(|query| query.destination.port() == DNS_PORT);
        if ours.overrides() {
            at_dns_port.any(|query| self.can_override(query))
        } else if ours.takes_traffic() || self.ruleset.is_bypassed() {
            at_dns_port.any(|query| self.is_wanted(query.destination))
        } else {
            false
        }
    }

    /// Whether `nftables.enabled` alone overrides what redirects port 53 at the query's address.
    fn can_override(&self, query: &Packet) -> bool {
        let redirected = &self.ruleset.surroundings.redirected;
        redirected.contains(&(query.protocol, query.destination.ip()))
    }
}

fn removal_command(place: &RulePlace) -> String {
    if place.table == REDIRECT_TABLE {
        return format!(
            "sudo nft delete table {} {REDIRECT_TABLE}{FOR_GOOD}",
            place.family
        );
    }
    let (path, handle) = (tables::chain_path(place), place.handle.unwrap_or_default());
    format!("sudo nft delete rule {path} handle {handle}{FOR_GOOD}")
}
