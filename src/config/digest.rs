//! A short name for a configuration, which is the same on every gateway of a fleet that has it.

use std::net::Ipv4Addr;

use super::Config;
use crate::text::short_digest;

impl Config {
    /// Covers the settings in effect, however they were written, less those that differ from host to host.
    pub fn digest(&self) -> String {
        let mut shared = self.clone();
        shared.server.listen.clear();
        shared.server.identity = None;
        shared.admin.listen = (Ipv4Addr::UNSPECIFIED, 0).into();
        shared.encrypted.tls_listen.clear();
        shared.encrypted.https_listen.clear();
        for zone in &mut shared.zones {
            for backend in &mut zone.backends {
                *backend = backend.with_port_of(zone.kind);
            }
            if let Some(consul) = &mut zone.consul {
                consul.prefer_node_meta.clear();
            }
        }
        let text = serde_json::to_vec(&shared).expect("every path was read from text");
        short_digest(&text)
    }
}
