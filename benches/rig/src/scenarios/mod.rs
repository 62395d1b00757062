//! The scenarios. Each measures its subjects in rounds and judges dnsgate against its targets.

mod efficiency;
mod faults;
mod memory;
mod scale;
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

pub static ALL: [Scenario; 11] = [
    scenario("forward", throughput::forward, "every name new, so every query goes to the backend"),
    scenario("cache", throughput::cache, "cache hits on 1,000 names"),
    scenario("dnsperf", throughput::dnsperf, "forwarding again, with dnsperf as the load"),
    scenario("consul", throughput::consul, "a real Consul agent, alone and through each gateway"),
    scenario("tcp", throughput::tcp, "forwarding for pipelined TCP clients"),
    scenario("latency", efficiency::latency, "added latency at 10,000 queries a second"),
    scenario("idle", efficiency::idle, "CPU and memory with no queries"),
    scenario("overload", faults::overload, "right answers at twice the subject's capacity"),
    scenario("failover", faults::failover, "one of three backends killed or frozen at 20,000 a second"),
    scenario("scale", scale::scale, "ten times the zones, backends, networks or cached names"),
    scenario("flood", memory::flood, "memory under ten million new names"),
];

const fn scenario(name: &'static str, run: fn(&Lab) -> Result<Table>, summary: &'static str) -> Scenario {
    Scenario { name, summary, run }
}
