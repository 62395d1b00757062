//! What a query costs each subject: at full load, at a steady rate, and one at a time.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;

use crate::consul::{self, Agent, Instance};
use crate::dns;
use crate::lab::{Core, Lab, with_exact_timers};
use crate::launch::{self, Setup};
use crate::load::{Load, Names, Records, Transport, service_name};
use crate::report::Bound::{self, AtLeast, AtMost};
use crate::report::{Column, Table};
use crate::subject::Subject::{self, Baseline, Dnsdist, Dnsgate, Floor};
use crate::trial::{self, THROUGHPUT, Trial, WATCHED_NAMES};

const SUBJECTS: [Subject; 4] = [Floor, Dnsgate, Baseline, Dnsdist];
const CACHED_NAMES: u64 = 1000;
/// How far the medians of two equal programs can differ.
const NOISE: f64 = 0.05;

/// How the subject comes by its answers.
#[derive(Clone, Copy)]
enum Path {
    Forwarded,
    Cached,
    /// A subject that has no watch answers as many names from its cache.
    Watched,
}

/// Hands out the trials of one scenario.
#[derive(Default)]
struct Trials {
    /// These last through the rounds, because a watch takes seconds to start.
    watching: HashMap<Subject, Trial>,
    servers: Vec<Agent>,
}

impl Trials {
    fn measure(
        &mut self,
        lab: &Lab,
        subject: Subject,
        path: Path,
        measure: impl FnOnce(&mut Trial) -> Result<Vec<f64>>,
    ) -> Result<Vec<f64>> {
        match path {
            Path::Forwarded => measure(&mut Trial::forwarding(lab, subject)?),
            Path::Cached => measure(&mut Trial::cached(lab, subject, CACHED_NAMES)?),
            Path::Watched if subject.is_dnsgate() => measure(self.watching(lab, subject)?),
            Path::Watched => measure(&mut Trial::cached(lab, subject, WATCHED_NAMES)?),
        }
    }

    fn watching(&mut self, lab: &Lab, subject: Subject) -> Result<&mut Trial> {
        if self.servers.is_empty() {
            self.servers = consul::start_servers(lab, 1)?;
            trial::register_watched_names(&self.servers[0])?;
        }
        let trial = match self.watching.entry(subject) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Trial::watched(lab, subject, &self.servers[0])?),
        };
        trial.await_watched_answers()?;
        Ok(trial)
    }
}

/// Sets a target for dnsgate's first figure in `case`, as a multiple of `other`'s.
fn judge_against(table: &mut Table, case: &str, other: Subject, bound: Bound) {
    let ratio = table.ratio(&Dnsgate.label(case), &other.label(case), 0);
    table.judge(format!("{case}, against {}", other.name()), ratio, bound);
}

pub fn ports(lab: &Lab) -> Result<Vec<Table>> {
    let cases = [
        ("forwarded", Path::Forwarded),
        ("cached", Path::Cached),
        ("watched", Path::Watched),
    ];
    let mut table = Table::new("Full load, each query from another port", &THROUGHPUT);
    let mut trials = Trials::default();
    lab.compare(&mut table, &SUBJECTS, &cases, |subject, &path| {
        trials.measure(lab, subject, path, |trial| trial.throughput(lab))
    })?;
    for (case, _) in cases {
        judge_against(&mut table, case, Floor, AtLeast(0.97));
        judge_against(&mut table, case, Dnsdist, AtLeast(1.0));
        judge_against(&mut table, case, Baseline, AtLeast(1.0 - NOISE));
    }
    Ok(vec![table])
}

