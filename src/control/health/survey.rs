//! Discovery and one round of probes, with no daemon.

use std::{iter, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    Plan, ZoneReport,
    catalog::{READ_TIMEOUT, adopt, is_in_touch, trouble},
    examine::Examiner,
    hosts,
    plan::{ApiPlan, ZonePlan},
    roster::{Roster, Topic},
};
use crate::policy::Standing;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Writes and logs nothing.
pub async fn survey(plan: Plan) -> Vec<ZoneReport> {
    join_all(plan.zones.into_iter().map(survey_zone)).await
}

async fn survey_zone(plan: Arc<ZonePlan>) -> ZoneReport {
    let mut roster = Roster::new(plan.clone(), None);
    let lookups = plan.host_names().map(async |name| (name, timeout(RESOLVE_TIMEOUT, hosts::resolve(name)).await));
    for (name, resolved) in join_all(lookups).await {
        roster.set_host(name, resolved.unwrap_or_else(|_| Err("the system's resolver did not reply".into())));
    }
    if let Some(api) = plan.api.as_ref().filter(|api| api.discovery.is_some()) {
        discover(&mut roster, api).await;
    }
    examine(&mut roster, &plan, |_| true).await;
    // Only the others' results tell an agent that is cut off from a cluster that has no leader.
    examine(&mut roster, &plan, |standing| standing == Standing::Stale).await;
    roster.report()
}

async fn discover(roster: &mut Roster, api: &ApiPlan) {
    let ips = roster.members().iter().map(|member| member.report.address.ip()).filter(|&ip| !api.client.is_at(ip));
    let agents: Vec<_> = iter::once(api.client.clone()).chain(ips.filter_map(|ip| api.client.at(ip).ok())).collect();
    let replies = join_all(agents.iter().map(|agent| agent.servers(READ_TIMEOUT))).await;
    let mut first_trouble = None;
    for (agent, reply) in agents.iter().zip(replies) {
        let adopted = reply.map_err(|error| trouble(agent, &error)).and_then(|reply| {
            let current = is_in_touch(&reply, api);
            adopt(roster, agent, reply.body, current)
        });
        let Err(trouble) = adopted else { return };
        first_trouble.get_or_insert(trouble);
    }
    roster.note(Topic::Catalog, first_trouble);
}

async fn examine(roster: &mut Roster, plan: &Arc<ZonePlan>, wanted: impl Fn(Standing) -> bool) {
    let reports = roster.members().iter().map(|member| &member.report);
    let addresses: Vec<SocketAddr> =
        reports.filter(|report| wanted(report.standing)).map(|report| report.address).collect();
    let rounds = addresses.into_iter().map(|address| {
        let (mut chart, peers) = roster.brief(address);
        async move {
            let finding = Examiner::new(plan.clone(), address).examine(&mut chart, peers).await;
            (address, chart, finding)
        }
    });
    for (address, chart, finding) in join_all(rounds).await {
        roster.record(address, chart, finding);
    }
}
