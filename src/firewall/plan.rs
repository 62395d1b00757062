//! Which rules a configuration asks for. Nothing here touches the host.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use nftables::{
    stmt::Statement,
    types::{NfChainType, NfHook},
};

use super::{
    Surroundings, TableListing, TableMode,
    table::{Chain, NftTable},
    terms::{self, IpFamily, RuleTerm, Transports, count, is, is_not, word},
};
use crate::{
    config::Config,
    host::{DNS_PORT, RESOLVED_STUBS, sockets::Protocol},
};

/// How long the exchanges under way get to finish when port 53 changes hands.
pub const HANDOVER: Duration = Duration::from_secs(2);

/// The priority that runs ahead of connection tracking.
const RAW: i32 = -300;
pub(super) const INBOUND: Chain = filter("inbound", NfHook::Prerouting, RAW);
const OUTBOUND: Chain = filter("outbound", NfHook::Output, RAW);
/// After every other table has translated or dropped a query.
const DELIVERED: Chain = filter("delivered", NfHook::Input, 300);
/// After NAT has restored a redirected reply's port.
const REWRITE: Chain = filter("rewrite", NfHook::Postrouting, 300);
pub(super) const REDIRECT: [Chain; 2] = nat("to_listener", "to_listener_local");
pub(super) const BYPASS: [Chain; 2] = nat("bypass", "bypass_local");
pub(super) const OVERRIDE: Chain = nat_chain("override", NfHook::Prerouting);
pub(super) const HANDOVER_PIN: Chain = nat_chain("handover", NfHook::Prerouting);
const LEAVING_PIN: Chain = nat_chain("leaving", NfHook::Prerouting);

/// What a redirect may take. Connection tracking mistakes the middle of a connection that it has not seen for a new one.
const NEW_EXCHANGES: [Transports; 2] = [Transports::Udp, Transports::TcpOpening];

/// The priority that labels a query for a listener's own address and port, as seen before any NAT.
const UNTRANSLATED: &str = "53:53";
/// Twice the longest deadline, by which a reply may follow its query.
const TRACKING_MARGIN: Duration = Duration::from_secs(60);

/// The first NAT rule to match wins, and the kernel allows no chain before this.
const NAT_PRIORITY: i32 = -199;

const fn filter(name: &'static str, hook: NfHook, priority: i32) -> Chain {
    Chain {
        name,
        kind: NfChainType::Filter,
        hook,
        priority,
    }
}

/// A pair of NAT chains: the first for remote clients, the second for this host's own.
const fn nat(remote: &'static str, local: &'static str) -> [Chain; 2] {
    [
        nat_chain(remote, NfHook::Prerouting),
        nat_chain(local, NfHook::Output),
    ]
}

const fn nat_chain(name: &'static str, hook: NfHook) -> Chain {
    Chain {
        name,
        kind: NfChainType::NAT,
        hook,
        priority: NAT_PRIORITY,
    }
}

/// The tables of a running gateway, in the order of their use.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct TablePlan {
    /// Leaves port 53 to whatever else serves it, while the gateway cannot answer.
    pub standby: NftTable,
    /// Installed for [`HANDOVER`] when a redirect had the traffic. `notrack` would cut its TCP connections, and
    /// without any NAT rule the kernel would stop translating its last replies.
    pub handover: NftTable,
    pub serving: NftTable,
    /// Installed for [`HANDOVER`] when something else gets the traffic back.
    pub leaving: NftTable,
    /// Whether `serving` has the rules of `nftables.redirect`.
    redirects: bool,
    /// Whether `serving` takes port 53 from something else by `notrack`.
    cuts_connections: bool,
}

