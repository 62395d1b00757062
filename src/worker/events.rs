//! How ended queries leave the workers.
//!
//! Each worker fills a bounded queue for each subscriber, which collects on a timer of its own. So a worker never wakes
//! a thread or waits for one, and a flood costs a subscriber one queueful at a time.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::engine::{EventBatch, EventDetail, QueryEvent};

/// Bounds a queue of large replies. 65,536 queries with ordinary names fit.
const MAX_QUEUE_BYTES: usize = 16 << 20;

/// Ended queries from every worker. They cost the workers nothing once the subscription is dropped.
#[derive(Default)]
pub struct Subscription {
    queues: Vec<Arc<Mutex<EventQueue>>>,
    /// Swapped for a worker's events, so that no lock is held while they are read.
    spare: EventBatch,
    dropped: Arc<AtomicU64>,
}

#[derive(Default)]
struct EventQueue {
    events: EventBatch,
    /// Events that found the queue full since it was last emptied.
    dropped: u64,
}

/// A worker's end of a [`Subscription`].
pub(super) struct Feed {
    queue: Weak<Mutex<EventQueue>>,
    capacity: usize,
    detail: EventDetail,
    dropped: Arc<AtomicU64>,
}

impl Subscription {
    pub(super) fn add_feed(&mut self, capacity: usize, detail: EventDetail) -> Feed {
        let queue = Arc::default();
        let feed = Feed {
            queue: Arc::downgrade(&queue),
            capacity,
            detail,
            dropped: self.dropped.clone(),
        };
        self.queues.push(queue);
        feed
    }

    /// Visits what each worker has queued, with the number of its events that found the queue full.
    pub fn drain_by_worker(&mut self, mut visit: impl FnMut(&EventBatch, u64)) {
        for queue in &self.queues {
            let mut queue = queue.lock();
            std::mem::swap(&mut queue.events, &mut self.spare);
            let dropped = std::mem::take(&mut queue.dropped);
            drop(queue);
            visit(&self.spare, dropped);
            self.spare.shrink();
            self.spare.clear();
        }
    }

    /// Visits what is queued, and returns how many events have found a queue full since the last call.
    pub fn drain(&mut self, mut visit: impl FnMut(QueryEvent<'_>)) -> u64 {
        let mut all_dropped = 0;
        self.drain_by_worker(|events, dropped| {
            events.iter().for_each(&mut visit);
            all_dropped += dropped;
        });
        all_dropped
    }

    /// Counts every event that has found a queue full, even while the subscriber is stuck.
    pub fn dropped(&self) -> Arc<AtomicU64> {
        self.dropped.clone()
    }
}

/// A worker's subscribers.
#[derive(Default)]
pub(super) struct Feeds(Vec<Feed>);

impl Feeds {
    pub fn add(&mut self, feed: Feed) {
        self.0.push(feed);
    }

    /// What the engine should record. `None` while nobody subscribes.
    pub fn detail(&self) -> Option<EventDetail> {
        self.0.iter().map(|feed| feed.detail).max()
    }

    /// Queues the events for each subscriber, and forgets the subscribers that have gone.
    pub fn send(&mut self, events: &EventBatch) {
        self.0.retain(|feed| {
            let Some(queue) = feed.queue.upgrade() else {
                return false;
            };
            feed.fill(&mut queue.lock(), events);
            true
        });
    }
}

impl Feed {
    fn fill(&self, queue: &mut EventQueue, events: &EventBatch) {
        for (queued, event) in events.iter().enumerate() {
            if queue.events.len() >= self.capacity || queue.events.size() >= MAX_QUEUE_BYTES {
                let dropped = (events.len() - queued) as u64;
                queue.dropped += dropped;
                self.dropped.fetch_add(dropped, Relaxed);
                return;
            }
            let reply = if self.detail == EventDetail::WithReply {
                event.reply
            } else {
                &[]
            };
            queue.events.push(QueryEvent { reply, ..event });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::EndedQuery;

    fn batch(count: usize, reply: &[u8]) -> EventBatch {
        let (mut batch, query) = (EventBatch::default(), EndedQuery::example());
        (0..count).for_each(|_| {
            batch.push(QueryEvent {
                query: &query,
                name: b"\x03web\0",
                zone: "consul",
                reply,
            })
        });
        batch
    }

    fn subscribed(feeds: &mut Feeds, capacity: usize, detail: EventDetail) -> Subscription {
        let mut subscription = Subscription::default();
        feeds.add(subscription.add_feed(capacity, detail));
        subscription
    }

    #[test]
    fn a_full_queue_costs_only_its_own_subscriber() {
        let mut feeds = Feeds::default();
        let mut slow = subscribed(&mut feeds, 3, EventDetail::Summary);
        let mut prompt = subscribed(&mut feeds, 100, EventDetail::WithReply);
        feeds.send(&batch(5, b"reply"));

        let mut replies = Vec::new();
        assert_eq!(slow.drain(|event| replies.push(event.reply.len())), 2);
        assert_eq!(prompt.drain(|event| replies.push(event.reply.len())), 0);
        assert_eq!(replies, [0, 0, 0, 5, 5, 5, 5, 5]);
        assert_eq!(slow.drain(|_| panic!("an event came twice")), 0);

        drop(prompt);
        feeds.send(&batch(1, b""));
        assert_eq!(feeds.detail(), Some(EventDetail::Summary));
    }

    #[test]
    fn large_replies_fill_a_queue_sooner() {
        let mut feeds = Feeds::default();
        let mut subscription = subscribed(&mut feeds, 1000, EventDetail::WithReply);
        feeds.send(&batch(300, &[0; 65_535]));
        assert_eq!(subscription.drain(|_| {}), 300 - 256);
    }

    #[test]
    fn steady_traffic_allocates_nothing() {
        let mut feeds = Feeds::default();
        let mut subscription = subscribed(&mut feeds, 10_000, EventDetail::WithReply);
        let events = batch(2000, b"reply");
        let mut pass = || {
            feeds.send(&events);
            subscription.drain(|_| {});
        };
        (0..2).for_each(|_| pass());
        assert_eq!(
            allocation_counter::measure(|| (0..10).for_each(|_| pass())).count_total,
            0
        );
    }
}
