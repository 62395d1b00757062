//! Moves the UDP clients that keep their port, when port 53 changes hands.
//!
//! NAT decides on a flow's first packet, and a flow lasts for as long as its client goes on asking. Such a client would
//! stay with the old server, and get no answer at all once that one stops.

use std::{net::SocketAddr, time::Duration};

use tokio::{task::spawn_blocking, time::Instant};
use tracing::warn;

use super::{HANDOVER, Surroundings, TableListing, is_redirected, listener_for};
use crate::{
    config::Config,
    host::{DNS_PORT, LocalAddresses, conntrack},
};

/// A reply that was under way opens its flow anew, so one round may not be enough.
const ROUNDS: u32 = 10;
const ROUND_PAUSE: Duration = Duration::from_millis(50);

/// Moves clients to the gateway's listeners, once the table `old` has given way to the serving table.
pub async fn follow_serving_table(
    config: &Config,
    surroundings: &Surroundings,
    old: Option<&TableListing>,
) {
    let listeners = config.server.listen.iter().copied();
    let redirected: Vec<_> = listeners.filter(|&at| is_redirected(config, at)).collect();
    if redirected.is_empty() {
        // While another table's redirect stands, its clients are served, and moving one could cost it a query.
        if old.is_some_and(TableListing::has_nat) && !surroundings.has_other_server {
            forget(|_, server| server.port() != DNS_PORT).await;
        }
    } else if !old.is_some_and(TableListing::redirects) {
        let is_astray = move |asked: SocketAddr, server: SocketAddr| {
            listener_for(&redirected, asked.ip()).is_some_and(|own| own.port() != server.port())
        };
        forget(is_astray).await;
    }
}

/// Moves clients off the gateway, once a bypass, a redirect or another program has been given port 53.
pub async fn move_off_gateway(config: &Config) {
    let listeners = config.server.listen.clone();
    let is_with_gateway = move |asked: SocketAddr, server: SocketAddr| {
        let mut at_port = listeners.iter().filter(|at| at.port() == server.port());
        at_port.any(|&at| listener_for(&[at], asked.ip()).is_some())
    };
    forget(is_with_gateway).await;
}

/// Deletes the tracked DNS flows for which `is_chosen(asked, server)` holds. `asked` is the port 53 of this host that
/// the client sends to, and `server` the socket of this host that answers.
async fn forget(is_chosen: impl Fn(SocketAddr, SocketAddr) -> bool + Clone + Send + 'static) {
    let round = move || {
        let local = LocalAddresses::read()?;
        let is_dns = |end: SocketAddr| end.port() == DNS_PORT && local.contains(end.ip());
        conntrack::forget_udp_flows(|flow| {
            if is_dns(flow.destination) {
                local.contains(flow.delivered_to.ip())
                    && is_chosen(flow.destination, flow.delivered_to)
            } else {
                // The kernel saw a reply first.
                is_dns(flow.source) && is_chosen(flow.source, flow.source)
            }
        })
    };
    // A full conntrack table takes about a second to go through.
    let deadline = Instant::now() + HANDOVER;
    for _ in 0..ROUNDS {
        match spawn_blocking(round.clone()).await {
            Ok(Ok(forgotten)) if forgotten > 0 && Instant::now() < deadline => {
                tokio::time::sleep(ROUND_PAUSE).await;
            }
            Ok(Err(error)) => {
                return warn!(
                    "cannot move the DNS clients that keep their port: {error}; run `conntrack -D -p udp --dport 53`"
                );
            }
            _ => return,
        }
    }
}
