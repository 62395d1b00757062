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
    #[error("failed the TLS handshake ({0})")]
    Tls(String),
    #[error("refused the request ({0})")]
    Denied(String),
    #[error("is over its rate limit, or says that it is unavailable ({0})")]
    RateLimited(String),
    #[error("could not be asked, as {0}")]
    NotSent(Resource),
    #[error("answered {code} ({text})")]
    Status { code: u16, text: String },
    #[error("sent a reply that is not Consul's ({0})")]
    Malformed(String),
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
            Self::Tls(_) => {
                "check the scheme in zones.consul.http, ca_file, tls_server_name, cert_file and key_file"
            }
            Self::Denied(_) => {
                "put a valid token with node:read and service:read in zones.consul.token_file"
            }
            Self::RateLimited(_) => {
                "raise Consul's rate limit (limits.request_limits, rpc_rate or http_max_conns_per_client) or \
                 health.interval, and check any proxy before the agent"
            }
            Self::NotSent(lacking) => lacking.remedy(),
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
        let text = excerpt(&root.to_string());
        match root.downcast_ref::<io::Error>().map(io::Error::kind) {
            Some(io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) => Self::Closed,
            _ if root.is::<rustls::Error>() => Self::Tls(text),
            _ => Self::Unreachable(text),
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
