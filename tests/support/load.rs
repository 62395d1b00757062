//! Queries at a steady rate, whatever becomes of the earlier ones.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use hickory_proto::op::ResponseCode;
use hickory_proto::rr::RecordType;

use super::client::{Client, Reply};
use super::script::address_of;
use super::wait::wait_until;

/// What became of one query.
#[derive(Clone, Debug)]
pub struct Outcome {
    index: usize,
    pub name: String,
    pub sent: Instant,
    pub latency: Duration,
    pub reply: Result<Reply, String>,
}

impl Outcome {
    pub fn rcode(&self) -> Option<ResponseCode> {
        self.reply.as_ref().ok().map(Reply::rcode)
    }

    /// True for NOERROR with at least one address.
    pub fn resolved(&self) -> bool {
        let has_address = |reply: &Reply| !reply.addresses().is_empty();
        self.rcode() == Some(ResponseCode::NoError) && self.reply.as_ref().is_ok_and(has_address)
    }

    /// True for exactly the answer of a healthy scripted backend.
    pub fn is_right(&self) -> bool {
        let is_ours = |reply: &Reply| reply.addresses() == [address_of(&self.name)];
        self.resolved() && self.reply.as_ref().is_ok_and(is_ours)
    }
}

/// The outcomes of a load, in the order sent.
pub struct Outcomes(Vec<Outcome>);

impl Outcomes {
    /// Fails with the number of outcomes that are not `good`, and the first few of them.
    #[track_caller]
    pub fn assert_all(&self, good: impl Fn(&Outcome) -> bool) {
        assert!(!self.is_empty(), "no query was sent");
        let failed: Vec<_> = self.iter().filter(|outcome| !good(outcome)).collect();
        let sample = &failed[..failed.len().min(3)];
        let (count, total) = (failed.len(), self.len());
        assert!(count == 0, "{count} of {total} failed, first: {sample:#?}");
    }
}

impl Deref for Outcomes {
    type Target = [Outcome];

    fn deref(&self) -> &[Outcome] {
        &self.0
    }
}

#[derive(Default)]
struct Progress {
    stopped: AtomicBool,
    sent: AtomicUsize,
    outcomes: Mutex<Vec<Outcome>>,
}

/// A background stream of A queries, each from a new socket and never retried.
pub struct Load {
    progress: Arc<Progress>,
    pacer: Option<JoinHandle<()>>,
}

impl Load {
    /// Runs until stopped. `names` turns a query's index into its name.
    pub fn start(
        client: Client,
        per_second: u32,
        names: impl Fn(usize) -> String + Send + 'static,
    ) -> Self {
        const FIVE_MINUTES: usize = 300;
        let count = per_second as usize * FIVE_MINUTES;
        Self::of(count, client, per_second, names)
    }

    /// Ends by itself after `count` queries.
    pub fn of(
        count: usize,
        client: Client,
        per_second: u32,
        names: impl Fn(usize) -> String + Send + 'static,
    ) -> Self {
        let progress = Arc::new(Progress::default());
        let shared = progress.clone();
        let interval = Duration::from_secs(1) / per_second;
        let pacer = thread::spawn(move || shared.pace(client, interval, (0..count).map(names)));
        let pacer = Some(pacer);
        Self { progress, pacer }
    }

    /// Names in `service.consul` that have never been asked, for [`start`](Self::start).
    pub fn new_names() -> impl Fn(usize) -> String + Send + 'static {
        let batch: u32 = rand::random();
        move |index| format!("n{index}-{batch:x}.service.consul")
    }

    pub fn sent(&self) -> usize {
        self.progress.sent.load(SeqCst)
    }

    #[track_caller]
    pub fn wait_for_more(&self, count: usize) {
        let target = self.sent() + count;
        wait_until("the load to go on", || self.sent() >= target);
    }

    /// Waits until each query sent so far has its outcome.
    #[track_caller]
    pub fn wait_for_outcomes(&self) {
        let sent = self.sent();
        wait_until("the queries under way", || {
            let outcomes = self.progress.outcomes.lock().unwrap();
            let earlier = outcomes.iter().filter(|outcome| outcome.index < sent);
            earlier.count() == sent
        });
    }

    /// Sends no more, and waits for the queries in flight.
    pub fn stop(self) -> Outcomes {
        self.progress.stopped.store(true, SeqCst);
        self.finish()
    }

    /// Waits for the last query of a load made with [`of`](Self::of).
    pub fn finish(mut self) -> Outcomes {
        self.pacer.take().unwrap().join().unwrap();
        let mut outcomes = std::mem::take(&mut *self.progress.outcomes.lock().unwrap());
        outcomes.sort_by_key(|outcome| outcome.index);
        Outcomes(outcomes)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.progress.stopped.store(true, SeqCst);
    }
}

impl Progress {
    fn pace(&self, client: Client, interval: Duration, names: impl Iterator<Item = String>) {
        let mut due = Instant::now();
        thread::scope(|scope| {
            for (index, name) in names.enumerate() {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if self.stopped.load(SeqCst) {
                    break;
                }
                // After a stall of the machine, resume the rate rather than send a burst.
                due = (due + interval).max(Instant::now() - Duration::from_millis(20));
                self.sent.fetch_add(1, SeqCst);
                scope.spawn(move || self.ask(client, index, name));
            }
        });
    }

    fn ask(&self, client: Client, index: usize, name: String) {
        let sent = Instant::now();
        let reply = client.try_ask(&name, RecordType::A);
        let outcome = Outcome {
            index,
            name,
            sent,
            latency: sent.elapsed(),
            reply: reply.map_err(|error| error.to_string()),
        };
        self.outcomes.lock().unwrap().push(outcome);
    }
}
