//! Asking one server one question, and reducing its reply to what can be compared.

use std::{
    fmt::{self, Write},
    net::SocketAddr,
    time::{Duration, Instant},
};

use hickory_proto::{
    op::Message,
    rr::{
        RData, Record,
        rdata::opt::{EdnsCode, EdnsOption},
    },
};
use serde::{Deserialize, Serialize};

use crate::{
    engine::may_be_partial,
    net::exchange::{NoReply, over_tcp, over_udp, rejects_the_form},
    policy::ZoneKind,
    text::{name_text, printable, rcode_text, type_text},
    wire,
};

const EXTENDED_ERROR_OPTION: u16 = 15;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Exchange {
    pub seconds: f64,
    pub answer: Option<AnswerSummary>,
    /// Why there is no answer, or why it may be incomplete.
    pub error: Option<String>,
}

/// A reply as text, without what may differ between servers that agree.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AnswerSummary {
    pub rcode: String,
    /// The answer section as "TYPE data", sorted.
    pub records: Vec<String>,
    /// The lowest TTL among the records.
    pub ttl: Option<u32>,
    pub extended_error: Option<ExtendedErrorText>,
}

/// An extended DNS error (RFC 8914).
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExtendedErrorText {
    pub code: u16,
    pub text: String,
}

impl ExtendedErrorText {
    fn of(message: &Message) -> Option<Self> {
        let edns = message.edns.as_ref()?;
        let EdnsOption::Unknown(_, data) = edns.option(EdnsCode::from(EXTENDED_ERROR_OPTION))?
        else {
            return None;
        };
        let (code, text) = data.split_first_chunk()?;
        Some(Self {
            code: u16::from_be_bytes(*code),
            text: printable(&String::from_utf8_lossy(text)),
        })
    }
}

impl fmt::Display for ExtendedErrorText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.code, self.text.as_str()) {
            (wire::ExtendedError::STALE_ANSWER, _) => f.write_str("marked as a last good answer"),
            (wire::ExtendedError::FORGED_ANSWER, _) => f.write_str("marked as an override"),
            (code, "") => write!(f, "extended error {code}"),
            (code, text) => write!(f, "extended error {code}: {text}"),
        }
    }
}

impl AnswerSummary {
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        Message::from_vec(bytes)
            .map(|message| Self::of(&message))
            .map_err(|error| format!("malformed reply: {error}"))
    }

    pub fn of(message: &Message) -> Self {
        let mut records: Vec<_> = message.answers.iter().map(record_text).collect();
        records.sort_unstable();
        records.dedup();
        Self {
            rcode: rcode_text(message.metadata.response_code.into()),
            records,
            ttl: message.answers.iter().map(|record| record.ttl).min(),
            extended_error: ExtendedErrorText::of(message),
        }
    }

    /// Order and TTLs make no difference.
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.rcode == other.rcode && self.records == other.records
    }

    pub fn has(&self, record: &String) -> bool {
        self.records.binary_search(record).is_ok()
    }

    pub fn is_noerror(&self) -> bool {
        self.rcode == "NOERROR"
    }

    pub fn is_refused(&self) -> bool {
        self.rcode == "REFUSED"
    }

    pub fn is_nxdomain(&self) -> bool {
        self.rcode == "NXDOMAIN"
    }

    pub(super) fn cname_count(&self) -> usize {
        let cnames = self
            .records
            .iter()
            .filter(|record| record.starts_with("CNAME "));
        cnames.count()
    }

    /// Whether the gateway marked the reply as a last good answer.
    pub fn is_stale(&self) -> bool {
        self.is_marked(wire::ExtendedError::STALE_ANSWER)
    }

    pub fn is_override(&self) -> bool {
        self.is_marked(wire::ExtendedError::FORGED_ANSWER)
    }

    /// Whether the client was refused for its address.
    pub fn is_prohibited(&self) -> bool {
        self.is_marked(wire::ExtendedError::PROHIBITED)
    }

    fn is_marked(&self, code: u16) -> bool {
        self.extended_error
            .as_ref()
            .is_some_and(|error| error.code == code)
    }

    /// Whether the reply says something about the name, rather than about the server.
    pub fn is_definite(&self) -> bool {
        self.is_noerror() || self.is_nxdomain()
    }
}

fn record_text(record: &Record) -> String {
    let name = |name: &hickory_proto::rr::Name| name_text(name.to_lowercase().iter());
    let mut data = String::new();
    // Only OPT has no text form, and its type then says enough.
    let _ = match &record.data {
        RData::CNAME(target) => write!(data, "{}", name(target)),
        RData::NS(target) => write!(data, "{}", name(target)),
        RData::PTR(target) => write!(data, "{}", name(target)),
        RData::MX(mx) => write!(data, "{} {}", mx.preference, name(&mx.exchange)),
        RData::SRV(srv) => write!(
            data,
            "{} {} {} {}",
            srv.priority,
            srv.weight,
            srv.port,
            name(&srv.target)
        ),
        // Consul's serial is its clock, and would make agents seem to disagree.
        RData::SOA(soa) => write!(data, "{} {}", name(&soa.mname), name(&soa.rname)),
        other => write!(data, "{other}"),
    };
    format!(
        "{} {}",
        type_text(record.record_type().into()),
        printable(&data)
    )
}

impl Exchange {
    pub(super) fn finished(started: Instant, result: Result<AnswerSummary, String>) -> Self {
        let seconds = started.elapsed().as_secs_f64();
        match result {
            Ok(answer) => Self {
                seconds,
                answer: Some(answer),
                error: None,
            },
            Err(why) => Self {
                seconds,
                answer: None,
                error: Some(why),
            },
        }
    }

    /// Asks as the engine does: over UDP, and again over TCP if the answer may not be whole.
    /// The time is that of the first reply.
    pub async fn ask(
        server: SocketAddr,
        kind: ZoneKind,
        query: &Message,
        timeout: Duration,
    ) -> Self {
        let started = Instant::now();
        let deadline = || (Instant::now() + timeout).into();
        let in_words = |why| match why {
            NoReply::Silence => format!("no reply in {}", humantime::format_duration(timeout)),
            other => other.to_string(),
        };
        let mut query = query.clone();
        if let Some(edns) = &mut query.edns {
            edns.set_max_payload(kind.udp_size());
        }
        let mut replied = over_udp(server, &query, deadline()).await;
        if let Ok((reply, _)) = &replied
            && rejects_the_form(reply)
            && query.edns.is_some()
        {
            // The server may not know EDNS.
            query.edns = None;
            replied = over_udp(server, &query, deadline()).await;
        }
        let (reply, bytes) = match replied {
            Ok(reply) => reply,
            Err(why) => return Self::finished(started, Err(in_words(why))),
        };
        let mut exchange = Self::finished(started, Ok(AnswerSummary::of(&reply)));
        if wire::scan(&bytes, &mut None).is_some_and(|answer| may_be_partial(answer, kind)) {
            match over_tcp(server, &query, deadline()).await {
                Ok(whole) => exchange.answer = Some(AnswerSummary::of(&whole)),
                Err(why) => {
                    exchange.error = Some(format!(
                        "perhaps incomplete, since TCP failed: {}",
                        in_words(why)
                    ))
                }
            }
        }
        exchange
    }
}
