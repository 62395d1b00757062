//! One client over TCP or TLS. It may send many queries without waiting, and gets each answer when that is ready.

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use slotmap::DefaultKey;
use tokio::{io::ReadBuf, sync::Notify, task::coop, time};

use super::{
    ConnectionEnds,
    state::{Recipient, ReplyQueue, SharedState},
};
use crate::{
    engine::{DeferredReply, Transport},
    listen::{
        ClientStream,
        connections::{Permit, turn_for_large_write},
        framing::{self, NextQuery},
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

struct StreamClient<'a> {
    state: SharedState,
    key: DefaultKey,
    stream: ClientStream,
    ends: ConnectionEnds,
    permit: &'a Permit,
    input: Vec<u8>,
    /// What the stream has not yet taken.
    output: Vec<u8>,
    /// The client has shut its side, or we are about to shut ours.
    input_ended: bool,
    /// When the last query came or the last reply went.
    last_active: Instant,
    /// Since when a query has been half read.
    reading_since: Option<Instant>,
    /// While replies wait for the client to read: when it last took any.
    writing_since: Option<Instant>,
}

pub(super) fn spawn(state: SharedState, stream: ClientStream, peer: SocketAddr, permit: Permit) {
    tokio::task::spawn_local(async move {
        let wake = Rc::<Notify>::default();
        let mut connection = StreamClient::new(state, stream, peer, &permit, wake.clone());
        let talk = async {
            if connection.serve_client(&wake).await.is_ok() {
                connection.stream.close().await;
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

impl<'a> StreamClient<'a> {
    fn new(
        state: SharedState,
        stream: ClientStream,
        peer: SocketAddr,
        permit: &'a Permit,
        wake: Rc<Notify>,
    ) -> Self {
        let (replies, large, padding, input, output) = Default::default();
        let key = {
            let mut state = state.borrow_mut();
            if stream.transport() == Transport::Tcp {
                state.counters.tcp_accepted += 1;
                state.counters.tcp_active += 1;
            }
            let queue = ReplyQueue {
                replies,
                large,
                pending: 0,
                padding,
                wake,
                charge: permit.charge(),
            };
            state.recipients.by_key.insert(Recipient::Stream(queue))
        };
        Self {
            state,
            key,
            ends: ConnectionEnds {
                peer,
                local: stream.local_address(),
                transport: stream.transport(),
            },
            stream,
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
            self.write().await?;
            while self.writing_since.is_none() && self.has_large_replies() {
                self.charge();
                turn_for_large_write(self.ends.peer.ip()).await;
                self.take_large_replies();
                self.write().await?;
            }
            let now = Instant::now();
            let has_room = self.submit_queries(now);
            let pending = self.state.borrow_mut().recipients.queue(self.key).pending;
            let is_all_sent =
                pending == 0 && self.writing_since.is_none() && !self.has_large_replies();
            if self.input_ended && has_room && is_all_sent {
                return Ok(());
            }
            self.charge();
            let (deadline, is_open) = (self.deadline(pending, now), !self.input_ended);
            tokio::select! {
                biased;
                () = &mut closing, if is_open => self.input_ended = true,
                result = poll_fn(|cx| self.poll_progress(cx, has_room && is_open)) => result?,
                () = wake.notified() => {}
                () = time::sleep_until(deadline.into()) => return self.time_out(),
            }
            // A client that never pauses could otherwise keep the thread.
            coop::consume_budget().await;
        }
    }

    /// Only a connection with nothing left to send can be closed in good order.
    fn time_out(&self) -> io::Result<()> {
        self.state.borrow_mut().counters.tcp_timeouts +=
            u64::from(self.stream.transport() == Transport::Tcp);
        match self.writing_since {
            Some(_) => Err(io::ErrorKind::TimedOut.into()),
            None => Ok(()),
        }
    }

    /// Ready once the client has taken more of the output, or has sent more.
    fn poll_progress(&mut self, cx: &mut Context<'_>, wants_input: bool) -> Poll<io::Result<()>> {
        if self.writing_since.is_some() && self.send_output(cx)? {
            return Poll::Ready(Ok(()));
        }
        if !wants_input {
            return Poll::Pending;
        }
        let mut bytes = [0; READ_SIZE];
        let mut buffer = ReadBuf::new(&mut bytes);
        ready!(self.stream.poll_read(cx, &mut buffer))?;
        self.input_ended = buffer.filled().is_empty();
        self.input.extend_from_slice(buffer.filled());
        Poll::Ready(Ok(()))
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
        let ReplyQueue { large, padding, .. } = state.recipients.queue(self.key);
        while self.output.len() < WRITE_SIZE
            && let Some(reply) = large.pop_front()
        {
            padding.frame(&mut self.output, |out| reply.write(out));
        }
    }

    /// Sends as much of the replies as the client has room for, and does not wait.
    async fn write(&mut self) -> io::Result<()> {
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
        // Tokio's budget would pass for a client that does not read.
        let sending = poll_fn(|cx| Poll::Ready(self.send_output(cx)));
        coop::unconstrained(sending).await.map(drop)
    }

    /// Returns whether the client took anything. A client that does has the whole time limit again, however much is left.
    fn send_output(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let (now, mut written) = (Instant::now(), 0);
        while written < self.output.len()
            && let Poll::Ready(count) = self
                .stream
                .writer()
                .poll_write(cx, &self.output[written..])?
        {
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            written += count;
        }
        self.output.drain(..written);
        self.last_active = now;
        if self.output.is_empty() && self.stream.writer().poll_flush(cx)?.is_ready() {
            self.permit.touch(now);
            self.writing_since = None;
            return Ok(true);
        }
        if written > 0 || self.writing_since.is_none() {
            self.writing_since = Some(now);
        }
        Ok(written > 0)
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
        let answers = if self.writing_since.is_none() {
            large.iter().map(DeferredReply::share_of_size).sum()
        } else {
            // This connection may hold them long after all who shared them have read theirs.
            DeferredReply::size_together(large.iter())
        };
        charge.set(self.input.len() + self.output.len() + replies.len() + answers);
    }

    /// Hands whole queries to the engine while there is room. True if room is left.
    fn submit_queries(&mut self, now: Instant) -> bool {
        let state = &mut *self.state.borrow_mut();
        self.input_ended |= state.finishing;
        let large = &state.recipients.queue(self.key).large;
        let mut unsent = self.output.len() + large.iter().map(DeferredReply::size).sum::<usize>();
        let is_tight = self.permit.is_memory_tight();
        let mut rest = self.input.as_slice();
        let has_room = loop {
            let crowded = is_tight || state.recipients.tcp_pending >= WORKER_PENDING;
            let pending = &mut state.recipients.queue(self.key).pending;
            let most_pending = if crowded { FEW_PENDING } else { MAX_PENDING };
            if *pending >= most_pending || unsent >= MAX_UNSENT {
                break false;
            }
            let query;
            (query, rest) = match framing::next_query(rest) {
                NextQuery::Whole(query, after) => (query, after),
                NextQuery::TooLong(header) => {
                    self.input_ended = true;
                    (header, &[][..])
                }
                NextQuery::Incomplete => break true,
            };
            *pending += 1;
            state.recipients.tcp_pending += 1;
            if self.ends.transport == Transport::Tls {
                state.recipients.queue(self.key).padding.note_query(query);
            }
            let queued_before = state.engine.outbox.replies.bytes.len();
            state.submit(query, self.ends, self.key, now);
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
        if half_read {
            self.reading_since.get_or_insert(now);
        } else {
            self.reading_since = None;
        }
        has_room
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

impl Drop for StreamClient<'_> {
    fn drop(&mut self) {
        let mut state = self.state.borrow_mut();
        state.recipients.tcp_pending -= state.recipients.queue(self.key).pending;
        state.recipients.by_key.remove(self.key);
        if self.stream.transport() == Transport::Tcp {
            state.counters.tcp_active -= 1;
            state.counters.tcp_evicted += u64::from(self.permit.is_closing());
        }
        if state.finishing {
            state.wake();
        }
    }
}
