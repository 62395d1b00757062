//! What the engine wants sent, and the one place where a query ends and is counted.

mod answered;
mod deferred;
mod event;
mod outcome;
mod presentation;

use std::{collections::BTreeMap, net::SocketAddr, ops::Range, time::Instant};

use foldhash::HashMap;

pub(super) use self::presentation::Presentation;
pub use self::{
    answered::AnsweredQuery,
    deferred::DeferredReply,
    event::{EndedQuery, EventBatch, EventDetail, QueryEvent},
    outcome::Outcome,
};
use self::{
    answered::AnsweredSample,
    deferred::{LARGE_ANSWER, SharedAnswers},
};
use super::{
    keys::{AttemptKey, SocketKey},
    query::{Client, ClientQuery, Transport},
    stats::{Histogram, QueryLabels},
    upstream::Blame,
};
use crate::{
    policy::{AccessList, DomainName, Policy, RoundRequest},
    wire::{
        self, Answer, Edits, ExtendedError, Fault, Identity, Opt, Question, RewriteError, Rewriter,
        Subset, Summary, Ttl, UNFRAGMENTED_UDP_SIZE, rcode, rtype,
    },
};

/// The types that get a label of their own.
const LABELLED_TYPES: [u16; 11] = {
    use rtype::*;
    [A, AAAA, SRV, PTR, TXT, CNAME, SOA, NS, MX, HTTPS, ANY]
};
/// A burst may grow a batch's buffer past this, but it does not stay so.
const KEPT_CAPACITY: usize = 1 << 20;

/// Messages laid end to end in one reused buffer.
#[derive(Debug)]
pub struct Batch<T> {
    pub bytes: Vec<u8>,
    pub items: Vec<(T, Range<usize>)>,
}

impl<T> Default for Batch<T> {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            items: Vec::new(),
        }
    }
}

impl<T> Batch<T> {
    pub(super) fn push<R>(&mut self, to: T, write: impl FnOnce(&mut Vec<u8>) -> R) -> R {
        let start = self.bytes.len();
        let result = write(&mut self.bytes);
        self.items.push((to, start..self.bytes.len()));
        result
    }

    pub fn iter(&self) -> impl Iterator<Item = (&T, &[u8])> {
        self.items
            .iter()
            .map(|(to, range)| (to, &self.bytes[range.clone()]))
    }

    pub fn clear(&mut self) {
        self.items.clear();
        self.bytes.clear();
        self.bytes.shrink_to(KEPT_CAPACITY);
    }
}

/// A datagram's way upstream. The caller opens a socket the first time it sees it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Destination {
    pub socket: SocketKey,
    pub address: SocketAddr,
}

/// A query to make over TCP. Its result goes to `Engine::handle_fetched`.
#[derive(Debug)]
pub struct Fetch {
    pub attempt: AttemptKey,
    pub address: SocketAddr,
    pub query: Vec<u8>,
    pub deadline: Instant,
}

/// A worker has stopped using a backend for a while.
#[derive(Debug)]
pub struct Notice {
    pub backend: SocketAddr,
    pub blame: Blame,
}

#[derive(Debug, Default)]
pub struct Outbox {
    /// With `deferred`, one for each query that has ended. An empty reply means that no reply is due.
    pub replies: Batch<Client>,
    /// The large replies that do not leave by UDP.
    pub deferred: Vec<(Client, DeferredReply)>,
    pub datagrams: Batch<Destination>,
    pub fetches: Vec<Fetch>,
    pub answered: AnsweredSample,
    /// Sockets to close, after the datagrams have gone.
    pub closed: Vec<SocketKey>,
    pub notices: Vec<Notice>,
    pub rounds: Vec<RoundRequest>,
    /// Filled only while `event_detail` is set.
    pub events: EventBatch,
    pub event_detail: Option<EventDetail>,
    rules: ReplyRules,
    rewriter: Rewriter,
    shared_answers: SharedAnswers,
}

/// What the policy says about every reply.
#[derive(Debug, Default)]
struct ReplyRules {
    max_udp_size: Option<u16>,
    cloud: AccessList,
    identity: Option<Identity>,
}

impl ReplyRules {
    fn limit(&self, query: ClientQuery<'_>) -> usize {
        if query.client.transport != Transport::Udp {
            return u16::MAX.into();
        }
        let limit = query
            .request
            .udp_limit(self.max_udp_size.unwrap_or(wire::MAX_UDP_SIZE));
        let unfragmented = usize::from(UNFRAGMENTED_UDP_SIZE);
        // A balancer may send a datagram's fragments different ways, and a cloud forwarder retries over TCP.
        if limit > unfragmented
            && self.max_udp_size.is_none()
            && self.cloud.contains(query.client.peer.ip())
        {
            return unfragmented;
        }
        limit
    }

