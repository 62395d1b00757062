//! Which answer goes when a shard is full.
//!
//! Clients can make up names without end, but not services. So answers wait in queues by their worth, and a queue
//! loses one only when those before it in [`ORDER`] have nothing to give. Within each worth, an answer that was asked
//! for again moves to a second queue, which a flood of new names does not reach.

use std::collections::VecDeque;

use super::{key::QuestionKey, stored::Stored};

/// Tickets of answers that have left a queue may stay in it, up to this many beyond one for each answer.
const SPARE_TICKETS: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Worth {
    Other,
    /// A name that leads to a service, and that has records. Templates and the mesh allow any number of these.
    Indirect,
    /// A service or node that has records, or has had them. The catalog bounds their number.
    Catalog,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct QueueName {
    worth: Worth,
    is_repeated: bool,
}

const fn once(worth: Worth) -> QueueName {
    QueueName {
        worth,
        is_repeated: false,
    }
}

const fn repeated(worth: Worth) -> QueueName {
    QueueName {
        worth,
        is_repeated: true,
    }
}

/// The first queue that holds more than this percentage of the shard gives up an answer. The percentages leave new
/// names the time to be asked for again.
const ORDER: [(QueueName, u64); 9] = [
    (once(Worth::Other), 10),
    (once(Worth::Indirect), 25),
    (repeated(Worth::Other), 0),
    (once(Worth::Other), 0),
    (once(Worth::Indirect), 0),
    (repeated(Worth::Indirect), 0),
    (once(Worth::Catalog), 10),
    (repeated(Worth::Catalog), 0),
    (once(Worth::Catalog), 0),
];

/// Where an answer is queued and counted.
#[derive(Debug, Clone, Copy)]
pub(super) struct QueuePlace {
    queue: QueueName,
    serial: u32,
    weight: u32,
}

/// Stands for an answer in a queue. It is void once the answer has another [`QueuePlace`].
#[derive(Debug, Clone, Copy)]
pub(super) struct Ticket {
    pub subject: u64,
    pub question: QuestionKey,
    serial: u32,
}

impl Ticket {
    pub fn is_held_by(&self, stored: &Stored) -> bool {
        stored
            .place
            .is_some_and(|place| place.serial == self.serial)
    }
}

#[derive(Default)]
struct Queue {
    tickets: VecDeque<Ticket>,
    answers: usize,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct EvictionQueues {
    queues: [[Queue; 2]; 3],
    next_serial: u32,
}

impl EvictionQueues {
    pub fn bytes(&self) -> u64 {
        self.queues.iter().flatten().map(|queue| queue.bytes).sum()
    }

    fn named(&mut self, name: QueueName) -> &mut Queue {
        &mut self.queues[name.worth as usize][usize::from(name.is_repeated)]
    }

    /// Takes in an answer that is new, or whose size or worth may have changed.
    pub fn update(&mut self, subject: u64, stored: &mut Stored) {
        let weight = stored.weight();
        match &mut stored.place {
            Some(place) if place.queue.worth == stored.worth => {
                let queue = self.named(place.queue);
                queue.bytes = queue.bytes + u64::from(weight) - u64::from(place.weight);
                place.weight = weight;
            }
            _ => self.move_to_back(subject, stored),
        }
    }

    /// Also gives an answer that was used since its last turn another one.
    pub fn move_to_back(&mut self, subject: u64, stored: &mut Stored) {
        self.remove(stored);
        self.next_serial = self.next_serial.wrapping_add(1);
        let place = QueuePlace {
            queue: QueueName {
                worth: stored.worth,
                is_repeated: stored.usage.is_repeated,
            },
            serial: self.next_serial,
            weight: stored.weight(),
        };
        let queue = self.named(place.queue);
        queue.tickets.push_back(Ticket {
            subject,
            question: stored.key,
            serial: place.serial,
        });
        queue.answers += 1;
        queue.bytes += u64::from(place.weight);
        stored.place = Some(place);
    }

    pub fn remove(&mut self, stored: &mut Stored) {
        if let Some(place) = stored.place.take() {
            let queue = self.named(place.queue);
            queue.answers -= 1;
            queue.bytes -= u64::from(place.weight);
        }
    }

    /// The next ticket to look at, while the answers take more than `capacity`.
    pub fn next_to_go(&mut self, capacity: u64) -> Option<Ticket> {
        if self.bytes() <= capacity {
            return None;
        }
        let (name, _) = ORDER
            .into_iter()
            .find(|&(name, percent)| self.named(name).bytes * 100 > capacity * percent)?;
        self.named(name).tickets.pop_front()
    }

    pub fn drop_void_tickets(&mut self, is_valid: impl Fn(&Ticket) -> bool) {
        for queue in self.queues.iter_mut().flatten() {
            if queue.tickets.len() > 2 * queue.answers + SPARE_TICKETS {
                queue.tickets.retain(&is_valid);
            }
        }
    }
}
