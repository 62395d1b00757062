//! Names that tend to fail together: in Consul, those of one datacenter. Each group has its own share of a zone's
//! caps and budgets, so that its trouble stays its own.

use crate::{policy::consul_name, wire};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) struct NameGroup(u8);

impl NameGroup {
    /// The services of the backends' own datacenter, named without it. They share their group with nothing.
    pub const LOCAL_SERVICES: Self = Self(0);

    /// By the label next to the zone's name, or by what it selects, as in `east.dc` and `east.peer`.
    pub fn of(name: &[u8], zone: &[u8]) -> Self {
        let labels = wire::labels(name.strip_suffix(zone).unwrap_or(name));
        let (before_last, last) = labels.fold((&[][..], &[][..]), |(_, last), label| (last, label));
        if last == b"service" {
            return Self::LOCAL_SERVICES;
        }
        let label = if consul_name::is_selector(last) {
            before_last
        } else {
            last
        };
        // Labels that differ in one byte, as datacenters' names do, never share a group.
        let hash = label
            .iter()
            .fold(0, |hash: u32, &byte| (hash * 31 + u32::from(byte)) % 255);
        Self(1 + hash as u8)
    }
}

/// A value for each group, made on first use.
pub(in crate::engine) struct PerGroup<T>(Box<[Option<Box<T>>; 256]>);

impl<T> Default for PerGroup<T> {
    fn default() -> Self {
        Self(Box::new([const { None }; 256]))
    }
}

impl<T: Default> PerGroup<T> {
    pub fn get(&mut self, group: NameGroup) -> &mut T {
        self.0[usize::from(group.0)].get_or_insert_default()
    }
}
