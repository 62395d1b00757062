use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use url::Host;

use crate::policy::DomainName;

const EXPECTED: &str =
    "write one address or host name, such as \"10.0.0.5\", \"[fd00::5]:8600\" or \"consul.example.com:8600\"";

/// A backend as the operator wrote it. Without a port, the zone's kind supplies one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum BackendSpec {
    Address { ip: IpAddr, port: Option<u16> },
    Host { name: DomainName, port: Option<u16> },
}

impl FromStr for BackendSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(['/', '@', '#', '%', ' ', ',']) {
            return Err(EXPECTED.into());
        }
        let (host, port) = match text.rsplit_once(':').filter(|_| parse_ip(text).is_none()) {
            Some((host, port)) => {
                let port = port.parse::<NonZeroU16>().map_err(|_| format!("the port is not 1 to 65535; {EXPECTED}"))?;
                (host, Some(port.get()))
            }
            None => (text, None),
        };
        // The C library takes "0", "0x0" and "0.0" for addresses, as URLs do, so they are not host names.
        let loose_ip = match Host::parse(host) {
            Ok(Host::Ipv4(ip)) => Some(ip.into()),
            Err(_) if host.chars().all(|c| c.is_ascii_digit() || c == '.') => return Err(EXPECTED.into()),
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
            (Some(ip), _) => Ok(Self::Address { ip, port }),
            (None, Some(_)) => Err("write an IPv4 address as four decimal numbers with no leading zeros".into()),
            (None, None) if host.contains(['[', ':']) => Err(EXPECTED.into()),
            (None, None) => Ok(Self::Host { name: host.parse()?, port }),
        }
    }
}

/// An address, which may stand in brackets. An IPv4-mapped one becomes IPv4.
pub(super) fn parse_ip(text: &str) -> Option<IpAddr> {
    let bare = text.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text);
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
            Self::Address { ip, port: Some(port) } => SocketAddr::new(*ip, *port).fmt(f),
            Self::Address { ip, port: None } => ip.fmt(f),
            Self::Host { name, port: Some(port) } => write!(f, "{name}:{port}"),
            Self::Host { name, port: None } => name.fmt(f),
        }
    }
}
