//! The connected UDP sockets that the engine names for its queries to backends.

use std::{
    collections::hash_map::Entry, io, net::SocketAddr, ops::Range, os::fd::AsFd, task::Context,
    time::Instant,
};

use foldhash::HashMap;
use socket2::{Domain, Socket, Type};

use super::segments::{OutgoingDatagram, SegmentingSender};
use crate::{
    engine::{Batch, Culprit, Destination, Engine, MAX_UPSTREAM_DATAGRAM, SocketKey},
    host::shortage::{self, Resource},
    sys::{
        readable::Readable,
        udp::{Addressing, BATCH, Receiver},
    },
    wire,
};

/// Room for the replies to a few thousand attempts. The kernel may grant less.
const RECEIVE_BUFFER: usize = 2 << 20;
/// Batches read from one socket before timers fire.
const CATCH_UP_BATCHES: usize = 64;

pub(super) struct UpstreamSockets {
    sockets: HashMap<SocketKey, Readable>,
    receiver: Receiver,
    sender: SegmentingSender,
    /// The kernel had no room for some query of this turn.
    lost_sends: bool,
    /// One socket's queries, end to end in the order in which they are sent.
    staged: Vec<u8>,
}

impl Default for UpstreamSockets {
    fn default() -> Self {
        Self {
            sockets: HashMap::default(),
            receiver: Receiver::unaddressed(MAX_UPSTREAM_DATAGRAM),
            sender: SegmentingSender::default(),
            lost_sends: false,
            staged: Vec::new(),
        }
    }
}

impl UpstreamSockets {
    /// Reads one batch from each socket that has one. True if more may be waiting.
    pub fn read(&mut self, cx: &mut Context<'_>, engine: &mut Engine, now: Instant) -> bool {
        let mut more = false;
        for (&key, socket) in &self.sockets {
            more |= socket.read_when_ready(cx, || {
                read_batch(key, socket, &mut self.receiver, engine, now)
            });
        }
        more
    }

    /// Reads every awaited socket, readable or not, so that a pause of ours never counts as a backend's.
    /// This is also how a closed port is noticed, since an ICMP error does not make a socket readable.
    pub fn catch_up(&mut self, engine: &mut Engine, now: Instant) {
        for (&key, socket) in &self.sockets {
            for _ in 0..CATCH_UP_BATCHES {
                if !engine.is_awaiting(key)
                    || read_batch(key, socket, &mut self.receiver, engine, now) < BATCH
                {
                    break;
                }
            }
        }
    }

    /// Sends the engine's datagrams, and those that the engine makes on hearing that some could not go.
    /// True if a socket was opened, which then needs to be polled.
    pub fn send(&mut self, engine: &mut Engine, now: Instant) -> bool {
        let open_before = self.sockets.len();
        let mut broken = Vec::new();
        while !engine.outbox.datagrams.items.is_empty() {
            let Batch { bytes, items } = &mut engine.outbox.datagrams;
            // Queries of one length can leave as one message.
            items.sort_unstable_by_key(|(to, range)| (to.socket, range.len(), range.start));
            for group in items.chunk_by(|a, b| a.0.socket == b.0.socket) {
                if let Err(culprit) = self.send_on_socket(bytes, group) {
                    broken.push((group[0].0.socket, culprit));
                }
            }
            engine.outbox.datagrams.clear();
            for (key, culprit) in broken.drain(..) {
                engine.handle_socket_error(key, culprit, now);
            }
        }
        if std::mem::take(&mut self.lost_sends) {
            engine.handle_lost_sends(now);
        }
        let opened = self.sockets.len() > open_before;
        for key in engine.outbox.closed.drain(..) {
            self.sockets.remove(&key);
        }
        opened
    }

    fn send_on_socket(
        &mut self,
        bytes: &[u8],
        group: &[(Destination, Range<usize>)],
    ) -> Result<(), Culprit> {
        let Destination {
            socket: key,
            address,
        } = group[0].0;
        let socket = match self.sockets.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(open(address).map_err(|error| culprit_of_opening(&error))?)
            }
        };
        self.staged.clear();
        for (_, range) in group {
            self.staged.extend_from_slice(&bytes[range.clone()]);
        }
        let mut end = 0;
        let datagrams = group.iter().map(|(_, range)| {
            let start = end;
            end += range.len();
            OutgoingDatagram {
                range: start..end,
                addressing: Addressing::Connected,
            }
        });
        let mut result = Ok(());
        let failed = |error: &io::Error| match error.raw_os_error() {
            // As good as lost on the way, which the engine's timers cover.
            Some(libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM) => {
                shortage::report("send a query to a backend", error);
                self.lost_sends = true;
            }
            Some(libc::EPERM) => {
                Resource::Permission.report("send a query to a backend");
                result = Err(Culprit::Host);
            }
            _ => result = Err(Culprit::Backend),
        };
        self.sender
            .send(socket.as_fd(), &self.staged, datagrams, failed);
        result
    }
}

/// Whose fault it is that a socket to a backend could not be opened. A shortage is reported.
pub(super) fn culprit_of_opening(error: &io::Error) -> Culprit {
    match shortage::report_opening("open a socket to a backend", error) {
        Some(_) => Culprit::Host,
        None => Culprit::Backend,
    }
}

/// The kernel picks a random port, and passes on only what comes from `address`.
fn open(address: SocketAddr) -> io::Result<Readable> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::DGRAM.nonblocking(),
        None,
    )?;
    socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
    socket.connect(&address.into())?;
    Readable::new(socket.into())
}

fn read_batch(
    key: SocketKey,
    socket: &Readable,
    receiver: &mut Receiver,
    engine: &mut Engine,
    now: Instant,
) -> usize {
    let socket = socket.as_fd();
    let mut result = receiver.receive(socket);
    let unreachable = result
        .as_ref()
        .is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock);
    if unreachable {
        // The error is reported ahead of replies that arrived earlier.
        result = receiver.receive(socket);
    }
    for datagram in receiver.datagrams() {
        if datagram.cut_short {
            wire::mark_truncated(datagram.bytes);
        }
        engine.handle_reply(key, datagram.bytes, now);
    }
    if unreachable {
        engine.handle_socket_error(key, Culprit::Backend, now);
    }
    result.unwrap_or(0)
}