pub fn steady(lab: &Lab) -> Result<Vec<Table>> {
    let cases = [
        ("forwarded, 1,000 a second", (Path::Forwarded, 1000.0)),
        ("forwarded, 10,000 a second", (Path::Forwarded, 10_000.0)),
        ("watched, 1,000 a second", (Path::Watched, 1000.0)),
        ("watched, 10,000 a second", (Path::Watched, 10_000.0)),
    ];
    let columns = [
        Column::new("CPU, % of a core", 2),
        Column::new("Wake-ups a query", 2),
        Column::FAILED,
    ];
    let mut table = Table::new("A steady rate", &columns);
    let mut trials = Trials::default();
    lab.compare(&mut table, &SUBJECTS, &cases, |subject, &(path, rate)| {
        let load = Load::steady(Transport::Udp, rate, lab.options.duration);
        trials.measure(lab, subject, path, |trial| {
            with_exact_timers(|| cost_of(load, trial))
        })
    })?;
    for (case, _) in cases {
        judge_against(&mut table, case, Dnsdist, AtMost(1.0));
    }
    Ok(vec![table])
}

fn cost_of(load: Load, trial: &mut Trial) -> Result<Vec<f64>> {
    trial.run(Load {
        duration: trial::WARM_UP,
        ..load
    })?;
    let wake_ups_before = trial.subject.wake_ups()?;
    let (tally, cpu) = trial.run(load)?;
    let wake_ups = trial.subject.wake_ups()? - wake_ups_before;
    Ok(vec![
        100.0 * cpu.div_duration_f64(load.duration),
        wake_ups / tally.sent as f64,
        tally.failed() as f64,
    ])
}

pub fn round_trip(lab: &Lab) -> Result<Vec<Table>> {
    let columns = [
        Column::new("Median, µs", 1),
        Column::new("p99, µs", 0),
        Column::FAILED,
    ];
    let mut table = Table::new("Round trip, one query at a time", &columns);
    lab.compare(
        &mut table,
        &SUBJECTS,
        &[("forwarded", ())],
        |subject, ()| {
            let load = Load::one_at_a_time(lab.options.duration);
            let (tally, _) = Trial::forwarding(lab, subject)?.run_warm(load)?;
            let [median, p99] = [0.5, 0.99].map(|share| tally.latency(share).as_secs_f64() * 1e6);
            Ok(vec![median, p99, tally.failed() as f64])
        },
    )?;
    judge_against(&mut table, "forwarded", Dnsdist, AtMost(1.0));
    Ok(vec![table])
}

pub fn large(lab: &Lab) -> Result<Vec<Table>> {
    // dnsgate asks over TCP when it knows that the answer is large.
    let cases = [("new names", None), ("known names", Some(CACHED_NAMES))];
    let records = Records {
        record_type: dns::SRV,
        count: 100,
    };
    let service = service_name(0);
    let instance = |number: u16| Instance {
        service: service.clone(),
        node: format!("node-{number}"),
        address: Ipv4Addr::new(10, 1, 0, number as u8),
    };
    let servers = consul::start_servers(lab, 1)?;
    servers[0].register(&(0..records.count).map(instance).collect::<Vec<_>>())?;

    let mut table = Table::new("100 SRV records from Consul, forwarded", &THROUGHPUT);
    lab.compare(
        &mut table,
        &[Dnsgate, Baseline, Dnsdist],
        &cases,
        |subject, known_names| {
            let address = lab.fresh_address();
            let mut command = lab.command(Core::Load, std::env::current_exe()?);
            command.args([
                "replay",
                &address.to_string(),
                &servers[0].dns().to_string(),
                &service,
            ]);
            let backend = lab.serve("replay", command, address)?;
            let subject = launch::start(lab, subject, &Setup::forwarding_to(&[address]))?;
            let names = known_names.map_or_else(trial::new_names, Names::repeating);
            let mut trial = Trial::new(subject, Some(backend), names.expecting(records));
            // The replay records Consul's answers now, so that doing so under load makes no backend look slow.
            trial.ask(1 + known_names.unwrap_or(1))?;
            trial.throughput_under(Load {
                // A full queue of answers that are fetched again over TCP takes a while.
                time_limit: Duration::from_secs(1),
                ..Load::saturating(Transport::Udp, lab.options.duration)
            })
        },
    )?;
    for (case, _) in cases {
        judge_against(&mut table, case, Dnsdist, AtLeast(0.8));
    }
    Ok(vec![table])
}
