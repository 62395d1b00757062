//! Whether the servers' replies to one question differ, and in which of the ways that an operator will meet.
//!
//! Two things are compared in turn. The *substance* is the rcode and the records that a server has for a client. The
//! *delivery* is how much of them comes over UDP: all, a part, or TC. A server's own answer over TCP tells the two
//! apart, so two Consul agents that each pick three records at random agree.

use serde::Serialize;

use super::asking::{Heard, Replies, Way};
use crate::{net::exchange::NoReply, trace::AnswerSummary};

/// The gravest kinds come first, and a report keeps this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DifferenceKind {
    NoReply,
    NotAllowed,
    Failure,
    OnlySomeAnswer,
    OtherRecords,
    Override,
    LastGoodAnswer,
    Changing,
    NeedsTcp,
    Trimmed,
    LoneCname,
    EmptyAnswer,
    OtherError,
}

impl DifferenceKind {
    /// The start of a group's heading, which ends with the servers that the difference singles out.
    pub fn title(self) -> &'static str {
        match self {
            Self::NoReply => "no reply from",
            Self::NotAllowed => "this host is not allowed to ask",
            Self::Failure => "an error in place of an answer from",
            Self::OnlySomeAnswer => "answered only by",
            Self::OtherRecords => "different records from",
            Self::Override => "an override on",
            Self::LastGoodAnswer => "a last good answer from",
            Self::Changing => "records that change each time, from",
            Self::NeedsTcp => "a large answer that needs TCP at",
            Self::Trimmed => "only some of the records from",
            Self::LoneCname => "a CNAME without its target's records from",
            Self::EmptyAnswer => "an empty answer in place of NXDOMAIN from",
            Self::OtherError => "a different error from",
        }
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::NoReply => {
                "Clients would wait, and then fail. If only TCP or only UDP is silent, open the port for both."
            }
            Self::NotAllowed => {
                "The gateway refuses this host's address. Add the address to `allow`, or compare from a client."
            }
            Self::Failure => {
                "The server could not get an answer that another has. On a gateway, `dnsgate trace NAME` says why."
            }
            Self::OnlySomeAnswer => {
                "Clients of the others would lose these names. An old server may have them from its hosts file or \
                 from another upstream: give the gateway [[records]] for them, or a zone that covers them."
            }
            Self::OtherRecords => {
                "The records still differed when asked again. One server may be behind, keep answers for longer, \
                 or use another Consul. On a gateway, `dnsgate trace NAME` shows each backend's answer."
            }
            Self::Override => {
                "An override holds only on the gateway where it was set. `dnsgate status` there shows it: set it \
                 on the others too, or end it with `dnsgate override remove NAME`."
            }
            Self::LastGoodAnswer => {
                "No backend of that gateway answers, so it gives what it last knew. `dnsgate status` there says why."
            }
            Self::Changing => {
                "Every server's answer changed from one try to the next, so they cannot be compared. Consul's \
                 a_record_limit does that, and so does a service whose instances never rest."
            }
            Self::NeedsTcp => {
                "The records are the same, but do not fit in a datagram. This server sets TC, so that the client \
                 asks again over TCP, where Consul would drop records. Let clients reach the port over TCP, or set \
                 oversize = \"subset\" in the gateway's zone."
            }
            Self::Trimmed => {
                "The records are the same, but over UDP this server gives a part and does not say so. Consul gives \
                 three to a client without EDNS, and a gateway gives all. Clients of the others see more instances."
            }
            Self::LoneCname => {
                "Consul gives only the CNAME of a service that is registered by host name. A gateway adds the \
                 target's records when one of its zones covers the target."
            }
            Self::EmptyAnswer => {
                "No server has records. For a name with others below it, such as service.consul, Consul says \
                 NXDOMAIN, and a gateway says that the name exists, so that resolvers go on to the full name."
            }
            Self::OtherError => {
                "No server answers. For a name outside its zones a gateway says REFUSED, and Consul may say SERVFAIL."
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServerDifference {
    pub kind: DifferenceKind,
    /// The positions of the servers that the kind's title is about.
    pub servers: Vec<usize>,
}

/// The difference that one try has shown, and the way of asking that shows it.
pub struct Sighting {
    pub difference: ServerDifference,
    pub way: Way,
}

/// What one way of asking gave, seen beside the server's answer over TCP.
#[derive(Debug, Clone, Copy)]
pub enum Delivery<'a> {
    Nothing(&'a NoReply),
    Whole(&'a AnswerSummary),
    /// Some of the records, with no TC.
    Part {
        count: usize,
        whole: &'a AnswerSummary,
    },
    /// TC, and what the client then gets over TCP, if anything.
    Truncated(Option<&'a AnswerSummary>),
}

impl<'a> Delivery<'a> {
    pub fn of(replies: &'a Replies, way: Way) -> Self {
        let reply = match way {
            Way::Plain => &replies.plain,
            Way::Edns => &replies.edns,
            Way::Tcp => &replies.tcp,
        };
        let whole = replies.tcp.as_ref().ok().map(|heard| &heard.answer);
        match (reply, whole) {
            (Err(why), _) => Self::Nothing(why),
            (Ok(heard), _) if heard.truncated && way != Way::Tcp => Self::Truncated(whole),
            (Ok(Heard { answer, .. }), Some(whole)) if is_part_of(answer, whole) => Self::Part {
                count: answer.records.len(),
                whole,
            },
            (Ok(heard), _) => Self::Whole(&heard.answer),
        }
    }

    /// The answer that the client ends up with, or would get by asking over TCP.
    pub fn substance(self) -> Option<&'a AnswerSummary> {
        match self {
            Self::Nothing(_) => None,
            Self::Whole(whole) | Self::Part { whole, .. } => Some(whole),
            Self::Truncated(whole) => whole,
        }
    }
}

fn is_part_of(part: &AnswerSummary, whole: &AnswerSummary) -> bool {
    (1..whole.records.len()).contains(&part.records.len())
        && part.records.iter().all(|record| whole.has(record))
}

impl ServerDifference {
    /// `None` if the servers agree.
    pub fn among(replies: &[Replies]) -> Option<Sighting> {
        let checks = [Self::in_substance, Self::in_truncation, Self::in_trimming];
        for check in checks {
            for way in [Way::Tcp, Way::Edns, Way::Plain] {
                let deliveries: Vec<_> = replies
                    .iter()
                    .map(|replies| Delivery::of(replies, way))
                    .collect();
                if let Some(difference) = check(&deliveries) {
                    return Some(Sighting { difference, way });
                }
            }
        }
        None
    }

    /// A difference of this kind, if some of the servers are odd and others are not.
    fn singling_out<T>(
        kind: DifferenceKind,
        all: &[T],
        is_odd: impl Fn(&T) -> bool,
    ) -> Option<Self> {
        let servers: Vec<_> = (0..all.len())
            .filter(|&index| is_odd(&all[index]))
            .collect();
        if servers.is_empty() || servers.len() == all.len() {
            return None;
        }
        Some(Self { kind, servers })
    }

    fn in_substance(deliveries: &[Delivery]) -> Option<Self> {
        use DifferenceKind::*;
        let answers: Vec<_> = deliveries
            .iter()
            .filter_map(|delivery| delivery.substance())
            .collect();
        if answers.len() < deliveries.len() {
            return Self::singling_out(NoReply, deliveries, |delivery| {
                delivery.substance().is_none()
            });
        }
        if answers.iter().all(|answer| answer.agrees_with(answers[0])) {
            return None;
        }

        let some_answer = answers.iter().any(|answer| answer.is_definite());
        let all_have_records = answers.iter().all(|answer| !answer.records.is_empty());
        let usual = most_usual(&answers);
        // The first cause that sets some servers apart from the others is the one to report.
        type IsOdd<'a> = &'a dyn Fn(&AnswerSummary) -> bool;
        let causes: [(DifferenceKind, IsOdd); _] = [
            (NotAllowed, &AnswerSummary::is_prohibited),
            (Override, &AnswerSummary::is_override),
            (LastGoodAnswer, &AnswerSummary::is_stale),
            (Failure, &|answer| {
                some_answer && !answer.is_definite() && !answer.is_refused()
            }),
            (OnlySomeAnswer, &|answer| !answer.records.is_empty()),
            (OnlySomeAnswer, &AnswerSummary::is_definite),
            (EmptyAnswer, &|answer| {
                answer.rcode == "NOERROR" && !all_have_records
            }),
            (LoneCname, &|answer| is_start_of_chain(answer, &answers)),
        ];
        for (kind, is_odd) in causes {
            if let Some(difference) = Self::singling_out(kind, &answers, |answer| is_odd(answer)) {
                return Some(difference);
            }
        }
        let kind = if some_answer {
            OtherRecords
        } else {
            OtherError
        };
        Self::singling_out(kind, &answers, |answer| !answer.agrees_with(usual))
    }

    fn in_truncation(deliveries: &[Delivery]) -> Option<Self> {
        Self::singling_out(DifferenceKind::NeedsTcp, deliveries, |delivery| {
            matches!(delivery, Delivery::Truncated(_))
        })
    }

    fn in_trimming(deliveries: &[Delivery]) -> Option<Self> {
        let part = |delivery: &Delivery| match delivery {
            Delivery::Part { count, .. } => Some(*count),
            _ => None,
        };
        let parts: Vec<_> = deliveries.iter().filter_map(part).collect();
        if parts.len() < deliveries.len() {
            return Self::singling_out(DifferenceKind::Trimmed, deliveries, |delivery| {
                part(delivery).is_some()
            });
        }
        // How many records fit varies a little with the ones that were picked.
        let largest = parts.iter().max()?;
        Self::singling_out(DifferenceKind::Trimmed, &parts, |count| {
            2 * count <= *largest
        })
    }
}

/// The answer that most servers give. A tie goes to the server that was named first.
fn most_usual<'a>(answers: &[&'a AnswerSummary]) -> &'a AnswerSummary {
    let votes = |answer: &AnswerSummary| {
        answers
            .iter()
            .filter(|other| other.agrees_with(answer))
            .count()
    };
    let mut usual = answers[0];
    for &answer in answers {
        if votes(answer) > votes(usual) {
            usual = answer;
        }
    }
    usual
}

