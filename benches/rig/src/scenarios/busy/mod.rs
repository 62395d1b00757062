//! The whole job: real servers with a large catalog, busy or quiet.

mod delay;

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;

use crate::catalog::{
    self, ALL_CPU, CONNECTIONS, COST, Catalog, FAILED, Front, LEADERS_SHARE, MOVES, SPARED,
};
use crate::lab::{Lab, alongside};
use crate::load::{Load, Names, Transport};
use crate::options::Part;
use crate::report::Bound::{AtLeast, AtMost};
use crate::report::{Column, Table};
use crate::subject::Subject::{
    self, Baseline, CachingAgent, CoreDns, Direct, Dnsdist, Dnsgate, DnsgateHttp, DnsgateMinTtl,
    Unbound,
};

/// Those that watch come last, because Consul goes on serving the blocking queries of one that has ended.
const SUBJECTS: [Subject; 8] = [
    Direct,
    Dnsdist,
    Unbound,
    CoreDns,
    Baseline,
    Dnsgate,
    DnsgateHttp,
    CachingAgent,
];
const MOST_CONNECTIONS: f64 = 112.0;
/// A third, and room for the hash to put some heavy services on the leader.
const MOST_FOR_THE_LEADER: f64 = 40.0;
/// Outlasts the blocking queries that the killed process left.
const AFTER_RESTART: Duration = Duration::from_secs(30);
const JUNK_RATE: f64 = 10_000.0;
const BYSTANDER_RATE: f64 = 40.0;
const BYSTANDER_QUERIES: u64 = 200;
const SATURATION: Duration = Duration::from_secs(5);

pub fn busy(lab: &Lab) -> Result<Vec<Table>> {
    let wants = |part| lab.options.parts.contains(&part);
    let mut subjects = lab.selected(&SUBJECTS);
    subjects.retain(|subject| wants(Part::Cost) || subject.is_dnsgate());
    if subjects.is_empty() {
        return Ok(Vec::new());
    }
    let mut costs = Table::new("", &COST);
    let mut delays = Table::new("From a write to the changed answer", &delay::COLUMNS);
    let mut junk = Table::new(
        "Beside a client that asks 10,000 junk names a second",
        &[
            Column::new("Failed, of a bystander's 200", 0),
            Column::new("Failed, % of the usual load", 2),
            Column::new("Junk sent a second", 0),
        ],
    );
    let mut restarts = Table::new(
        "For 30 s after kill -9 and a new start",
        &[COST[CONNECTIONS]],
    );

    let catalog = Catalog::start(lab)?;
    catalog.while_moving(lab.options.moves_per_second, || {
        let mut background_cpu = 0.0;
        if wants(Part::Cost) {
            background_cpu = catalog.background_cpu()?;
            costs.title = format!(
                "A busy catalog, beyond the {background_cpu:.1}% of a core that the moves cost"
            );
        }
        for subject in subjects {
            eprintln!("  {}", subject.name());
            let mut front = catalog.front(lab, subject)?;
            if wants(Part::Cost) {
                let mut cost = catalog.cost(&front, background_cpu)?;
                if subject == CachingAgent {
                    // An agent asks the servers by RPC, which is not counted.
                    cost[SPARED..=CONNECTIONS].fill(f64::NAN);
                }
                costs.record(subject.name(), cost);
            }
            if !subject.is_dnsgate() {
                continue;
            }
            delay::measure_in_health(lab, &catalog, subject, front.address, &mut delays)?;
            if wants(Part::Junk) {
                junk.record(subject.name(), flood_with_junk(&front)?);
            }
            delay::measure_with_faults(lab, &catalog, subject, front.address, &mut delays)?;
            // Over HTTPS the watches share a few connections.
            if wants(Part::Restart) && subject == DnsgateHttp {
                restarts.record(subject.name(), vec![restart(&catalog, &mut front)?]);
            }
        }
        Ok(())
    })?;

    // A machine that cannot keep up the moves flatters every subject.
    let fewest_moves = costs
        .rows
        .iter()
        .map(|row| row.median(MOVES))
        .reduce(f64::min);
    let wanted = f64::from(lab.options.moves_per_second * 95 / 100);
    costs.judge(
        "the rig's own moves a second",
        fewest_moves,
        AtLeast(wanted),
    );
    judge_costs(&mut costs);
    for subject in [Dnsgate, DnsgateHttp] {
        delay::judge(subject, &mut delays);
        let failed = junk.median(subject.name(), 0);
        junk.judge(
            subject.label("a bystander's failed queries"),
            failed,
            AtMost(0.0),
        );
    }
    let most = restarts.median(DnsgateHttp.name(), 0);
    restarts.judge(
        DnsgateHttp.label("connections after a restart"),
        most,
        AtMost(MOST_CONNECTIONS),
    );
    Ok(vec![costs, delays, junk, restarts])
}

