//! The kinds of value: how each may be written, and what to say when it is wrong.

use std::{
    net::{IpAddr, SocketAddr},
    path,
    time::Duration,
};

use bytesize::ByteSize;
use figment::value::Value;
use ipnet::IpNet;

use super::{BackendSpec, backend::parse_ip, keys::closest};
use crate::policy::DomainName;

/// Bounds are inclusive.
#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Switch,
    Number(u64, u64),
    Time(Duration, Duration),
    Size(ByteSize, ByteSize),
    Choice(&'static [&'static str]),
    Address,
    /// An address to bind, with the port that applies when none is written.
    Listener(u16),
    Network,
    Backend,
    Name,
    Word,
    Url,
    UrlPath,
    Path,
    /// A path, or a bare name to search for.
    Program,
    List(&'static Kind),
}

impl Kind {
    /// The limits or choices, as messages and the reference give them.
    pub fn range(self) -> Option<String> {
        let time = |time| humantime::format_duration(time).to_string();
        match self {
            Self::Number(least, most) => Some(format!("{least} to {most}")),
            Self::Time(least, most) => Some(format!("{} to {}", time(least), time(most))),
            Self::Size(least, most) => Some(format!("{} to {}", format_size(least), format_size(most))),
            Self::Choice(choices) => Some(choices.join(", ")),
            _ => None,
        }
    }

    /// Turns one value as written into the single spelling that the schema reads.
    /// Relative paths start from `folder`.
    pub(super) fn read(self, value: &Value, folder: &path::Path) -> Result<Value, String> {
        // A variable holds only text, so every kind is read from text.
        let text = match value {
            Value::String(_, text) => text.trim().to_owned(),
            Value::Bool(_, on) => on.to_string(),
            Value::Num(..) => super::problem::show(value),
            Value::Array(..) => return Err(format!("this takes one value, not a list; {}", self.advice())),
            _ => return Err(self.advice()),
        };
        match self {
            Self::Switch => Value::from(text).to_bool_lossy().map(Value::from).ok_or_else(|| self.advice()),
            Self::Number(least, most) => self.within(text.parse().ok(), least, most).map(Value::from),
            Self::Backend => text.parse::<BackendSpec>().map(|backend| backend.to_string().into()),
            Self::Name if matches!(value, Value::String(..)) => read_name(&text).map(|name| name.to_string().into()),
            Self::Path | Self::Program if !matches!(value, Value::String(..)) => Err(self.advice()),
            _ => self.read_text(&text, folder).map(Value::from),
        }
    }

    fn read_text(self, text: &str, folder: &path::Path) -> Result<String, String> {
        let is_word = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
        let read = match self {
            Self::Time(..) if text.parse::<f64>().is_ok_and(|number| number > 0.0) => {
                return Err(format!("a duration needs a unit; write \"{text}s\" or \"{text}ms\""));
            }
            Self::Time(least, most) => {
                let time = self.within(humantime::parse_duration(text).ok(), least, most)?;
                Some(humantime::format_duration(time).to_string())
            }
            Self::Size(least, most) => Some(format_size(self.within(text.parse().ok(), least, most)?)),
            Self::Choice(choices) => {
                let typed = text.to_ascii_lowercase();
                match closest(&typed, choices) {
                    Some(choice) if choice != typed => return Err(format!("did you mean {choice:?}?")),
                    choice => choice.map(String::from),
                }
            }
            Self::Address => parse_ip(text).filter(is_one_host).map(|ip| ip.to_string()),
            Self::Listener(port) => read_listener(text, port).map(|address| address.to_string()),
            Self::Network => read_network(text).map(|network| network.to_string()),
            Self::Word => is_word.then(|| text.into()),
            Self::Url => read_url(text)?,
            Self::UrlPath => (is_word && text.starts_with('/') && !text.contains(['?', '#'])).then(|| text.into()),
            Self::Path | Self::Program if text.is_empty() || text.contains(char::is_control) => None,
            Self::Path | Self::Program if text.starts_with("~/") => {
                return Err("~ is not expanded; write the whole path".into());
            }
            Self::Program if !text.contains('/') => Some(text.into()),
            Self::Path | Self::Program => folder.join(text).to_str().map(String::from),
            _ => None,
        };
        read.ok_or_else(|| self.advice())
    }

