//! Which rules a configuration asks for. Nothing here touches the host.

use std::{net::SocketAddr, time::Duration};

use ipnet::IpNet;
use nftables::{
    stmt::Statement,
    types::{NfChainType, NfHook},
};

use super::{
    table::{Chain, Table},
    terms::{self, Family, Term, Transports, count, is, is_not, word},
};
use crate::{config::Config, host::RESOLVED_STUBS};

pub const DNS_PORT: u16 = 53;
/// How long exchanges that a redirect sent to Consul get to finish when the gateway takes over.
pub const HANDOVER: Duration = Duration::from_secs(2);

pub(super) const BYPASS_CHAIN: &str = "bypass";
pub(super) const HANDOVER_CHAIN: &str = "handover";

/// Ahead of connection tracking.
const RAW: i32 = -300;
const INBOUND: Chain = filter("inbound", NfHook::Prerouting, RAW);
const OUTBOUND: Chain = filter("outbound", NfHook::Output, RAW);
/// After every other table has translated or dropped a query.
const DELIVERED: Chain = filter("delivered", NfHook::Input, 300);
/// After NAT has restored a redirected reply's port.
const REWRITE: Chain = filter("rewrite", NfHook::Postrouting, 300);
const REDIRECT: [Chain; 2] = nat("to_listener", "to_listener_local");
const BYPASS: [Chain; 2] = nat(BYPASS_CHAIN, "bypass_local");
const PIN: Chain = nat_chain(HANDOVER_CHAIN, NfHook::Prerouting);

/// The priority that labels a query for a listener's own address and port, as seen before any NAT.
const UNTRANSLATED: &str = "53:53";
/// Twice the longest deadline, by which a reply may follow its query.
const TRACKING_MARGIN: Duration = Duration::from_secs(60);

/// Where our redirects stand among the NAT chains. The first rule to match wins, so they come before the usual -100.
pub const NAT_PRIORITY: i32 = -110;

const fn filter(name: &'static str, hook: NfHook, priority: i32) -> Chain {
    Chain {
        name,
        kind: NfChainType::Filter,
        hook,
        priority,
    }
}

/// For remote and for local clients.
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

/// The tables of a serving gateway.
#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    pub serving: Table,
    /// Installed for [`HANDOVER`] when a redirect had the traffic. `notrack` would cut its TCP connections, and
    /// without any NAT rule the kernel would stop translating its last replies.
    pub handover: Table,
}

impl Plan {
    /// With `has_local_nat`, this host's own queries stay tracked, since another table may want to translate them.
    pub fn new(config: &Config, has_local_nat: bool) -> Self {
        let (mut serving, mut handover) = (common(config), common(config));
        for listener in listeners(config) {
            if is_redirected(config, listener) {
                continue;
            }
            if config.nftables.notrack {
                untrack(
                    &mut serving,
                    config,
                    (listener, Transports::Both),
                    has_local_nat,
                );
                untrack(
                    &mut handover,
                    config,
                    (listener, Transports::Udp),
                    has_local_nat,
                );
            }
            // Translating to the same port keeps any later redirect off, and may end in mid-connection.
            let pin = [
                queries(listener, Transports::Both),
                vec![terms::change_port(listener.port())],
            ]
            .concat();
            handover.add(PIN, pin, "new exchanges go to the gateway");
        }
        Self { serving, handover }
    }
}

/// Sends allowed clients straight to the Consul agent on this host.
pub fn bypass(config: &Config, consul_port: u16) -> Table {
    let mut table = Table::default();
    for listener in listeners(config) {
        let family = Family::of(listener.ip());
        let allowed = is(
            family.address("saddr"),
            table.set("allow", family, &config.server.allow),
        );
        let action = [allowed, count("bypassed"), terms::redirect(consul_port)];
        for front in [with_dns_port(listener), listener] {
            // Connection tracking takes the middle of an untracked connection for a new one; those stay where they are.
            for transports in [Transports::Udp, Transports::TcpOpening] {
                let rule = [&queries(front, transports)[..], &action].concat();
                BYPASS
                    .into_iter()
                    .for_each(|chain| table.add(chain, rule.clone(), "straight to Consul"));
            }
        }
        if config.nftables.notrack && !is_redirected(config, listener) {
            // A tracked reply would open an entry that keeps its client's port away from the redirect.
            let rule = untranslated_replies(&mut table, config, (listener, Transports::Both));
            let rule = [rule, vec![Statement::Notrack]].concat();
            table.add(OUTBOUND, rule, "the gateway's last replies");
            let rule = [
                queries(listener, Transports::Both),
                vec![terms::not_from_this_host(), label()],
            ]
            .concat();
            table.add(INBOUND, rule, "queries");
        }
    }
    table
}

