//! Slows down systemd's restarts of a gateway that cannot start. `RestartSteps=` would need systemd 254, and would
//! also delay the restart after a crash.

use std::{env, fs, path::PathBuf, time::Duration};

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use crate::sys::systemd;

/// By the number of earlier failures. The first ends at once, so that `systemctl start` reports it.
const WAIT_SECONDS: [u64; 6] = [0, 1, 2, 4, 8, 15];

/// systemd keeps this folder from one restart to the next, and removes it at a stop.
fn count_file() -> Option<PathBuf> {
    env::var_os("NOTIFY_SOCKET")?;
    Some(
        env::split_paths(&env::var_os("RUNTIME_DIRECTORY")?)
            .next()?
            .join("failed-starts"),
    )
}

pub fn forget_failures() {
    // There is usually none.
    let _ = count_file().map(fs::remove_file);
}

/// Shows the cause in `systemctl status`, and returns when it is time to exit. Without systemd, that is at once.
pub async fn wait_after(error: &anyhow::Error) {
    let cause = format!("cannot start: {error:#}").replace('\n', " ");
    systemd::notify(&[NotifyState::Status(&cause)]);
    let Some(file) = count_file() else { return };
    let earlier = fs::read_to_string(&file)
        .ok()
        .and_then(|count| count.parse().ok())
        .unwrap_or(0);
    let step = usize::min(earlier, WAIT_SECONDS.len() - 1);
    // On a full disk, which cannot count, take the longest wait.
    let step = fs::write(&file, (step + 1).to_string()).map_or(WAIT_SECONDS.len() - 1, |()| step);
    let kinds = [
        SignalKind::terminate(),
        SignalKind::interrupt(),
        SignalKind::user_defined2(),
    ];
    let [Ok(mut stop), Ok(mut interrupt), Ok(mut restart)] = kinds.map(signal) else {
        return;
    };
    tokio::select! {
        () = tokio::time::sleep(Duration::from_secs(WAIT_SECONDS[step])) => return,
        _ = stop.recv() => {}
        _ = interrupt.recv() => {}
        _ = restart.recv() => {}
    }
    forget_failures();
}
