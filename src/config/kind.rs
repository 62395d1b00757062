//! The kinds of value: how each may be written, and what to say when it is wrong.

use std::{
    net::{IpAddr, SocketAddr},
    path,
    time::Duration,
};

use bytesize::ByteSize;
use figment::value::Value;
use ipnet::IpNet;
use url::Url;

use super::{BackendSpec, backend::parse_ip, is_pasted_secret, keys::closest, problem::show};
use crate::policy::DomainName;

/// As much as a TXT string, or a host name, can hold.
const LONGEST_WORD: usize = 255;

#[derive(Debug, Clone, Copy)]
pub struct Key {
    pub name: &'static str,
    pub kind: Kind,
    /// A reload cannot change this key.
    pub needs_restart: bool,
}

impl Key {
    pub(super) const fn new(field: &'static str, kind: Kind) -> Self {
        // A field that is named after a keyword has the prefix "r#".
        let name = if let [b'r', b'#', ..] = field.as_bytes() {
            field.split_at(2).1
        } else {
            field
        };
        Self {
            name,
            kind,
            needs_restart: false,
        }
    }

    pub(super) const fn needs_restart(self) -> Self {
        Self {
            needs_restart: true,
            ..self
        }
    }
}

/// What a key's value must be. The bounds of a number, a time and a size are inclusive.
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
    /// Any name that a client could ask for, or a wildcard.
    RecordName,
    /// The name of a service or a prepared query, in which `*` stands for any text.
    ServicePattern,
    Word,
    /// Any text, which is not even trimmed.
    Text,
    Url,
    /// A `unix` or `tcp` URL.
    SocketUrl,
    UrlPath,
    Path,
    /// The path of a token, a certificate or a key.
    Credential,
    /// A path, or a bare name to search for.
    Program,
    List(&'static Kind),
    /// Any names, each with text.
    Pairs,
    Table(&'static [Key]),
    /// A table that repeats.
    Tables(&'static [Key]),
}

impl Kind {
    /// The limits or choices, as messages and the reference give them.
    pub fn range(self) -> Option<String> {
        let time = |time| humantime::format_duration(time).to_string();
        match self {
            Self::Number(least, most) => Some(format!("{least} to {most}")),
            Self::Time(least, most) => Some(format!("{} to {}", time(least), time(most))),
            Self::Size(least, most) => {
                Some(format!("{} to {}", format_size(least), format_size(most)))
            }
            Self::Choice(choices) => Some(choices.join(", ")),
            _ => None,
        }
    }

    /// Turns one value as written into the single spelling that the schema reads.
    /// Relative paths start from `folder`.
    pub(super) fn read(self, value: &Value, folder: &path::Path) -> Result<Value, String> {
        // A variable holds only text, so every kind is read from text.
        let text = match value {
            Value::String(_, text) if matches!(self, Self::Text) => text.clone(),
            Value::String(_, text) => text.trim().to_owned(),
            Value::Bool(_, on) => on.to_string(),
            Value::Num(..) => show(value),
            Value::Array(..) => {
                return Err(format!(
                    "this takes one value, not a list; {}",
                    self.advice()
                ));
            }
            _ => return Err(self.advice()),
        };
        let is_string = matches!(value, Value::String(..));
        match self {
            Self::Switch => Value::from(text)
                .to_bool_lossy()
                .map(Value::from)
                .ok_or_else(|| self.advice()),
            Self::Number(least, most) => {
                self.within(text.parse().ok(), least, most).map(Value::from)
            }
            Self::Backend => text
                .parse::<BackendSpec>()
                .map(|backend| backend.to_string().into()),
            Self::Name if is_string => {
                read_name(&text, str::parse).map(|name| name.to_string().into())
            }
            Self::RecordName if is_string => {
                read_name(&text, DomainName::parse_record_name).map(|name| name.to_string().into())
            }
            Self::Credential if is_pasted_secret(&folder.join(&text)) => Err(
                "this looks like the secret itself; put it in a file, and write that file's path"
                    .into(),
            ),
            Self::Credential => Self::Path.read(value, folder),
            Self::Path | Self::Program if !is_string => Err(self.advice()),
            _ => self.read_text(&text, folder).map(Value::from),
        }
    }

    /// Reads the kinds that the schema takes as strings. A helper gives `None` for text that the kind's usual advice
    /// fits, and an error when it has better advice.
    fn read_text(self, text: &str, folder: &path::Path) -> Result<String, String> {
        let is_word = !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
        let read = match self {
            Self::Time(..) if text.parse::<f64>().is_ok_and(|number| number > 0.0) => {
                return Err(format!(
                    "a duration needs a unit; write \"{text}s\" or \"{text}ms\""
                ));
            }
            Self::Time(least, most) => {
                let time = self.within(humantime::parse_duration(text).ok(), least, most)?;
                Some(humantime::format_duration(time).to_string())
            }
            Self::Size(least, most) => {
                Some(format_size(self.within(text.parse().ok(), least, most)?))
            }
            Self::Choice(choices) => read_choice(text, choices)?,
            Self::Address => read_host_address(text).map(|ip| ip.to_string()),
            Self::Listener(port) => read_listener(text, port).map(|address| address.to_string()),
            Self::Network => read_network(text).map(|network| network.to_string()),
            Self::Word if is_word && text.len() <= LONGEST_WORD => Some(text.into()),
            Self::ServicePattern => read_service_pattern(text)?,
            Self::Text => Some(text.into()),
            Self::SocketUrl => read_socket_url(text),
            Self::Url => read_url(text)?,
            Self::UrlPath if is_word && text.starts_with('/') && !text.contains(['?', '#']) => {
                Some(text.into())
            }
            Self::Path | Self::Program if text.is_empty() || text.contains(char::is_control) => {
                None
            }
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
            Self::Address => {
                "write one host's IP address, with no port or prefix, such as \"10.0.0.100\"".into()
            }
            Self::Listener(port) => {
                format!(
                    "write an IP address and a port up to 65535, such as \"0.0.0.0:{port}\" or \"[::1]:{port}\""
                )
            }
            Self::Network => {
                "write a network such as \"10.0.0.0/8\" or \"fd00::/8\", or one address".into()
            }
            Self::Backend => "write an address or a host name, such as \"10.0.0.5:8600\"".into(),
            Self::Name | Self::RecordName => {
                "write a domain name in quotes, such as \"dc1.consul\"".into()
            }
            Self::Word => {
                format!("write a name with no spaces, in at most {LONGEST_WORD} ASCII characters")
            }
            Self::ServicePattern => {
                "write the name of a service or a prepared query, such as \"pg\" or \"vault*\""
                    .into()
            }
            Self::Text => "write text in quotes".into(),
            Self::SocketUrl => {
                "write a socket such as \"unix:///run/dnstap.sock\" or \"tcp://10.0.0.9:6000\""
                    .into()
            }
            Self::Pairs => {
                "write names and values in braces, such as { zone = \"europe-west1-b\" }".into()
            }
            Self::Table(_) | Self::Tables(_) => "write a table".into(),
            Self::Url => {
                "write an http, https or unix URL, such as \"http://127.0.0.1:8500\"".into()
            }
            Self::UrlPath => "write a path that starts with a slash, such as \"/dns-query\"".into(),
            Self::Path | Self::Credential | Self::Program => "write a path in quotes".into(),
            Self::List(item) => item.advice(),
        }
    }
}

/// The size in the largest unit that divides it, so that it reads back unchanged.
pub(super) fn format_size(size: ByteSize) -> String {
    let units = [
        (bytesize::GIB, "GiB"),
        (bytesize::MIB, "MiB"),
        (bytesize::KIB, "KiB"),
    ];
    let bytes = size.as_u64();
    let (unit, name) = units
        .into_iter()
        .find(|&(unit, _)| bytes > 0 && bytes.is_multiple_of(unit))
        .unwrap_or((1, "B"));
    format!("{}{name}", bytes / unit)
}

fn read_choice(text: &str, choices: &[&str]) -> Result<Option<String>, String> {
    if let Some(chosen) = choices
        .iter()
        .find(|choice| choice.eq_ignore_ascii_case(text))
    {
        return Ok(Some(chosen.to_string()));
    }
    match closest(&text.to_ascii_lowercase(), choices) {
        Some(likely) => Err(format!("did you mean {likely:?}?")),
        None => Ok(None),
    }
}

fn read_name(
    text: &str,
    parse: fn(&str) -> Result<DomainName, String>,
) -> Result<DomainName, String> {
    if let Some(network) = read_network(text).or_else(|| read_short_network(text)) {
        return Err(advise_on_reverse_name(network));
    }
    let error = match parse(text) {
        Ok(name) => return Ok(name),
        Err(error) => error,
    };
    // The problem's line shows the value already.
    let why = error.trim_start_matches(&format!("{text:?} is "));
    match url::Host::parse(text) {
        Ok(ascii) if !text.is_ascii() => Err(format!("{why}; in ASCII it is \"{ascii}\"")),
        _ => Err(why.to_owned()),
    }
}

/// A network without its trailing zeros, such as "10/8".
fn read_short_network(text: &str) -> Option<IpNet> {
    let (octets, prefix) = text.split_once('/')?;
    let missing = 4_usize.checked_sub(octets.split('.').count())?;
    read_network(&format!("{octets}{}/{prefix}", ".0".repeat(missing)))
}

fn advise_on_reverse_name(network: IpNet) -> String {
    // A label stands for an octet of IPv4, or a nibble of IPv6.
    let label_bits = if network.addr().is_ipv4() { 8 } else { 4 };
    let labels = network.prefix_len().div_ceil(label_bits);
    let reverse = |address: IpAddr| {
        const SUFFIX_LABELS: usize = 2;
        let name = hickory_proto::rr::Name::from(address)
            .trim_to(usize::from(labels) + SUFFIX_LABELS)
            .to_ascii();
        name.trim_end_matches('.').to_owned()
    };
    let (first, last) = (reverse(network.network()), reverse(network.broadcast()));
    let what = if network.prefix_len() == network.max_prefix_len() {
        "an address"
    } else {
        "a network"
    };
    let names = if first == last {
        format!("{first:?}")
    } else {
        format!("one for each of {first:?} to {last:?}")
    };
    format!("this is {what}, not a domain name; for its reverse lookups write {names}")
}

fn read_service_pattern(text: &str) -> Result<Option<String>, String> {
    let Ok(name) = text.replace('*', "x").parse::<DomainName>() else {
        return Ok(None);
    };
    // A whole DNS name would match nothing, and so protect nothing.
    let mut later_labels = name.as_str().split('.').skip(1);
    if later_labels.any(|label| matches!(label, "service" | "query" | "consul" | "_tcp")) {
        return Err("write the name alone, such as \"pg\" for pg.service.consul".into());
    }
    if name.is_root() {
        return Ok(None);
    }
    Ok(Some(text.trim_end_matches('.').to_ascii_lowercase()))
}

fn read_host_address(text: &str) -> Option<IpAddr> {
    let ip = parse_ip(text)?;
    if ip.is_unspecified() || ip.is_multicast() {
        return None;
    }
    Some(ip)
}

fn read_listener(text: &str, default_port: u16) -> Option<SocketAddr> {
    let mut address = match text.parse() {
        Ok(address) => address,
        Err(_) => SocketAddr::new(parse_ip(text)?, default_port),
    };
    address.set_ip(address.ip().to_canonical());
    if address.ip().is_multicast() {
        return None;
    }
    Some(address)
}

fn read_network(text: &str) -> Option<IpNet> {
    const MAPPED_PREFIX: u8 = 96;
    let network = match text.parse::<IpNet>() {
        Ok(network) => network.trunc(),
        Err(_) => IpNet::from(parse_ip(text)?),
    };
    // Clients are compared in their IPv4 form, which a mapped network would never match.
    match network.addr().to_canonical() {
        ip if ip == network.addr() => Some(network),
        ip => IpNet::new(ip, network.prefix_len().checked_sub(MAPPED_PREFIX)?).ok(),
    }
}

fn read_socket_url(text: &str) -> Option<String> {
    let implied_scheme = if text.contains(":/") {
        ""
    } else if text.starts_with('/') {
        "unix://"
    } else {
        "tcp://"
    };
    let url = Url::parse(&format!("{implied_scheme}{text}")).ok()?;
    let has_path = !matches!(url.path(), "" | "/");
    let is_complete = match url.scheme() {
        "unix" => !url.has_host() && has_path,
        "tcp" => url.port().is_some_and(|port| port != 0) && !has_path,
        _ => false,
    };
    if !is_complete || has_credentials_or_query(&url) {
        return None;
    }
    Some(url.into())
}

fn read_url(text: &str) -> Result<Option<String>, String> {
    // Consul's own tools take a bare host and port.
    let text = if text.contains("://") {
        text.into()
    } else {
        format!("http://{text}")
    };
    let Ok(url) = Url::parse(&text) else {
        return Ok(None);
    };
    if !matches!(url.scheme(), "http" | "https" | "unix") {
        return Ok(None);
    }
    if has_credentials_or_query(&url) {
        return Err("the URL takes no credentials or query; name a token with token_file".into());
    }
    Ok(Some(url.into()))
}

fn has_credentials_or_query(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some() || url.query().is_some()
}
