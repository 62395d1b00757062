//! Whether dnsgate stays right, and within its memory and descriptors, through a long mixed load with faults.

use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::trial::{NO_TTL, new_names};
use crate::dnsperf::Dnsperf;
use crate::lab::{Core, Lab};
use crate::load::{Load, Names, Transport};
use crate::metrics;
use crate::process::Process;
use crate::report::{Column, Row, Table, number};
use crate::subject::Setup;
use crate::subject::Subject::Dnsgate;

/// What dnsgate must stay under at its default settings.
pub const MEMORY_LIMIT_MIB: f64 = 160.0;
/// The kernel refuses it more. This counts memory that is reserved and never touched, hence the room.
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

pub fn soak(lab: &Lab) -> Result<Table> {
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
        Vec::new(),
    );
    if !lab.selects(Dnsgate) {
        return Ok(table);
    }
    let addresses = [(); 3].map(|()| lab.fresh_address());
    let backends = addresses
        .iter()
        .map(|&address| lab.backend(Core::Load, NO_TTL, &[address]));
    let mut backends = backends.collect::<Result<Vec<_>>>()?;
    let [tls, https] = [(); 2].map(|()| lab.fresh_address());
    let (cert, key) = certificate(lab)?;
    let more_tables = format!(
        "[encrypted]\ntls_listen = [\"{tls}\"]\nhttps_listen = [\"{https}\"]\ncert_file = {cert:?}\nkey_file = {key:?}\n"
    );
    let memory_cap_mib = Some(MEMORY_CAP_MIB);
    let gateway = Dnsgate.start(
        lab,
        &Setup {
            core: Core::Any,
            more_tables,
            memory_cap_mib,
            ..Setup::forwarding_to(&addresses)
        },
    )?;

    let over = |mode: &str| -> Result<Dnsperf> {
        let names = (0..10_000).map(|number| format!("{mode}{number}.service.consul"));
        Ok(Dnsperf::new(lab, Core::Any, 200, names, &["A"])?
            .at_rate(ENCRYPTED_RATE)
            .over(mode))
    };
    let encrypted = [(over("dot")?, tls), (over("doh")?, https)];
    let mut plain = [
        (Transport::Udp, UDP_RATE, new_names()),
        (
            Transport::Tcp,
            TCP_RATE,
            Names::new_each_time(&["dc1.consul".into()]),
        ),
    ];

    let rounds = lab.options.soak.as_secs().div_ceil(ROUND.as_secs());
    let (mut sent, mut failed, mut descriptors) = (0.0, [0.0; 4], Vec::new());
    for round in 1..=rounds {
        let counts = thread::scope(|scope| {
            let plain = plain.each_mut().map(|(transport, rate, names)| {
                let (load, address) = (Load::steady(*transport, *rate, ROUND), gateway.address);
                scope.spawn(move || {
                    load.run(address, names)
                        .map(|tally| (tally.sent as f64, tally.failed() as f64))
                })
            });
            let encrypted = encrypted.each_ref().map(|(dnsperf, address)| {
                let run = move || dnsperf.run(lab, *address, ROUND);
                scope.spawn(move || {
                    run().map(|counts| (counts.answered + counts.failed, counts.failed))
                })
            });
            descriptors.push(disturb(lab, &gateway, &mut backends, round)?);
            let loads = plain.into_iter().chain(encrypted);
            loads
                .map(|load| load.join().expect("a load does not panic"))
                .collect::<Result<Vec<_>>>()
        })?;
        for (total, (more_sent, more_failed)) in failed.iter_mut().zip(counts) {
            sent += more_sent;
            *total += more_failed;
        }
        if round % rounds.div_ceil(STAGES) == 0 || round == rounds {
            let reloads = metrics::sum(&gateway, "dnsgate_reloads_total", "success")?;
            let most = descriptors.iter().copied().fold(0.0, f64::max);
            let values = [
                &[sent][..],
                &failed,
                &[reloads, gateway.peak_resident_mib()?, most],
            ]
            .concat();
            table.rows.push(Row {
                label: format!("after {} s", round * ROUND.as_secs()),
                rounds: vec![values],
            });
        }
    }

    let (failed, peak) = (failed.iter().sum::<f64>(), gateway.peak_resident_mib()?);
    table.judge(
        "no query fails",
        Some((format!("{failed} of {}", number(sent, 0)), failed == 0.0)),
    );
    table.judge(
        format!("under {MEMORY_LIMIT_MIB} MiB"),
        Some((format!("{peak:.1} MiB"), peak < MEMORY_LIMIT_MIB)),
    );
    let ends = descriptors
        .first()
        .zip(descriptors.last())
        .filter(|_| rounds > 1);
    let outcome = ends.map(|(first, last)| {
        (
            format!("{first}, then {last}"),
            *last <= first + SPARE_DESCRIPTORS,
        )
    });
    table.judge("descriptors do not grow", outcome);
    Ok(table)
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

fn certificate(lab: &Lab) -> Result<(PathBuf, PathBuf)> {
    let (cert, key) = (lab.path("cert.pem"), lab.path("key.pem"));
    let mut openssl = Command::new("openssl");
    openssl.args(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=bench"
            .split(' '),
    );
    let output = openssl
        .arg("-out")
        .arg(&cert)
        .arg("-keyout")
        .arg(&key)
        .output()?;
    ensure!(
        output.status.success(),
        "openssl failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok((cert, key))
}
