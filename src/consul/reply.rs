use std::time::Duration;

use super::ApiError;

/// A successful reply, with what Consul's headers say about its freshness.
#[derive(Debug, Clone)]
pub struct ApiReply<T> {
    pub body: T,
    pub index: Option<u64>,
    pub known_leader: Option<bool>,
    pub last_contact: Option<Duration>,
    /// Consul says that ACLs hid part of the body. Before 1.11 it never does.
    pub filtered_by_acls: bool,
    /// The reply came over HTTP/2.
    pub is_multiplexed: bool,
}

impl<T> ApiReply<T> {
    /// Whether the agent knows a leader and has heard from it within `max_lag`, as far as it says.
    pub fn is_in_touch(&self, max_lag: Duration) -> bool {
        self.known_leader != Some(false) && self.last_contact <= Some(max_lag)
    }

    pub fn required_index(&self) -> Result<u64, ApiError> {
        self.index
            .ok_or_else(|| ApiError::Malformed("it has no X-Consul-Index".into()))
    }

    pub(super) fn with_body<U>(&self, body: U) -> ApiReply<U> {
        ApiReply {
            body,
            index: self.index,
            known_leader: self.known_leader,
            last_contact: self.last_contact,
            filtered_by_acls: self.filtered_by_acls,
            is_multiplexed: self.is_multiplexed,
        }
    }
}
