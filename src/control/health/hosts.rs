//! Backends given by host name.

use std::{net::IpAddr, sync::Arc};

use tokio::{net::lookup_host, time::sleep};

use super::zone::Zone;
use crate::policy::DomainName;

/// The system's resolver shows no TTL, so a name that resolves is asked again after this many probe intervals.
const REFRESH_INTERVALS: u32 = 5;

/// Every address of a name, by the system's resolver, so that `/etc/hosts` and search domains apply.
pub async fn resolve(name: &DomainName) -> Result<Vec<IpAddr>, String> {
    let found = lookup_host((name.as_str(), 0)).await.map_err(|error| {
        error
            .to_string()
            .trim_start_matches("failed to lookup address information: ")
            .to_lowercase()
    })?;
    let mut addresses: Vec<_> = found.map(|address| address.ip()).collect();
    // Resolvers rotate their answers, which is no change.
    addresses.sort_unstable();
    Ok(addresses)
}

pub async fn follow(zone: Arc<Zone>, name: DomainName) {
    loop {
        let resolved = resolve(&name).await;
        let intervals = if resolved.is_ok() {
            REFRESH_INTERVALS
        } else {
            1
        };
        zone.update(|membership| membership.set_host(&name, resolved));
        sleep(zone.plan.health.interval * intervals).await;
    }
}
