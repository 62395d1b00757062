//! One TCP client. It may send many queries without waiting, and gets each answer when that is ready.

use std::{
    io,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use slotmap::DefaultKey;
use tokio::{io::AsyncWriteExt, net::TcpStream, sync::Notify, time};

use super::{
    gate::Seat,
    state::{Mailbox, Recipient, SharedState},
};
use crate::engine::Transport;

/// Past either of these, the connection is not read until the client's replies have gone.
const MAX_PENDING: usize = 128;
const MAX_UNSENT: usize = 64 << 10;
/// Any reply may be 64 KiB. While a worker's connections together are past either of these, each gets few queries.
const WORKER_PENDING: usize = 512;
const WORKER_UNSENT: usize = 4 << 20;
const FEW_PENDING: usize = 4;
const READ_SIZE: usize = 2048;
const KEPT_CAPACITY: usize = 4096;
/// How long to wait for a client to stop sending, because closing on unread input would reset the last replies away.
const LINGER: Duration = Duration::from_millis(50);
/// How long a client may take to read its last replies when the process is ending.
const FINISHING_TIMEOUT: Duration = Duration::from_millis(500);

struct Connection {
    state: SharedState,
    key: DefaultKey,
    stream: TcpStream,
    peer: SocketAddr,
    seat: Seat,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The client has shut its side, or we are about to shut ours.
    input_ended: bool,
    /// When the last query came or the last reply went.
    last_active: Instant,
    /// Since when a query has been half read, or a reply half written.
    reading_since: Option<Instant>,
    writing_since: Option<Instant>,
}

pub(super) fn spawn(state: SharedState, stream: TcpStream, peer: SocketAddr, seat: Seat) {
    let bell = Rc::<Notify>::default();
    let key = {
        let mut state = state.borrow_mut();
        state.counters.tcp_accepted += 1;
        state.counters.tcp_active += 1;
        state.recipients.insert(Recipient::Stream(Mailbox { bell: bell.clone(), ..Mailbox::default() }))
    };
    let mut connection = Connection {
        state,
        key,
        stream,
        peer,
        seat,
        input: Vec::new(),
        output: Vec::new(),
        input_ended: false,
        last_active: Instant::now(),
        reading_since: None,
        writing_since: None,
    };
    tokio::task::spawn_local(async move {
        if connection.converse(&bell).await.is_ok() {
            connection.part().await;
        }
    });
}

impl Connection {
    async fn converse(&mut self, bell: &Notify) -> io::Result<()> {
        self.stream.set_nodelay(true)?;
        loop {
            let now = Instant::now();
            self.write(now)?;
            let (pending, has_room) = self.submit_queries(now);
            if self.input_ended && has_room && pending == 0 && self.output.is_empty() {
                return Ok(());
            }
            let deadline = self.deadline(pending, now);
            tokio::select! {
                biased;
                ready = self.stream.readable(), if has_room && !self.input_ended => ready.and_then(|()| self.read())?,
                () = bell.notified() => {}
                ready = self.stream.writable(), if !self.output.is_empty() => ready?,
                () = self.seat.evicted() => {
                    self.state.borrow_mut().counters.tcp_evicted += 1;
                    self.input_ended = true;
                }
                () = time::sleep_until(deadline.into()) => {
                    self.state.borrow_mut().counters.tcp_timeouts += 1;
                    return Err(io::ErrorKind::TimedOut.into());
                }
            }
            // Readiness is free of tokio's budget, so a client that never pauses could otherwise keep the thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    fn read(&mut self) -> io::Result<()> {
        self.input.reserve(READ_SIZE);
        match self.stream.try_read_buf(&mut self.input) {
            Ok(count) => self.input_ended = count == 0,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn write(&mut self, now: Instant) -> io::Result<()> {
        let mut state = self.state.borrow_mut();
        let replies = &mut state.mailbox(self.key).replies;
        if self.output.is_empty() {
            std::mem::swap(&mut self.output, replies);
        }
        self.output.append(replies);
        replies.shrink_to(KEPT_CAPACITY);
        if self.output.is_empty() {
            return Ok(());
        }
        let written = match self.stream.try_write(&self.output) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            result => result?,
        };
        self.output.drain(..written);
        state.tcp_unsent -= written;
        if self.output.is_empty() {
            self.output.shrink_to(KEPT_CAPACITY);
        }
        self.last_active = now;
        self.writing_since = (!self.output.is_empty()).then(|| self.writing_since.unwrap_or(now));
        Ok(())
    }

    /// Hands whole queries to the engine while there is room. Returns how many are pending, and whether room is left.
    fn submit_queries(&mut self, now: Instant) -> (usize, bool) {
        let mut state = self.state.borrow_mut();
        self.input_ended |= state.finishing;
        let mut pending = state.mailbox(self.key).pending;
        let queued_before = state.engine.outbox.replies.bytes.len();
        let mut rest = self.input.as_slice();
        let has_room = loop {
            let unsent = self.output.len() + state.engine.outbox.replies.bytes.len() - queued_before;
            let crowded = state.tcp_pending >= WORKER_PENDING || state.tcp_unsent >= WORKER_UNSENT;
            if pending >= if crowded { FEW_PENDING } else { MAX_PENDING } || unsent >= MAX_UNSENT {
                break false;
            }
            let frame = rest
                .split_first_chunk()
                .and_then(|(length, body)| body.split_at_checked(u16::from_be_bytes(*length).into()));
            let Some((query, after)) = frame else { break true };
            state.submit(query, self.peer, Transport::Tcp, self.key, now);
            state.tcp_pending += 1;
            (pending, rest) = (pending + 1, after);
        };
        let taken = self.input.len() - rest.len();
        if taken > 0 {
            state.mailbox(self.key).pending = pending;
            state.wake();
            self.input.drain(..taken);
            self.seat.touch(now);
            (self.last_active, self.reading_since) = (now, None);
        }
        let half_read = has_room && !self.input_ended && !self.input.is_empty();
        self.reading_since = half_read.then(|| self.reading_since.unwrap_or(now));
        (pending, has_room)
    }

    fn deadline(&self, pending: usize, now: Instant) -> Instant {
        let state = self.state.borrow();
        let limits = &state.engine.policy().limits;
        let frame_timeout = if state.finishing { FINISHING_TIMEOUT } else { limits.tcp_frame_timeout };
        match self.reading_since.into_iter().chain(self.writing_since).min() {
            Some(since) => since + frame_timeout,
            // The engine ends every query by its zone's deadline, which is well within this.
            None if pending > 0 => now + Duration::from_secs(60),
            None => self.last_active + limits.tcp_idle_timeout,
        }
    }

    async fn part(&mut self) {
        if self.stream.shutdown().await.is_ok() {
            let _ = time::timeout(LINGER, tokio::io::copy(&mut self.stream, &mut tokio::io::sink())).await;
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut state = self.state.borrow_mut();
        let Mailbox { replies, pending, .. } = std::mem::take(state.mailbox(self.key));
        state.tcp_pending -= pending;
        state.tcp_unsent -= replies.len() + self.output.len();
        state.recipients.remove(self.key);
        state.counters.tcp_active -= 1;
        if state.finishing {
            state.wake();
        }
    }
}