/// Whether an answer has only CNAMEs, to which another server's answer adds more records.
fn is_start_of_chain(answer: &AnswerSummary, all: &[&AnswerSummary]) -> bool {
    answer
        .records
        .iter()
        .all(|record| record.starts_with("CNAME "))
        && all.iter().any(|other| is_part_of(answer, other))
}

#[cfg(test)]
mod tests {
    use super::{DifferenceKind::*, *};
    use crate::trace::ExtendedErrorText;

    /// An rcode, then records, `TC`, or an extended error such as `#3`.
    fn heard(text: &str) -> Result<Heard, crate::net::exchange::NoReply> {
        let mut words = text.split(',');
        let rcode = words.next().unwrap().into();
        let (marks, records): (Vec<_>, Vec<_>) =
            words.partition(|word| *word == "TC" || word.starts_with('#'));
        let code = marks
            .iter()
            .find_map(|mark| mark.strip_prefix('#')?.parse().ok());
        let answer = AnswerSummary {
            rcode,
            records: records.into_iter().map(String::from).collect(),
            ttl: None,
            extended_error: code.map(|code| ExtendedErrorText {
                code,
                text: String::new(),
            }),
        };
        match text {
            "" => Err(crate::net::exchange::NoReply::Silence),
            _ => Ok(Heard {
                answer,
                truncated: marks.contains(&"TC"),
            }),
        }
    }

