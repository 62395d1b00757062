//! The order of a stop.
//!
//! SIGTERM begins with a *drain*: the gateway goes on answering but is unready, so that the load balancer moves its
//! traffic. SIGINT stops it with no drain, and so does SIGUSR2, which leaves the sockets to the next process.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::{self, Instant};
use tracing::{info, warn};

use super::Daemon;
use crate::sys::systemd;

/// Longer than any zone's deadline.
const FINISH_LIMIT: Duration = Duration::from_secs(32);
/// How long a stop waits for the query log's last entries.
const LOG_WAIT_AT_STOP: Duration = Duration::from_secs(10);
/// Shorter, because queries wait in the sockets meanwhile, and Cloud DNS gives up after 4 s.
const LOG_WAIT_AT_RESTART: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    Stop,
    /// Another process takes over the sockets and the table.
    Restart,
}

impl Daemon {
    pub(super) async fn begin_drain(&mut self) {
        if self.drain_ends.is_some() {
            return;
        }
        let drain = self.config.borrow().server.drain;
        info!(
            "draining: unready, but answering for {}",
            humantime::format_duration(drain)
        );
        let allowance = (drain + FINISH_LIMIT)
            .as_micros()
            .try_into()
            .unwrap_or(u32::MAX);
        systemd::notify(&[
            NotifyState::Stopping,
            NotifyState::ExtendTimeoutUsec(allowance),
        ]);
        self.drain_ends = Some(Instant::now() + drain);
        self.publish().await;
    }

    pub(super) async fn finish(mut self, exit: Exit) {
        drop(self.reloads);
        // First, so that whatever the table was overriding takes the traffic while this process can still answer.
        self.table.stop(exit == Exit::Stop).await;
        let longest_deadline = self
            .config
            .borrow()
            .zones
            .iter()
            .map(|zone| zone.deadline)
            .max()
            .unwrap_or_default();
        let finish_workers = async {
            if let Some(encrypted) = self.encrypted {
                encrypted.finish(longest_deadline).await;
            }
            self.listening.stop_accepting();
            if time::timeout(FINISH_LIMIT, self.gateway.workers.finish())
                .await
                .is_err()
            {
                warn!("a worker did not finish its queries");
            }
        };
        self.gateway.saved_answers.save_around(finish_workers).await;
        self.tasks.shutdown().await;
        let (log_wait, last_line) = match exit {
            Exit::Stop => (LOG_WAIT_AT_STOP, "stopped"),
            Exit::Restart => (LOG_WAIT_AT_RESTART, "stopped for a restart"),
        };
        self.query_log.stop(log_wait).await;
        info!("{last_line}");
    }
}
