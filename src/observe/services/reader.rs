//! Which service a query is about, for `tail`, the query log and the metrics by service.

use std::sync::Arc;

use arrayvec::ArrayVec;
use tokio::sync::watch;

use crate::{
    policy::{FixedContent, FixedType, Policy, Route, Routes, consul_name::ConsulName},
    wire::{NameBytes, rtype},
};

/// Fixed CNAMEs may form a loop.
const MAX_CNAMES: usize = 8;

/// A DNS label in lower case.
pub type Label = ArrayVec<u8, 63>;

/// What a name below Consul's domain says, whatever its spelling.
#[derive(Debug, Default)]
pub struct NamedService {
    /// `None` for a node or a prepared query.
    pub service: Option<Label>,
    pub datacenter: Option<Label>,
}

/// Reads names as the gateway routes them now, through aliases and its own CNAMEs. A reading allocates nothing.
pub struct ServiceReader {
    policies: watch::Receiver<Arc<Policy>>,
    policy: Arc<Policy>,
    routes: Routes,
}

impl ServiceReader {
    pub fn new(mut policies: watch::Receiver<Arc<Policy>>) -> Self {
        let policy = policies.borrow_and_update().clone();
        Self {
            routes: Routes::new(&policy.zones),
            policy,
            policies,
        }
    }

    /// `name` is in wire form, in any letter case.
    pub fn service(&mut self, name: &[u8]) -> Option<Label> {
        self.read(name)?.service
    }

    /// `None` if the name leads to no Consul zone.
    pub fn read(&mut self, name: &[u8]) -> Option<NamedService> {
        if self.policies.has_changed().unwrap_or(false) {
            *self = Self::new(self.policies.clone());
        }
        let mut name = name;
        for _ in 0..=MAX_CNAMES {
            let mut lower_case = NameBytes::try_from(name).ok()?;
            // A label's length is below 'A', so this leaves the lengths alone.
            lower_case.make_ascii_lowercase();
            let route = self.routes.route(&lower_case).ok()?;
            let named = match route.consul_name() {
                Some(consul_name) => NamedService::of(consul_name),
                None => NamedService::default(),
            };
            match self.cname_target(&route) {
                Some(target) if named.service.is_none() => name = target,
                _ if route.is_consul() => return Some(named),
                _ => return None,
            }
        }
        None
    }

    fn cname_target(&self, route: &Route<'_>) -> Option<&[u8]> {
        match self.policy.fixed.answer(route, rtype::CNAME)?.content {
            FixedContent::Records { set, .. } if set.rtype() == FixedType::Cname => {
                Some(set.wire_data().first()?)
            }
            _ => None,
        }
    }
}

impl NamedService {
    fn of(name: ConsulName<'_>) -> Self {
        let label = |bytes: &[u8]| Label::try_from(bytes).ok();
        Self {
            service: name.service().and_then(label),
            datacenter: name.datacenter().and_then(label),
        }
    }
}
