//! One TCP client. It may send many queries without waiting, and gets each answer when that is ready.

use std::{
    io,
    net::SocketAddr,
    pin::pin,
    rc::Rc,
    time::{Duration, Instant},
};

use slotmap::DefaultKey;
use tokio::{net::TcpStream, sync::Notify, time};

use super::state::{Recipient, ReplyQueue, SharedState};
use crate::{
    engine::{DeferredReply, Transport},
    net::{
        connections::{ClientSocket, Permit, turn_for_large_write},
        framing::{self, Frame},
    },
};

/// Past either of these, the connection is not read until the client's replies have gone.
const MAX_PENDING: usize = 128;
const MAX_UNSENT: usize = 64 << 10;
/// While a worker's connections together are past this, or memory is tight, each gets few queries.
const WORKER_PENDING: usize = 512;
const FEW_PENDING: usize = 4;
const READ_SIZE: usize = 2048;
/// Large replies are added to one write until it has this size.
const WRITE_SIZE: usize = 32 << 10;
/// How long a client may take to read its last replies when the process is ending.
const FINISHING_TIMEOUT: Duration = Duration::from_millis(500);

struct Connection<'a> {
    state: SharedState,
    key: DefaultKey,
    socket: ClientSocket,
    peer: SocketAddr,
    permit: &'a Permit,
    input: Vec<u8>,
    /// What the kernel has not yet taken.
    output: Vec<u8>,
    /// The client has shut its side, or we are about to shut ours.
    input_ended: bool,
    /// When the last query came or the last reply went.
    last_active: Instant,
    /// Since when a query has been half read, or a reply half written.
    reading_since: Option<Instant>,
    writing_since: Option<Instant>,
}

pub(super) fn spawn(state: SharedState, stream: TcpStream, peer: SocketAddr, permit: Permit) {
    tokio::task::spawn_local(async move {
        let wake = Rc::<Notify>::default();
        let mut connection = Connection::new(state, stream, peer, &permit, wake.clone());
        let talk = async {
            if connection.serve_client(&wake).await.is_ok() {
                connection.socket.close().await;
            }
        };
        // In this order, so that a connection that has just outgrown the budget frees its memory in the same poll.
        tokio::select! {
            biased;
            () = talk => {}
            () = permit.aborted() => {}
        }
    });
}

impl<'a> Connection<'a> {
    fn new(
        state: SharedState,
        stream: TcpStream,
        peer: SocketAddr,
        permit: &'a Permit,
        wake: Rc<Notify>,
    ) -> Self {
        let (replies, large, input, output) = Default::default();
        let key = {
            let mut state = state.borrow_mut();
            state.counters.tcp_accepted += 1;
            state.counters.tcp_active += 1;
            let queue = ReplyQueue {
                replies,
                large,
                pending: 0,
                wake,
                charge: permit.charge(),
            };
            state.recipients.by_key.insert(Recipient::Stream(queue))
        };
        Self {
            state,
            key,
            socket: ClientSocket::new(stream, permit),
            peer,
            permit,
            input,
            output,
            input_ended: false,
            last_active: Instant::now(),
            reading_since: None,
            writing_since: None,
        }
    }

