//! Short constructors for the nftables crate's statements.

use std::net::IpAddr;

use ipnet::IpNet;
use nftables::{
    expr::{
        BinaryOperation, CT, Expression, Fib, FibFlag, FibResult, Meta, MetaKey, NamedExpression,
        Payload, PayloadField, Prefix, SetItem,
    },
    stmt::{Counter, Mangle, Match, NAT, Operator, Set, SetOp, Statement},
};

pub type RuleTerm = Statement<'static>;
pub type Value = Expression<'static>;

/// An address family, under the names that nftables has for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IpFamily {
    header: &'static str,
    pub name: &'static str,
}

impl IpFamily {
    pub const IPV4: Self = Self {
        header: "ip",
        name: "ipv4",
    };
    pub const IPV6: Self = Self {
        header: "ip6",
        name: "ipv6",
    };

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::IPV4
        } else {
            Self::IPV6
        }
    }

    /// An address of the packet. `name` is `saddr` or `daddr`.
    pub fn address(self, name: &'static str) -> Value {
        field(self.header, name)
    }

    pub fn matches(self) -> RuleTerm {
        is(meta(MetaKey::Nfproto), word(self.name))
    }
}

pub fn word(text: impl ToString) -> Value {
    Expression::String(text.to_string().into())
}

pub fn any_of<T: ToString>(words: impl IntoIterator<Item = T>) -> Value {
    Expression::Named(NamedExpression::Set(
        words
            .into_iter()
            .map(|text| SetItem::Element(word(text)))
            .collect(),
    ))
}

pub fn network(network: IpNet) -> Value {
    let prefix = Prefix {
        addr: Box::new(word(network.network())),
        len: network.prefix_len().into(),
    };
    Expression::Named(NamedExpression::Prefix(prefix))
}

fn field(protocol: &'static str, name: &'static str) -> Value {
    let field = PayloadField {
        protocol: protocol.into(),
        field: name.into(),
    };
    Expression::Named(NamedExpression::Payload(Payload::PayloadField(field)))
}

fn meta(key: MetaKey) -> Value {
    Expression::Named(NamedExpression::Meta(Meta { key }))
}

pub fn is(left: Value, right: Value) -> RuleTerm {
    Statement::Match(Match {
        left,
        right,
        op: Operator::EQ,
    })
}

pub fn is_not(left: Value, right: Value) -> RuleTerm {
    Statement::Match(Match {
        left,
        right,
        op: Operator::NEQ,
    })
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transports {
    Udp,
    /// The first packet of a TCP connection.
    TcpOpening,
    /// Any later packet of a TCP connection.
    TcpUnderWay,
    Tcp,
    Both,
}

impl Transports {
    /// Matches these packets by a port. `name` is `sport` or `dport`.
    pub fn port(self, name: &'static str, port: u16) -> Vec<RuleTerm> {
        let on = |header| is(field(header, name), Expression::Number(port.into()));
        let syn_flag = BinaryOperation::AND(field("tcp", "flags"), word("syn"));
        let syn_flag = Expression::BinaryOperation(Box::new(syn_flag));
        match self {
            Self::Udp => vec![on("udp")],
            Self::Tcp => vec![on("tcp")],
            Self::TcpOpening => vec![on("tcp"), is(syn_flag, word("syn"))],
            Self::TcpUnderWay => vec![on("tcp"), is_not(syn_flag, word("syn"))],
            Self::Both => vec![is(meta(MetaKey::L4proto), any_of(["tcp", "udp"])), on("th")],
        }
    }
}

/// Excludes traffic that the host only routes, such as a container's.
pub fn bound_for_this_host() -> RuleTerm {
    let lookup = Fib {
        result: FibResult::Type,
        flags: [FibFlag::Daddr].into(),
    };
    is(
        Expression::Named(NamedExpression::Fib(lookup)),
        word("local"),
    )
}

/// Turns connection tracking on for the whole host, so only a table with NAT should ask.
pub fn opens_a_flow() -> RuleTerm {
    let state = CT {
        key: "state".into(),
        ..CT::default()
    };
    Statement::Match(Match {
        left: Expression::Named(NamedExpression::CT(state)),
        right: word("new"),
        op: Operator::IN,
    })
}

pub fn not_from_this_host() -> RuleTerm {
    is_not(meta(MetaKey::Iif), word("lo"))
}

/// The packet's traffic class, which nothing reads on the way to a local socket. The mark belongs to other programs.
pub fn priority() -> Value {
    meta(MetaKey::Priority)
}

/// Adds `element` to a set with timeouts, or renews it.
pub fn remember(set: &str, element: Value) -> RuleTerm {
    Statement::Set(Set {
        op: SetOp::Update,
        elem: element,
        set: format!("@{set}").into(),
    })
}

pub fn count(name: &'static str) -> RuleTerm {
    Statement::Counter(Counter::Named(name.into()))
}

pub fn assign(key: Value, value: Value) -> RuleTerm {
    Statement::Mangle(Mangle { key, value })
}

/// Edits this one packet, unlike NAT, which holds for a whole flow.
pub fn set_udp_source_port(port: u16) -> RuleTerm {
    assign(field("udp", "sport"), Expression::Number(port.into()))
}

/// Sends the packet to `port` on the incoming interface's first address, which is where a plain socket replies from.
pub fn redirect(port: u16) -> RuleTerm {
    Statement::Redirect(Some(to_port(port)))
}

/// Changes the port and keeps the address.
pub fn change_port(port: u16) -> RuleTerm {
    Statement::DNAT(Some(to_port(port)))
}

fn to_port(port: u16) -> NAT<'static> {
    NAT {
        addr: None,
        family: None,
        port: Some(Expression::Number(port.into())),
        flags: None,
    }
}