impl TablePlan {
    pub fn new(config: &Config, surroundings: &Surroundings) -> Self {
        let standby = rules_that_move_no_query(config);
        let mut plan = Self {
            handover: standby.clone(),
            serving: standby.clone(),
            leaving: standby.clone(),
            standby,
            ..Self::default()
        };
        for listener in listeners(config) {
            // Another table's redirect would take an open connection for a new one.
            let under_way = pin(listener, Transports::TcpUnderWay);
            plan.leaving.add(LEAVING_PIN, under_way, "open connections");
            if is_redirected(config, listener) {
                redirect(&mut plan.handover, listener);
                redirect(&mut plan.serving, listener);
                finish_redirected_replies(&mut plan.leaving, listener);
                plan.redirects = true;
            } else {
                let all = pin(listener, Transports::Both);
                plan.handover
                    .add(HANDOVER_PIN, all, "new exchanges go to the gateway");
            }
            if let Some(untracked) = Untracked::of(config, listener) {
                untracked.add(&mut plan.handover, Transports::Udp, surroundings);
                untracked.add(&mut plan.serving, Transports::Both, surroundings);
                untracked.add_last_replies(&mut plan.leaving);
                plan.cuts_connections |=
                    listener.port() == DNS_PORT && surroundings.has_other_server;
            }
        }
        if !config.nftables.notrack {
            for &(protocol, address) in &surroundings.redirected {
                let transports = match protocol {
                    Protocol::Udp => Transports::Udp,
                    Protocol::Tcp => Transports::Tcp,
                };
                let rule = pin(SocketAddr::new(address, DNS_PORT), transports);
                plan.serving
                    .add(OVERRIDE, rule, "ahead of another table's redirect");
            }
        }
        plan
    }

    /// Whether going straight from the table `old` to the serving one would lose the exchanges under way.
    pub fn needs_handover(&self, old: Option<&TableListing>) -> bool {
        match old {
            None => self.cuts_connections,
            Some(old) => {
                old.mode() != TableMode::Serving
                    || old.redirects() && !self.redirects
                    || self.cuts_connections && !old.untracks_dns_port()
            }
        }
    }
}

/// Sends allowed clients straight to the Consul agent on this host.
pub fn bypass(config: &Config, consul_port: u16) -> NftTable {
    let mut table = NftTable::default();
    for listener in listeners(config) {
        let family = IpFamily::of(listener.ip());
        let allowed = table.set("allow", family, &config.server.allow);
        let action = [
            is(family.address("saddr"), allowed),
            count("bypassed"),
            terms::redirect(consul_port),
        ];
        for front in [with_dns_port(listener), listener] {
            for transports in NEW_EXCHANGES {
                let rule = [&queries(front, transports)[..], &action].concat();
                for chain in BYPASS {
                    table.add(chain, rule.clone(), "straight to Consul");
                }
            }
        }
        if is_redirected(config, listener) {
            finish_redirected_replies(&mut table, listener);
        }
        if let Some(untracked) = Untracked::of(config, listener) {
            untracked.add_last_replies(&mut table);
        }
    }
    table
}

/// A rule that translates queries to the port that they already have. That keeps any later redirect off them, and
/// the rule can be removed in mid-connection.
fn pin(listener: SocketAddr, transports: Transports) -> Vec<RuleTerm> {
    let mut rule = queries(listener, transports);
    rule.push(terms::change_port(listener.port()));
    rule
}

/// Only the port changes, so that [`finish_redirected_replies`] has no address to restore.
fn redirect(table: &mut NftTable, listener: SocketAddr) {
    for transports in NEW_EXCHANGES {
        let mut rule = queries(with_dns_port(listener), transports);
        rule.extend([count("redirected"), terms::change_port(listener.port())]);
        for chain in REDIRECT {
            table.add(chain, rule.clone(), "port 53 to the listener");
        }
    }
}

/// When a redirect ends, its flows are deleted, and NAT no longer gives the replies under way their port 53 back.
/// Such a reply opens a flow, which a reply to a client of the listener's own port does not.
fn finish_redirected_replies(table: &mut NftTable, listener: SocketAddr) {
    let mut rule = replies(listener, Transports::Udp);
    rule.extend([terms::opens_a_flow(), terms::set_udp_source_port(DNS_PORT)]);
    table.add(REWRITE, rule, "the last replies to redirected queries");
}

