//! Which rules a configuration asks for. Nothing here touches the host.

use std::{net::SocketAddr, time::Duration};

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
/// After NAT has restored a redirected reply's port.
const REWRITE: Chain = filter("rewrite", NfHook::Postrouting, 300);
const REDIRECT: [Chain; 2] = nat("to_listener", "to_listener_local");
const BYPASS: [Chain; 2] = nat(BYPASS_CHAIN, "bypass_local");
const PIN: [Chain; 2] = nat(HANDOVER_CHAIN, "handover_local");

/// Where our redirects stand among the NAT chains. The first rule to match wins, so they come before the usual -100.
pub const NAT_PRIORITY: i32 = -110;

const fn filter(name: &'static str, hook: NfHook, priority: i32) -> Chain {
    Chain { name, kind: NfChainType::Filter, hook, priority }
}

/// For remote and for local clients.
const fn nat(remote: &'static str, local: &'static str) -> [Chain; 2] {
    let (kind, priority) = (NfChainType::NAT, NAT_PRIORITY);
    [
        Chain { name: remote, kind, hook: NfHook::Prerouting, priority },
        Chain { name: local, kind, hook: NfHook::Output, priority },
    ]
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
    pub fn new(config: &Config) -> Self {
        let (mut serving, mut handover) = (common(config), common(config));
        for listener in listeners(config) {
            if is_redirected(config, listener) {
                continue;
            }
            if config.nftables.notrack {
                untrack(&mut serving, listener, Transports::Both);
                untrack(&mut handover, listener, Transports::Udp);
            }
            // Translating to the same port keeps any later redirect off, and may end in mid-connection.
            let pin = [queries(listener, Transports::Both), vec![terms::change_port(listener.port())]].concat();
            PIN.into_iter().for_each(|chain| handover.add(chain, pin.clone(), "new exchanges go to the gateway"));
        }
        Self { serving, handover }
    }
}

/// Sends allowed clients straight to the Consul agent on this host.
pub fn bypass(config: &Config, consul_port: u16) -> Table {
    let mut table = Table::default();
    for listener in listeners(config) {
        let family = Family::of(listener.ip());
        let allowed = is(family.address("saddr"), table.set("allow", family, &config.server.allow));
        let action = [allowed, count("bypassed"), terms::redirect(consul_port)];
        for front in [with_dns_port(listener), listener] {
            // Connection tracking takes the middle of an untracked connection for a new one; those stay where they are.
            for transports in [Transports::Udp, Transports::TcpOpening] {
                let rule = [&queries(front, transports)[..], &action].concat();
                BYPASS.into_iter().for_each(|chain| table.add(chain, rule.clone(), "straight to Consul"));
            }
        }
        if config.nftables.notrack && !is_redirected(config, listener) {
            // A tracked reply would open an entry that keeps its client's port away from the redirect.
            let rule = [replies(listener, Transports::Both), vec![Statement::Notrack]].concat();
            table.add(OUTBOUND, rule, "the gateway's last replies");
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
            let translate = if listener.ip().is_unspecified() { terms::redirect } else { terms::change_port };
            let action = vec![count("redirected"), translate(listener.port())];
            let rule = [queries(with_dns_port(listener), Transports::Both), action].concat();
            REDIRECT.into_iter().for_each(|chain| table.add(chain, rule.clone(), "port 53 to the listener"));
        }
        for front in fronts {
            if settings.drop_unlisted {
                let unlisted = is_not(family.address("saddr"), table.set("allow", family, &config.server.allow));
                let action = vec![unlisted, count("dropped_unlisted"), Statement::Drop(None)];
                table.add(INBOUND, [queries(front, Transports::Both), action].concat(), "outside server.allow");
            }
            if let Some(source) = settings.rewrite_source.filter(|&source| Family::of(source) == family) {
                let action = vec![
                    is(family.address("daddr"), table.set("rewrite_clients", family, &settings.rewrite_clients)),
                    is_not(family.address("saddr"), word(source)),
                    count("rewritten"),
                    terms::assign(family.address("saddr"), word(source)),
                ];
                table.add(REWRITE, [replies(front, Transports::Udp), action].concat(), "reply from rewrite_source");
            }
        }
    }
    table
}

fn untrack(table: &mut Table, listener: SocketAddr, transports: Transports) {
    let counted = |name| vec![count(name), Statement::Notrack];
    table.add(INBOUND, [queries(listener, transports), counted("untracked_in")].concat(), "queries");
    table.add(OUTBOUND, [replies(listener, transports), counted("untracked_out")].concat(), "replies");
    // These meet connection tracking on their way out, before they come back in and are counted.
    table.add(OUTBOUND, [queries(listener, transports), vec![Statement::Notrack]].concat(), "queries from this host");
}

fn listeners(config: &Config) -> impl Iterator<Item = SocketAddr> {
    let fixed = config.server.listen.iter().filter(|listener| listener.port() != 0);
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
    terms.extend(listener.ip().is_unspecified().then(terms::bound_for_this_host));
    terms
}

fn replies(listener: SocketAddr, transports: Transports) -> Vec<Term> {
    [transports.port("sport", listener.port()), vec![address_match(listener, "saddr")]].concat()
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
