//! Whether an agent's copy of the catalog is current, by its HTTP API.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::consul::{ApiError, Client, Position};

/// A follower learns that an entry is committed up to 100 ms after its leader does.
const COMMIT_DELAY: Duration = Duration::from_millis(150);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Current,
    /// It knows no leader, or has not heard from one within `max_lag`.
    OutOfTouch,
    /// It has not applied this many of its leader's entries, and may have restarted.
    Replaying(u64),
    /// The same, but it has run all along, so that what it does hold is merely old.
    Lagging(u64),
    /// It hears from a leader, but that leader did not say how far the log goes.
    Unconfirmed,
}

/// Whether an agent that was seen to restart has applied its leader's log since.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CatchUp {
    /// Also if no restart was seen.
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

/// What is remembered about an agent between rounds.
#[derive(Debug, Clone, Default)]
pub struct CatalogHistory {
    /// Its catalog's index in the last round.
    pub index: Option<u64>,
    /// How long before the last round it had heard from a leader.
    pub staleness: Option<Duration>,
    /// When that was.
    pub leader_contact: Option<Instant>,
    /// When it last had all that its leader had. A lagging agent hears its leader without that.
    pub complete_until: Option<Instant>,
    last_finding: Option<Freshness>,
    doubt: Doubt,
    /// It has shown signs of a restart since it was last current. A new backend is in doubt without any.
    restart_seen: bool,
    /// It has been seen to lag since it was last current.
    lagged: bool,
    /// How many entries it lacked when it was last seen replaying, unless it has caught up since.
    unreplayed: Option<u64>,
    /// An index that another backend had before this one, and since when.
    owed: Option<(u64, Instant)>,
    /// Where its leader was, and when.
    target: Option<(Position, Instant)>,
}

impl CatalogHistory {
    pub fn is_current(&self) -> bool {
        self.doubt == Doubt::None
    }

    /// What the last check found. While the API withholds its answers, the finding before that stands.
    pub fn last_finding(&self) -> Option<Freshness> {
        self.last_finding
    }

    pub fn suspect_lag(&mut self) {
        self.doubt = self.doubt.max(Doubt::MayLag);
    }

    pub fn suspect_restart(&mut self) {
        self.doubt = Doubt::MayHaveRestarted;
        self.restart_seen |= self.index.is_some();
        self.target = None;
    }

    /// `checked` is what this round's check found, if the API answered.
    pub fn catch_up(&self, checked: Option<Freshness>) -> CatchUp {
        match checked {
            _ if !self.restart_seen => CatchUp::Done,
            Some(Freshness::Replaying(_) | Freshness::Lagging(_) | Freshness::OutOfTouch) => {
                CatchUp::Behind
            }
            Some(Freshness::Current | Freshness::Unconfirmed) | None => CatchUp::Unknown,
        }
    }

    /// Whether it may deny names for want of entries that its leader has sent it.
    pub fn lacks_entries(&self) -> bool {
        match self.last_finding {
            Some(Freshness::Replaying(_) | Freshness::Lagging(_)) => true,
            Some(Freshness::OutOfTouch | Freshness::Unconfirmed) => self.restart_seen,
            Some(Freshness::Current) | None => false,
        }
    }

    /// Usually one cheap read. `peer_index` is the highest index among the zone's other backends.
    pub async fn check(
        &mut self,
        agent: &Client,
        peer_index: Option<u64>,
        max_lag: Duration,
        timeout: Duration,
    ) -> Result<Freshness, ApiError> {
        let checked = self.read(agent, peer_index, max_lag, timeout).await;
        match &checked {
            Ok(Freshness::Current) => (self.restart_seen, self.lagged) = (false, false),
            Ok(Freshness::Replaying(_)) => self.restart_seen = true,
            Ok(Freshness::Lagging(_)) => self.lagged = true,
            Err(error) if error.is_withheld() => return checked,
            _ => {}
        }
        self.last_finding = checked.as_ref().ok().copied();
        if matches!(checked, Ok(Freshness::Current | Freshness::OutOfTouch))
            && !self.lagged
            && !self.restart_seen
        {
            self.complete_until = self.leader_contact;
        }
        checked
    }

    async fn read(
        &mut self,
        agent: &Client,
        peer_index: Option<u64>,
        max_lag: Duration,
        timeout: Duration,
    ) -> Result<Freshness, ApiError> {
        let reply = agent
            .freshness(timeout)
            .await
            .inspect_err(|error| self.note_failure(error))?;
        if let (Some(now), Some(before)) = (reply.index, self.index)
            && now < before
        {
            // By itself a fall proves no restart: a client agent may have moved to another server.
            if self.doubt == Doubt::MayHaveRestarted {
                self.unreplayed = Some(before - now);
            }
            self.suspect_restart();
        }
        self.index = reply.index;
        self.staleness = reply.last_contact;
        self.leader_contact = reply
            .last_contact
            .and_then(|age| Instant::now().checked_sub(age));
        if !reply.is_in_touch(max_lag) {
            self.suspect_lag();
            return Ok(self
                .unreplayed
                .map_or(Freshness::OutOfTouch, Freshness::Replaying));
        }
        self.compare_with_peers(peer_index, max_lag);
        if self.is_current() {
            return Ok(Freshness::Current);
        }
        let restarted = self.doubt == Doubt::MayHaveRestarted;
        match self.distance_to_leader(agent, max_lag, timeout).await {
            Ok(0) => {
                (self.doubt, self.target, self.unreplayed) = (Doubt::None, None, None);
                Ok(Freshness::Current)
            }
            Ok(entries) if restarted => Ok(Freshness::Replaying(*self.unreplayed.insert(entries))),
            Ok(entries) => Ok(Freshness::Lagging(entries)),
            Err(ApiError::Timeout | ApiError::Status { code: 500.., .. }) => {
                Ok(match (self.index, peer_index) {
                    (Some(own), Some(peer)) if restarted && own < peer => {
                        Freshness::Replaying(peer - own)
                    }
                    _ => self
                        .unreplayed
                        .map_or(Freshness::Unconfirmed, Freshness::Replaying),
                })
            }
            Err(error) => Err(error),
        }
    }

    fn note_failure(&mut self, error: &ApiError) {
        self.staleness = None;
        match error {
            _ if error.is_withheld() => {}
            ApiError::Timeout => self.suspect_lag(),
            _ => self.suspect_restart(),
        }
    }

    /// A peer may belong to another cluster, so being behind it raises a doubt and proves nothing.
    fn compare_with_peers(&mut self, peer_index: Option<u64>, max_lag: Duration) {
        self.owed = match self.owed.filter(|&(index, _)| Some(index) > self.index) {
            Some((_, since)) if since.elapsed() > max_lag => {
                self.suspect_lag();
                None
            }
            None => peer_index.map(|index| (index, Instant::now())),
            waiting => waiting,
        };
    }

    async fn distance_to_leader(
        &mut self,
        agent: &Client,
        max_lag: Duration,
        timeout: Duration,
    ) -> Result<u64, ApiError> {
        // The target stands still for a while, or a follower of a busy leader would never reach it.
        let target = match self.target {
            Some((target, at)) if at.elapsed() < max_lag => target,
            _ => {
                self.target
                    .insert((agent.leader_position(timeout).await?, Instant::now()))
                    .0
            }
        };
        // The order matters: until a server has heard from its leader, it forwards even stale reads.
        if agent.own_position(timeout).await?.distance_to(target) == 0 {
            return Ok(0);
        }
        sleep(COMMIT_DELAY).await;
        Ok(agent.own_position(timeout).await?.distance_to(target))
    }
}
