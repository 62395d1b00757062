//! A fixed-size memory of recent names or questions, in which a newer one may push an older one out.

/// Several times the names that a worker sees fail, or sees denied, in the second or two that an entry matters.
const SLOTS: usize = 1024;

pub(super) struct Recent<T>(Box<[Option<(u64, T)>]>);

impl<T: Copy> Default for Recent<T> {
    fn default() -> Self {
        Self(vec![None; SLOTS].into())
    }
}

impl<T: Copy> Recent<T> {
    pub fn get(&self, hash: u64) -> Option<T> {
        match self.0[hash as usize % SLOTS] {
            Some((held, value)) if held == hash => Some(value),
            _ => None,
        }
    }

    pub fn insert(&mut self, hash: u64, value: T) {
        self.0[hash as usize % SLOTS] = Some((hash, value));
    }

    pub fn remove(&mut self, hash: u64) {
        self.0[hash as usize % SLOTS].take_if(|(held, _)| *held == hash);
    }
}
