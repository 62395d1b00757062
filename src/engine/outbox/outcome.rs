//! The ways in which a query can end.

/// How a query ended. Each query has exactly one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Outcome {
    /// A backend answered the flight that this query started.
    Forwarded,
    /// A backend answered a flight that this query joined.
    Coalesced,
    /// A stored answer was within its TTL.
    Cached,
    /// A stored answer was past its TTL, but the watched catalog had not changed since.
    Watched,
    /// The backends failed, and the last good answer stood in.
    Stale,
    /// One of `[[records]]` answered.
    Fixed,
    /// An operator's override answered.
    Override,
    /// The gateway gave its own name, for `id.server`.
    Identity,
    /// SERVFAIL: every backend asked gave an error.
    BackendError,
    /// SERVFAIL: no answer by the deadline.
    Timeout,
    /// SERVFAIL: the zone is known to have no working backend.
    Outage,
    /// SERVFAIL: a cap was reached.
    Shed,
    /// SERVFAIL: the query had already passed through this gateway.
    Loop,
    /// REFUSED: the client is outside an allow list.
    Denied,
    /// REFUSED: the client is over its rate limit.
    RateLimited,
    /// REFUSED: the name is in no zone.
    NoZone,
    /// REFUSED, NOTIMP, NOTAUTH or BADVERS: a transfer, a signature, or another class, opcode or EDNS version.
    Unsupported,
    /// YXDOMAIN: an alias would make a name longer than 255 bytes.
    NameTooLong,
    /// FORMERR.
    Malformed,
    /// No reply: too short to be a query, or itself a reply.
    Ignored,
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Forwarded => "forwarded",
            Self::Coalesced => "coalesced",
            Self::Cached => "cached",
            Self::Watched => "watched",
            Self::Stale => "stale",
            Self::Fixed => "fixed",
            Self::Override => "override",
            Self::Identity => "identity",
            Self::BackendError => "backend_error",
            Self::Timeout => "timeout",
            Self::Outage => "outage",
            Self::Shed => "shed",
            Self::Loop => "loop",
            Self::Denied => "denied",
            Self::RateLimited => "rate_limited",
            Self::NoZone => "no_zone",
            Self::Unsupported => "unsupported",
            Self::NameTooLong => "name_too_long",
            Self::Malformed => "malformed",
            Self::Ignored => "ignored",
        }
    }
}