fn judge_costs(table: &mut Table) {
    for (subject, least) in [(Dnsgate, 90.0), (DnsgateHttp, 75.0)] {
        let spared = table.median(subject.name(), SPARED);
        table.judge(
            subject.label("% that never reach Consul"),
            spared,
            AtLeast(least),
        );
        judge_leaders_share(table, subject);
        let failed = table.median(subject.name(), FAILED);
        table.judge(subject.label("failed queries"), failed, AtMost(0.0));
    }
    let most = table.median(DnsgateHttp.name(), CONNECTIONS);
    table.judge(
        DnsgateHttp.label("connections to a server"),
        most,
        AtMost(MOST_CONNECTIONS),
    );
    for (other, most) in [
        (CachingAgent, 0.5),
        (Dnsdist, 0.4),
        (Unbound, 0.4),
        (CoreDns, 0.4),
    ] {
        let ratio = table.ratio(Dnsgate.name(), other.name(), ALL_CPU);
        table.judge(
            format!("CPU of all, against {}", other.name()),
            ratio,
            AtMost(most),
        );
    }
}

fn judge_leaders_share(table: &mut Table, subject: Subject) {
    let share = table.median(subject.name(), LEADERS_SHARE);
    table.judge(
        subject.label("the leader's % of the rest"),
        share,
        AtMost(MOST_FOR_THE_LEADER),
    );
}

fn flood_with_junk(front: &Front) -> Result<Vec<f64>> {
    let flood = Load {
        source: Ipv4Addr::new(127, 0, 0, 66),
        ..catalog::steady(JUNK_RATE)
    };
    let bystander = Load {
        source: Ipv4Addr::new(127, 0, 0, 67),
        most_queries: BYSTANDER_QUERIES,
        ..catalog::steady(BYSTANDER_RATE)
    };
    let ((bystander, junk), usual) = catalog::under_load(front.address, || {
        alongside(
            |stop| flood.run_until(stop, front.address, &mut Names::new_each_time(&["consul"])),
            || bystander.run(front.address, &mut catalog::names()),
        )
    })?;
    Ok(vec![
        bystander.failed() as f64,
        100.0 * usual.failed() as f64 / usual.sent as f64,
        junk.sent_per_second(),
    ])
}

/// Returns the most connections that a server had afterwards.
fn restart(catalog: &Catalog, front: &mut Front) -> Result<f64> {
    if let Some(process) = &mut front.process {
        process.kill_and_restart()?;
    }
    let (most, _) = catalog::under_load(front.address, || catalog.most_connections(AFTER_RESTART))?;
    Ok(most)
}

pub fn quiet(lab: &Lab) -> Result<Vec<Table>> {
    let subjects = lab.selected(&[DnsgateMinTtl, Baseline, Dnsgate]);
    if subjects.is_empty() {
        return Ok(Vec::new());
    }
    let catalog = Catalog::start(lab)?;
    let background_cpu = catalog.background_cpu()?;
    let title =
        format!("A quiet catalog, beyond the {background_cpu:.1}% of a core that idle servers use");
    let mut costs = Table::new(title, &COST);
    let mut peaks = Table::new(
        "A quiet catalog at full load",
        &[
            Column::new("Answers per CPU-second, Consul's included", 0),
            Column::FAILED,
        ],
    );
    for subject in subjects {
        eprintln!("  {}", subject.name());
        let front = catalog.front(lab, subject)?;
        costs.record(subject.name(), catalog.cost(&front, background_cpu)?);

        let before = front.cpu_time()? + catalog.servers_cpu_time()?;
        let tally = Load::saturating(Transport::Udp, SATURATION)
            .run(front.address, &mut catalog::names())?;
        let cpu = front.cpu_time()? + catalog.servers_cpu_time()? - before;
        peaks.record(
            subject.name(),
            vec![
                tally.right as f64 / cpu.as_secs_f64(),
                tally.failed() as f64,
            ],
        );
    }
    judge_leaders_share(&mut costs, Dnsgate);
    for other in [DnsgateMinTtl, Baseline] {
        let ratio = costs.ratio(Dnsgate.name(), other.name(), ALL_CPU);
        costs.judge(
            format!("CPU of all, against {}", other.name()),
            ratio,
            AtMost(1.05),
        );
        let ratio = peaks.ratio(Dnsgate.name(), other.name(), 0);
        peaks.judge(
            format!("rate at full load, against {}", other.name()),
            ratio,
            AtLeast(0.95),
        );
    }
    Ok(vec![costs, peaks])
}
