//! What a watch on Consul's catalog vouches for.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::consul_name::{ConsulName, LookupKind};

/// One generation of a zone's watch. A worker gets a new value whenever any part of it changes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Watch {
    /// The DNS address of the watched server.
    pub server: SocketAddr,
    pub datacenter: String,
    /// The catalog has not changed since then.
    pub unchanged_since: Instant,
    /// An answer asked before this may show a state that the watch never saw, such as a check that failed and
    /// recovered between two reads. It is reused for [`Watch::DOUBTED_MAX_AGE`] at most.
    pub doubted_until: Instant,
    /// The watch is not known to be alive after this.
    pub alive_until: Instant,
    /// Bounds what no index shows, such as an ACL change.
    pub max_age: Duration,
}

impl Watch {
    /// Inside the second within which every change must show.
    pub const DOUBTED_MAX_AGE: Duration = Duration::from_millis(800);

    /// Whether the watch is alive, and the watched catalog alone decides this name's answer.
    pub fn covers(&self, name: &ConsulName<'_>, now: Instant) -> bool {
        now < self.alive_until
            && matches!(name.kind(), Some(LookupKind::Service | LookupKind::Node))
            && name.has_plain_scope()
            && name
                .datacenter()
                .is_none_or(|label| label.eq_ignore_ascii_case(self.datacenter.as_bytes()))
    }

    /// Whether `backend` would still give the answer that it gave to a query sent at `sent`.
    pub fn vouches_for(
        &self,
        name: &ConsulName<'_>,
        backend: SocketAddr,
        sent: Instant,
        now: Instant,
    ) -> bool {
        let max_age = if sent < self.doubted_until {
            self.max_age.min(Self::DOUBTED_MAX_AGE)
        } else {
            self.max_age
        };
        backend == self.server
            && sent > self.unchanged_since
            && now < sent + max_age
            && self.covers(name, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::DomainName;

    const SERVER: &str = "127.0.0.1:8600";

    /// Times are in milliseconds. The generation began at 1,000, is doubted until 2,000, and is alive until 9,000.
    fn vouches(name: &str, backend: &str, sent: u64, now: u64) -> bool {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let watch = Watch {
            server: SERVER.parse().unwrap(),
            datacenter: "dc1".into(),
            unchanged_since: at(1000),
            doubted_until: at(2000),
            alive_until: at(9000),
            max_age: Duration::from_secs(5),
        };
        let name: DomainName = format!("{name}.consul").parse().unwrap();
        let name = ConsulName::parse(name.wire(), b"\x06consul\0").unwrap();
        watch.vouches_for(&name, backend.parse().unwrap(), at(sent), at(now))
    }

    #[test]
    fn only_names_that_the_local_catalog_decides_are_reused() {
        for name in [
            "web.service",
            "v1.web.service.dc1",
            "_web._tcp",
            "a.b.node",
            "web.service.dc1.dc",
        ] {
            assert!(vouches(name, SERVER, 3000, 3001), "{name}");
        }
        for name in [
            "web.service.dc2",
            "web.query",
            "web.connect",
            "web.service.east.peer",
            "web.service.a.ns",
            "web",
        ] {
            assert!(!vouches(name, SERVER, 3000, 3001), "{name}");
        }
    }

    #[test]
    fn reuse_ends_with_the_generation_the_age_and_the_watch() {
        let reused = |sent, now| vouches("web.service", SERVER, sent, now);
        assert!(!reused(999, 1001), "asked before the change");
        assert!(reused(1500, 2299) && !reused(1500, 2300), "doubted");
        assert!(reused(2000, 6999) && !reused(2000, 7000), "too old");
        assert!(
            reused(8000, 8999) && !reused(8000, 9000),
            "the watch has gone quiet"
        );
        assert!(
            !vouches("web.service", "127.0.0.2:8600", 3000, 3001),
            "another server's"
        );
    }
}
