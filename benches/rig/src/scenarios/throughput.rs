//! How many queries each subject answers when it is never short of them.

use std::time::Duration;

use anyhow::Result;

use super::trial::{self, THROUGHPUT, Trial, WARM_UP};
use crate::consul;
use crate::dnsperf::Dnsperf;
use crate::lab::{Core, Lab};
use crate::load::{OUTSTANDING, Transport};
use crate::report::{Column, Table};
use crate::subject::Setup;
use crate::subject::Subject::{self, Direct, Dnsdist, Dnsgate, DnsgateMinTtl, DnsgateNoCache, Floor, Unbound};

pub fn forward(lab: &Lab) -> Result<Table> {
    let subjects = [&[Floor, DnsgateNoCache, Dnsgate][..], &Subject::PEERS].concat();
    let rows = lab.compare(&subjects, |subject| Trial::forwarding(lab, subject)?.throughput(lab, Transport::Udp))?;
    let table = Table::new("Forwarding, every name new", &THROUGHPUT, rows);
    let mut table = table.relative_to(Dnsdist.label());
    demand(&mut table, DnsgateNoCache, 1.5, Dnsdist);
    demand(&mut table, Dnsgate, 1.25, Dnsdist);
    Ok(table)
}

pub fn cache(lab: &Lab) -> Result<Table> {
    let subjects = [&[Floor, Dnsgate][..], &Subject::PEERS].concat();
    let rows = lab.compare(&subjects, |subject| trial::cache_hits(lab, subject, 1000))?;
    let table = Table::new("Cache hits, 1,000 names", &THROUGHPUT, rows);
    let speed = |peer: &Subject| table.median(peer.label(), 0).unwrap_or(0.0);
    let best_peer = Subject::PEERS.into_iter().rev();
    let best_peer = best_peer.max_by(|a, b| speed(a).total_cmp(&speed(b)));
    let best_peer = best_peer.unwrap_or(Dnsdist);
    let mut table = table.relative_to(best_peer.label());
    demand(&mut table, Dnsgate, 1.3, best_peer);
    Ok(table)
}

pub fn tcp(lab: &Lab) -> Result<Table> {
    let rows =
        lab.compare(&[Dnsgate, Dnsdist], |subject| Trial::forwarding(lab, subject)?.throughput(lab, Transport::Tcp))?;
    let table = Table::new("Forwarding for pipelined TCP clients", &THROUGHPUT, rows);
    let mut table = table.relative_to(Dnsdist.label());
    demand(&mut table, Dnsgate, 1.0, Dnsdist);
    Ok(table)
}

pub fn dnsperf(lab: &Lab) -> Result<Table> {
    let duration = lab.options.duration;
    // At TTL 0 a name that comes round again, long after its flight, is as good as new.
    let names = (0..500_000).map(|number| format!("d{number:08x}.service.consul"));
    let dnsperf = Dnsperf::new(lab, Core::Load, OUTSTANDING, names)?;
    let rows = lab.compare(&[DnsgateNoCache, Dnsgate, Dnsdist], |subject| {
        let trial = Trial::forwarding(lab, subject)?;
        let server = trial.server();
        dnsperf.run(lab, server.address, WARM_UP)?;
        let (counts, cpu) = server.cpu_during(|| dnsperf.run(lab, server.address, duration))?;
        let rates = [cpu, duration].map(|time| counts.answered / time.as_secs_f64());
        Ok(vec![rates[0], rates[1], counts.failed])
    })?;
    let table = Table::new("Forwarding under dnsperf", &THROUGHPUT, rows);
    let mut table = table.relative_to(Dnsdist.label());
    demand(&mut table, Dnsgate, 1.0, Dnsdist);
    Ok(table)
}

pub fn consul(lab: &Lab) -> Result<Table> {
    // Long enough for answers kept for one second to expire.
    let duration = lab.options.duration.max(Duration::from_secs(2));
    let agent = consul::start(lab)?;
    let dnsperf = Dnsperf::new(lab, Core::Any, 200, consul::zipf_names().take(100_000))?;
    let setup = Setup { core: Core::Any, cache: true, ..Setup::forwarding_to(&[agent.address]) };
    let subjects = [Direct, Dnsgate, DnsgateMinTtl, Dnsdist, Unbound];
    let rows = lab.compare(&subjects, |subject| {
        let gateway = (subject != Direct).then(|| subject.start(lab, &setup));
        let gateway = gateway.transpose()?;
        let server = gateway.as_ref().unwrap_or(&agent).address;
        let counts = dnsperf.run(lab, server, duration)?;
        Ok(vec![counts.answered / duration.as_secs_f64(), counts.failed])
    })?;
    let columns = [Column::new("Answers per second", 0), Column::FAILED];
    let table = Table::new("Real Consul, 200 services at TTL 0", &columns, rows);
    let mut table = table.relative_to(Direct.label());
    demand(&mut table, Dnsgate, 2.0, Direct);
    demand(&mut table, DnsgateMinTtl, 6.0, Direct);
    Ok(table)
}

/// Adds the target that `subject` is at least `times` as fast as `baseline`.
fn demand(table: &mut Table, subject: Subject, times: f64, baseline: Subject) {
    let (subject, baseline) = (subject.label(), baseline.label());
    let ratio = table.ratio(subject, baseline);
    table.judge(
        format!("{subject}: at least {times}× {baseline}"),
        ratio.map(|ratio| (format!("{ratio:.2}×"), ratio >= times)),
    );
}
