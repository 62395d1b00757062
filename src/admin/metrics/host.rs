//! Metrics of what this host may run out of.

use super::Page;
use crate::{
    control::Gateway,
    host::{
        shortage::{self, Resource},
        stderr,
    },
};

pub fn write(page: &mut Page, gateway: &Gateway) {
    let mut shortages = page.counter(
        "dnsgate_host_shortages_total",
        "Failures for lack of a resource of this host.",
    );
    for resource in Resource::ALL {
        shortages.sample(
            &[("resource", resource.as_str())],
            shortage::count(resource),
        );
    }
    page.gauge(
        "dnsgate_stream_memory_bytes",
        "Held for the queries and unsent replies of TCP, DoT and DoH clients.",
    )
    .set(gateway.connections.memory.used());
    page.counter(
        "dnsgate_log_lines_dropped_total",
        "Log lines lost because standard error did not take them.",
    )
    .set(stderr::dropped_lines());
}
