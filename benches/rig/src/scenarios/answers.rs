//! Answers as users get them: Consul's own, for EDNS clients, with few instances and with many.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::trial::{LONG_TTL, NO_TTL, THROUGHPUT, Trial, new_names};
use crate::consul::{self, Instance};
use crate::lab::{Core, Lab};
use crate::load::{Load, Names, Service, Transport};
use crate::process::Process;
use crate::report::Table;
use crate::servers::replay::service_name;
use crate::subject::Setup;
use crate::subject::Subject::{self, Dnsdist, Dnsgate, DnsgateWatch};
use crate::{dns, metrics};

const SIZES: [u16; 3] = [3, 20, 100];
const TYPES: [(&str, u16); 2] = [("A", dns::A), ("SRV", dns::SRV)];
const STORED_NAMES: u64 = 1000;
/// The largest answers are fetched again over TCP, so a full queue of them takes a while.
const TIME_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Forwarded,
    Cached,
    Watched,
}

/// Each of dnsgate's paths, and what dnsdist does with the same TTL: at 0 it can only forward.
const PAIRS: [((Subject, Path), Path); 3] = [
    ((Dnsgate, Path::Forwarded), Path::Forwarded),
    ((Dnsgate, Path::Cached), Path::Cached),
    ((DnsgateWatch, Path::Watched), Path::Forwarded),
];

fn label(case: &str, subject: Subject, path: Path) -> String {
    let path = match path {
        Path::Forwarded => "forwarded",
        Path::Cached => "cached",
        Path::Watched => "watched",
    };
    format!(
        "{} {path}, {case}",
        if subject == Dnsdist {
            "dnsdist"
        } else {
            "dnsgate"
        }
    )
}

pub fn answers(lab: &Lab) -> Result<Table> {
    let agent = consul::start(lab, 0)?;
    for instances in SIZES {
        let service = service_name(instances);
        (0..instances)
            .try_for_each(|node| Instance::on_node(&service, node.into()).register(&agent))?;
    }
    let case = |(name, record_type), instances| {
        (
            format!("{instances} {name}"),
            Service {
                record_type,
                instances,
            },
        )
    };
    let cases: Vec<_> = TYPES
        .into_iter()
        .flat_map(|kind| SIZES.map(|instances| case(kind, instances)))
        .collect();
    let mut subjects = PAIRS.map(|(ours, _)| ours).to_vec();
    subjects.extend([(Dnsdist, Path::Forwarded), (Dnsdist, Path::Cached)]);
    subjects.retain(|(subject, _)| lab.selects(*subject));
    let mut trials = Vec::new();
    for (case, service) in &cases {
        trials.extend(
            subjects
                .iter()
                .map(|&(subject, path)| (label(case, subject, path), (subject, path, *service))),
        );
    }

    let rows = lab.interleave(&trials, |&(subject, path, service)| {
        measure(lab, &agent, subject, path, service)
    })?;
    let mut table = Table::new("Consul's answers, for clients with EDNS", &THROUGHPUT, rows);
    for (case, _) in &cases {
        for ((subject, path), theirs) in PAIRS {
            let ours = label(case, subject, path);
            let ratio = table.ratio(&ours, &label(case, Dnsdist, theirs));
            table.judge(
                format!("{ours}: ahead of dnsdist"),
                ratio.map(|ratio| (format!("{ratio:.2}×"), ratio > 1.0)),
            );
        }
    }
    Ok(table)
}

fn measure(
    lab: &Lab,
    agent: &Process,
    subject: Subject,
    path: Path,
    service: Service,
) -> Result<Vec<f64>> {
    let ttl = if path == Path::Cached {
        LONG_TTL
    } else {
        NO_TTL
    };
    let address = lab.fresh_address();
    let mut command = lab.command(Core::Load, std::env::current_exe()?);
    command.args(["replay", &ttl.to_string(), &address.to_string()]);
    command.args([agent.address.to_string(), service_name(service.instances)]);
    let backend = lab.serve("replay", command, address)?;

    let api = (path == Path::Watched).then_some(consul::api(agent)?);
    let setup = Setup {
        cache: path == Path::Cached,
        consul_api: api,
        ..Setup::forwarding_to(&[address])
    };
    let names = if path == Path::Forwarded {
        new_names()
    } else {
        Names::repeating(&["consul".into()], STORED_NAMES)
    };
    let mut trial = Trial::new(subject.start(lab, &setup)?, backend, names.of(service));
    // With one query at a time, so that recording Consul's answer makes no backend look slow.
    trial.run(Load {
        most_queries: 2,
        ..Load::one_at_a_time(Duration::from_secs(5))
    })?;
    if path != Path::Forwarded {
        trial.fill_cache(STORED_NAMES)?;
    }
    let values = trial.throughput_under(Load {
        time_limit: TIME_LIMIT,
        ..Load::saturating(Transport::Udp, lab.options.duration)
    })?;
    ensure!(
        path != Path::Watched || metrics::watched_answers(trial.server())? > 0.0,
        "no answer was a watched one"
    );
    Ok(values)
}
