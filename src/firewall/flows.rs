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
            report(forget(|flow| flow.server.port() != DNS_PORT).await);
        }
    } else if !old.is_some_and(TableListing::redirects) {
        let is_astray = move |flow: &DnsFlow| {
            let own = listener_for(&redirected, flow.asked.ip());
            own.is_some_and(|own| own.port() != flow.server.port())
        };
        if surroundings.has_other_server {
            report(forget_through_handover(is_astray).await);
        } else {
            report(forget(is_astray).await);
        }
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
    report(forget_through_handover(is_with_gateway).await);
}

/// A tracked flow between a client and this host's port 53.
struct DnsFlow {
    /// Where the client sends its queries.
    asked: SocketAddr,
    /// The socket of this host that answers them.
    server: SocketAddr,
    is_opened_by_reply: bool,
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
                is_opened_by_reply: false,
            })
        } else if is_dns(flow.source) {
            Some(Self {
                asked: flow.source,
                server: flow.source,
                is_opened_by_reply: true,
            })
        } else {
            None
        }
    }
}

/// The old server's replies open their flows anew, for as long as it has queries under way.
async fn forget_through_handover(
    is_chosen: impl Fn(&DnsFlow) -> bool + Clone + Send + 'static,
) -> io::Result<()> {
    let deadline = Instant::now() + HANDOVER;
    forget(is_chosen.clone()).await?;
    let is_reopened = move |flow: &DnsFlow| flow.is_opened_by_reply && is_chosen(flow);
    while Instant::now() < deadline {
        tokio::time::sleep(SWEEP_PAUSE).await;
        forget(is_reopened.clone()).await?;
    }
    Ok(())
}

/// Runs on another thread, since a full conntrack table takes about a second to go through.
async fn forget(is_chosen: impl Fn(&DnsFlow) -> bool + Send + 'static) -> io::Result<()> {
    let sweep = move || {
        let local = LocalAddresses::read()?;
        conntrack::forget_udp_flows(|flow| {
            DnsFlow::of(flow, &local).is_some_and(|flow| is_chosen(&flow))
        })
    };
    spawn_blocking(sweep).await?
}

fn report(result: io::Result<()>) {
    if let Err(error) = result {
        warn!(
            "cannot move the DNS clients that keep their port: {error}; run `conntrack -D -p udp --dport 53`"
        );
    }
}
