//! Slows down systemd's restarts of a gateway that cannot start. `RestartSteps=` would need systemd 254, and would
//! also delay the restart after a crash.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::sys::systemd;

/// The wait before exiting, by the number of earlier failures. The first failure exits at once, so that
/// `systemctl start` reports it.
const WAIT_SECONDS: [u64; 6] = [0, 1, 2, 4, 8, 15];

/// The file that counts failed starts, under systemd only. systemd keeps its folder from one restart to the next, and
/// removes the folder at a stop.
fn count_file() -> Option<PathBuf> {
    env::var_os("NOTIFY_SOCKET")?;
    let folders = env::var_os("RUNTIME_DIRECTORY")?;
    let folder = env::split_paths(&folders).next()?;
    Some(folder.join("failed-starts"))
}

pub fn forget_failures() {
    if let Some(file) = count_file() {
        // Usually no start has failed, and the file does not exist.
        let _ = fs::remove_file(file);
    }
}

/// Counts one more failed start, and returns how long to wait after it.
fn count_failure(file: &Path) -> Duration {
    let last_step = WAIT_SECONDS.len() - 1;
    let count = fs::read_to_string(file).unwrap_or_default();
    let earlier_failures: usize = count.parse().unwrap_or(0);
    let mut step = earlier_failures.min(last_step);
    // A full disk cannot keep the count, so take the longest wait.
    if fs::write(file, (step + 1).to_string()).is_err() {
        step = last_step;
    }
    Duration::from_secs(WAIT_SECONDS[step])
}

/// Shows the cause in `systemctl status`, and returns when it is time to exit. Without systemd, returns at once.
pub async fn wait_after(error: &anyhow::Error) {
    let cause = format!("cannot start: {error:#}").replace('\n', " ");
    systemd::notify(&[NotifyState::Status(&cause)]);
    let Some(file) = count_file() else { return };
    let wait = count_failure(&file);
    let kinds = [
        SignalKind::terminate(),
        SignalKind::interrupt(),
        SignalKind::user_defined2(),
    ];
    let [Ok(mut stop), Ok(mut interrupt), Ok(mut restart)] = kinds.map(signal) else {
        return;
    };
    tokio::select! {
        () = tokio::time::sleep(wait) => return,
        _ = stop.recv() => {}
        _ = interrupt.recv() => {}
        _ = restart.recv() => {}
    }
    forget_failures();
}
