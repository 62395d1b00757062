//! The load generator, which never retries a query and checks every answer.

mod link;
mod names;
mod pending;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;

pub use self::link::Transport;
use self::link::{Buffers, Link};
pub use self::names::{Names, Records, service_name};
use self::pending::{Pending, Query};
use crate::datagrams::Poller;
use crate::dns;
use crate::udp::BATCH;

pub const SOCKETS: usize = 16;
const OUTSTANDING: usize = 256;
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// Shorter, because a lost query holds one of the outstanding places until it is given up.
const SATURATING_TIME_LIMIT: Duration = Duration::from_millis(200);
/// The longest sleep, which bounds how late the end of a run or of a query is noticed.
const TICK: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub struct Load {
    pub transport: Transport,
    /// The address that UDP queries come from.
    pub source: Ipv4Addr,
    /// Queries a second, whatever comes back. Without a rate, each reply releases the next query.
    pub rate: Option<f64>,
    /// Without a rate, how many queries wait for an answer at a time.
    pub outstanding: usize,
    /// Without a rate, the sockets take turns query by query, so that neighbours come from different ports.
    pub alternates_ports: bool,
    pub duration: Duration,
    /// Sending also ends after this many queries.
    pub most_queries: u64,
    /// A query fails unless its right answer arrives within this time.
    pub time_limit: Duration,
}

#[derive(Default)]
pub struct Tally {
    pub sent: u64,
    pub right: u64,
    /// Right answers that arrived before sending ended, which leaves out a queue's backlog.
    right_while_sending: u64,
    pub sending_time: Duration,
    /// Of right answers at a steady rate or one at a time, in ascending order.
    latencies: Vec<Duration>,
}

impl Tally {
    /// Queries whose answer was wrong, late or missing.
    pub fn failed(&self) -> u64 {
        self.sent - self.right
    }

    pub fn sent_per_second(&self) -> f64 {
        self.sent as f64 / self.sending_time.as_secs_f64()
    }

    pub fn right_per_second(&self) -> f64 {
        self.right_while_sending as f64 / self.sending_time.as_secs_f64()
    }

    /// A quantile over all queries of a steady load, in which a failed one counts as the whole time limit.
    pub fn latency(&self, quantile: f64) -> Duration {
        let rank = (self.sent.saturating_sub(1) as f64 * quantile).round() as usize;
        self.latencies.get(rank).copied().unwrap_or(TIME_LIMIT)
    }
}

impl Load {
    pub fn saturating(transport: Transport, duration: Duration) -> Self {
        Self {
            transport,
            source: Ipv4Addr::LOCALHOST,
            rate: None,
            outstanding: OUTSTANDING,
            alternates_ports: false,
            duration,
            most_queries: u64::MAX,
            time_limit: SATURATING_TIME_LIMIT,
        }
    }

    pub fn one_at_a_time(duration: Duration) -> Self {
        Self {
            outstanding: 1,
            time_limit: TIME_LIMIT,
            ..Self::saturating(Transport::Udp, duration)
        }
    }

    pub fn steady(transport: Transport, rate: f64, duration: Duration) -> Self {
        Self {
            rate: Some(rate),
            time_limit: TIME_LIMIT,
            ..Self::saturating(transport, duration)
        }
    }

    /// Sends the load to `server`, then waits for the answers that are still due.
    pub fn run(self, server: SocketAddr, names: &mut Names) -> Result<Tally> {
        self.run_until(&AtomicBool::new(false), server, names)
    }

    /// Like [`Self::run`], but sending also ends when `stop` is set.
    pub fn run_until(
        self,
        stop: &AtomicBool,
        server: SocketAddr,
        names: &mut Names,
    ) -> Result<Tally> {
        let mut query = Vec::new();
        names.write_query(0, 0, &mut query);
        let query_length = query.len();
        let links = (0..SOCKETS.min(self.outstanding))
            .map(|_| Link::open(self.transport, self.source, server));
        let links = links.collect::<Result<Vec<_>>>()?;
        let mut poller = Poller::new(&links);
        let mut run = Run {
            load: self,
            links: &links,
            names,
            query_length,
            pending: Default::default(),
            partial: Default::default(),
            buffers: Buffers::new(),
            bytes: Vec::new(),
            tally: Tally::default(),
        };

        let start = Instant::now();
        while start.elapsed() < self.duration
            && run.tally.sent < self.most_queries
            && !stop.load(Relaxed)
        {
            let pause = match self.rate {
                Some(rate) => run.send_due(rate, start)?,
                None => run.fill_windows()?,
            };
            run.receive(&mut poller, pause)?;
        }
        run.tally.sending_time = start.elapsed();
        run.tally.right_while_sending = run.tally.right;
        while run.pending.iter().any(|pending| pending.count() > 0) {
            run.receive(&mut poller, TICK)?;
        }
        run.tally.latencies.sort_unstable();
        Ok(run.tally)
    }
}