fn common(config: &Config) -> Table {
    let settings = &config.nftables;
    let mut table = Table::default();
    for listener in listeners(config) {
        let family = Family::of(listener.ip());
        let mut fronts = vec![listener];
        if is_redirected(config, listener) {
            fronts.push(with_dns_port(listener));
            let translate = if listener.ip().is_unspecified() {
                terms::redirect
            } else {
                terms::change_port
            };
            let action = vec![count("redirected"), translate(listener.port())];
            let rule = [queries(with_dns_port(listener), Transports::Both), action].concat();
            REDIRECT
                .into_iter()
                .for_each(|chain| table.add(chain, rule.clone(), "port 53 to the listener"));
        }
        for front in fronts {
            if settings.drop_unlisted {
                // While a set is edited or replaced, a lookup may miss an element. So only a hit may drop a query.
                let action = vec![
                    is_not(
                        family.address("saddr"),
                        table.set("allow", family, &config.server.allow),
                    ),
                    is(
                        family.address("saddr"),
                        table.set("unlisted", family, &complement(&config.server.allow)),
                    ),
                    count("dropped_unlisted"),
                    Statement::Drop(None),
                ];
                table.add(
                    INBOUND,
                    [queries(front, Transports::Both), action].concat(),
                    "outside server.allow",
                );
            }
            if let Some(source) = settings
                .rewrite_source
                .filter(|&source| Family::of(source) == family)
            {
                let action = vec![
                    is(
                        family.address("daddr"),
                        table.set("rewrite_clients", family, &settings.rewrite_clients),
                    ),
                    is_not(family.address("saddr"), word(source)),
                    count("rewritten"),
                    terms::assign(family.address("saddr"), word(source)),
                ];
                table.add(
                    REWRITE,
                    [replies(front, Transports::Udp), action].concat(),
                    "reply from rewrite_source",
                );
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

fn untrack(
    table: &mut Table,
    config: &Config,
    (listener, transports): (SocketAddr, Transports),
    has_local_nat: bool,
) {
    let action = vec![
        count("untracked_in"),
        Statement::Notrack,
        terms::not_from_this_host(),
        label(),
    ];
    table.add(
        INBOUND,
        [queries(listener, transports), action].concat(),
        "queries",
    );
    let replies = untranslated_replies(table, config, (listener, transports));
    table.add(
        OUTBOUND,
        [replies, vec![count("untracked_out"), Statement::Notrack]].concat(),
        "replies",
    );
    if !has_local_nat {
        // These meet connection tracking on their way out, before they come back in and are counted.
        let rule = [
            queries(listener, transports),
            vec![Statement::Notrack, label()],
        ]
        .concat();
        table.add(OUTBOUND, rule, "queries from this host");
    }
}

fn label() -> Term {
    terms::assign(terms::priority(), word(UNTRANSLATED))
}

/// Matches the replies that can do without connection tracking. A query that arrives without our label was tracked, and
/// may have been translated, as from a Kubernetes service's address. Only a tracked reply is translated back. Asking
/// `ct status` instead would turn connection tracking on for the whole host.
fn untranslated_replies(
    table: &mut Table,
    config: &Config,
    (listener, transports): (SocketAddr, Transports),
) -> Vec<Term> {
    let family = Family::of(listener.ip());
    let clients = table.dynamic_set(
        "tracked",
        family,
        config.limits.tcp_idle_timeout + TRACKING_MARGIN,
    );
    let is_unlabelled = is_not(terms::priority(), word(UNTRANSLATED));
    let remember = terms::remember(&clients, family.address("saddr"));
    let rule = [
        vec![is_unlabelled],
        queries(listener, transports),
        vec![remember],
    ]
    .concat();
    table.add(DELIVERED, rule, "clients whose queries are tracked");
    [
        replies(listener, transports),
        vec![is_not(
            family.address("daddr"),
            word(format_args!("@{clients}")),
        )],
    ]
    .concat()
}

fn listeners(config: &Config) -> impl Iterator<Item = SocketAddr> {
    let fixed = config
        .server
        .listen
        .iter()
        .filter(|listener| listener.port() != 0);
    fixed.map(|listener| SocketAddr::new(listener.ip().to_canonical(), listener.port()))
}

/// NAT needs connection tracking, so such a listener gets no `notrack`.
pub fn is_redirected(config: &Config, listener: SocketAddr) -> bool {
    config.nftables.redirect && listener.port() != DNS_PORT
}

fn with_dns_port(listener: SocketAddr) -> SocketAddr {
    SocketAddr::new(listener.ip(), DNS_PORT)
}

fn queries(listener: SocketAddr, transports: Transports) -> Vec<Term> {
    let mut terms = transports.port("dport", listener.port());
    terms.push(address_match(listener, "daddr"));
    terms.extend(
        listener
            .ip()
            .is_unspecified()
            .then(terms::bound_for_this_host),
    );
    terms
}

fn replies(listener: SocketAddr, transports: Transports) -> Vec<Term> {
    [
        transports.port("sport", listener.port()),
        vec![address_match(listener, "saddr")],
    ]
    .concat()
}

fn address_match(listener: SocketAddr, field: &'static str) -> Term {
    let family = Family::of(listener.ip());
    if !listener.ip().is_unspecified() {
        is(family.address(field), word(listener.ip()))
    } else if family == Family::IPV4 && listener.port() == DNS_PORT {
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
