//! Whether dnsgate stays right, and within its memory and descriptors, through a long mixed load with faults.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::dnsperf;
use crate::lab::{Core, Lab, alongside, in_parallel};
use crate::launch::{self, Setup};
use crate::load::{Load, Names, Transport};
use crate::process::Process;
use crate::report::Bound::AtMost;
use crate::report::{Column, Table};
use crate::subject::Subject::Dnsgate;
use crate::trial::{NO_TTL, new_names};

/// What dnsgate must stay under at its default settings.
pub const MEMORY_LIMIT_MIB: f64 = 160.0;
/// The kernel refuses dnsgate more. This counts memory that is reserved and never touched, hence the room.
pub const MEMORY_CAP_MIB: u64 = 256;
/// Each has new connections, two reloads and one backend fault.
const ROUND: Duration = Duration::from_secs(10);
const STAGES: u64 = 5;
const UDP_RATE: f64 = 4000.0;
const TCP_RATE: f64 = 1000.0;
/// For each of DoT and DoH.
const ENCRYPTED_RATE: u32 = 200;
/// Pooled upstream sockets come and go. A leak of one descriptor a connection would add thousands.
const SPARE_DESCRIPTORS: f64 = 64.0;

/// One of the loads that run at once.
enum Client {
    Plain {
        load: Load,
        names: Names,
    },
    Encrypted {
        mode: &'static str,
        address: SocketAddr,
    },
}

pub fn soak(lab: &Lab) -> Result<Vec<Table>> {
    if !lab.selects(Dnsgate) {
        return Ok(Vec::new());
    }
    let columns = [
        Column::new("Queries", 0),
        Column::new("Failed, UDP", 0),
        Column::new("TCP", 0),
        Column::new("DoT", 0),
        Column::new("DoH", 0),
        Column::new("Reloads", 0),
        Column::new("Peak memory, MiB", 1),
        Column::new("Descriptors under load", 0),
    ];
    let mut table = Table::new(
        "dnsgate under mixed load, reloads and backend faults, so far",
        &columns,
    );
    let addresses = [(); 3].map(|()| lab.fresh_address());
    let backends = addresses
        .iter()
        .map(|&address| lab.backend(Core::Load, NO_TTL, &[address]));
    let mut backends = backends.collect::<Result<Vec<_>>>()?;
    let [tls, https] = [(); 2].map(|()| lab.fresh_address());
    let (cert, key) = (&lab.certificates.certificate, &lab.certificates.key);
    let more_tables = format!(
        "[encrypted]\ntls_listen = [\"{tls}\"]\nhttps_listen = [\"{https}\"]\ncert_file = {cert:?}\nkey_file = {key:?}\n"
    );
    let memory_cap_mib = Some(MEMORY_CAP_MIB);
    let gateway = launch::start(
        lab,
        Dnsgate,
        &Setup {
            core: Core::Any,
            more_tables,
            memory_cap_mib,
            ..Setup::forwarding_to(&addresses)
        },
    )?;

    let mut clients = [
        Client::Plain {
            load: Load::steady(Transport::Udp, UDP_RATE, ROUND),
            names: new_names(),
        },
        Client::Plain {
            load: Load::steady(Transport::Tcp, TCP_RATE, ROUND),
            names: Names::new_each_time(&["dc1.consul"]),
        },
        Client::Encrypted {
            mode: "dot",
            address: tls,
        },
        Client::Encrypted {
            mode: "doh",
            address: https,
        },
    ];
    let run = |client: &mut Client| match client {
        Client::Plain { load, names } => load.run(gateway.address, names),
        Client::Encrypted { mode, address } => {
            dnsperf::run(lab, mode, *address, ENCRYPTED_RATE, ROUND)
        }
    };

    let rounds = lab.options.soak.as_secs().div_ceil(ROUND.as_secs());
    let (mut sent, mut failed, mut descriptors) = (0.0, [0.0; 4], Vec::new());
    for round in 1..=rounds {
        let (most_descriptors, tallies) = alongside(
            |_| in_parallel(&mut clients, run),
            || disturb(lab, &gateway, &mut backends, round),
        )?;
        descriptors.push(most_descriptors);
        for (failed, tally) in failed.iter_mut().zip(tallies) {
            sent += tally.sent as f64;
            *failed += tally.failed() as f64;
        }
        if round % rounds.div_ceil(STAGES) == 0 || round == rounds {
            let mut figures = vec![sent];
            figures.extend(failed);
            figures.push(gateway.metric("dnsgate_reloads_total", "success")?);
            figures.push(gateway.peak_resident_mib()?);
            figures.push(descriptors.iter().copied().fold(0.0, f64::max));
            table.record(format!("after {} s", round * ROUND.as_secs()), figures);
        }
    }

    table.judge("failed queries", Some(failed.iter().sum()), AtMost(0.0));
    table.judge(
        "peak memory, MiB",
        Some(gateway.peak_resident_mib()?),
        AtMost(MEMORY_LIMIT_MIB),
    );
    if let [first, .., last] = descriptors[..] {
        table.judge(
            "descriptors gained",
            Some(last - first),
            AtMost(SPARE_DESCRIPTORS),
        );
    }
    Ok(vec![table])
}

/// One round's reloads and fault: a backend is frozen or killed, and comes back. Returns the most descriptors seen.
fn disturb(lab: &Lab, gateway: &Process, backends: &mut [Process], round: u64) -> Result<f64> {
    let (start, mut most) = (Instant::now(), 0.0_f64);
    let mut wait_until = |tenths: u32| -> Result<()> {
        thread::sleep((start + ROUND * tenths / 10).saturating_duration_since(Instant::now()));
        most = most.max(gateway.descriptors()? as f64);
        Ok(())
    };
    let backend = &mut backends[round as usize % backends.len()];
    let is_killed = round.is_multiple_of(2);
    wait_until(1)?;
    backend.signal(if is_killed {
        Signal::SIGKILL
    } else {
        Signal::SIGSTOP
    })?;
    wait_until(3)?;
    gateway.signal(Signal::SIGHUP)?;
    wait_until(5)?;
    if is_killed {
        *backend = lab.backend(Core::Load, NO_TTL, &[backend.address])?;
    } else {
        backend.signal(Signal::SIGCONT)?;
    }
    wait_until(8)?;
    gateway.signal(Signal::SIGHUP)?;
    wait_until(9)?;
    Ok(most)
}
