//! What `override set` finds out about the other spellings of a name, and about the rest of its service.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hickory_proto::rr::{RData, RecordType};

use crate::{
    engine::StoreView,
    net::exchange,
    policy::{DomainName, FixedOrigin, Policy, Routes, Zone, consul_name},
    text::{name_text, type_text},
    wire::{self, Question},
};

/// An override is often set during an outage, and must not wait for it to end.
const DATACENTER_WAIT: Duration = Duration::from_millis(500);
const MOST_LISTED: usize = 20;

/// The position of the Consul zone whose datacenter `name` may leave out.
pub(super) fn local_zone(name: &DomainName, routes: &Routes) -> Option<usize> {
    let route = routes.route(name.wire()).ok()?;
    Some(routes.local_zone(&route)?.position)
}

/// Fills in the datacenter that `name` may leave out, if Consul's API has not told it.
pub(super) async fn learn_datacenter(name: &DomainName, policy: &mut Policy) {
    if let Some(position) = local_zone(name, &Routes::new(&policy.zones))
        && policy.zones[position].datacenter.is_none()
    {
        policy.zones[position].datacenter = ask_for_datacenter(&policy.zones[position]).await;
    }
}

/// Consul's DNS has its datacenter in the targets of SRV records.
async fn ask_for_datacenter(zone: &Zone) -> Option<String> {
    let servers = consul_name::servers_name(&zone.name);
    let query = exchange::plain_query(servers.wire(), RecordType::SRV)?;
    let deadline = tokio::time::Instant::now() + DATACENTER_WAIT;
    let usable = zone
        .backends
        .iter()
        .filter(|backend| backend.health.is_usable());
    let mut replies: FuturesUnordered<_> = usable
        .map(|backend| exchange::over_udp(backend.address, &query, deadline))
        .collect();
    while let Some(reply) = replies.next().await {
        if let Ok((reply, _)) = reply
            && let Some(RData::SRV(server)) = reply.answers.first().map(|record| &record.data)
            && let Ok(target) = DomainName::parse_any(&name_text(server.target.iter()))
            && let Some(datacenter) = zone
                .consul_name(target.wire())
                .and_then(|name| name.datacenter())
        {
            return Some(String::from_utf8_lossy(datacenter).into());
        }
    }
    None
}

/// Names the stored answers that are about the same service as `name`, and that no override of `policy` replaces.
pub(super) fn uncovered(name: &DomainName, policy: &Policy, store: &StoreView) -> Option<String> {
    let routes = Routes::new(&policy.zones);
    let route = routes.route(name.wire()).ok()?;
    let service = route.consul_name()?.service()?;
    let mut questions = BTreeSet::new();
    for stored in store.list(&[0], Instant::now()) {
        let mut scratch = None;
        let Some(answer) = wire::scan(&stored.message, &mut scratch) else {
            continue;
        };
        let (name, qtype) = Question::split(answer.question());
        let name = name.to_ascii_lowercase();
        if let Ok(route) = routes.route(&name)
            && answer.shape.has_data()
            && route.consul_name().and_then(|name| name.service()) == Some(service)
            && policy
                .fixed
                .answer(&route, qtype)
                .is_none_or(|own| own.origin != FixedOrigin::Override)
        {
            questions.insert(format!(
                "{} {}",
                name_text(wire::labels(&name)),
                type_text(qtype)
            ));
        }
    }
    if questions.is_empty() {
        return None;
    }
    let more = questions.len().saturating_sub(MOST_LISTED);
    let mut listed: Vec<_> = questions.into_iter().take(MOST_LISTED).collect();
    if more > 0 {
        listed.push(format!("and {more} more"));
    }
    Some(format!(
        "clients also ask for these names of the service, which no override covers: {}",
        listed.join(", ")
    ))
}
