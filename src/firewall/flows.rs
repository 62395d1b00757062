//! Moves the UDP clients that keep their port, when port 53 changes hands.
//!
//! NAT decides on a flow's first packet, and a flow lasts for as long as its client goes on asking. Such a client would
//! stay with the old server, and get no answer at all once that one stops.

use std::{io, net::SocketAddr, time::Duration};

use tokio::{task::spawn_blocking, time::Instant};
use tracing::warn;

use super::{HANDOVER, Surroundings, TableListing, is_redirected, listener_for};
use crate::{
    config::Config,
    host::{
        DNS_PORT, LocalAddresses,
        conntrack::{self, UdpFlow},
    },
};

const SWEEP_PAUSE: Duration = Duration::from_millis(50);

/// Whether the server that loses its clients sends from port 53. If so, each late reply opens its flow anew.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OldServer {
    MayHavePort53,
    HasAnotherPort,
}

/// Moves clients to the gateway's listeners, once the table `old` has given way to one that sends queries there.
pub async fn move_to_gateway(
    config: &Config,
    surroundings: &Surroundings,
    old: Option<&TableListing>,
) {
    let listeners = config.server.listen.iter().copied();
    let redirected: Vec<_> = listeners.filter(|&at| is_redirected(config, at)).collect();
    if redirected.is_empty() {
        // While another table's redirect stands, its clients are served, and moving one could cost it a query.
        if old.is_some_and(TableListing::has_nat) && !surroundings.has_other_server {
            let is_translated = |flow: &DnsFlow| flow.server.port() != DNS_PORT;
            forget(is_translated, OldServer::HasAnotherPort).await;
        }
        return;
    }
    let is_astray = move |flow: &DnsFlow| {
        let own = listener_for(&redirected, flow.asked.ip());
        own.is_some_and(|own| own.port() != flow.server.port())
    };
    if surroundings.has_other_server && !old.is_some_and(TableListing::redirects) {
        forget(is_astray, OldServer::MayHavePort53).await;
    } else {
        forget(is_astray, OldServer::HasAnotherPort).await;
    }
}

/// Moves clients off the gateway, once a bypass, a redirect or another program has been given port 53.
pub async fn move_off_gateway(config: &Config) {
    let listeners = config.server.listen.clone();
    let is_with_gateway = move |flow: &DnsFlow| {
        let mut at_port = listeners
            .iter()
            .filter(|at| at.port() == flow.server.port());
        at_port.any(|&at| listener_for(&[at], flow.asked.ip()).is_some())
    };
    forget(is_with_gateway, OldServer::MayHavePort53).await;
}

/// A tracked flow between a client and this host's port 53.
struct DnsFlow {
    /// Where the client sends its queries.
    asked: SocketAddr,
    /// The socket of this host that answers them.
    server: SocketAddr,
    /// The first query is under way, and its reply needs the flow to be translated back.
    awaits_reply: bool,
}

impl DnsFlow {
    fn of(flow: &UdpFlow, local: &LocalAddresses) -> Option<Self> {
        let is_dns = |end: SocketAddr| end.port() == DNS_PORT && local.contains(end.ip());
        if is_dns(flow.destination) {
            if !local.contains(flow.delivered_to.ip()) {
                return None;
            }
            Some(Self {
                asked: flow.destination,
                server: flow.delivered_to,
                awaits_reply: !flow.is_replied && flow.delivered_to != flow.destination,
            })
        } else if is_dns(flow.source) {
            // The kernel saw a reply first.
            Some(Self {
                asked: flow.source,
                server: flow.source,
                awaits_reply: false,
            })
        } else {
            None
        }
    }
}

/// Deletes the chosen flows, each once it has had a reply or the handover is over.
async fn forget(
    is_chosen: impl Fn(&DnsFlow) -> bool + Clone + Send + 'static,
    old_server: OldServer,
) {
    let deadline = Instant::now() + HANDOVER;
    loop {
        let is_last = Instant::now() >= deadline;
        match sweep(is_chosen.clone(), is_last).await {
            Ok(_) if is_last => return,
            Ok(0) if old_server == OldServer::HasAnotherPort => return,
            Ok(_) => tokio::time::sleep(SWEEP_PAUSE).await,
            Err(error) => {
                return warn!(
                    "cannot move the DNS clients that keep their port: {error}; run `conntrack -D -p udp --dport 53`"
                );
            }
        }
    }
}

/// Returns how many of the chosen flows it has left for later. The last sweep leaves none.
async fn sweep(
    is_chosen: impl Fn(&DnsFlow) -> bool + Send + 'static,
    is_last: bool,
) -> io::Result<usize> {
    // A full conntrack table takes about a second to go through.
    let go_through = move || {
        let (local, mut left) = (LocalAddresses::read()?, 0);
        conntrack::forget_udp_flows(|flow| match DnsFlow::of(flow, &local).filter(&is_chosen) {
            Some(flow) if flow.awaits_reply && !is_last => {
                left += 1;
                false
            }
            chosen => chosen.is_some(),
        })?;
        Ok(left)
    };
    spawn_blocking(go_through).await?
}
