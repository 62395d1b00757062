//! The engine alone, on a virtual clock.

mod allocation;
mod fixture;
mod large;
mod names;
mod resolution;
mod simulation;
mod spreading;
mod subjects;
mod timing;
mod trust;
mod world;

use dnsgate::policy::Policy;

use world::Ended;

const WEB: &str = "web.service.consul";

/// Leaves the zone its first backends.
fn only(backends: usize) -> impl Fn(&mut Policy) {
    move |policy| policy.zones[0].backends.truncate(backends)
}

#[track_caller]
fn each(ended: &[Ended], holds: impl Fn(&Ended) -> bool) {
    let failed: Vec<_> = ended
        .iter()
        .enumerate()
        .filter(|(_, ended)| !holds(ended))
        .collect();
    assert!(
        failed.is_empty(),
        "{} of {} failed, first {:?}",
        failed.len(),
        ended.len(),
        failed[0]
    );
}
