//! What a worker's loop shares with its connection tasks.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, task::Waker, time::Instant};

use slotmap::{DefaultKey, Key, KeyData, SlotMap};
use tokio::sync::{Notify, oneshot};

use super::{ConnectionEnds, Reply};
use crate::{
    engine::{Client, DeferredReply, Engine, SocketCounters, Transport},
    listen::{connections::Charge, framing},
    wire::{self, padding},
};

/// More than a connection can have unanswered, so the oldest id is that of a message that deserved no reply.
const MAX_PADDED: usize = 256;

pub(super) type SharedState = Rc<RefCell<WorkerState>>;

/// Where the replies for one connection wait for its task.
pub(super) struct ReplyQueue {
    /// Framed and ready to write.
    pub replies: Vec<u8>,
    pub large: VecDeque<DeferredReply>,
    /// Queries that the engine has not finished.
    pub pending: usize,
    pub padding: Padding,
    pub wake: Rc<Notify>,
    /// The connection's charge for all the memory that it holds.
    pub charge: Charge,
}

/// The ids of a TLS client's unanswered queries that asked for a padded reply.
#[derive(Default)]
pub(super) struct Padding(Vec<u16>);

impl Padding {
    pub fn note_query(&mut self, query: &[u8]) {
        if padding::is_requested(query) {
            if self.0.len() >= MAX_PADDED {
                self.0.remove(0);
            }
            self.0.extend(wire::message_id(query));
        }
    }

    /// Appends the reply that `write` appends, behind its length, and padded if its query asked for that.
    pub fn frame(&mut self, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        framing::append(out, |out| {
            let start = out.len();
            write(out);
            if let Some(place) = self
                .0
                .iter()
                .position(|&id| Some(id) == wire::message_id(&out[start..]))
            {
                self.0.remove(place);
                let mut reply = out.split_off(start);
                padding::pad(&mut reply);
                out.append(&mut reply);
            }
        });
    }
}

/// Where replies go that do not leave by UDP.
pub(super) enum Recipient {
    Stream(ReplyQueue),
    /// A task on another thread, with what its connection is charged.
    Caller(oneshot::Sender<Reply>, Option<Charge>),
}

#[derive(Default)]
pub(super) struct Recipients {
    pub by_key: SlotMap<DefaultKey, Recipient>,
    /// Over all connections: queries that the engine has not finished.
    pub tcp_pending: usize,
}

impl Recipients {
    pub fn queue(&mut self, key: DefaultKey) -> &mut ReplyQueue {
        match &mut self.by_key[key] {
            Recipient::Stream(queue) => queue,
            Recipient::Caller(..) => unreachable!("a connection's key names its own queue"),
        }
    }

    /// With neither `reply` nor `large`, the query has ended and no reply is due.
    fn post(&mut self, client: &Client, reply: &[u8], large: Option<DeferredReply>) {
        let key = KeyData::from_ffi(client.channel).into();
        if let Some(Recipient::Stream(queue)) = self.by_key.get_mut(key) {
            if queue.replies.is_empty() {
                queue.wake.notify_one();
            }
            queue.pending -= 1;
            self.tcp_pending -= 1;
            if let Some(large) = large {
                queue.charge.add(large.share_of_size());
                queue.large.push_back(large);
            } else if !reply.is_empty() {
                queue.charge.add(reply.len());
                queue
                    .padding
                    .frame(&mut queue.replies, |out| out.extend_from_slice(reply));
            }
        } else if let Some(Recipient::Caller(caller, charge)) = self.by_key.remove(key)
            && (large.is_some() || !reply.is_empty())
            && let Some(reply) = Reply::new(reply, large, charge)
        {
            // The caller may have stopped waiting.
            let _ = caller.send(reply);
        }
    }
}

pub(super) struct WorkerState {
    pub engine: Engine,
    pub recipients: Recipients,
    pub counters: SocketCounters,
    /// The process is ending: connections answer what they have read, and close.
    pub finishing: bool,
    pub waker: Waker,
}

impl WorkerState {
    pub fn new(engine: Engine) -> SharedState {
        Rc::new(RefCell::new(Self {
            engine,
            recipients: Recipients::default(),
            counters: SocketCounters::default(),
            finishing: false,
            waker: Waker::noop().clone(),
        }))
    }

    /// Whether no client is waiting or connected.
    pub fn is_idle(&self) -> bool {
        self.recipients.by_key.is_empty() && self.engine.is_idle()
    }

    /// Makes the loop take a turn, to carry out what is in the outbox.
    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    pub fn submit(&mut self, query: &[u8], ends: ConnectionEnds, key: DefaultKey, now: Instant) {
        let client = Client {
            peer: ends.peer,
            local: ends.local.ip(),
            local_port: ends.local.port(),
            transport: ends.transport,
            channel: key.data().as_ffi(),
        };
        self.engine.handle_query(query, &client, now);
    }

    /// Passes on the replies that do not leave by UDP.
    pub fn post_replies(&mut self) {
        for (client, reply) in self.engine.outbox.replies.iter() {
            if client.transport != Transport::Udp {
                self.recipients.post(client, reply, None);
            }
        }
        self.post_large_replies();
    }

    /// Returns the bytes that the replies will take.
    pub fn post_large_replies(&mut self) -> usize {
        let mut size = 0;
        for (client, large) in self.engine.outbox.deferred.drain(..) {
            size += large.size();
            self.recipients.post(&client, &[], Some(large));
        }
        size
    }

    pub fn begin_finishing(&mut self) {
        self.finishing = true;
        for recipient in self.recipients.by_key.values() {
            if let Recipient::Stream(queue) = recipient {
                queue.wake.notify_one();
            }
        }
    }
}
