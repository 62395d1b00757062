//! How much of the DNS load a watch takes off a real Consul, and what the watch costs it.

use std::net::Ipv4Addr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::throughput::demand;
use crate::consul::{self, INSTANCES, Instance};
use crate::dnsperf::Dnsperf;
use crate::lab::{Core, Lab};
use crate::metrics;
use crate::process::Process;
use crate::report::{Column, Table};
use crate::subject::Setup;
use crate::subject::Subject::{
    self, Direct, Dnsdist, Dnsgate, DnsgateMinTtl, DnsgateWatch, Unbound,
};

const RATE: u32 = 5000;
/// Outlasts what differs at a start: the first answers, and the two seconds before a watch pauses.
const WARM_UP: Duration = Duration::from_secs(3);
/// `watch_max_age`. A shorter measurement would miss the queries that renew old answers.
const MAX_AGE: Duration = Duration::from_secs(5);
/// How far two measurements of the same load differ, which a verdict on "no more" must allow.
const NOISE: f64 = 0.05;

const COLUMNS: [Column; 3] = [
    Column::new("Consul's CPU, % of a core", 1),
    Column::new("Never reached Consul, %", 1),
    Column::FAILED,
];

pub fn consul(lab: &Lab) -> Result<Table> {
    const SERVICES: usize = 200;
    // Long enough for answers kept for one second to expire.
    let duration = lab.options.duration.max(Duration::from_secs(2));
    let agent = consul::start(lab, SERVICES)?;
    let dnsperf = Dnsperf::new(
        lab,
        Core::Any,
        200,
        consul::zipf_names(SERVICES).take(100_000),
        &["A"],
    )?;
    let subjects = [
        Direct,
        Dnsgate,
        DnsgateWatch,
        DnsgateMinTtl,
        Dnsdist,
        Unbound,
    ];
    let rows = lab.compare(&subjects, |subject| {
        let api = (subject == DnsgateWatch).then_some(consul::api(&agent)?);
        let setup = Setup {
            core: Core::Any,
            cache: true,
            consul_api: api,
            ..Setup::forwarding_to(&[agent.address])
        };
        let gateway = (subject != Direct)
            .then(|| subject.start(lab, &setup))
            .transpose()?;
        let cpu_time = || {
            gateway
                .iter()
                .chain([&agent])
                .map(Process::cpu_time)
                .sum::<Result<Duration>>()
        };
        let before = cpu_time()?;
        let counts = dnsperf.run(lab, gateway.as_ref().unwrap_or(&agent).address, duration)?;
        let rates =
            [cpu_time()? - before, duration].map(|time| counts.answered / time.as_secs_f64());
        Ok(vec![rates[0], rates[1], counts.failed])
    })?;
    let columns = [
        Column::new("Answers per CPU-second, Consul's included", 0),
        Column::new("Answers per second", 0),
        Column::FAILED,
    ];
    let table = Table::new("Real Consul, 200 services at TTL 0", &columns, rows);
    let mut table = table.relative_to(Direct.label());
    demand(&mut table, Dnsgate, 2.0, Direct);
    demand(&mut table, DnsgateWatch, 12.0, Direct);
    demand(&mut table, DnsgateMinTtl, 6.0, Direct);
    Ok(table)
}

pub fn quiet(lab: &Lab) -> Result<Table> {
    let catalog = Catalog {
        services: 100,
        types: &["A", "AAAA", "SRV"],
        moves: 0.0,
        outputs: 0.0,
    };
    let mut table = catalog.compare(
        lab,
        "Three servers, 100 services and no change",
        &consul::cluster(lab)?,
    )?;
    demand_spared(&mut table, 95.0);
    Ok(table)
}

pub fn changing(lab: &Lab) -> Result<Table> {
    let catalog = Catalog {
        services: 1000,
        types: &["A"],
        moves: 2.0,
        outputs: 10.0,
    };
    let title = "1,000 services; each second two instances move and ten checks have new output";
    let mut table = catalog.compare(lab, title, &[consul::start(lab, 0)?])?;
    demand_spared(&mut table, 70.0);
    Ok(table)
}

