//! The scenarios. Each measures its subjects in rounds and judges dnsgate against its targets.

mod answers;
mod delay;
mod efficiency;
mod faults;
mod memory;
mod offload;
mod query_log;
mod scale;
mod soak;
mod streams;
mod throughput;
mod trial;

use anyhow::Result;

pub use self::memory::FLOOD_NAMES;
use crate::lab::Lab;
use crate::report::Table;

pub struct Scenario {
    pub name: &'static str,
    pub summary: &'static str,
    pub run: fn(&Lab) -> Result<Table>,
}

pub static ALL: [Scenario; 22] = [
    scenario(
        "forward",
        throughput::forward,
        "every name new, so every query goes to the backend",
    ),
    scenario("cache", throughput::cache, "cache hits on 1,000 names"),
    scenario(
        "ports",
        throughput::ports,
        "both again, with each query from another port than the last",
    ),
    scenario(
        "dnsperf",
        throughput::dnsperf,
        "forwarding again, with dnsperf as the load",
    ),
    scenario(
        "answers",
        answers::answers,
        "Consul's A and SRV answers with EDNS: forwarded, cached and watched",
    ),
    scenario(
        "consul",
        offload::consul,
        "a real Consul agent, alone and through each gateway",
    ),
    scenario(
        "quiet",
        offload::quiet,
        "queries that a watch spares three servers whose catalog stands still",
    ),
    scenario(
        "changing",
        offload::changing,
        "the same for 1,000 services that change 12 times a second",
    ),
    scenario(
        "busy",
        offload::busy,
        "what a watch costs Consul at 10,000 instances and 100 changes a second",
    ),
    scenario(
        "delay",
        delay::delay,
        "how soon each kind of change shows in watched answers",
    ),
    scenario(
        "tcp",
        throughput::tcp,
        "forwarding for pipelined TCP clients",
    ),
    scenario(
        "latency",
        efficiency::latency,
        "added latency at 10,000 queries a second",
    ),
    scenario(
        "roundtrip",
        efficiency::round_trip,
        "one query at a time, forwarded and cached",
    ),
    scenario(
        "steady",
        efficiency::steady,
        "CPU at 1,000 and 10,000 queries a second",
    ),
    scenario("idle", efficiency::idle, "CPU and memory with no queries"),
    scenario(
        "overload",
        faults::overload,
        "right answers at twice the subject's capacity",
    ),
    scenario(
        "failover",
        faults::failover,
        "one of three backends killed or frozen at 20,000 a second",
    ),
    scenario(
        "scale",
        scale::scale,
        "ten times the zones, backends, networks or cached names",
    ),
    scenario("flood", memory::flood, "memory under ten million new names"),
    scenario(
        "querylog",
        query_log::query_log,
        "the cost of a query with the query log on and off",
    ),
    scenario(
        "streams",
        streams::streams,
        "memory under TCP clients that never read or never finish a query",
    ),
    scenario(
        "soak",
        soak::soak,
        "UDP, TCP, DoT and DoH with reloads and backend faults, under a memory cap",
    ),
];

const fn scenario(
    name: &'static str,
    run: fn(&Lab) -> Result<Table>,
    summary: &'static str,
) -> Scenario {
    Scenario { name, summary, run }
}
