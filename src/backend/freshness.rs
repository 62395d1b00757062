//! Whether an agent's copy of the catalog is current.
//!
//! A restarted server reports a leader and recent contact while it replays its log, and meanwhile gives NXDOMAIN and
//! old addresses. So an agent's own word counts only while nothing puts it in doubt. An agent in doubt is compared with
//! its leader: when it is new, after any failure, and when it stays behind the zone's other backends.

use std::time::{Duration, Instant};

use super::{ApiObservation, Cause, Comparison, Diagnosis, Health, Reading};
use crate::consul::ApiError;

/// What the last reading showed.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Currency {
    Current,
    OutOfTouch(Diagnosis),
    /// The agent has not applied this many of its leader's entries, and may have restarted.
    Replaying(u64),
    /// The agent lacks this many entries but has run all along, so what it does hold is merely old.
    Lagging(u64),
    /// The agent hears from a leader, but that leader did not say how far the log goes.
    Unconfirmed,
}

/// Whether an agent that was seen to restart has applied its leader's log since.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CatchUp {
    /// The agent has caught up, or no restart was seen.
    Done,
    Behind,
    Unknown,
}

/// Why an agent must be compared with its leader before it counts as current.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Doubt {
    None,
    MayLag,
    #[default]
    MayHaveRestarted,
}

#[derive(Debug, Clone, Default)]
pub(super) struct CatalogRecord {
    pub index: Option<u64>,
    /// How long before the last reading the agent had heard from a leader.
    pub staleness: Option<Duration>,
    /// When the agent last heard from a leader.
    pub leader_contact: Option<Instant>,
    /// When the agent last had all that its leader had. A lagging agent hears its leader, yet lacks entries.
    pub complete_until: Option<Instant>,
    pub datacenter: Option<String>,
    /// `None` while the API fails. The earlier finding stands while the API withholds its answers, and a finding
    /// of old data also while it times out.
    currency: Option<Currency>,
    doubt: Doubt,
    /// Since the agent was last current, its DNS port has been closed or its log has been seen to replay. A failure of
    /// the API shows no restart, since a proxy or a firewall can cause one.
    has_restarted: bool,
    /// How many entries the agent lacked when it was last seen replaying, unless it has caught up since.
    unreplayed: Option<u64>,
    owed: Option<OwedIndex>,
}

/// An index that another backend reached first.
#[derive(Debug, Clone, Copy)]
struct OwedIndex {
    index: u64,
    since: Instant,
}

impl CatalogRecord {
    pub fn is_in_doubt(&self) -> bool {
        self.doubt != Doubt::None
    }

    pub fn is_replaying(&self) -> bool {
        matches!(self.currency, Some(Currency::Replaying(_)))
    }

    /// Whether the API has said that the agent lags or has lost its leader.
    pub fn is_behind(&self) -> bool {
        matches!(
            self.currency,
            Some(Currency::Lagging(_) | Currency::OutOfTouch(_))
        )
    }

    pub fn api_answers(&self) -> bool {
        self.currency.is_some()
    }

    /// The API is not used. That does not move the agent to another datacenter.
    pub fn forget_readings(&mut self) {
        *self = Self {
            datacenter: self.datacenter.take(),
            ..Self::default()
        };
    }

    pub fn suspect_restart(&mut self) {
        self.doubt = Doubt::MayHaveRestarted;
    }

    pub fn note_restart(&mut self) {
        self.suspect_restart();
        self.has_restarted |= self.index.is_some();
    }

    /// The index that the agent should have reached. A peer may belong to another cluster, so to be behind one raises
    /// a doubt and proves nothing.
    pub fn least_index(&self, max_lag: Duration, now: Instant) -> Option<u64> {
        match self.owed {
            Some(owed) if now > owed.since + max_lag => self.index.max(Some(owed.index)),
            _ => self.index,
        }
    }

    /// Whether the agent may deny names for want of entries that its leader has.
    pub fn lacks_entries(&self) -> bool {
        match self.currency {
            Some(Currency::Replaying(_) | Currency::Lagging(_) | Currency::Unconfirmed) => true,
            Some(Currency::OutOfTouch(_)) => self.has_restarted,
            Some(Currency::Current) | None => false,
        }
    }

    /// `peer_index` is the highest index among the zone's other backends.
    pub fn observe(&mut self, api: &ApiObservation, peer_index: Option<u64>) -> CatchUp {
        match &api.reading {
            Ok(reading) => self.take_reading(reading, peer_index),
            Err(error) => self.take_error(error),
        }
        match (&api.reading, &self.currency) {
            _ if !self.has_restarted => CatchUp::Done,
            (Err(_), _) | (_, Some(Currency::Unconfirmed)) => CatchUp::Unknown,
            _ => CatchUp::Behind,
        }
    }

    fn take_error(&mut self, error: &ApiError) {
        self.staleness = None;
        // The overload that makes an agent lag can make its API time out too.
        let is_stale = self.is_behind() || self.currency == Some(Currency::Unconfirmed);
        if error.is_withheld() || is_stale && matches!(error, ApiError::Timeout) {
            return;
        }
        self.currency = None;
        self.doubt = match error {
            ApiError::Timeout => self.doubt.max(Doubt::MayLag),
            _ => Doubt::MayHaveRestarted,
        };
    }