pub fn busy(lab: &Lab) -> Result<Table> {
    let catalog = Catalog {
        services: 10_000_usize.div_ceil(INSTANCES),
        types: &["A"],
        moves: 100.0,
        outputs: 0.0,
    };
    let mut table = catalog.compare(
        lab,
        "10,000 instances, and 100 moves a second",
        &[consul::start(lab, 0)?],
    )?;
    let cost = table.ratio(DnsgateWatch.label(), Dnsgate.label());
    table.judge(
        format!(
            "the watch costs Consul no more, give or take {:.0}%",
            100.0 * NOISE
        ),
        cost.map(|cost| (format!("{cost:.2}× its CPU without"), cost <= 1.0 + NOISE)),
    );
    Ok(table)
}

fn demand_spared(table: &mut Table, percent: f64) {
    let spared = table.median(DnsgateWatch.label(), 1);
    table.judge(
        format!("at least {percent}% of 5,000 queries a second never reach Consul"),
        spared.map(|spared| (format!("{spared:.1}%"), spared >= percent)),
    );
}

/// What is registered and asked for, and how many writes of each kind a second brings.
struct Catalog {
    services: usize,
    types: &'static [&'static str],
    moves: f64,
    outputs: f64,
}

impl Catalog {
    fn compare(&self, lab: &Lab, title: &'static str, servers: &[Process]) -> Result<Table> {
        consul::fill(&servers[0], self.services)?;
        let names = consul::zipf_names(self.services).take(100_000);
        let dnsperf = Dnsperf::new(lab, Core::Any, 200, names, self.types)?.at_rate(RATE);
        let mut instances: Vec<_> = (0..self.services * INSTANCES)
            .map(Instance::numbered)
            .collect();
        let mut shares = consul::random_shares();
        let duration = lab.options.duration.max(MAX_AGE);
        let rows = lab.compare(&[Dnsgate, DnsgateWatch], |subject| {
            let gateway = start_before(lab, subject, servers)?;
            let until = Instant::now() + WARM_UP + duration;
            thread::scope(|scope| {
                let writer =
                    scope.spawn(|| self.write(&servers[0], &mut instances, &mut shares, until));
                dnsperf.run(lab, gateway.address, WARM_UP)?;
                let cpu_time = || {
                    servers
                        .iter()
                        .map(Process::cpu_time)
                        .sum::<Result<Duration>>()
                };
                let (cpu_before, upstream_before) =
                    (cpu_time()?, metrics::upstream_queries(&gateway)?);
                let counts = dnsperf.run(lab, gateway.address, duration)?;
                let busy = 100.0 * (cpu_time()? - cpu_before).div_duration_f64(duration);
                let reached = (metrics::upstream_queries(&gateway)? - upstream_before)
                    / (counts.answered + counts.failed);
                writer.join().expect("the writer does not panic")?;
                Ok(vec![busy, 100.0 * (1.0 - reached), counts.failed])
            })
        })?;
        Ok(Table::new(title, &COLUMNS, rows))
    }

    /// Writes at even intervals, each time to a random instance.
    fn write(
        &self,
        agent: &Process,
        instances: &mut [Instance],
        shares: &mut impl Iterator<Item = f64>,
        until: Instant,
    ) -> Result<()> {
        let rate = self.moves + self.outputs;
        let Ok(interval) = Duration::try_from_secs_f64(1.0 / rate) else {
            return Ok(());
        };
        let (start, mut moved) = (Instant::now(), 0.0);
        let times = (1..)
            .map(|count| start + interval * count)
            .take_while(|due| *due < until);
        for (due, share) in times.zip(shares) {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let instance = &mut instances[(share * instances.len() as f64) as usize];
            if moved < self.moves * (due - start).as_secs_f64() {
                moved += 1.0;
                instance.address = Some(Ipv4Addr::from_bits(
                    10 << 24 | (share * f64::from(1 << 24)) as u32,
                ));
            } else {
                instance.output = share.to_string();
            }
            instance.register(agent)?;
        }
        Ok(())
    }
}

fn start_before(lab: &Lab, subject: Subject, servers: &[Process]) -> Result<Process> {
    let backends: Vec<_> = servers.iter().map(|server| server.address).collect();
    let consul_api = Some(consul::api(&servers[0])?);
    subject.start(
        lab,
        &Setup {
            core: Core::Any,
            consul_api,
            ..Setup::forwarding_to(&backends)
        },
    )
}
