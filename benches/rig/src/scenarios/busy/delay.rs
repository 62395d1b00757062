//! How long a change in Consul takes to show in answers, while the catalog's moves and load go on.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::catalog::{self, Catalog};
use crate::consul::Agent;
use crate::dns::{self, AddressRecord};
use crate::lab::{Lab, in_parallel};
use crate::load::service_name;
use crate::options::Part;
use crate::report::Bound::AtMost;
use crate::report::{Column, Table};
use crate::subject::Subject;

/// Services that are asked for most, and enough of them that each server is likely to have some.
const PROBED: Range<u64> = 0..12;
/// Other services, so that answers with a long TTL do not linger into the parts that follow.
const PROBED_WITH_TTL: Range<u64> = 12..24;
/// Changes are made for this long.
const WINDOW: Duration = Duration::from_secs(6);
/// Between a change that has shown and the next, so that the next finds a reused answer.
const REST: Duration = Duration::from_millis(700);
const POLL: Duration = Duration::from_millis(5);
/// Longer than the TTL, so that a subject that waits for the TTL still gets a figure.
const GIVE_UP: Duration = Duration::from_secs(20);
/// Lets the subject take up its watches again after a flood or a fault.
const RECOVERY: Duration = Duration::from_secs(5);

const MOVE: &str = "a node moves";
const WITH_TTL: &str = "the same at service_ttl = 15s";
const NO_WAKE_UP: &str = "the servers reload their DNS settings";
const SILENT: &str = "a node moves, the leader's API is silent";
const FROZEN: &str = "a node moves, a follower is frozen";

pub const COLUMNS: [Column; 4] = [
    Column::new("Median, ms", 0),
    Column::new("Longest, ms", 0),
    Column::new("Changes", 0),
    Column::new("Failed queries", 0),
];
const MEDIAN: usize = 0;
const LONGEST: usize = 1;
const FAILED: usize = 3;

pub fn measure_in_health(
    lab: &Lab,
    catalog: &Catalog,
    subject: Subject,
    gateway: SocketAddr,
    table: &mut Table,
) -> Result<()> {
    let leader = &catalog.servers[catalog.leader()?];
    if lab.options.parts.contains(&Part::Changes) {
        table.record(
            subject.label(MOVE),
            time_moves(catalog, leader, gateway, PROBED)?,
        );
    }
    if lab.options.parts.contains(&Part::Ttl) {
        let reload = |settings: &str| {
            catalog
                .servers
                .iter()
                .try_for_each(|server| server.reload_with(settings))
        };
        let ttls: String = PROBED_WITH_TTL
            .map(|service| format!("\"{}\" = \"15s\"\n", service_name(service)))
            .collect();
        reload(&format!("dns_config {{\nservice_ttl {{\n{ttls}}}\n}}\n"))?;
        let shown = summarise(gateway, PROBED_WITH_TTL, |service| {
            Ok(vec![time_until(gateway, service, |record| record.ttl > 0)?])
        })?;
        table.record(
            subject.label(WITH_TTL),
            time_moves(catalog, leader, gateway, PROBED_WITH_TTL)?,
        );
        table.record(subject.label(NO_WAKE_UP), shown);
        reload("")?;
    }
    Ok(())
}

pub fn measure_with_faults(
    lab: &Lab,
    catalog: &Catalog,
    subject: Subject,
    gateway: SocketAddr,
    table: &mut Table,
) -> Result<()> {
    if lab.options.parts.contains(&Part::Silent) {
        catalog::keep_asking(gateway, RECOVERY)?;
        let leader = &catalog.servers[catalog.leader()?];
        let delays = leader.with_silent_api(|| time_moves(catalog, leader, gateway, PROBED))?;
        table.record(subject.label(SILENT), delays);
    }
    if lab.options.parts.contains(&Part::Frozen) {
        catalog::keep_asking(gateway, RECOVERY)?;
        let leader = catalog.leader()?;
        let follower = &catalog.servers[(leader + 1) % catalog.servers.len()];
        let leader = &catalog.servers[leader];
        let delays = follower.while_frozen(|| time_moves(catalog, leader, gateway, PROBED))?;
        table.record(subject.label(FROZEN), delays);
        catalog::keep_asking(gateway, RECOVERY)?;
    }
    Ok(())
}

pub fn judge(subject: Subject, table: &mut Table) {
    for (case, column, most) in [
        (MOVE, MEDIAN, 150.0),
        (MOVE, LONGEST, 1000.0),
        (WITH_TTL, MEDIAN, 150.0),
        (WITH_TTL, LONGEST, 1000.0),
        // The default `watch_max_age`, and time for Consul to reload.
        (NO_WAKE_UP, LONGEST, 5100.0),
        (SILENT, LONGEST, 2000.0),
        (SILENT, FAILED, 0.0),
        (FROZEN, LONGEST, 2000.0),
        (FROZEN, FAILED, 0.0),
    ] {
        let label = subject.label(case);
        let measured = table.median(&label, column);
        table.judge(
            format!("{label}: {}", COLUMNS[column].heading),
            measured,
            AtMost(most),
        );
    }
}

/// Moves a node of each of `services` again and again, and times each move from the end of its write.
fn time_moves(
    catalog: &Catalog,
    leader: &Agent,
    gateway: SocketAddr,
    services: Range<u64>,
) -> Result<Vec<f64>> {
    let start = Instant::now();
    summarise(gateway, services, |service| {
        let mut delays = Vec::new();
        while start.elapsed() < WINDOW {
            let address = catalog.move_reserved_node(leader, service)?;
            delays.push(time_until(gateway, service, |record| {
                record.address == address
            })?);
            // Uneven, so that the services' moves drift apart.
            thread::sleep(REST + POLL * service as u32);
        }
        Ok(delays)
    })
}

/// Times all `services` at once under the usual load, and returns the figures of [`COLUMNS`].
fn summarise(
    gateway: SocketAddr,
    services: Range<u64>,
    time: impl Fn(u64) -> Result<Vec<Duration>> + Sync,
) -> Result<Vec<f64>> {
    let (delays, tally) = catalog::under_load(gateway, || in_parallel(services, time))?;
    let mut delays = delays.concat();
    delays.sort_unstable();
    let milliseconds = |rank: usize| delays[rank].as_secs_f64() * 1e3;
    Ok(vec![
        milliseconds(delays.len() / 2),
        milliseconds(delays.len() - 1),
        delays.len() as f64,
        tally.failed() as f64,
    ])
}

/// Asks for `service` until an answer has a record that `is_new`.
fn time_until(
    gateway: SocketAddr,
    service: u64,
    is_new: impl Fn(&AddressRecord) -> bool,
) -> Result<Duration> {
    let start = Instant::now();
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.set_read_timeout(Some(POLL))?;
    let query = dns::query_with_edns(1, &format!("{}.service.consul", service_name(service)));
    let mut reply = [0; 1500];
    while start.elapsed() < GIVE_UP {
        socket.send_to(&query, gateway)?;
        let Ok(length) = socket.recv(&mut reply) else {
            continue;
        };
        if dns::address_records(&reply[..length]).is_some_and(|records| records.iter().any(&is_new))
        {
            break;
        }
        thread::sleep(POLL);
    }
    Ok(start.elapsed())
}