struct Run<'a> {
    load: Load,
    links: &'a [Link],
    names: &'a mut Names,
    query_length: usize,
    pending: [Pending; SOCKETS],
    partial: [Vec<u8>; SOCKETS],
    buffers: Buffers,
    bytes: Vec<u8>,
    tally: Tally,
}

impl Run<'_> {
    /// Tops up each socket's share of the outstanding queries. Returns how long to sleep.
    fn fill_windows(&mut self) -> Result<Duration> {
        let window = self.load.outstanding / self.links.len();
        let (passes, burst) = if self.load.alternates_ports {
            (window, 1)
        } else {
            (1, window)
        };
        for _ in 0..passes {
            for socket in 0..self.links.len() {
                self.send(socket, burst.min(window - self.pending[socket].count()))?;
            }
        }
        Ok(TICK)
    }

    /// Sends the next burst if it is due. Returns how long to sleep.
    fn send_due(&mut self, rate: f64, start: Instant) -> Result<Duration> {
        let burst = match self.load.transport {
            Transport::SegmentedUdp => BATCH,
            Transport::Udp | Transport::Tcp => 1,
        };
        let next_at = |sent: u64| start + Duration::from_secs_f64(sent as f64 / rate);
        // After a stall, catch up a socket-round at a time, and read replies in between.
        for _ in 0..SOCKETS {
            if Instant::now() < next_at(self.tally.sent) {
                break;
            }
            self.send(self.tally.sent as usize / burst % SOCKETS, burst)?;
        }
        let pause = next_at(self.tally.sent).saturating_duration_since(Instant::now());
        Ok(pause.min(TICK))
    }

    fn send(&mut self, socket: usize, count: usize) -> Result<()> {
        let count = (count as u64).min(self.load.most_queries - self.tally.sent);
        if count == 0 {
            return Ok(());
        }
        let sent = Instant::now();
        self.bytes.clear();
        for _ in 0..count {
            let name = self.names.next_number();
            let id = self.pending[socket].insert(Query { name, sent });
            self.names.write_query(id, name, &mut self.bytes);
        }
        self.tally.sent += count;
        self.links[socket].send(&self.bytes, self.query_length, &mut self.buffers)
    }

    fn receive(&mut self, poller: &mut Poller, pause: Duration) -> Result<()> {
        let ready = poller.wait(Some(pause))?;
        let now = Instant::now();
        for pending in &mut self.pending {
            pending.expire(now - self.load.time_limit);
        }
        for socket in ready {
            let pending = &mut self.pending[socket];
            self.links[socket].receive(&mut self.partial[socket], &mut self.buffers, |reply| {
                let Some(query) = dns::id(reply).and_then(|id| pending.remove(id)) else {
                    return;
                };
                if self
                    .names
                    .is_answered_by(query.name, reply, &mut self.bytes)
                {
                    self.tally.right += 1;
                    if self.load.rate.is_some() || self.load.outstanding == 1 {
                        self.tally.latencies.push(query.sent.elapsed());
                    }
                }
            })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[test]
    fn wrong_missing_and_repeated_answers_earn_nothing() {
        let server = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        std::thread::spawn(move || {
            for turn in 0..40 {
                let (mut query, mut reply) = ([0; 512], Vec::new());
                let (length, client) = server.recv_from(&mut query).unwrap();
                dns::write_reply(&query[..length], 0, &mut reply).unwrap();
                match turn % 4 {
                    0 => continue,
                    1 => *reply.last_mut().unwrap() ^= 1,
                    2 => _ = server.send_to(&reply, client).unwrap(),
                    _ => {}
                }
                server.send_to(&reply, client).unwrap();
            }
        });
        let load = Load {
            most_queries: 40,
            time_limit: Duration::from_secs(3),
            ..Load::saturating(Transport::Udp, Duration::from_secs(60))
        };
        let mut names = Names::new_each_time(&["consul"]);
        let tally = load.run(address, &mut names).unwrap();
        assert_eq!((tally.right, tally.failed()), (20, 20));
    }
}
