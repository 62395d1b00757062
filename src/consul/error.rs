use std::{error::Error, io, iter};

use reqwest::StatusCode;

use crate::{
    host::shortage::{self, Resource},
    text::excerpt,
};

/// Why a call to Consul's API failed. Each message continues the words "the HTTP API ...".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ApiError {
    #[error("is closed")]
    Closed,
    #[error("did not reply in time")]
    Timeout,
    #[error("cannot be reached ({0})")]
    Unreachable(String),
    #[error("failed the TLS handshake{0}")]
    Tls(TlsFault),
    #[error("refused the request ({0})")]
    Denied(String),
    #[error("is over its rate limit, or says that it is unavailable ({0})")]
    RateLimited(String),
    #[error("could not be asked, as {0}")]
    NotSent(Resource),
    #[error("is not asked ({0})")]
    NoCredentials(String),
    #[error("answered {code} ({text})")]
    Status { code: u16, text: String },
    #[error("sent a reply that is not Consul's ({0})")]
    Malformed(String),
}

/// A fault that has a name is explained by its remedy alone, which is shown once however many agents and readers meet it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TlsFault {
    #[error("")]
    UnknownAuthority,
    #[error("")]
    OtherName,
    #[error("")]
    OutOfDate,
    #[error("")]
    ClientCertificate,
    #[error("")]
    PortWithoutTls,
    #[error("")]
    PortWithTls,
    #[error(" ({0})")]
    Other(String),
}

impl TlsFault {
    fn of(error: &rustls::Error) -> Self {
        use rustls::{AlertDescription as Alert, CertificateError as Flaw, Error::*};
        match error {
            InvalidCertificate(Flaw::UnknownIssuer | Flaw::BadSignature) => Self::UnknownAuthority,
            InvalidCertificate(Flaw::NotValidForName | Flaw::NotValidForNameContext { .. }) => {
                Self::OtherName
            }
            InvalidCertificate(
                Flaw::Expired
                | Flaw::ExpiredContext { .. }
                | Flaw::NotValidYet
                | Flaw::NotValidYetContext { .. },
            ) => Self::OutOfDate,
            AlertReceived(
                Alert::BadCertificate
                | Alert::CertificateRequired
                | Alert::CertificateExpired
                | Alert::UnknownCA,
            ) => Self::ClientCertificate,
            InvalidMessage(rustls::InvalidMessage::InvalidContentType) => Self::PortWithoutTls,
            other => Self::Other(excerpt(&other.to_string())),
        }
    }

    fn remedy(&self) -> &'static str {
        match self {
            Self::UnknownAuthority => {
                "Consul's certificate comes from an authority that the gateway does not trust: set \
                 zones.consul.ca_file to that authority's certificate, usually consul-agent-ca.pem"
            }
            Self::OtherName => {
                "Consul's certificate is made out to another name: set zones.consul.tls_server_name to that name, \
                 usually server.DATACENTER.consul"
            }
            Self::OutOfDate => {
                "Consul's certificate has expired or is not valid yet: renew it, or correct this host's clock"
            }
            Self::ClientCertificate => {
                "Consul wants a current client certificate from its own authority: set zones.consul.cert_file, with \
                 its key, to one from `consul tls cert create -cli`"
            }
            Self::PortWithoutTls => {
                "that port does not speak TLS: give zones.consul.http Consul's HTTPS port, usually 8501, or http://"
            }
            Self::PortWithTls => "that port speaks only TLS: begin zones.consul.http with https://",
            Self::Other(_) => {
                "read the agent's log, and check that zones.consul.http names its HTTPS port"
            }
        }
    }
}

impl ApiError {
    /// Whether the error says nothing about the agent's state, so that what was known of it stands.
    pub fn is_withheld(&self) -> bool {
        matches!(self, Self::RateLimited(_) | Self::NotSent(_))
    }

    /// The next step for an operator.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Closed | Self::Timeout | Self::Unreachable(_) => {
                "check the port in zones.consul.http, the agent's client_addr, and firewalls on that port"
            }
            Self::Tls(fault) => fault.remedy(),
            Self::Denied(_) => {
                "put a valid token with node:read and service:read in zones.consul.token_file"
            }
            Self::RateLimited(_) => {
                "raise Consul's rate limit (limits.request_limits, rpc_rate or http_max_conns_per_client) or \
                 health.interval, and check any proxy before the agent"
            }
            Self::NotSent(lacking) => lacking.remedy(),
            Self::NoCredentials(_) => {
                "mend that file, or use sudo if this user may not read it; the gateway takes it up within seconds"
            }
            Self::Status { code: 500.., .. } => "read the agent's log",
            Self::Status { .. } | Self::Malformed(_) => {
                "check the scheme and port in zones.consul.http"
            }
        }
    }

    pub(super) fn from_status(status: StatusCode, body: &str) -> Self {
        let text = excerpt(body.trim());
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Self::Denied(text),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Self::RateLimited(format!("{} {text}", status.as_u16()).trim_end().into())
            }
            StatusCode::BAD_REQUEST if text.contains("HTTP request to an HTTPS server") => {
                Self::Tls(TlsFault::PortWithTls)
            }
            _ => Self::Status {
                code: status.as_u16(),
                text,
            },
        }
    }
}

impl From<reqwest::Error> for ApiError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            return Self::Timeout;
        }
        if let Some(lacking) = shortage::report_opening("call Consul's HTTP API", &error) {
            return Self::NotSent(lacking);
        }
        let outermost: &(dyn Error + 'static) = &error;
        let root = iter::successors(Some(outermost), |&error| cause(error))
            .last()
            .unwrap_or(outermost);
        if let Some(error) = root.downcast_ref() {
            return Self::Tls(TlsFault::of(error));
        }
        match root.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) => Self::Closed,
            _ => Self::Unreachable(excerpt(&root.to_string())),
        }
    }
}

/// Like `source`, which skips the error that an `io::Error` wraps.
fn cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    }
}
