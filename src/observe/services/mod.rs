//! `[metrics] services`: queries and failures for each busy service and each known datacenter.

mod busiest;
mod reader;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use self::busiest::Busiest;
pub use self::{busiest::ServiceCounts, reader::ServiceReader};
use crate::{
    config::Config,
    engine::{EventDetail, QueryEvent},
    policy::Policy,
    text::name_text,
    wire::rcode,
    worker::{Handle, Subscription},
};

/// The label for everything without a series of its own. No name prints with brackets, so none can collide with it.
const OTHER: &str = "(other)";
/// The datacenter label of a name that names no datacenter.
const LOCAL: &str = "(local)";
/// The most datacenters with a series. Consul's WAN pool is seldom a tenth of this.
const DATACENTERS: usize = 100;
/// The time between collections is short, because each is counted in one go on the control thread.
const INTERVAL: Duration = Duration::from_millis(25);
/// The queries that may wait at the busiest worker: 1.6 s at 10,000 a second. Any more count under [`OTHER`].
const QUEUE: usize = 16_384;
/// How soon the past counts half in choosing the busiest. Long, so that series seldom come and go.
const HALF_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct ServiceCounter {
    counting: Arc<Mutex<Option<Counting>>>,
    policies: watch::Receiver<Arc<Policy>>,
}

/// Label values with their counts since the series began.
#[derive(Debug, Default)]
pub struct ServiceSeries {
    pub services: Vec<(String, ServiceCounts)>,
    pub datacenters: Vec<(String, ServiceCounts)>,
}

struct Counting {
    events: Subscription,
    tables: Tables,
}

struct Tables {
    reader: ServiceReader,
    services: Busiest,
    datacenters: Busiest,
    local: ServiceCounts,
}

impl ServiceCounter {
    pub fn new(policies: watch::Receiver<Arc<Policy>>) -> Self {
        Self {
            counting: Arc::default(),
            policies,
        }
    }

    /// Collects the ended queries for as long as the configuration asks for it.
    pub async fn run(self, mut config: watch::Receiver<Arc<Config>>) {
        let mut halve_at = Instant::now() + HALF_LIFE;
        loop {
            while config.borrow_and_update().metrics.services > 0 {
                sleep(INTERVAL).await;
                let Some(counting) = &mut *self.counting.lock() else {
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
            *self.counting.lock() = None;
        } else if self.counting.lock().is_none() {
            let events = workers
                .subscribe(workers.queue_share(QUEUE), EventDetail::Summary)
                .await;
            *self.counting.lock() = Some(Counting {
                events,
                tables: Tables::new(ServiceReader::new(self.policies.clone())),
            });
        }
        if let Some(counting) = &mut *self.counting.lock() {
            counting.tables.services.set_limit(config.metrics.services);
        }
    }

    /// Covers every query that has ended. `listed` are the datacenters that Consul's API names.
    pub fn series<'a>(&self, listed: impl Iterator<Item = &'a str>) -> ServiceSeries {
        let Some(counting) = &mut *self.counting.lock() else {
            return ServiceSeries::default();
        };
        for name in listed {
            let name = name.to_ascii_lowercase();
            counting.tables.datacenters.admit(name.as_bytes());
        }
        counting.collect();
        counting.tables.series()
    }
}

impl Counting {
    fn collect(&mut self) {
        let lost = self.events.drain(|event| self.tables.count(event));
        // Queries that found the queue full are known only by their number.
        let counts = ServiceCounts {
            queries: lost,
            failures: 0,
        };
        self.tables.services.count(None, counts);
        self.tables.datacenters.count(None, counts);
    }
}

impl Tables {
    fn new(reader: ServiceReader) -> Self {
        Self {
            reader,
            services: Busiest::new(0),
            datacenters: Busiest::new(DATACENTERS),
            local: ServiceCounts::default(),
        }
    }

    fn count(&mut self, event: QueryEvent<'_>) {
        // A client that was refused reached no zone.
        if event.zone.is_empty() {
            return;
        }
        let Some(named) = self.reader.read(event.name) else {
            return;
        };
        let (service, datacenter) = (named.service.as_deref(), named.datacenter.as_deref());
        let query = event.query;

        // Only records show that a name is real, so no client can make one up.
        if query.rcode == rcode::NOERROR && query.answers > 0 {
            if let Some(service) = service {
                self.services.admit(service);
            }
            if let Some(datacenter) = datacenter {
                self.datacenters.admit(datacenter);
            }
        }
        let counts = ServiceCounts {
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
        let mut datacenters = labelled(&mut self.datacenters);
        datacenters.push((LOCAL.into(), self.local));
        ServiceSeries {
            services: labelled(&mut self.services),
            datacenters,
        }
    }
}

fn labelled(table: &mut Busiest) -> Vec<(String, ServiceCounts)> {
    let mut series = Vec::new();
    for (name, counts) in table.report() {
        let label = match name {
            Some(name) => name_text([name].into_iter()),
            None => OTHER.into(),
        };
        series.push((label, counts));
    }
    series
}