    /// Each server is its reply over TCP, and after a `|` the one to a plain client if that is another.
    fn difference(servers: &[&str]) -> Option<(DifferenceKind, Vec<usize>)> {
        let replies = |text: &&str| {
            let (tcp, plain) = text.split_once('|').unwrap_or((text, text));
            Replies {
                plain: heard(plain),
                edns: heard(tcp),
                tcp: heard(tcp),
            }
        };
        let replies: Vec<_> = servers.iter().map(replies).collect();
        ServerDifference::among(&replies)
            .map(|Sighting { difference, .. }| (difference.kind, difference.servers))
    }

    #[test]
    fn servers_that_trim_or_fail_alike_agree() {
        for servers in [
            ["NOERROR,a,b,c|NOERROR,a,b", "NOERROR,a,b,c|NOERROR,b,c"],
            ["NOERROR,a,b|NOERROR,TC", "NOERROR,a,b|NOERROR,a,TC"],
            ["NOERROR,a", "NOERROR,a,#3"],
            ["SERVFAIL", "SERVFAIL,#22"],
            ["", ""],
        ] {
            assert_eq!(difference(&servers), None, "{servers:?}");
        }
    }

    #[test]
    fn each_kind_singles_out_its_server() {
        for (usual, odd, kind) in [
            ("NOERROR,a", "", NoReply),
            ("NOERROR,a", "NOERROR,a|", NoReply),
            ("NOERROR,a", "REFUSED,#18", NotAllowed),
            ("NXDOMAIN", "SERVFAIL", Failure),
            ("REFUSED,#20", "NOERROR,a", OnlySomeAnswer),
            ("NXDOMAIN", "NOERROR,a", OnlySomeAnswer),
            ("REFUSED", "NXDOMAIN", OnlySomeAnswer),
            ("NOERROR,a,b", "NOERROR,a", OtherRecords),
            ("NOERROR,a,b", "NOERROR,a,b|NOERROR,c", OtherRecords),
            ("NOERROR,a,#4", "NOERROR,b,#4", OtherRecords),
            ("NXDOMAIN", "NOERROR,b,#4", Override),
            ("SERVFAIL", "NOERROR,b,#3", LastGoodAnswer),
            ("NOERROR,a,b|NOERROR,a", "NOERROR,a,b|NOERROR,TC", NeedsTcp),
            ("NOERROR,a,b", "NOERROR,a,b|NOERROR,b", Trimmed),
            (
                "NOERROR,a,b,c|NOERROR,a,b",
                "NOERROR,a,b,c|NOERROR,b",
                Trimmed,
            ),
            ("NOERROR,A x,CNAME y", "NOERROR,CNAME y", LoneCname),
            ("NXDOMAIN", "NOERROR", EmptyAnswer),
            ("REFUSED", "SERVFAIL", OtherError),
        ] {
            assert_eq!(difference(&[usual, odd]), Some((kind, vec![1])), "{odd}");
            assert_eq!(
                difference(&[odd, usual, usual]),
                Some((kind, vec![0])),
                "{odd}"
            );
        }
    }
}
