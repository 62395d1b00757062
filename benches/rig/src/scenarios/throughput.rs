//! How many queries each subject answers when it is never short of them.

use anyhow::Result;

use super::trial::{self, THROUGHPUT, Trial, WARM_UP};
use crate::dnsperf::Dnsperf;
use crate::lab::{Core, Lab};
use crate::load::{Load, OUTSTANDING, Transport};
use crate::report::Table;
use crate::subject::Subject::{self, Dnsdist, Dnsgate, DnsgateNoCache, Floor};

pub fn forward(lab: &Lab) -> Result<Table> {
    let subjects = [&[Floor, DnsgateNoCache, Dnsgate][..], &Subject::PEERS].concat();
    let rows = lab.compare(&subjects, |subject| {
        Trial::forwarding(lab, subject)?.throughput(lab, Transport::Udp)
    })?;
    let table = Table::new("Forwarding, every name new", &THROUGHPUT, rows);
    let mut table = table.relative_to(Dnsdist.label());
    demand(&mut table, Dnsgate, 0.95, Floor);
    demand(&mut table, Dnsgate, 1.5, Dnsdist);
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
    demand(&mut table, Dnsgate, 0.97, Floor);
    demand(&mut table, Dnsgate, 1.3, best_peer);
    Ok(table)
}

pub fn ports(lab: &Lab) -> Result<Table> {
    let load = Load {
        alternates_ports: true,
        ..Load::saturating(Transport::Udp, lab.options.duration)
    };
    let label = |subject: Subject, path: &str| format!("{}, {path}", subject.label());
    let mut trials = Vec::new();
    for (path, cached) in [("forwarded", false), ("cached", true)] {
        let subjects = [Floor, Dnsgate, Dnsdist]
            .into_iter()
            .filter(|&subject| lab.selects(subject));
        trials.extend(subjects.map(|subject| (label(subject, path), (subject, cached))));
    }
    let rows = lab.interleave(&trials, |&(subject, cached)| {
        let mut trial = if cached {
            Trial::cached(lab, subject, 1000)
        } else {
            Trial::forwarding(lab, subject)
        }?;
        trial.throughput_under(load)
    })?;
    let mut table = Table::new(
        "Neighbouring queries from different ports",
        &THROUGHPUT,
        rows,
    );
    for (path, times, baseline) in [
        ("forwarded", 0.95, Floor),
        ("forwarded", 1.5, Dnsdist),
        ("cached", 0.97, Floor),
        ("cached", 1.3, Dnsdist),
    ] {
        let ratio = table.ratio(&label(Dnsgate, path), &label(baseline, path));
        let target = format!("{path}: at least {times}× {}", baseline.label());
        table.judge(
            target,
            ratio.map(|ratio| (format!("{ratio:.2}×"), ratio >= times)),
        );
    }
    Ok(table)
}

pub fn tcp(lab: &Lab) -> Result<Table> {
    let rows = lab.compare(&[Dnsgate, Dnsdist], |subject| {
        Trial::forwarding(lab, subject)?.throughput(lab, Transport::Tcp)
    })?;
    let table = Table::new("Forwarding for pipelined TCP clients", &THROUGHPUT, rows);
    let mut table = table.relative_to(Dnsdist.label());
    demand(&mut table, Dnsgate, 1.0, Dnsdist);
    Ok(table)
}

pub fn dnsperf(lab: &Lab) -> Result<Table> {
    let duration = lab.options.duration;
    // At TTL 0 a name that comes round again, long after its flight, is as good as new.
    let names = (0..500_000).map(|number| format!("d{number:08x}.service.consul"));
    let dnsperf = Dnsperf::new(lab, Core::Load, OUTSTANDING, names, &["A"])?;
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

/// Adds the target that `subject` is at least `times` as fast as `baseline`.
pub fn demand(table: &mut Table, subject: Subject, times: f64, baseline: Subject) {
    let (subject, baseline) = (subject.label(), baseline.label());
    let ratio = table.ratio(subject, baseline);
    table.judge(
        format!("{subject}: at least {times}× {baseline}"),
        ratio.map(|ratio| (format!("{ratio:.2}×"), ratio >= times)),
    );
}
