//! Metrics of the gateway as a whole.

use std::time::SystemTime;

use super::{Page, Row, unix_seconds};
use crate::{
    control::Lifecycle,
    engine::{CacheStats, Stats},
    firewall::{TableState, TableStatus},
    host::shortage::{self, Resource},
    observe::Snapshot,
};

pub fn write_lifecycle(page: &mut Page, lifecycle: &Lifecycle) {
    page.gauge("dnsgate_build_info", "Always 1; the label is the version.")
        .sample(&[("version", env!("CARGO_PKG_VERSION"))], 1);
    page.gauge("dnsgate_config_info", "Always 1; the label is a digest of the configuration in effect, less what differs from host to host.")
        .sample(&[("digest", &lifecycle.config_digest)], 1);
    page.gauge("dnsgate_ready", "1 while /ready says 200.")
        .set(u8::from(lifecycle.readiness.ready));
    page.gauge("dnsgate_draining", "1 while draining before a stop.")
        .set(u8::from(lifecycle.readiness.draining));

    let mut reloads = page.counter("dnsgate_reloads_total", "Reloads of the configuration.");
    reloads.sample(&[("result", "success")], lifecycle.reloads_succeeded);
    reloads.sample(&[("result", "failure")], lifecycle.reloads_failed);
    let has_failed = matches!(&lifecycle.last_reload, Some(reload) if reload.error.is_some());
    let reloaded_at = match &lifecycle.last_reload {
        Some(reload) => unix_seconds(reload.at),
        None => 0,
    };
    page.gauge(
        "dnsgate_last_reload_successful",
        "0 if the last reload failed, or a token or certificate file cannot be used, else 1.",
    )
    .set(u8::from(
        !has_failed && lifecycle.credentials_error.is_none(),
    ));
    page.gauge(
        "dnsgate_last_reload_timestamp_seconds",
        "When a reload was last tried; 0 if never.",
    )
    .set(reloaded_at);

    let mut vips = page.gauge(
        "dnsgate_vip_present",
        "1 while a load balancer address has its local route.",
    );
    for vip in &lifecycle.vips {
        vips.sample(
            &[("address", &vip.address.to_string())],
            u8::from(vip.present),
        );
    }
}

pub fn write_table(page: &mut Page, table: &TableStatus) {
    let mut states = page.gauge(
        "dnsgate_nftables_state",
        "1 for the state that the nftables table is in.",
    );
    for (state, word) in [
        (TableState::Disabled, "disabled"),
        (TableState::Installed, "installed"),
        (TableState::Bypassed, "bypassed"),
        (TableState::Failed, "failed"),
    ] {
        states.sample(&[("state", word)], u8::from(table.state == state));
    }
    page.counter(
        "dnsgate_nftables_repairs_total",
        "Times the table was put back after it vanished or changed.",
    )
    .set(table.repairs);
    let counters: Vec<_> = table
        .counters
        .iter()
        .map(|(name, counter)| Row::new(&[("counter", name)], counter))
        .collect();
    page.counter(
        "dnsgate_nftables_packets_total",
        "Packets seen by a named counter of the table.",
    )
    .set_each(&counters, |counter| counter.packets);
    page.counter(
        "dnsgate_nftables_bytes_total",
        "Bytes seen by a named counter of the table.",
    )
    .set_each(&counters, |counter| counter.bytes);
}

pub fn write_listeners(page: &mut Page, stats: &Stats) {
    let sockets = &stats.sockets;
    page.counter(
        "dnsgate_kernel_drops_total",
        "Datagrams that the kernel dropped at a full receive buffer.",
    )
    .set(sockets.kernel_drops);
    page.counter(
        "dnsgate_send_errors_total",
        "Replies that the kernel would not send.",
    )
    .set(sockets.send_errors);
    page.counter(
        "dnsgate_tcp_connections_total",
        "TCP connections accepted from DNS clients.",
    )
    .set(sockets.tcp_accepted);
    page.counter(
        "dnsgate_tcp_evictions_total",
        "TCP connections closed to stay within a cap.",
    )
    .set(sockets.tcp_evicted);
    page.counter(
        "dnsgate_tcp_timeouts_total",
        "TCP connections closed for being idle or slow.",
    )
    .set(sockets.tcp_timeouts);
    page.gauge(
        "dnsgate_tcp_connections_active",
        "Open TCP connections from DNS clients.",
    )
    .set(sockets.tcp_active);
    let last_cloud_query = match stats.last_cloud_query {
        Some(at) => unix_seconds(SystemTime::now() - at.elapsed()),
        None => 0,
    };
    page.gauge(
        "dnsgate_last_cloud_query_timestamp_seconds",
        "When a cloud forwarder last asked; 0 if never.",
    )
    .set(last_cloud_query);
}

pub fn write_cache(page: &mut Page, cache: &CacheStats) {
    page.gauge("dnsgate_cache_names", "Names with a stored answer.")
        .set(cache.names);
    page.gauge(
        "dnsgate_cache_used_bytes",
        "Memory that stored answers take.",
    )
    .set(cache.bytes);
    page.gauge(
        "dnsgate_cache_capacity_bytes",
        "Memory that stored answers may take.",
    )
    .set(cache.capacity_bytes);
}

pub fn write_host(page: &mut Page, snapshot: &Snapshot) {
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
    .set(snapshot.stream_memory);
    page.counter(
        "dnsgate_log_lines_dropped_total",
        "Log lines lost because standard error did not take them.",
    )
    .set(snapshot.host.log_lines_dropped);
}