    fn take_reading(&mut self, reading: &Reading, peer_index: Option<u64>) {
        let was_current = !self.is_in_doubt();
        if let Some(before) = self.index
            && reading.index < before
        {
            // By itself a fall proves no replay: a client agent may have moved to another server.
            if self.doubt == Doubt::MayHaveRestarted {
                self.unreplayed = Some(before - reading.index);
            }
            self.note_restart();
        }
        self.index = Some(reading.index);
        self.staleness = reading.last_contact;
        self.leader_contact = reading
            .last_contact
            .and_then(|age| reading.at.checked_sub(age));
        if reading.datacenter.is_some() {
            self.datacenter.clone_from(&reading.datacenter);
        }
        let is_still_owed = self.owed.is_some_and(|owed| Some(owed.index) > self.index);
        if !is_still_owed || !matches!(reading.comparison, Comparison::NotNeeded) {
            self.owed = peer_index.map(|index| OwedIndex {
                index,
                since: reading.at,
            });
        }

        let currency = self.currency_of(&reading.comparison, peer_index);
        self.doubt = self.doubt.max(Doubt::MayLag);
        match currency {
            Currency::Current => {
                self.doubt = Doubt::None;
                self.has_restarted = false;
                self.unreplayed = None;
            }
            Currency::Replaying(entries) => {
                self.has_restarted = true;
                self.unreplayed = Some(entries);
            }
            Currency::Lagging(_) | Currency::OutOfTouch(_) | Currency::Unconfirmed => {}
        }
        // Messages that queued up while an agent was frozen renew its last contact, and bring it only part of the log.
        let has_just_lost_touch =
            was_current && !self.has_restarted && matches!(currency, Currency::OutOfTouch(_));
        if currency == Currency::Current || has_just_lost_touch {
            self.complete_until = self.leader_contact;
        }
        self.currency = Some(currency);
    }

    fn currency_of(&self, comparison: &Comparison, peer_index: Option<u64>) -> Currency {
        let may_have_restarted = self.doubt == Doubt::MayHaveRestarted;
        match comparison {
            Comparison::NotNeeded | Comparison::Lacks(0) => Currency::Current,
            &Comparison::Lacks(entries) if may_have_restarted => Currency::Replaying(entries),
            &Comparison::Lacks(entries) => Currency::Lagging(entries),
            Comparison::NoWordFromLeader => match (self.index, peer_index, self.unreplayed) {
                (Some(own), Some(peer), _) if may_have_restarted && own < peer => {
                    Currency::Replaying(peer - own)
                }
                (_, _, Some(entries)) => Currency::Replaying(entries),
                (_, _, None) => Currency::Unconfirmed,
            },
            Comparison::OutOfTouch(why) => match self.unreplayed {
                Some(entries) => Currency::Replaying(entries),
                None => Currency::OutOfTouch(why.clone()),
            },
        }
    }

    /// Whether Consul itself has said what [`CatalogRecord::diagnose`] says, so that no second round need agree.
    pub fn is_certain(&self, is_requested: bool) -> bool {
        match self.currency {
            Some(Currency::Unconfirmed) => false,
            // A requested round compares an agent with its leader on no suspicion, and a busy agent may be a
            // moment late.
            Some(Currency::Lagging(_)) => !is_requested,
            _ => true,
        }
    }

    /// The diagnosis of an agent that passes its probes, or is replaying.
    pub fn diagnose(&self, ApiObservation { url, reading }: &ApiObservation) -> Diagnosis {
        let lagging = |reason: String| {
            Diagnosis::new(Health::Stale, Cause::Lagging, reason)
                .remedy("check its disk, its CPU, and the network to its leader")
        };
        let mut diagnosis = match (&self.currency, reading) {
            (Some(Currency::Replaying(entries)), _) => {
                let reason = format!(
                    "it is still replaying its log after a restart, and is {entries} entries behind"
                );
                Diagnosis::new(Health::Wrong, Cause::Replaying, reason)
                    .remedy("wait; it is used once it has caught up")
            }
            (Some(Currency::OutOfTouch(why)), _) => why.clone(),
            (Some(Currency::Lagging(entries)), _) => {
                lagging(format!("it lags {entries} log entries behind its leader"))
            }
            (Some(Currency::Unconfirmed), _) => {
                lagging("its leader has not confirmed that it is up to date".into())
            }
            // The agent's DNS answers from its cache.
            (_, Err(ApiError::Status { code: 500, text }))
                if text.contains("No known Consul servers") =>
            {
                return Diagnosis::no_servers(Health::Stale, text);
            }
            (Some(Currency::Current), Err(ApiError::NotSent(_))) | (_, Ok(_)) => {
                let reason = "it answers the probe and is in step with its leader";
                return Diagnosis::new(Health::Good, Cause::Healthy, reason);
            }
            (_, Err(error)) => {
                let reason = format!(
                    "it answers the probe; its freshness is unknown, as its HTTP API at {url} {error}"
                );
                return Diagnosis::new(Health::Good, Cause::ApiUnavailable, reason)
                    .remedy(error.remedy());
            }
        };
        if let Err(error) = reading {
            diagnosis.reason += &format!("; that was last known before its HTTP API {error}");
            diagnosis.remedy = Some(error.remedy().into());
        }
        diagnosis
    }
}
