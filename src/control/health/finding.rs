//! What one health round with a backend found, in an operator's words.

use hickory_proto::op::ResponseCode;

use super::probe::{Contact, Failure, Fault};
use crate::{backend::Health, host::shortage::Resource, net::exchange::NoReply};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub health: Health,
    /// A metric label, so never renamed. `docs/consul.md` lists them all.
    pub cause: &'static str,
    pub reason: String,
    pub remedy: Option<String>,
    /// Consul itself says so, and it needs no second look.
    pub certain: bool,
}

impl Finding {
    pub const REPLAYING: &str = "replaying";
    pub const WRONG_DATACENTER: &str = "wrong_datacenter";

    pub fn new(health: Health, cause: &'static str, reason: impl Into<String>) -> Self {
        Self {
            health,
            cause,
            reason: reason.into(),
            remedy: None,
            certain: false,
        }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self {
            remedy: Some(remedy.into()),
            ..self
        }
    }

    pub fn certain(self) -> Self {
        Self {
            certain: true,
            ..self
        }
    }

    pub fn wrong_datacenter(own: &str, wanted: &str) -> Self {
        Self::new(Health::Wrong, Self::WRONG_DATACENTER, format!("it is in the wrong datacenter: {own}, not {wanted}"))
            .remedy("correct the zone's name, its backends or zones.consul.datacenter, or the agent's datacenter")
    }

    pub fn unprobed() -> Self {
        Self::new(
            Health::Unprobed,
            "unprobed",
            "its first probe has not finished",
        )
    }

    /// A round that this host spoiled. It replaces no verdict.
    pub fn not_probed(lacking: Resource) -> Self {
        let reason = format!("it is not probed yet, as {lacking}");
        Self {
            reason,
            ..Self::unprobed()
        }
        .remedy(lacking.remedy())
    }

    pub fn healthy() -> Self {
        Self::new(Health::Good, "healthy", "it answers the probe")
    }

    /// What a failed probe shows by itself.
    pub fn failed(Failure { name, fault }: &Failure, contact: Contact) -> Self {
        let health = if contact == Contact::Replied {
            Health::Wrong
        } else {
            Health::Silent
        };
        let silent = |cause, reason: String| Self::new(health, cause, reason);
        let wrong = |cause, what: &str| {
            Self::new(
                Health::Wrong,
                cause,
                format!("it answers {name} with {what}"),
            )
        };
        match fault {
            Fault::NoReply(NoReply::Silence) if contact == Contact::Replied => {
                silent("no_reply", format!("it did not answer {name} in time, though it answers other names"))
                    .remedy("check that the name's datacenter can be reached, and that the backend is not overloaded")
            }
            Fault::NoReply(NoReply::Silence) => silent("no_reply", format!("it did not answer {name} in time"))
                .remedy("check that it runs, and that no firewall drops UDP to its DNS port"),
            Fault::NoReply(NoReply::PortClosed) => silent("port_closed", "nothing listens on its DNS port".into())
                .remedy("start it, or check the address and port that it listens on"),
            Fault::NoReply(NoReply::Unreachable(error)) => {
                silent("unreachable", format!("it cannot be reached: {error}"))
                    .remedy("check its address, the route to it, and firewalls")
            }
            Fault::NoReply(NoReply::NotSent(lacking @ Resource::Permission)) => {
                silent("unreachable", format!("it cannot be asked: {lacking}")).remedy(lacking.remedy())
            }
            Fault::NoReply(NoReply::NotSent(lacking)) => Self::not_probed(*lacking),
            Fault::NoReply(NoReply::Garbage(_)) => wrong("bad_reply", "something that is not a reply to it")
                .remedy("check that the address and port are a DNS server's"),
            Fault::NoAddress => {
                wrong("no_address", "no address").remedy("set zones.probe to a name that has an address")
            }
            Fault::Rcode(ResponseCode::NXDomain) => {
                wrong("nxdomain", "NXDOMAIN").remedy("set zones.probe to a name that always exists")
            }
            Fault::Rcode(ResponseCode::ServFail) => wrong("servfail", "SERVFAIL").remedy("read its log"),
            Fault::Rcode(ResponseCode::Refused) => {
                wrong("refused", "REFUSED").remedy("check that it serves this zone, and allows the gateway's address")
            }
            Fault::Rcode(other) => wrong("bad_reply", &format!("the error \"{other}\"")).remedy("read its log"),
        }
    }
}
