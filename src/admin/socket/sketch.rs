//! The busiest keys of an endless stream, in bounded memory.

use std::{collections::HashMap, hash::Hash};

/// A key that has faded below this weight is forgotten.
const FAINTEST: f64 = 0.05;

/// A Misra-Gries summary, which never overcounts, and undercounts by at most `2 / capacity` of the total weight.
pub struct Sketch<K> {
    // Clients choose the keys, so the hasher must be std's keyed one.
    weights: HashMap<K, f64>,
    capacity: usize,
}

impl<K: Hash + Eq> Sketch<K> {
    pub fn new(capacity: usize) -> Self {
        Self {
            weights: HashMap::new(),
            capacity,
        }
    }

    pub fn add(&mut self, key: K, weight: f64) {
        *self.weights.entry(key).or_default() += weight;
        if self.weights.len() > self.capacity {
            // Taking the median from every key frees half the room at once, so the cost per key is constant.
            let mut weights: Vec<_> = self.weights.values().copied().collect();
            let (_, &mut median, _) =
                weights.select_nth_unstable_by(self.capacity / 2, f64::total_cmp);
            self.update(|weight| weight - median);
        }
    }

    /// Makes the past count for less.
    pub fn fade(&mut self, factor: f64) {
        self.update(|weight| weight * factor);
    }

    pub fn heaviest(&self, count: usize) -> Vec<(&K, f64)>
    where
        K: Ord,
    {
        let mut entries: Vec<_> = self
            .weights
            .iter()
            .map(|(key, &weight)| (key, weight))
            .collect();
        entries.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(b.0)));
        entries.truncate(count);
        entries
    }

    fn update(&mut self, change: impl Fn(f64) -> f64) {
        self.weights.retain(|_, weight| {
            *weight = change(*weight);
            *weight >= FAINTEST
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_busy_keys_in_a_flood_of_new_ones() {
        let mut sketch = Sketch::new(100);
        for turn in 0..100_000_u32 {
            let key = match turn % 20 {
                0 | 1 => 0,
                2 => 1,
                _ => turn,
            };
            sketch.add(key, 1.0);
            assert!(sketch.weights.len() <= 100);
        }
        let [(0, first), (1, second)] = sketch.heaviest(2)[..] else {
            panic!("{:?}", sketch.heaviest(2))
        };
        assert!((8_000.0..=10_000.0).contains(&first), "{first}");
        assert!((3_000.0..=5_000.0).contains(&second), "{second}");
    }

    #[test]
    fn forgets_keys_that_went_quiet() {
        let mut sketch = Sketch::new(100);
        sketch.add("once", 1.0);
        sketch.add("often", 1000.0);
        sketch.fade(0.01);
        assert_eq!(sketch.heaviest(5), [(&"often", 10.0)]);
    }
}