    async fn serve_client(&mut self, wake: &Notify) -> io::Result<()> {
        let mut closing = pin!(self.permit.closing());
        loop {
            self.write(Instant::now())?;
            while self.output.is_empty() && self.has_large_replies() {
                self.charge();
                turn_for_large_write(self.peer.ip()).await;
                self.take_large_replies();
                self.write(Instant::now())?;
            }
            let now = Instant::now();
            let (pending, has_room) = self.submit_queries(now);
            if self.input_ended
                && has_room
                && pending == 0
                && self.output.is_empty()
                && !self.has_large_replies()
            {
                return Ok(());
            }
            self.charge();
            let (deadline, stream) = (self.deadline(pending, now), self.socket.stream());
            tokio::select! {
                biased;
                () = &mut closing, if !self.input_ended => self.input_ended = true,
                ready = stream.readable(), if has_room && !self.input_ended => ready.and_then(|()| self.read())?,
                () = wake.notified() => {}
                ready = stream.writable(), if !self.output.is_empty() => ready?,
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
        let mut buffer = [0; READ_SIZE];
        match self.socket.stream().try_read(&mut buffer) {
            Ok(0) => self.input_ended = true,
            Ok(count) => self.input.extend_from_slice(&buffer[..count]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn has_large_replies(&self) -> bool {
        !self
            .state
            .borrow_mut()
            .recipients
            .queue(self.key)
            .large
            .is_empty()
    }

    fn take_large_replies(&mut self) {
        let mut state = self.state.borrow_mut();
        let large = &mut state.recipients.queue(self.key).large;
        while self.output.len() < WRITE_SIZE
            && let Some(reply) = large.pop_front()
        {
            framing::append(&mut self.output, |out| reply.write(out));
        }
    }

    fn write(&mut self, now: Instant) -> io::Result<()> {
        let replies =
            std::mem::take(&mut self.state.borrow_mut().recipients.queue(self.key).replies);
        if self.output.is_empty() {
            self.output = replies;
        } else {
            self.output.extend_from_slice(&replies);
        }
        if self.output.is_empty() {
            return Ok(());
        }
        let written = self.socket.try_write(&self.output)?;
        self.output.drain(..written);
        if self.output.is_empty() {
            self.permit.touch(now);
        }
        self.last_active = now;
        self.writing_since = (!self.output.is_empty()).then(|| self.writing_since.unwrap_or(now));
        Ok(())
    }

    /// Frees what is not in use, and charges the rest to the budget.
    fn charge(&mut self) {
        let mut state = self.state.borrow_mut();
        let ReplyQueue {
            replies,
            large,
            charge,
            ..
        } = state.recipients.queue(self.key);
        self.input.shrink_to_fit();
        self.output.shrink_to_fit();
        if large.is_empty() {
            large.shrink_to_fit();
        }
        let answers = if self.output.is_empty() {
            large.iter().map(DeferredReply::share_of_size).sum()
        } else {
            // It may hold them long after all who shared them have read theirs.
            DeferredReply::size_together(large.iter())
        };
        charge.set(self.input.len() + self.output.len() + replies.len() + answers);
    }

    /// Hands whole queries to the engine while there is room. Returns how many are pending, and whether room is left.
    fn submit_queries(&mut self, now: Instant) -> (usize, bool) {
        let state = &mut *self.state.borrow_mut();
        self.input_ended |= state.finishing;
        let large = &state.recipients.queue(self.key).large;
        let mut unsent = self.output.len() + large.iter().map(DeferredReply::size).sum::<usize>();
        let is_tight = self.permit.is_memory_tight();
        let mut rest = self.input.as_slice();
        let has_room = loop {
            let crowded = is_tight || state.recipients.tcp_pending >= WORKER_PENDING;
            let pending = &mut state.recipients.queue(self.key).pending;
            if *pending >= if crowded { FEW_PENDING } else { MAX_PENDING } || unsent >= MAX_UNSENT {
                break false;
            }
            let query;
            (query, rest) = match framing::next_query(rest) {
                Frame::Whole(query, after) => (query, after),
                Frame::TooLong(header) => {
                    self.input_ended = true;
                    (header, &[][..])
                }
                Frame::Incomplete => break true,
            };
            *pending += 1;
            state.recipients.tcp_pending += 1;
            let queued_before = state.engine.outbox.replies.bytes.len();
            state.submit(query, self.peer, Transport::Tcp, self.key, now);
            unsent += state.engine.outbox.replies.bytes.len() - queued_before
                + state.post_large_replies();
        };
        let taken = self.input.len() - rest.len();
        if taken > 0 {
            state.wake();
            self.input.drain(..taken);
            self.permit.touch(now);
            (self.last_active, self.reading_since) = (now, None);
        }
        let half_read = has_room && !self.input_ended && !self.input.is_empty();
        self.reading_since = half_read.then(|| self.reading_since.unwrap_or(now));
        (state.recipients.queue(self.key).pending, has_room)
    }

    fn deadline(&self, pending: usize, now: Instant) -> Instant {
        let state = self.state.borrow();
        let limits = &state.engine.policy().limits;
        let frame_timeout = if state.finishing {
            FINISHING_TIMEOUT
        } else {
            limits.tcp_frame_timeout
        };
        match self
            .reading_since
            .into_iter()
            .chain(self.writing_since)
            .min()
        {
            Some(since) => since + frame_timeout,
            // The engine ends every query by its zone's deadline, which is well within this.
            None if pending > 0 => now + Duration::from_secs(60),
            None => self.last_active + limits.tcp_idle_timeout,
        }
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        let mut state = self.state.borrow_mut();
        state.recipients.tcp_pending -= state.recipients.queue(self.key).pending;
        state.recipients.by_key.remove(self.key);
        state.counters.tcp_active -= 1;
        state.counters.tcp_evicted += u64::from(self.permit.is_closing());
        if state.finishing {
            state.wake();
        }
    }
}
