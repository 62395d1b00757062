//! Discovery and one round of probes, with no daemon.

use std::{iter, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    Plan, ZoneReport,
    catalog::{READ_TIMEOUT, adopt, trouble},
    cluster, hosts,
    membership::{Membership, Topic},
    plan::{ApiPlan, ZonePlan},
    round::Checker,
};
use crate::backend::Health;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Writes and logs nothing.
pub async fn survey(plan: Plan) -> Vec<ZoneReport> {
    join_all(plan.zones.into_iter().map(survey_zone)).await
}

async fn survey_zone(plan: Arc<ZonePlan>) -> ZoneReport {
    let mut membership = Membership::new(plan.clone(), None);
    let lookups = plan
        .host_names()
        .map(async |name| (name, timeout(RESOLVE_TIMEOUT, hosts::resolve(name)).await));
    for (name, resolved) in join_all(lookups).await {
        membership.set_host(
            name,
            resolved.unwrap_or_else(|_| Err("the system's resolver did not reply".into())),
        );
    }
    if let Some(api) = plan.api.as_ref().filter(|api| api.discovery.is_some()) {
        discover(&mut membership, api).await;
    }
    run_rounds(&mut membership, &plan, |_| true).await;
    // Only the others' results tell an agent that is cut off from a cluster that has no leader.
    run_rounds(&mut membership, &plan, |health| health == Health::Stale).await;
    if let Some(agent) = plan
        .api
        .as_ref()
        .and_then(|api| cluster::best_agent(&membership, api))
    {
        membership.set_datacenters(
            cluster::read_datacenters(&plan, &agent, &[])
                .await
                .unwrap_or_default(),
        );
    }
    membership.report()
}

async fn discover(membership: &mut Membership, api: &ApiPlan) {
    let ips = membership
        .members()
        .iter()
        .map(|member| member.report.address.ip())
        .filter(|&ip| !api.client.is_at(ip));
    let agents: Vec<_> = iter::once(api.client.clone())
        .chain(ips.filter_map(|ip| api.client.at(ip).ok()))
        .collect();
    let replies = join_all(agents.iter().map(|agent| agent.servers(READ_TIMEOUT))).await;
    let mut first_trouble = None;
    for (agent, reply) in agents.iter().zip(replies) {
        let adopted = reply
            .map_err(|error| trouble(agent, &error))
            .and_then(|reply| {
                let current = reply.is_in_touch(api.max_lag);
                adopt(membership, agent, reply.body, current)
            });
        let Err(trouble) = adopted else { return };
        first_trouble.get_or_insert(trouble);
    }
    membership.note(Topic::Catalog, first_trouble);
}

async fn run_rounds(
    membership: &mut Membership,
    plan: &Arc<ZonePlan>,
    wanted: impl Fn(Health) -> bool,
) {
    let reports = membership.members().iter().map(|member| &member.report);
    let addresses: Vec<SocketAddr> = reports
        .filter(|report| wanted(report.health))
        .map(|report| report.address)
        .collect();
    let rounds = addresses.into_iter().map(|address| {
        let (inputs, timetable) = (
            membership.inputs(address),
            plan.schedule.add(address, &plan.probes),
        );
        async move {
            timetable.wait_for_extra().await;
            (
                address,
                Checker::new(plan.clone(), address).run(inputs).await,
            )
        }
    });
    for (address, round) in join_all(rounds).await {
        membership.record(address, round, false);
    }
}