    fn within<T: PartialOrd>(self, parsed: Option<T>, least: T, most: T) -> Result<T, String> {
        match parsed {
            Some(value) if value < least => Err(format!("too small; {}", self.advice())),
            Some(value) if value > most => Err(format!("too large; {}", self.advice())),
            Some(value) => Ok(value),
            None => Err(self.advice()),
        }
    }

    fn advice(self) -> String {
        let range = self.range().unwrap_or_default();
        match self {
            Self::Switch => "write true or false".into(),
            Self::Number(..) => format!("write a whole number from {range}"),
            Self::Time(..) => format!("write a duration from {range}, with a unit: ms, s, m or h"),
            Self::Size(..) => format!("write a size from {range}, with a unit: KiB, MiB or GiB"),
            Self::Choice(_) => format!("write one of {range}"),
            Self::Address => "write one host's IP address, with no port or prefix, such as \"10.0.0.100\"".into(),
            Self::Listener(port) => {
                format!("write an IP address and a port up to 65535, such as \"0.0.0.0:{port}\" or \"[::1]:{port}\"")
            }
            Self::Network => "write a network such as \"10.0.0.0/8\" or \"fd00::/8\", or one address".into(),
            Self::Backend => "write an address or a host name, such as \"10.0.0.5:8600\"".into(),
            Self::Name => "write a domain name in quotes, such as \"dc1.consul\"".into(),
            Self::Word => "write a name with no spaces".into(),
            Self::Url => "write an http, https or unix URL, such as \"http://127.0.0.1:8500\"".into(),
            Self::UrlPath => "write a path that starts with a slash, such as \"/dns-query\"".into(),
            Self::Path | Self::Program => "write a path in quotes".into(),
            Self::List(item) => item.advice(),
        }
    }
}

/// The size in the largest unit that divides it, so that it reads back unchanged.
pub(super) fn format_size(size: ByteSize) -> String {
    let units = [(bytesize::GIB, "GiB"), (bytesize::MIB, "MiB"), (bytesize::KIB, "KiB")];
    let bytes = size.as_u64();
    let (unit, name) = units.into_iter().find(|&(unit, _)| bytes > 0 && bytes.is_multiple_of(unit)).unwrap_or((1, "B"));
    format!("{}{name}", bytes / unit)
}

fn read_name(text: &str) -> Result<DomainName, String> {
    // The problem's line shows the value already.
    let why = |error: String| error.trim_start_matches(&format!("{text:?} is ")).to_owned();
    text.parse().map_err(|error| match url::Host::parse(text) {
        Ok(ascii) if !text.is_ascii() => format!("{}; in ASCII it is \"{ascii}\"", why(error)),
        _ => why(error),
    })
}

fn is_one_host(ip: &IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast()
}

fn read_listener(text: &str, default_port: u16) -> Option<SocketAddr> {
    let mut address = text.parse().ok().or_else(|| Some(SocketAddr::new(parse_ip(text)?, default_port)))?;
    address.set_ip(address.ip().to_canonical());
    (!address.ip().is_multicast()).then_some(address)
}

fn read_network(text: &str) -> Option<IpNet> {
    const MAPPED_PREFIX: u8 = 96;
    let network = text.parse::<IpNet>().ok().or_else(|| parse_ip(text).map(IpNet::from))?.trunc();
    // Clients are compared in their IPv4 form, which a mapped network would never match.
    match network.addr().to_canonical() {
        ip if ip == network.addr() => Some(network),
        ip => IpNet::new(ip, network.prefix_len().checked_sub(MAPPED_PREFIX)?).ok(),
    }
}

fn read_url(text: &str) -> Result<Option<String>, String> {
    // Consul's own tools take a bare host and port.
    let text = if text.contains("://") { text.into() } else { format!("http://{text}") };
    let Some(url) = url::Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https" | "unix")) else {
        return Ok(None);
    };
    if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
        return Err("the URL takes no credentials or query; name a token with token_file".into());
    }
    Ok(Some(url.into()))
}
