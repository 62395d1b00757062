use std::{
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use super::{keys::ZoneKey, outcome::Transport, router::Indirection};
use crate::wire::Request;

/// Who asked, and how the reply gets back.
#[derive(Debug, Clone, Copy)]
pub struct Client {
    pub peer: SocketAddr,
    /// The address that was asked.
    pub local: IpAddr,
    /// 0 for a query of the gateway's own, which came through no listener.
    pub local_port: u16,
    pub transport: Transport,
    /// The caller's name for the socket or connection.
    pub channel: u64,
}

/// A client's query, and the moment at which it is being handled.
#[derive(Clone, Copy)]
pub(super) struct ClientQuery<'a> {
    pub client: &'a Client,
    pub request: &'a Request,
    pub question: &'a [u8],
    pub indirection: &'a Indirection,
    pub arrived: Instant,
    pub now: Instant,
}

impl ClientQuery<'_> {
    /// The zone of the name that was asked, given that of the last lookup.
    pub fn counted_in(&self, last: Option<ZoneKey>) -> Option<ZoneKey> {
        self.indirection
            .cnames
            .first()
            .map_or(last, |first| first.zone)
    }
}