/// The rules of `drop_unlisted` and `rewrite_source`, with which every table of the plan begins.
fn rules_that_move_no_query(config: &Config) -> NftTable {
    let settings = &config.nftables;
    let mut table = NftTable::default();
    for listener in listeners(config) {
        let family = IpFamily::of(listener.ip());
        let (source, destination) = (family.address("saddr"), family.address("daddr"));
        let mut fronts = vec![listener];
        if is_redirected(config, listener) {
            fronts.push(with_dns_port(listener));
        }
        for front in fronts {
            if settings.drop_unlisted {
                let allowed = table.set("allow", family, &config.server.allow);
                let unlisted = table.set("unlisted", family, &complement(&config.server.allow));
                let mut rule = queries(front, Transports::Both);
                // While a set is edited or replaced, a lookup may miss an element. So only a hit may drop a query.
                rule.extend([
                    is_not(source.clone(), allowed),
                    is(source.clone(), unlisted),
                    count("dropped_unlisted"),
                    Statement::Drop(None),
                ]);
                table.add(INBOUND, rule, "outside server.allow");
            }
            if let Some(vip) = settings.rewrite_source
                && IpFamily::of(vip) == family
            {
                let clients = table.set("rewrite_clients", family, &settings.rewrite_clients);
                let mut rule = replies(front, Transports::Udp);
                rule.extend([
                    is(destination.clone(), clients),
                    is_not(source.clone(), word(vip)),
                    count("rewritten"),
                    terms::assign(source.clone(), word(vip)),
                ]);
                table.add(REWRITE, rule, "reply from rewrite_source");
            }
        }
    }
    table
}

/// Every address of either family that is in none of the networks.
fn complement(networks: &[IpNet]) -> Vec<IpNet> {
    let mut networks = IpNet::aggregate(&networks.to_vec());
    networks.sort_unstable();
    let mut outside = Vec::new();
    let mut open = vec![IpNet::V6(Default::default()), IpNet::V4(Default::default())];
    // Blocks are visited in order, so only the next network can lie in one.
    let mut networks = networks.into_iter().peekable();
    while let Some(block) = open.pop() {
        if networks.next_if_eq(&block).is_some() {
            continue;
        }
        match block.subnets(block.prefix_len() + 1) {
            Ok(halves) if networks.peek().is_some_and(|next| block.contains(next)) => {
                open.extend(halves.collect::<Vec<_>>().into_iter().rev());
            }
            _ => outside.push(block),
        }
    }
    outside
}

/// A listener whose traffic skips connection tracking.
///
/// A query addressed to the listener itself is untracked and labelled on its way in. A query that arrives without the
/// label was tracked, and may have been translated, as from a Kubernetes service's address. Only a tracked reply is
/// translated back, so such a client is remembered in a set, and replies to it stay tracked.
struct Untracked {
    listener: SocketAddr,
    /// How long the replies to a client stay tracked after a query of its own was.
    tracked_for: Duration,
}

impl Untracked {
    fn of(config: &Config, listener: SocketAddr) -> Option<Self> {
        // NAT needs connection tracking.
        if !config.nftables.notrack || is_redirected(config, listener) {
            return None;
        }
        Some(Self {
            listener,
            tracked_for: config.limits.tcp_idle_timeout + TRACKING_MARGIN,
        })
    }

    fn add(&self, table: &mut NftTable, transports: Transports, surroundings: &Surroundings) {
        let mut rule = queries(self.listener, transports);
        rule.extend([
            count("untracked_in"),
            Statement::Notrack,
            terms::not_from_this_host(),
            label_untranslated(),
        ]);
        table.add(INBOUND, rule, "queries");

        let mut rule = self.untranslated_replies(table, transports);
        rule.extend([count("untracked_out"), Statement::Notrack]);
        table.add(OUTBOUND, rule, "replies");

        // This host's own queries meet connection tracking on their way out, before they come back in and are counted.
        // These packets stay tracked if another table may want to translate them.
        if !surroundings.has_local_nat {
            let mut rule = queries(self.listener, transports);
            rule.extend([Statement::Notrack, label_untranslated()]);
            table.add(OUTBOUND, rule, "queries from this host");
        }
    }

