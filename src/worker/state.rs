//! What a worker's loop shares with its connection tasks.

use std::{cell::RefCell, net::SocketAddr, rc::Rc, task::Waker, time::Instant};

use slotmap::{DefaultKey, Key, KeyData, SlotMap};
use tokio::sync::{Notify, oneshot};

use crate::engine::{Client, Engine, SocketCounters, Transport};

pub(super) type SharedState = Rc<RefCell<State>>;

/// Where the replies for one TCP connection wait for its task.
#[derive(Default)]
pub(super) struct Mailbox {
    /// Framed and ready to write.
    pub replies: Vec<u8>,
    /// Queries that the engine has not finished.
    pub pending: usize,
    pub bell: Rc<Notify>,
}

/// Where replies go that do not leave by UDP.
pub(super) enum Recipient {
    Stream(Mailbox),
    Caller(oneshot::Sender<Vec<u8>>),
}

pub(super) struct State {
    pub engine: Engine,
    pub recipients: SlotMap<DefaultKey, Recipient>,
    pub counters: SocketCounters,
    /// Over all TCP connections: queries that the engine has not finished, and reply bytes not yet written.
    pub tcp_pending: usize,
    pub tcp_unsent: usize,
    /// The process is ending: connections answer what they have read, and close.
    pub finishing: bool,
    pub waker: Waker,
}

impl State {
    pub fn new(engine: Engine) -> SharedState {
        let (recipients, counters) = Default::default();
        Rc::new(RefCell::new(Self {
            engine,
            recipients,
            counters,
            tcp_pending: 0,
            tcp_unsent: 0,
            finishing: false,
            waker: Waker::noop().clone(),
        }))
    }

    /// Makes the loop take a turn, to carry out what is in the outbox.
    pub fn wake(&self) {
        self.waker.wake_by_ref();
    }

    pub fn mailbox(&mut self, key: DefaultKey) -> &mut Mailbox {
        match &mut self.recipients[key] {
            Recipient::Stream(mailbox) => mailbox,
            Recipient::Caller(_) => unreachable!("a connection's key names its own mailbox"),
        }
    }

    pub fn submit(&mut self, query: &[u8], peer: SocketAddr, transport: Transport, key: DefaultKey, now: Instant) {
        let client = Client { peer, local: peer.ip(), transport, channel: key.data().as_ffi() };
        self.engine.handle_query(query, &client, now);
    }

    /// Passes on the replies that do not leave by UDP.
    pub fn post_replies(&mut self) {
        for (client, reply) in
            self.engine.outbox.replies.iter().filter(|(client, _)| client.transport != Transport::Udp)
        {
            let key = KeyData::from_ffi(client.channel).into();
            if let Some(Recipient::Stream(mailbox)) = self.recipients.get_mut(key) {
                if mailbox.replies.is_empty() {
                    mailbox.bell.notify_one();
                }
                mailbox.pending -= 1;
                self.tcp_pending -= 1;
                if !reply.is_empty() {
                    mailbox.replies.extend_from_slice(&(reply.len() as u16).to_be_bytes());
                    mailbox.replies.extend_from_slice(reply);
                    self.tcp_unsent += 2 + reply.len();
                }
            } else if let Some(Recipient::Caller(caller)) = self.recipients.remove(key)
                && !reply.is_empty()
            {
                // The caller may have stopped waiting.
                let _ = caller.send(reply.to_vec());
            }
        }
    }

    pub fn begin_finishing(&mut self) {
        self.finishing = true;
        for recipient in self.recipients.values() {
            if let Recipient::Stream(mailbox) = recipient {
                mailbox.bell.notify_one();
            }
        }
    }
}
