//! What TCP clients that never read, or never finish a query, cost dnsgate and its other clients.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use super::soak::{MEMORY_CAP_MIB, MEMORY_LIMIT_MIB};
use crate::dns;
use crate::lab::{Core, Lab, alongside, in_parallel};
use crate::load::{Load, Transport};
use crate::report::Bound::AtMost;
use crate::report::{Column, Table};
use crate::servers::backend::LARGE_NAME;
use crate::subject::Subject::Dnsgate;
use crate::trial::{NO_TTL, Trial, new_names};

const CONNECTIONS: usize = 2400;
const PIPELINED: u16 = 100;
/// Apart from the bystander's address.
const SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 66);
/// The connections stay open for at least this long.
const LEAST_DURATION: Duration = Duration::from_secs(4);
const LONGEST_WAIT_MS: f64 = 500.0;

pub fn streams(lab: &Lab) -> Result<Vec<Table>> {
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    let mut queries = Vec::new();
    (0..PIPELINED).for_each(|id| {
        dns::write_frame(&mut queries, |out| out.extend(dns::query(id, LARGE_NAME)))
    });
    let half_a_query = [&u16::MAX.to_be_bytes()[..], &[0; u16::MAX as usize / 2]].concat();
    let cases = [
        ("100 queries for 58 KB each, and no reading", queries),
        ("half of a query of 65,535 bytes", half_a_query),
    ];
    let columns = [
        Column::new("Peak memory, MiB", 1),
        Column::new("Bystander's slowest query, ms", 1),
        Column::FAILED,
    ];
    let mut table = Table::new("2,400 TCP connections from one address", &columns);
    lab.compare(&mut table, &[Dnsgate], &cases, |_, bytes| {
        measure(lab, bytes)
    })?;
    for (column, most) in [MEMORY_LIMIT_MIB, LONGEST_WAIT_MS].into_iter().enumerate() {
        let worst = table
            .rows
            .iter()
            .map(|row| row.spread(column).1)
            .reduce(f64::max);
        table.judge(columns[column].heading, worst, AtMost(most));
    }
    Ok(vec![table])
}

fn measure(lab: &Lab, bytes: &[u8]) -> Result<Vec<f64>> {
    let trial = Trial::start(lab, Dnsgate, NO_TTL, 1, new_names(), |setup| {
        (setup.core, setup.memory_cap_mib) = (Core::Any, Some(MEMORY_CAP_MIB));
    })?;
    let address = trial.subject.address;
    let duration = lab.options.duration.max(LEAST_DURATION);
    let bystander =
        |transport| Load::steady(transport, 100.0, duration).run(address, &mut new_names());
    let (_held, tallies) = alongside(
        |_| in_parallel([Transport::Udp, Transport::Tcp], bystander),
        || {
            (0..CONNECTIONS)
                .map(|_| open(address, bytes))
                .collect::<Result<Vec<_>>>()
        },
    )?;
    let slowest = tallies
        .iter()
        .map(|tally| tally.latency(1.0))
        .max()
        .unwrap_or_default();
    let failed: u64 = tallies.iter().map(|tally| tally.failed()).sum();
    Ok(vec![
        trial.subject.peak_resident_mib()?,
        slowest.as_secs_f64() * 1e3,
        failed as f64,
    ])
}

fn open(server: SocketAddr, bytes: &[u8]) -> Result<Socket> {
    let mut socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    // So that the answers stay with dnsgate, and do not fill this side's buffers.
    socket.set_recv_buffer_size(4096)?;
    socket.set_send_buffer_size(2 * bytes.len())?;
    socket.bind(&SocketAddr::from((SOURCE, 0)).into())?;
    // Refusing a connection, or closing it, is a right way to treat it.
    _ = socket
        .connect_timeout(&server.into(), Duration::from_millis(20))
        .and_then(|()| socket.write(bytes));
    Ok(socket)
}
