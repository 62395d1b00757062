//! How long ago another process saved a file, on a host whose clock may have been set since.

use std::{
    fs,
    time::{Duration, SystemTime},
};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// A moment on both of the host's clocks.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Timestamp {
    unix_ms: u64,
    boot_id: Option<String>,
    /// Nobody can set this clock, and it runs on while the host is suspended.
    uptime_ms: u64,
}

impl Timestamp {
    pub fn now() -> Self {
        let unix = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .ok()
            .map(|id| id.trim().into());
        Self {
            unix_ms: unix.as_millis() as u64,
            boot_id,
            uptime_ms: uptime.as_millis() as u64,
        }
    }

    pub fn since(&self, earlier: &Self) -> Duration {
        let by_date = self.unix_ms.saturating_sub(earlier.unix_ms);
        let by_uptime = self.uptime_ms.checked_sub(earlier.uptime_ms);
        let millis = match (&self.boot_id, &earlier.boot_id, by_uptime) {
            (Some(now), Some(then), Some(by_uptime)) if now == then => by_uptime,
            // Whatever the date says, all of this boot has passed.
            (Some(_), Some(_), _) => by_date.max(self.uptime_ms),
            _ => by_date.max(by_uptime.unwrap_or(self.uptime_ms)),
        };
        Duration::from_millis(millis)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_passes_whichever_way_the_clock_was_set() {
        let at = |unix: u64, boot: Option<&str>, uptime: u64| Timestamp {
            unix_ms: unix * 1000,
            boot_id: boot.map(Into::into),
            uptime_ms: uptime * 1000,
        };
        let saved = at(10_000, Some("first"), 500);
        for (now, seconds, case) in [
            (at(10_060, Some("first"), 560), 60, "a restart"),
            (at(2_000, Some("first"), 560), 60, "set back"),
            (at(90_000, Some("first"), 560), 60, "set forward"),
            (at(10_300, Some("second"), 40), 300, "a reboot"),
            (at(2_000, Some("second"), 40), 40, "set back, and a reboot"),
            (at(2_000, None, 560), 60, "set back, with no boot id"),
        ] {
            assert_eq!(now.since(&saved), Duration::from_secs(seconds), "{case}");
        }
    }
}
