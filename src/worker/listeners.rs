//! A worker's UDP listening sockets.

use std::{
    io,
    ops::Range,
    os::fd::AsFd,
    sync::Arc,
    task::Context,
    time::{Duration, Instant},
};

use socket2::Socket;

use super::segments::SegmentingSender;
use crate::{
    engine::{Batch, Client, Engine, SocketCounters, Transport},
    host::shortage,
    sys::{
        readable::Readable,
        udp::{self, BATCH, Receiver, Route},
    },
    wire::UNFRAGMENTED_UDP_SIZE,
};

/// No real query comes near this. A longer one is cut short, and gets FORMERR if that matters.
const MAX_QUERY: usize = 1472;
/// Batches read from a socket that is about to go, so that a flood cannot hold it open.
const LAST_BATCHES: usize = 256;

struct Listener {
    socket: Arc<Socket>,
    /// Dropped during a burst, when the socket is read on every turn anyway. While epoll watches a socket, the
    /// kernel takes its locks for each datagram that comes or goes.
    watch: Option<Readable>,
    channel: u64,
    drops_seen: u32,
    /// Set once it is no longer read. Until then it stays open for the replies that are still due.
    closes: Option<Instant>,
}

pub(super) struct Listeners {
    listeners: Vec<Listener>,
    channels: u64,
    receiver: Receiver,
    sender: SegmentingSender,
}

impl Default for Listeners {
    fn default() -> Self {
        Self {
            listeners: Vec::new(),
            channels: 0,
            receiver: Receiver::new(MAX_QUERY),
            sender: SegmentingSender::default(),
        }
    }
}

impl Listeners {
    pub fn add(&mut self, socket: Arc<Socket>) -> io::Result<()> {
        let drops_seen = udp::drop_count(socket.as_fd()).unwrap_or(0);
        self.channels += 1;
        let watch = Some(Readable::new(socket.clone())?);
        self.listeners.push(Listener {
            socket,
            watch,
            channel: self.channels,
            drops_seen,
            closes: None,
        });
        Ok(())
    }

    /// Takes what is queued on `socket`, or on every socket, and reads no more from it.
    pub fn stop_reading(
        &mut self,
        socket: Option<&Arc<Socket>>,
        engine: &mut Engine,
        now: Instant,
    ) {
        let longest = engine
            .policy()
            .zones
            .iter()
            .map(|zone| zone.deadline)
            .max()
            .unwrap_or(Duration::ZERO);
        for listener in &mut self.listeners {
            if listener.closes.is_none()
                && socket.is_none_or(|socket| Arc::ptr_eq(socket, &listener.socket))
            {
                // The kernel gives a connected socket nobody else's queries, while replies can still leave from it.
                // When every socket stops, they must go on queueing for the next process.
                if let Some(socket) = socket {
                    let _ = socket.local_addr().and_then(|own| socket.connect(&own));
                }
                for _ in 0..LAST_BATCHES {
                    if read_batch(listener, &mut self.receiver, engine, now) < BATCH {
                        break;
                    }
                }
                listener.closes = Some(now + longest);
            }
        }
    }

    /// Closes the sockets that nobody can be waiting on, and says when to call again.
    pub fn close_finished(&mut self, idle: bool, now: Instant) -> Option<Instant> {
        self.listeners
            .retain(|listener| listener.closes.is_none_or(|at| now < at && !idle));
        self.listeners
            .iter()
            .filter_map(|listener| listener.closes)
            .min()
    }

    /// Reads one batch from each socket that has one. True if more may be waiting.
    pub fn read(&mut self, cx: &mut Context<'_>, engine: &mut Engine, now: Instant) -> bool {
        let mut more = false;
        for listener in self
            .listeners
            .iter_mut()
            .filter(|listener| listener.closes.is_none())
        {
            let mut count = 0;
            let mut read = || {
                count = read_batch(listener, &mut self.receiver, engine, now);
                count
            };
            more |= match &listener.watch {
                Some(watch) => watch.read_when_ready(cx, read),
                None => read() > 0,
            };
            listener.watch.take_if(|_| count == BATCH);
        }
        more
    }

    /// Has every socket watched again, before the worker sleeps. True if it must take another turn first.
    pub fn end_burst(&mut self) -> bool {
        let mut any = false;
        for listener in self
            .listeners
            .iter_mut()
            .filter(|listener| listener.closes.is_none() && listener.watch.is_none())
        {
            listener.watch = Readable::new(listener.socket.clone()).ok();
            any = true;
        }
        any
    }

    pub fn send(&mut self, replies: &Batch<Client>, counters: &mut SocketCounters) {
        for listener in &self.listeners {
            let socket = listener.socket.as_fd();
            let ours = || {
                let ours = replies.items.iter().filter(|(client, reply)| {
                    client.transport == Transport::Udp
                        && client.channel == listener.channel
                        && !reply.is_empty()
                });
                ours.map(|(client, reply)| {
                    (
                        reply.clone(),
                        Route::Reply {
                            peer: client.peer,
                            local: client.local,
                        },
                    )
                })
            };
            let is_large =
                |(reply, _): &(Range<usize>, Route)| reply.len() > UNFRAGMENTED_UDP_SIZE.into();
            let mut has_large = false;
            let small = ours()
                .inspect(|reply| has_large |= is_large(reply))
                .filter(|reply| !is_large(reply));
            let mut failed = |error: &io::Error| {
                counters.send_errors += 1;
                shortage::report("send a reply", error);
            };
            self.sender.send(socket, &replies.bytes, small, &mut failed);
            if has_large {
                // If this fails, so does a reply beyond the MTU, and that is counted.
                let _ = udp::forbid_fragments(socket, false);
                self.sender
                    .send(socket, &replies.bytes, ours().filter(is_large), failed);
                let _ = udp::forbid_fragments(socket, true);
            }
        }
    }

    pub fn count_drops(&mut self, counters: &mut SocketCounters) {
        for listener in &mut self.listeners {
            if let Ok(drops) = udp::drop_count(listener.socket.as_fd()) {
                counters.kernel_drops += u64::from(drops.wrapping_sub(listener.drops_seen));
                listener.drops_seen = drops;
            }
        }
    }
}

fn read_batch(
    listener: &Listener,
    receiver: &mut Receiver,
    engine: &mut Engine,
    now: Instant,
) -> usize {
    let count = receiver.receive(listener.socket.as_fd()).unwrap_or(0);
    for datagram in receiver.datagrams() {
        let client = Client {
            peer: datagram.peer,
            local: datagram.local,
            transport: Transport::Udp,
            channel: listener.channel,
        };
        engine.handle_query(datagram.bytes, &client, now);
    }
    count
}