    fn opt(&self, outcome: Outcome, extended_error: Option<ExtendedError>) -> Opt<'_> {
        let nsid = match outcome {
            Outcome::Denied | Outcome::RateLimited => None,
            _ => self.identity.as_ref().map(Identity::nsid),
        };
        Opt {
            extended_error,
            nsid,
            ..Opt::plain(self.max_udp_size.unwrap_or(UNFRAGMENTED_UDP_SIZE))
        }
    }
}

/// The counts of one zone's queries, or of those that reached none.
#[derive(Default)]
pub(super) struct QueryCounts {
    pub zone: Option<DomainName>,
    queries: HashMap<QueryLabels, u64>,
    pub latency: Histogram,
    pub truncated: u64,
}

impl QueryCounts {
    pub fn queries(&self) -> BTreeMap<QueryLabels, u64> {
        self.queries
            .iter()
            .map(|(labels, count)| (*labels, *count))
            .collect()
    }
}

impl Outbox {
    pub(super) fn set_policy(&mut self, policy: &Policy) {
        let identity = policy.identity.as_deref().and_then(Identity::new);
        self.rules = ReplyRules {
            max_udp_size: policy.limits.max_udp_size,
            cloud: policy.cloud.clone(),
            identity,
        };
    }

    pub(super) fn answer(
        &mut self,
        counts: &mut QueryCounts,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        if !query.indirection.changes_answer() {
            return self.write_answer(counts, query, answer, presentation);
        }
        let mut rewriter = std::mem::take(&mut self.rewriter);
        match query
            .indirection
            .rewrite(&mut rewriter, query.question, answer, presentation)
        {
            Ok((answer, presentation)) => self.write_answer(counts, query, answer, presentation),
            Err(RewriteError::NameTooLong) => self.fail(counts, query, Outcome::NameTooLong),
            Err(RewriteError::UnknownNames) => self.fail(counts, query, Outcome::BackendError),
        }
        self.rewriter = rewriter;
    }

    fn write_answer(
        &mut self,
        counts: &mut QueryCounts,
        query: ClientQuery<'_>,
        answer: Answer<'_>,
        presentation: Presentation,
    ) {
        let udp = query.client.transport == Transport::Udp;
        let mark = |code, text| Some(ExtendedError { code, text });
        let extended_error = match presentation.outcome {
            Outcome::Stale => mark(ExtendedError::STALE_ANSWER, ""),
            Outcome::Override => mark(ExtendedError::FORGED_ANSWER, "override"),
            _ => None,
        };
        let subset = if !presentation.subset || !udp {
            None
        } else if presentation.is_ordered {
            Some(Subset::First)
        } else {
            Some(Subset::For(query.client.peer.ip()))
        };
        let edits = Edits {
            limit: self.rules.limit(query),
            ttl: presentation.ttl,
            rotation: presentation.rotation,
            subset,
            opt: Opt {
                scoped: presentation.scoped,
                ..self.rules.opt(presentation.outcome, extended_error)
            },
        };
        if !udp && answer.size() > LARGE_ANSWER {
            let reply = self.shared_answers.defer(query, answer, &edits);
            return self.defer(counts, query, reply, presentation);
        }
        let write =
            |out: &mut _| wire::write_answer(out, query.request, query.question, answer, &edits);
        let summary = self.replies.push(*query.client, write);
        self.count(
            counts,
            query,
            presentation.outcome,
            summary,
            presentation.backend,
        );
    }

    fn defer(
        &mut self,
        counts: &mut QueryCounts,
        query: ClientQuery<'_>,
        reply: DeferredReply,
        shown: Presentation,
    ) {
        // An event takes its bytes from the last of the replies.
        let length = self.replies.bytes.len();
        self.replies.push(*query.client, |out| {
            if self.event_detail == Some(EventDetail::WithReply) {
                reply.write(out);
            }
        });
        self.count(counts, query, shown.outcome, reply.summary(), shown.backend);
        self.replies.items.pop();
        self.replies.bytes.truncate(length);
        self.deferred.push((*query.client, reply));
    }

    /// Ends a query with the error that belongs to `outcome`.
    pub(super) fn fail(
        &mut self,
        counts: &mut QueryCounts,
        query: ClientQuery<'_>,
        outcome: Outcome,
    ) {
        use ExtendedError as Error;
        let (rcode, code, text) = match outcome {
            // These two may go to a forged address, so they carry no text to amplify.
            Outcome::Denied => (rcode::REFUSED, Error::PROHIBITED, ""),
            Outcome::RateLimited => (rcode::REFUSED, Error::OTHER, ""),
            Outcome::NoZone => (rcode::REFUSED, Error::NOT_AUTHORITATIVE, ""),
            Outcome::Timeout => (
                rcode::SERVFAIL,
                Error::NO_REACHABLE_AUTHORITY,
                "no backend answered in time",
            ),
            Outcome::Outage => (
                rcode::SERVFAIL,
                Error::NO_REACHABLE_AUTHORITY,
                "every backend is down",
            ),
            Outcome::Shed => (
                rcode::SERVFAIL,
                Error::OTHER,
                "too many queries are waiting",
            ),
            Outcome::NameTooLong => (
                rcode::YXDOMAIN,
                Error::OTHER,
                "the alias makes a name too long",
            ),
            Outcome::Loop => (rcode::SERVFAIL, Error::OTHER, "forwarding loop"),
            _ => (
                rcode::SERVFAIL,
                Error::NETWORK_ERROR,
                "no backend could answer",
            ),
        };
        let opt = self.rules.opt(outcome, Some(Error { code, text }));
        let write = |out: &mut _| wire::write_error(out, query.request, query.question, rcode, opt);
        let summary = self.replies.push(*query.client, write);
        self.count(counts, query, outcome, summary, None);
    }