    /// A tracked reply would open an entry that keeps its client's port away from a redirect.
    fn add_last_replies(&self, table: &mut NftTable) {
        let mut rule = self.untranslated_replies(table, Transports::Both);
        rule.push(Statement::Notrack);
        table.add(OUTBOUND, rule, "the gateway's last replies");

        let mut rule = queries(self.listener, Transports::Both);
        rule.extend([terms::not_from_this_host(), label_untranslated()]);
        table.add(INBOUND, rule, "queries");
    }

    /// Adds the rule that remembers tracked clients, and returns the terms that match replies to all others.
    /// Asking `ct status` instead would turn connection tracking on for the whole host.
    fn untranslated_replies(&self, table: &mut NftTable, transports: Transports) -> Vec<RuleTerm> {
        let family = IpFamily::of(self.listener.ip());
        let clients = table.dynamic_set("tracked", family, self.tracked_for);

        let mut rule = vec![is_not(terms::priority(), word(UNTRANSLATED))];
        rule.extend(queries(self.listener, transports));
        rule.push(terms::remember(&clients, family.address("saddr")));
        table.add(DELIVERED, rule, "clients whose queries are tracked");

        let mut rule = replies(self.listener, transports);
        let clients = word(format_args!("@{clients}"));
        rule.push(is_not(family.address("daddr"), clients));
        rule
    }
}

fn label_untranslated() -> RuleTerm {
    terms::assign(terms::priority(), word(UNTRANSLATED))
}

/// The listener that takes the queries to `address`, whatever its port.
pub fn listener_for(listeners: &[SocketAddr], address: IpAddr) -> Option<SocketAddr> {
    listeners.iter().copied().find(|listener| {
        let own = listener.ip().to_canonical();
        own == address || own.is_unspecified() && own.is_ipv4() == address.is_ipv4()
    })
}

fn listeners(config: &Config) -> impl Iterator<Item = SocketAddr> {
    let fixed = config
        .server
        .listen
        .iter()
        .filter(|listener| listener.port() != 0);
    fixed.map(|listener| SocketAddr::new(listener.ip().to_canonical(), listener.port()))
}

/// Whether `nftables.redirect` sends port 53 to this listener.
pub fn is_redirected(config: &Config, listener: SocketAddr) -> bool {
    config.nftables.redirect && listener.port() != DNS_PORT
}

fn with_dns_port(listener: SocketAddr) -> SocketAddr {
    SocketAddr::new(listener.ip(), DNS_PORT)
}

fn queries(listener: SocketAddr, transports: Transports) -> Vec<RuleTerm> {
    let mut terms = transports.port("dport", listener.port());
    terms.push(address_match(listener, "daddr"));
    if listener.ip().is_unspecified() {
        terms.push(terms::bound_for_this_host());
    }
    terms
}

fn replies(listener: SocketAddr, transports: Transports) -> Vec<RuleTerm> {
    let mut terms = transports.port("sport", listener.port());
    terms.push(address_match(listener, "saddr"));
    terms
}

fn address_match(listener: SocketAddr, field: &'static str) -> RuleTerm {
    let family = IpFamily::of(listener.ip());
    if !listener.ip().is_unspecified() {
        is(family.address(field), word(listener.ip()))
    } else if family == IpFamily::IPV4 && listener.port() == DNS_PORT {
        is_not(family.address(field), terms::any_of(RESOLVED_STUBS))
    } else {
        family.matches()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_complement_holds_every_other_address() {
        let parse = |text: &str| {
            text.split_whitespace()
                .map(|net| net.parse().unwrap())
                .collect::<Vec<IpNet>>()
        };
        assert_eq!(
            complement(&parse("64.0.0.0/2 64.1.0.0/16 ::/0")),
            parse("0.0.0.0/2 128.0.0.0/1")
        );
        for allow in [
            Config::default().server.allow,
            parse("255.255.255.255/32 10.0.0.7/24 ::/128"),
            Vec::new(),
        ] {
            let outside = complement(&allow);
            assert!(outside.iter().all(|out| {
                allow
                    .iter()
                    .all(|net| !out.contains(net) && !net.contains(out))
            }));
            assert_eq!(
                IpNet::aggregate(&[allow, outside].concat()),
                parse("0.0.0.0/0 ::/0")
            );
        }
    }
}
