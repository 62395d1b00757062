//! A reply that crosses threads, as one for DoT or DoH does.

use crate::{engine::DeferredReply, listen::connections::Charge};

/// Stays charged to its connection until it is dropped.
pub struct Reply {
    bytes: Vec<u8>,
    deferred: Option<DeferredReply>,
    charge: Option<Charge>,
}

impl Reply {
    /// `None` if the connection has been aborted.
    pub(super) fn new(
        bytes: &[u8],
        deferred: Option<DeferredReply>,
        mut charge: Option<Charge>,
    ) -> Option<Self> {
        if let Some(charge) = &mut charge {
            charge.set(bytes.len() + deferred.as_ref().map_or(0, DeferredReply::share_of_size));
            if charge.is_aborted() {
                return None;
            }
        }
        Some(Self {
            bytes: bytes.to_vec(),
            deferred,
            charge,
        })
    }

    pub fn is_large(&self) -> bool {
        self.deferred.is_some()
    }

    /// The message. A large one is written only now.
    pub fn message(&mut self) -> &mut Vec<u8> {
        if let Some(deferred) = self.deferred.take() {
            deferred.write(&mut self.bytes);
            if let Some(charge) = &mut self.charge {
                charge.set(self.bytes.len());
            }
        }
        &mut self.bytes
    }
}

/// Only after [`Reply::message`].
impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