    /// Ends a query that cannot be forwarded as it is.
    pub(super) fn reject(
        &mut self,
        counts: &mut QueryCounts,
        query: ClientQuery<'_>,
        fault: Fault,
        packet: &[u8],
    ) {
        if fault == Fault::Unserved
            && let Some(identity) = &self.rules.identity
            && let Some(answer) = identity.answer_to(query.question)
        {
            let opt = self.rules.opt(Outcome::Identity, None);
            let edits = Edits {
                limit: self.rules.limit(query),
                ttl: Ttl::Aged(0),
                rotation: 0,
                subset: None,
                opt,
            };
            let write = |out: &mut _| {
                wire::write_answer(out, query.request, query.question, answer, &edits)
            };
            let summary = self.replies.push(*query.client, write);
            return self.count(counts, query, Outcome::Identity, summary, None);
        }
        let unsupported = |text| {
            Some(ExtendedError {
                code: ExtendedError::NOT_SUPPORTED,
                text,
            })
        };
        let (outcome, rcode, reason) = match fault {
            Fault::Malformed => (Outcome::Malformed, rcode::FORMERR, None),
            Fault::Opcode => (Outcome::Unsupported, rcode::NOTIMP, unsupported("")),
            Fault::EdnsVersion => (Outcome::Unsupported, rcode::BADVERS, None),
            Fault::Unserved => (Outcome::Unsupported, rcode::REFUSED, unsupported("")),
            Fault::Signed => (
                Outcome::Unsupported,
                rcode::NOTAUTH,
                unsupported("TSIG and SIG(0) are not supported"),
            ),
        };
        let opt = self.rules.opt(outcome, reason);
        let summary = self.replies.push(*query.client, |out| {
            let start = out.len();
            let summary = wire::write_error(out, query.request, query.question, rcode, opt);
            if fault == Fault::Signed {
                wire::append_bad_key(out, start, packet, query.question);
            }
            summary
        });
        self.count(counts, query, outcome, summary, None);
    }

    pub(super) fn ignore(&mut self, counts: &mut QueryCounts, client: &Client) {
        self.replies.push(*client, |_| {});
        let labels = QueryLabels {
            transport: client.transport,
            qtype: 0,
            rcode: 0,
            outcome: Outcome::Ignored,
        };
        *counts.queries.entry(labels).or_default() += 1;
    }

    fn count(
        &mut self,
        counts: &mut QueryCounts,
        query: ClientQuery<'_>,
        outcome: Outcome,
        sent: Summary,
        backend: Option<SocketAddr>,
    ) {
        let (name, qtype) = Question::split(query.question);
        let Client {
            peer: client,
            transport,
            ..
        } = *query.client;
        let labelled = if LABELLED_TYPES.contains(&qtype) {
            qtype
        } else {
            0
        };
        let labels = QueryLabels {
            transport,
            qtype: labelled,
            rcode: sent.rcode,
            outcome,
        };
        *counts.queries.entry(labels).or_default() += 1;
        let latency = query.now - query.arrived;
        counts.latency.record(latency);
        counts.truncated += u64::from(sent.truncated);
        let zone = counts.zone.as_ref().map_or("", DomainName::as_str);
        if matches!(sent.rcode, rcode::NOERROR | rcode::NXDOMAIN) {
            self.answered
                .note(client.ip(), zone, name, qtype, query.now);
        }
        if let Some(detail) = self.event_detail {
            let query = EndedQuery {
                at: query.now,
                client,
                local: SocketAddr::new(query.client.local, query.client.local_port),
                transport,
                qtype,
                outcome,
                rcode: sent.rcode,
                answers: sent.answers,
                truncated: sent.truncated,
                backend,
                latency,
            };
            let reply = match (detail, self.replies.items.last()) {
                (EventDetail::WithReply, Some((_, range))) => &self.replies.bytes[range.clone()],
                _ => &[],
            };
            self.events.push(QueryEvent {
                query: &query,
                name,
                zone,
                reply,
            });
        }
    }

    /// Forgets everything that has been carried out.
    pub fn clear(&mut self) {
        self.replies.clear();
        self.deferred.clear();
        self.datagrams.clear();
        self.fetches.clear();
        self.closed.clear();
        self.notices.clear();
        self.rounds.clear();
        self.events.clear();
    }
}
