//! A backend as it is written in `backends` and `--backend`: an address or a host name, and perhaps a port.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use url::Host;

use crate::policy::{DomainName, ZoneKind};

const EXPECTED: &str = "write one address or host name, such as \"10.0.0.5\", \"[fd00::5]:8600\" or \"consul.example.com:8600\"";

/// A backend as the operator wrote it. Without a port, the zone's kind supplies one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum BackendSpec {
    /// `interface` is the name or index after the `%` of a link-local IPv6 address.
    Address {
        ip: IpAddr,
        interface: Option<String>,
        port: Option<u16>,
    },
    Host {
        name: DomainName,
        port: Option<u16>,
    },
}

impl BackendSpec {
    pub fn port(&self) -> Option<u16> {
        let (Self::Address { port, .. } | Self::Host { port, .. }) = self;
        *port
    }

    /// The backend with the usual port of `kind`, if no port was written.
    pub fn with_port_of(&self, kind: ZoneKind) -> Self {
        let mut filled = self.clone();
        let (Self::Address { port, .. } | Self::Host { port, .. }) = &mut filled;
        port.get_or_insert(kind.default_port());
        filled
    }
}

impl FromStr for BackendSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(['/', '@', '#', ' ', ',']) {
            return Err(EXPECTED.into());
        }
        if let Some((address, rest)) = text.split_once('%') {
            return parse_scoped(address, rest);
        }
        let (host, port) = split_port(text)?;
        // The C library takes "0", "0x0" and "0.0" for addresses, as URLs do, so they are not host names.
        let loose_ip = match Host::parse(host) {
            Ok(Host::Ipv4(ip)) => Some(ip.into()),
            Err(_) if host.chars().all(|c| c.is_ascii_digit() || c == '.') => {
                return Err(EXPECTED.into());
            }
            _ => None,
        };
        match (parse_ip(host), loose_ip) {
            (Some(ip), _) | (None, Some(ip)) if ip.is_unspecified() => Err(format!(
                "{ip} is an address to bind, not one to send to; \
                 write \"127.0.0.1\" for the local agent, or a server's own address"
            )),
            (Some(ip), _) if ip.is_multicast() || ip == Ipv4Addr::BROADCAST => {
                Err(format!("{ip} is not one host; {EXPECTED}"))
            }
            (Some(ip), _) => Ok(Self::Address {
                ip,
                interface: None,
                port,
            }),
            (None, Some(_)) => {
                Err("write an IPv4 address as four decimal numbers with no leading zeros".into())
            }
            (None, None) if host.contains(['[', ':']) => Err(EXPECTED.into()),
            (None, None) => Ok(Self::Host {
                name: host.parse()?,
                port,
            }),
        }
    }
}

/// Splits `HOST[:PORT]`.
fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    // The last colon of a bare IPv6 address does not begin a port.
    if parse_ip(text).is_some() {
        return Ok((text, None));
    }
    let Some((host, port)) = text.rsplit_once(':') else {
        return Ok((text, None));
    };
    match port.parse::<NonZeroU16>() {
        Ok(port) => Ok((host, Some(port.get()))),
        Err(_) => Err(format!("the port is not 1 to 65535; {EXPECTED}")),
    }
}

/// Reads `fe80::1%eth0` or `[fe80::1%eth0]:53` (RFC 4007 section 11), from the text on each side of the `%`.
fn parse_scoped(address: &str, rest: &str) -> Result<BackendSpec, String> {
    const ONLY_LINK_LOCAL: &str =
        "only a link-local IPv6 address takes an interface, as in \"[fe80::1%eth0]:53\"";
    let (interface, after) = rest.split_at(rest.find(']').unwrap_or(rest.len()));
    let is_interface_name = (1..libc::IFNAMSIZ).contains(&interface.len())
        && !interface.contains(|c: char| c.is_control() || "%:".contains(c));
    if !is_interface_name || after.contains('%') {
        return Err(ONLY_LINK_LOCAL.into());
    }
    match format!("{address}{after}").parse::<BackendSpec>()? {
        BackendSpec::Address {
            ip: IpAddr::V6(ip),
            port,
            ..
        } if ip.is_unicast_link_local() => Ok(BackendSpec::Address {
            ip: ip.into(),
            interface: Some(interface.into()),
            port,
        }),
        _ => Err(ONLY_LINK_LOCAL.into()),
    }
}

/// An address, which may stand in brackets. An IPv4-mapped one becomes IPv4.
pub(super) fn parse_ip(text: &str) -> Option<IpAddr> {
    let bare = text
        .strip_prefix('[')
        .and_then(|inner| inner.strip_suffix(']'))
        .unwrap_or(text);
    bare.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

impl TryFrom<String> for BackendSpec {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<BackendSpec> for String {
    fn from(spec: BackendSpec) -> String {
        spec.to_string()
    }
}

impl fmt::Display for BackendSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address {
                ip,
                interface: Some(name),
                port: Some(port),
            } => write!(f, "[{ip}%{name}]:{port}"),
            Self::Address {
                ip,
                interface: Some(name),
                port: None,
            } => write!(f, "{ip}%{name}"),
            Self::Address {
                ip,
                port: Some(port),
                ..
            } => SocketAddr::new(*ip, *port).fmt(f),
            Self::Address { ip, port: None, .. } => ip.fmt(f),
            Self::Host {
                name,
                port: Some(port),
            } => write!(f, "{name}:{port}"),
            Self::Host { name, port: None } => name.fmt(f),
        }
    }
}
