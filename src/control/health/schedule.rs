//! When rounds run, so that however many zones there are, their probes are spread out and their rate is bounded.

use std::{collections::HashMap, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::probe::Probe;
use crate::config::HealthConfig;

/// Rounds start on a grid of this width, at most 25 in a slot. Those of one slot share their reads of an agent's API.
const SLOT: Duration = Duration::from_millis(50);
/// A backend on its way back is probed this many times as often.
const RECOVERY_FACTOR: u32 = 5;

/// A backend, and the probes that a zone sends it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Target {
    backend: SocketAddr,
    probes: Vec<Probe>,
}

/// Shared by all zones of a plan.
pub struct Schedule {
    health: HealthConfig,
    epoch: Instant,
    bookings: Mutex<Bookings>,
}

struct Bookings {
    /// The sum of the backends of all zones.
    backends: usize,
    targets: HashMap<Target, Share>,
    positions_given: u32,
    /// When the next round outside the regular ones may start.
    next_extra: Instant,
}

/// Zones that send a backend the same probes do so at the same moments, and the probes are then sent once.
struct Share {
    zones: usize,
    /// Decides the slot of the interval in which the regular rounds start.
    position: u32,
    /// The slot that is reserved for an extra round.
    extra: Option<Instant>,
}

/// The times of one zone's rounds with one backend.
pub struct Timetable {
    schedule: Arc<Schedule>,
    target: Target,
    position: u32,
}

impl Schedule {
    pub fn new(health: HealthConfig, now: Instant) -> Self {
        let bookings = Bookings {
            backends: 0,
            targets: HashMap::new(),
            positions_given: 0,
            next_extra: now,
        };
        Self {
            health,
            epoch: now,
            bookings: Mutex::new(bookings),
        }
    }

    pub fn add(self: &Arc<Self>, backend: SocketAddr, probes: &[Probe]) -> Timetable {
        let target = Target {
            backend,
            probes: probes.to_vec(),
        };
        let Bookings {
            backends,
            targets,
            positions_given,
            ..
        } = &mut *self.bookings.lock();
        let share = targets.entry(target.clone()).or_insert_with(|| {
            let position = *positions_given;
            *positions_given = position.wrapping_add(1);
            Share {
                zones: 0,
                position,
                extra: None,
            }
        });
        share.zones += 1;
        *backends += 1;
        Timetable {
            schedule: self.clone(),
            target,
            position: share.position,
        }
    }

    pub fn interval(&self) -> Duration {
        self.health
            .stretched_interval(self.bookings.lock().backends)
    }

    /// The first moment after `after` that lies `offset` past the epoch and a whole number of periods.
    pub fn tick(&self, offset: Duration, period: Duration, after: Instant) -> Instant {
        let first = self.epoch + offset;
        let Some(elapsed) = after.checked_duration_since(first) else {
            return first;
        };
        let into_period =
            Duration::from_nanos((elapsed.as_nanos() % period.as_nanos().max(1)) as u64);
        after - into_period + period
    }
}

impl Timetable {
    /// When the regular round follows one that began at `started`.
    pub fn next_regular(&self, started: Instant) -> Instant {
        let interval = self.schedule.interval();
        let slots = (interval.as_millis() / SLOT.as_millis()).max(1) as u32;
        // Two failures in quick succession, after a round out of turn, would be one failure counted twice.
        self.schedule.tick(
            SLOT * (self.position % slots),
            interval,
            started + interval / 2,
        )
    }

    /// The same for a backend that is on its way back. That round must also [wait](Self::wait_for_extra).
    pub fn next_in_recovery(&self, started: Instant) -> Instant {
        started + self.schedule.health.interval / RECOVERY_FACTOR
    }

    /// Waits until the rate allows a round outside the regular ones, such as the first.
    pub async fn wait_for_extra(&self) {
        let (start, now) = (self.reserve_extra(Instant::now()), Instant::now());
        if start > now {
            sleep_until(start).await;
        }
    }

    fn reserve_extra(&self, now: Instant) -> Instant {
        let Bookings {
            targets,
            next_extra,
            ..
        } = &mut *self.schedule.bookings.lock();
        let Some(Share { extra, .. }) = targets.get_mut(&self.target) else {
            return now;
        };
        if let Some(reserved) = *extra
            && now < reserved + SLOT
        {
            return reserved;
        }
        let exact = now.max(*next_extra);
        *next_extra = exact + HealthConfig::ROUND_SPACING;
        *extra.insert(self.schedule.tick(Duration::ZERO, SLOT, exact) - SLOT)
    }
}

impl Drop for Timetable {
    fn drop(&mut self) {
        let Bookings {
            backends, targets, ..
        } = &mut *self.schedule.bookings.lock();
        *backends -= 1;
        if let Some(share) = targets.get_mut(&self.target) {
            share.zones -= 1;
            if share.zones == 0 {
                targets.remove(&self.target);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Three backends in each zone.
    fn timetables(zones: u32, probe: impl Fn(u32) -> String, now: Instant) -> Vec<Timetable> {
        let schedule = Arc::new(Schedule::new(HealthConfig::default(), now));
        let add = |index: u32| {
            let probes = [Probe::Address(probe(index / 3).parse().unwrap())];
            schedule.add(([192, 0, 2, (index % 3) as u8], 8600).into(), &probes)
        };
        (0..zones * 3).map(add).collect()
    }

    /// How many distinct moments there are, and the most rounds at one of them.
    fn spread(times: impl Iterator<Item = Instant>) -> (usize, usize) {
        let mut counts = BTreeMap::new();
        times.for_each(|time| *counts.entry(time).or_insert(0) += 1);
        (counts.len(), counts.into_values().max().unwrap())
    }

    #[test]
    fn a_few_backends_are_probed_at_once_and_then_every_interval() {
        let now = Instant::now();
        for timetable in timetables(1, |_| "a".into(), now) {
            assert_eq!(timetable.reserve_extra(now), now);
            let second = timetable.next_regular(now);
            assert!((1000..=1100).contains(&(second - now).as_millis()));
            assert_eq!(
                timetable.next_regular(second + Duration::from_millis(3)) - second,
                Duration::from_secs(1)
            );
        }
    }

    #[test]
    fn a_thousand_zones_are_spread_over_a_longer_interval_until_they_go() {
        let now = Instant::now();
        let mut all = timetables(1000, |zone| format!("z{zone}"), now);
        assert_eq!(all[0].schedule.interval(), Duration::from_secs(6));
        assert_eq!(
            spread(all.iter().map(|timetable| timetable.reserve_extra(now))),
            (120, 25)
        );
        assert_eq!(
            spread(all.iter().map(|timetable| timetable.next_regular(now))),
            (120, 25)
        );
        all.truncate(500);
        assert_eq!(all[0].schedule.interval(), Duration::from_secs(1));
    }

    #[test]
    fn zones_with_the_same_probes_keep_the_same_times() {
        let now = Instant::now();
        let all = timetables(1000, |_| "a".into(), now);
        assert_eq!(
            spread(all.iter().map(|timetable| timetable.reserve_extra(now))),
            (1, 3000)
        );
        assert_eq!(
            spread(all.iter().map(|timetable| timetable.next_regular(now))),
            (3, 1000)
        );
    }
}
