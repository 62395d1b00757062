//! A worker's UDP listening sockets.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
    os::fd::AsFd,
    sync::Arc,
    task::Context,
    time::Instant,
};

use socket2::Socket;

use super::segments::{OutgoingDatagram, SegmentingSender};
use crate::{
    engine::{Batch, Client, Engine, SocketCounters, Transport},
    host::shortage,
    sys::{
        readable::Readable,
        udp::{self, Addressing, BATCH, Receiver},
    },
    wire::UNFRAGMENTED_UDP_SIZE,
};

/// No real query comes near this. A longer query is cut short, and gets FORMERR if that matters.
const MAX_QUERY: usize = 1472;
/// Batches read from a socket that is about to go, so that a flood cannot hold the socket open.
const LAST_BATCHES: usize = 256;
/// Sizes that need no fragments. An empty reply means that none is due.
const SMALL_REPLIES: Range<usize> = 1..UNFRAGMENTED_UDP_SIZE as usize + 1;
const LARGE_REPLIES: Range<usize> = SMALL_REPLIES.end..usize::MAX;

struct UdpListener {
    socket: Arc<Socket>,
    /// Dropped during a burst, when the socket is read on every turn anyway. While epoll watches a socket, the
    /// kernel takes its locks for each datagram that comes or goes.
    readiness: Option<Readable>,
    /// Tells the engine's replies which socket to leave from.
    channel: u64,
    /// What the socket is bound to.
    address: SocketAddr,
    drops_seen: u32,
    /// Set once the socket is no longer read. Until that time it stays open for the replies that are still due.
    closes: Option<Instant>,
}

impl UdpListener {
    fn is_read(&self) -> bool {
        self.closes.is_none()
    }

    fn is_wildcard(&self) -> bool {
        self.address.ip().is_unspecified()
    }

    /// The `replies` that leave from this socket and have one of these `sizes`.
    fn datagrams(
        &self,
        replies: &Batch<Client>,
        sizes: Range<usize>,
    ) -> impl Iterator<Item = OutgoingDatagram> {
        let is_wanted = move |(client, reply): &&(Client, Range<usize>)| {
            client.transport == Transport::Udp
                && client.channel == self.channel
                && sizes.contains(&reply.len())
        };
        replies
            .items
            .iter()
            .filter(is_wanted)
            .map(|(client, reply)| OutgoingDatagram {
                range: reply.clone(),
                addressing: Addressing::Reply {
                    peer: client.peer,
                    // A socket with one address needs no control message for each reply.
                    local: if self.is_wildcard() {
                        client.local
                    } else {
                        Ipv4Addr::UNSPECIFIED.into()
                    },
                },
            })
    }
}

pub(super) struct UdpListeners {
    listeners: Vec<UdpListener>,
    channels: u64,
    receiver: Receiver,
    sender: SegmentingSender,
}

impl Default for UdpListeners {
    fn default() -> Self {
        Self {
            listeners: Vec::new(),
            channels: 0,
            receiver: Receiver::new(MAX_QUERY),
            sender: SegmentingSender::default(),
        }
    }
}

impl UdpListeners {
    pub fn add(&mut self, socket: Arc<Socket>) -> io::Result<()> {
        let drops_seen = udp::drop_count(socket.as_fd()).unwrap_or(0);
        let address = socket
            .local_addr()?
            .as_socket()
            .ok_or(io::ErrorKind::Unsupported)?;
        self.channels += 1;
        let readiness = Some(Readable::new(socket.clone())?);
        self.listeners.push(UdpListener {
            socket,
            readiness,
            channel: self.channels,
            address,
            drops_seen,
            closes: None,
        });
        Ok(())
    }

    /// Takes what is queued on `socket`, or on every socket, and reads no more there.
    pub fn stop_reading(
        &mut self,
        socket: Option<&Arc<Socket>>,
        engine: &mut Engine,
        now: Instant,
    ) {
        let deadlines = engine.policy().zones.iter().map(|zone| zone.deadline);
        let closes = now + deadlines.max().unwrap_or_default();
        for listener in &mut self.listeners {
            let is_meant = socket.is_none_or(|socket| Arc::ptr_eq(socket, &listener.socket));
            if !is_meant || !listener.is_read() {
                continue;
            }
            // The kernel gives a connected socket nobody else's queries, while replies can still leave from there.
            // When every socket stops, they must go on queueing for the next process.
            if let Some(socket) = socket
                && let Ok(own_address) = socket.local_addr()
            {
                let _ = socket.connect(&own_address);
            }
            for _ in 0..LAST_BATCHES {
                if read_batch(listener, &mut self.receiver, engine, now) < BATCH {
                    break;
                }
            }
            listener.closes = Some(closes);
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
        for listener in &mut self.listeners {
            if !listener.is_read() {
                continue;
            }
            let mut count = 0;
            let mut read = || {
                count = read_batch(listener, &mut self.receiver, engine, now);
                count
            };
            more |= match &listener.readiness {
                Some(readiness) => readiness.read_when_ready(cx, read),
                None => read() > 0,
            };
            // A full batch begins a burst.
            if count == BATCH {
                listener.readiness = None;
            }
        }
        more
    }

    /// Gives every socket back to epoll, before the worker sleeps. True if the worker must take another turn first.
    pub fn end_burst(&mut self) -> bool {
        let mut any = false;
        for listener in &mut self.listeners {
            if listener.is_read() && listener.readiness.is_none() {
                listener.readiness = Readable::new(listener.socket.clone()).ok();
                any = true;
            }
        }
        any
    }

    pub fn send(&mut self, replies: &Batch<Client>, counters: &mut SocketCounters) {
        let mut failed = |error: &io::Error| {
            counters.send_errors += 1;
            shortage::report("send a reply", error);
        };
        for listener in &self.listeners {
            let socket = listener.socket.as_fd();
            let small = listener.datagrams(replies, SMALL_REPLIES);
            self.sender.send(socket, &replies.bytes, small, &mut failed);

            let mut large = listener.datagrams(replies, LARGE_REPLIES).peekable();
            if large.peek().is_some() {
                // If this fails, so does a reply beyond the MTU, and that is counted.
                let _ = udp::forbid_fragments(socket, false);
                self.sender.send(socket, &replies.bytes, large, &mut failed);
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
    listener: &UdpListener,
    receiver: &mut Receiver,
    engine: &mut Engine,
    now: Instant,
) -> usize {
    let count = receiver.receive(listener.socket.as_fd()).unwrap_or(0);
    for datagram in receiver.datagrams() {
        let client = Client {
            peer: datagram.peer,
            local: if listener.is_wildcard() {
                datagram.local
            } else {
                listener.address.ip()
            },
            local_port: listener.address.port(),
            transport: Transport::Udp,
            channel: listener.channel,
        };
        engine.handle_query(datagram.bytes, &client, now);
    }
    count
}
