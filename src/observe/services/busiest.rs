//! Counters for the busiest few of many names, which only ever rise and together count each query once.
//!
//! Every admitted name has a weight, which is its recent queries. At each report the heaviest names get a series, and
//! the new counts of all others go to one series for the rest. The counts of a series that ends are dropped.

use std::{cmp::Reverse, collections::HashMap, ops::AddAssign};

/// How many names are followed without a series of their own: more than most catalogs hold, in about 1 MB.
const MAX_CANDIDATES: usize = 8192;
/// A name takes another's series only when it is this many times as busy, so that two alike do not keep swapping.
const TAKEOVER_RATIO: u64 = 2;
/// A takeover also needs this many queries more, so that a name asked once cannot displace a service gone quiet.
const TAKEOVER_MARGIN: u64 = 10;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ServiceCounts {
    pub queries: u64,
    pub failures: u64,
}

impl AddAssign for ServiceCounts {
    fn add_assign(&mut self, other: Self) {
        self.queries += other.queries;
        self.failures += other.failures;
    }
}

#[derive(Default)]
struct BusyService {
    /// The service's queries, halved from time to time.
    weight: u64,
    /// Counts since the last report, which decides whose series they join.
    unreported: ServiceCounts,
    series: Option<ServiceCounts>,
}

impl BusyService {
    fn rank(&self) -> u64 {
        if self.series.is_some() {
            self.weight * TAKEOVER_RATIO + TAKEOVER_MARGIN
        } else {
            self.weight
        }
    }
}

pub struct Busiest {
    // Clients have a say in the keys, so the hasher must be std's keyed one.
    entries: HashMap<Box<[u8]>, BusyService>,
    other: ServiceCounts,
    limit: usize,
}

impl Busiest {
    pub fn new(limit: usize) -> Self {
        Self {
            entries: HashMap::new(),
            other: ServiceCounts::default(),
            limit,
        }
    }

    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit;
    }

    /// Lets a name that is known to be real compete for a series.
    pub fn admit(&mut self, name: &[u8]) {
        if self.entries.contains_key(name) {
            return;
        }
        if self.entries.len() >= self.limit + MAX_CANDIDATES {
            self.forget_quieter_half();
        }
        self.entries.insert(name.into(), BusyService::default());
    }

    pub fn count(&mut self, name: Option<&[u8]>, counts: ServiceCounts) {
        match name.and_then(|name| self.entries.get_mut(name)) {
            Some(entry) => {
                entry.weight += counts.queries;
                entry.unreported += counts;
            }
            None => self.other += counts,
        }
    }

    pub fn halve(&mut self) {
        for entry in self.entries.values_mut() {
            entry.weight /= 2;
        }
    }

    /// Chooses the names that have a series, and lists them in order. The last item, with no name, counts the rest.
    pub fn report(&mut self) -> impl Iterator<Item = (Option<&[u8]>, ServiceCounts)> {
        let mut ranked: Vec<_> = self.entries.iter_mut().collect();
        ranked.sort_unstable_by_key(|(name, entry)| (Reverse(entry.rank()), *name));
        let mut series = Vec::new();
        for (name, entry) in ranked {
            let unreported = std::mem::take(&mut entry.unreported);
            if series.len() < self.limit {
                let counts = entry.series.get_or_insert_default();
                *counts += unreported;
                series.push((Some(&**name), *counts));
            } else {
                entry.series = None;
                self.other += unreported;
            }
        }
        series.sort_unstable_by_key(|(name, _)| *name);
        series.into_iter().chain([(None, self.other)])
    }

    /// Freeing half the room at once keeps the cost for each new name constant.
    fn forget_quieter_half(&mut self) {
        let candidates = self.entries.values().filter(|entry| entry.series.is_none());
        let mut weights: Vec<_> = candidates.map(|entry| entry.weight).collect();
        let middle = weights.len() / 2;
        let (_, &mut median, _) = weights.select_nth_unstable(middle);
        for (_, entry) in self
            .entries
            .extract_if(|_, entry| entry.series.is_none() && entry.weight <= median)
        {
            self.other += entry.unreported;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(table: &mut Busiest, name: &str, queries: u64) {
        table.admit(name.as_bytes());
        table.count(
            Some(name.as_bytes()),
            ServiceCounts {
                queries,
                failures: 0,
            },
        );
    }

    fn report(table: &mut Busiest) -> String {
        let text = |(name, counts): (Option<&[u8]>, ServiceCounts)| {
            format!(
                "{}={}",
                name.map_or("rest".into(), String::from_utf8_lossy),
                counts.queries
            )
        };
        table.report().map(text).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_series_changes_hands_only_for_a_much_busier_name() {
        let mut table = Busiest::new(2);
        [("quiet", 5), ("web", 100), ("db", 50)]
            .into_iter()
            .for_each(|(name, queries)| ask(&mut table, name, queries));
        assert_eq!(report(&mut table), "db=50 web=100 rest=5");
        ask(&mut table, "quiet", 60);
        assert_eq!(report(&mut table), "db=50 web=100 rest=65");
        ask(&mut table, "quiet", 60);
        assert_eq!(report(&mut table), "quiet=60 web=100 rest=65");
    }

    #[test]
    fn a_flood_of_names_that_all_resolve_displaces_nobody_and_takes_bounded_room() {
        let mut table = Busiest::new(2);
        ask(&mut table, "idle", 1);
        assert_eq!(report(&mut table), "idle=1 rest=0");
        table.halve();
        for index in 0..30_000 {
            ask(&mut table, &format!("junk{index}"), 1);
            ask(&mut table, "web", u64::from(index % 100 == 0));
            assert!(table.entries.len() <= 2 + MAX_CANDIDATES);
        }
        assert_eq!(report(&mut table), "idle=1 web=300 rest=30000");
    }
}
