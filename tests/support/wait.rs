//! Waiting on conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything that should happen may take. Only a failing test waits this long.
pub const TIME_LIMIT: Duration = Duration::from_secs(30);

#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_until_within(what, TIME_LIMIT, condition);
}

#[track_caller]
pub fn wait_until_within(what: &str, limit: Duration, mut condition: impl FnMut() -> bool) {
    wait_for_within(what, limit, || condition().then_some(()));
}

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    wait_for_within(what, TIME_LIMIT, attempt)
}

#[track_caller]
pub fn wait_for_within<T>(
    what: &str,
    limit: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        let last_try = start.elapsed() >= limit;
        if let Some(value) = attempt() {
            return value;
        }
        assert!(!last_try, "waited {limit:?} in vain for: {what}");
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
