//! Whether a query costs dnsgate more when its configuration or its cache is ten times larger.

use anyhow::Result;

use crate::lab::Lab;
use crate::load::Names;
use crate::report::Bound::AtMost;
use crate::report::{Table, number};
use crate::subject::Subject::Dnsgate;
use crate::trial::{NO_TTL, THROUGHPUT, Trial, new_names};

type Measure = fn(&Lab, usize) -> Result<Vec<f64>>;

/// What grows, the size that it grows from, and how to measure one size.
const DIMENSIONS: [(&str, usize, Measure); 4] = [
    ("zones", 10, zones),
    ("backends", 3, backends),
    ("allowed networks", 100, networks),
    ("cached names", 1000, cached_names),
];

pub fn scale(lab: &Lab) -> Result<Vec<Table>> {
    let case = |what, size: usize| format!("{} {what}", number(size as f64, 0));
    let mut cases = Vec::new();
    for (what, size, measure) in DIMENSIONS {
        cases.extend([size, 10 * size].map(|size| (case(what, size), (measure, size))));
    }
    let mut table = Table::new("dnsgate at ten times the size", &THROUGHPUT);
    lab.compare(&mut table, &[Dnsgate], &cases, |_, (measure, size)| {
        measure(lab, *size)
    })?;
    for (what, size, _) in DIMENSIONS {
        let [small, large] = [size, 10 * size].map(|size| Dnsgate.label(&case(what, size)));
        let cost = table.ratio(&small, &large, 0);
        table.judge(
            format!("CPU a query with ten times the {what}"),
            cost,
            AtMost(1.15),
        );
    }
    Ok(vec![table])
}

/// The queries are spread evenly over the zones, which share one backend.
fn zones(lab: &Lab, count: usize) -> Result<Vec<f64>> {
    let zones: Vec<String> = (0..count)
        .map(|zone| format!("dc{zone:03}.consul"))
        .collect();
    let names = Names::new_each_time(&zones);
    Trial::start(lab, Dnsgate, NO_TTL, 1, names, |setup| {
        setup.more_zones = zones
    })?
    .throughput(lab)
}

fn backends(lab: &Lab, count: usize) -> Result<Vec<f64>> {
    Trial::start(lab, Dnsgate, NO_TTL, count, new_names(), |_| {})?.throughput(lab)
}

/// No two networks touch, so none can be merged, and the client's comes last.
fn networks(lab: &Lab, count: usize) -> Result<Vec<f64>> {
    let others = (1..count).map(|index| format!("10.{}.{}.0/24", index / 128, index % 128 * 2));
    let allow = Some(others.chain(["127.0.0.0/8".into()]).collect());
    Trial::start(lab, Dnsgate, NO_TTL, 1, new_names(), |setup| {
        setup.allow = allow
    })?
    .throughput(lab)
}

fn cached_names(lab: &Lab, count: usize) -> Result<Vec<f64>> {
    Trial::cached(lab, Dnsgate, count as u64)?.throughput(lab)
}
