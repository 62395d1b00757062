//! `[metrics] services`: queries and failures for each busy service and each known datacenter.

mod busiest;

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use self::busiest::Busiest;
pub use self::busiest::Counts;
use crate::{
    config::Config,
    engine::{EventDetail, QueryEvent},
    policy::{ZoneKind, consul_name::ConsulName},
    text::name_text,
    wire::{self, rcode},
    worker::{Handle, Subscription},
};

/// The label for everything without a series of its own. No name prints with brackets, so none can collide with it.
const OTHER: &str = "(other)";
/// Stands for the datacenter of a name that has none.
const LOCAL: &str = "(local)";
/// Consul's WAN pool is seldom a tenth of this.
const DATACENTERS: usize = 100;
/// Short, because the queries of one interval are counted in one go on the control thread.
const INTERVAL: Duration = Duration::from_millis(25);
/// For the busiest worker: 1.6 s at 10,000 queries a second. The rest count under [`OTHER`].
const QUEUE: usize = 16_384;
/// How soon the past counts half in choosing the busiest. Long, so that series seldom come and go.
const HALF_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone, Default)]
pub struct ServiceCounter(Arc<Mutex<Option<Counting>>>);

/// Label values with their counts since the series began.
#[derive(Debug, Default)]
pub struct ServiceSeries {
    pub services: Vec<(String, Counts)>,
    pub datacenters: Vec<(String, Counts)>,
}

struct Counting {
    events: Subscription,
    tables: Tables,
}

struct Tables {
    /// The names and aliases of every zone, in wire form, and whether each is Consul's.
    suffixes: HashMap<Box<[u8]>, bool>,
    services: Busiest,
    datacenters: Busiest,
    local: Counts,
    lower_case_name: Vec<u8>,
}

impl ServiceCounter {
    /// Collects the ended queries for as long as the configuration asks for it.
    pub async fn run(self, mut config: watch::Receiver<Arc<Config>>) {
        let mut halve_at = Instant::now() + HALF_LIFE;
        loop {
            while config.borrow_and_update().metrics.services > 0 {
                sleep(INTERVAL).await;
                let Some(counting) = &mut *self.0.lock() else {
                    continue;
                };
                counting.collect();
                if Instant::now() >= halve_at {
                    halve_at = Instant::now() + HALF_LIFE;
                    counting.tables.services.halve();
                    counting.tables.datacenters.halve();
                }
            }
            if config.changed().await.is_err() {
                return;
            }
        }
    }

    /// While `metrics.services` is 0, the workers record nothing for this.
    pub async fn configure(&self, config: &Config, workers: &Handle) {
        if config.metrics.services == 0 {
            *self.0.lock() = None;
        } else if self.0.lock().is_none() {
            let events = workers
                .subscribe(workers.queue_share(QUEUE), EventDetail::Summary)
                .await;
            *self.0.lock() = Some(Counting {
                events,
                tables: Tables::new(),
            });
        }
        if let Some(counting) = &mut *self.0.lock() {
            counting.tables.configure(config);
        }
    }

    /// Covers every query that has ended. `listed` are the datacenters that Consul's API names.
    pub fn series<'a>(&self, listed: impl Iterator<Item = &'a str>) -> ServiceSeries {
        let Some(counting) = &mut *self.0.lock() else {
            return ServiceSeries::default();
        };
        listed.for_each(|name| {
            counting
                .tables
                .datacenters
                .admit(name.to_ascii_lowercase().as_bytes())
        });
        counting.collect();
        counting.tables.series()
    }
}

impl Counting {
    fn collect(&mut self) {
        let queries = self.events.drain(|event| self.tables.count(event));
        for table in [&mut self.tables.services, &mut self.tables.datacenters] {
            table.count(
                None,
                Counts {
                    queries,
                    failures: 0,
                },
            );
        }
    }
}

impl Tables {
    fn new() -> Self {
        Self {
            suffixes: HashMap::new(),
            services: Busiest::new(0),
            datacenters: Busiest::new(DATACENTERS),
            local: Counts::default(),
            lower_case_name: Vec::new(),
        }
    }

    fn configure(&mut self, config: &Config) {
        self.services.set_limit(config.metrics.services);
        self.suffixes.clear();
        for zone in &config.zones {
            let names = zone.aliases.iter().chain([&zone.name]);
            self.suffixes
                .extend(names.map(|name| (name.wire().into(), zone.kind == ZoneKind::Consul)));
        }
    }

    fn count(
        &mut self,
        QueryEvent {
            query, name, zone, ..
        }: QueryEvent<'_>,
    ) {
        self.lower_case_name.clear();
        // A label's length is below 'A', so this leaves the lengths alone.
        self.lower_case_name
            .extend(name.iter().map(u8::to_ascii_lowercase));
        let name = self.lower_case_name.as_slice();
        let longest = wire::suffixes(name).find_map(|suffix| self.suffixes.get_key_value(suffix));
        let Some((suffix, true)) = longest.filter(|_| !zone.is_empty()) else {
            return;
        };
        let parsed = ConsulName::parse(name, suffix);
        let (service, datacenter) = (
            parsed.and_then(|it| it.service()),
            parsed.and_then(|it| it.datacenter()),
        );

        // Only records show that a name is real, so no client can make one up.
        if query.rcode == rcode::NOERROR && query.answers > 0 {
            service
                .into_iter()
                .for_each(|service| self.services.admit(service));
            datacenter
                .into_iter()
                .for_each(|datacenter| self.datacenters.admit(datacenter));
        }
        let counts = Counts {
            queries: 1,
            failures: (query.rcode != rcode::NOERROR).into(),
        };
        self.services.count(service, counts);
        match datacenter {
            Some(_) => self.datacenters.count(datacenter, counts),
            None => self.local += counts,
        }
    }

    fn series(&mut self) -> ServiceSeries {
        let labelled = |table: &mut Busiest| -> Vec<_> {
            let label = |name: Option<&[u8]>| {
                name.map_or(OTHER.into(), |name| name_text([name].into_iter()))
            };
            table
                .report()
                .map(|(name, counts)| (label(name), counts))
                .collect()
        };
        let mut datacenters = labelled(&mut self.datacenters);
        datacenters.push((LOCAL.into(), self.local));
        ServiceSeries {
            services: labelled(&mut self.services),
            datacenters,
        }
    }
}
