//! A priority queue that treats nearly equal priorities as equal, and serves those in their order of arrival.
//!
//! A binary heap of a million entries spends its time on cache misses. Here the few buckets stay in cache, and each
//! is read in sequence.

use std::collections::{BTreeMap, VecDeque};

/// Priorities that agree in this many leading bits share a bucket.
const PRECISION: u32 = 9;

pub(crate) struct Queue<T> {
    buckets: BTreeMap<u64, VecDeque<T>>,
}

impl<T> Queue<T> {
    const DROPPED_BITS: u32 = f64::MANTISSA_DIGITS - PRECISION;

    pub fn new() -> Self {
        Self { buckets: BTreeMap::new() }
    }

    /// `priority` must be positive, for then floats order as their bits do.
    pub fn push(&mut self, priority: f64, item: T) {
        self.buckets.entry(priority.to_bits() >> Self::DROPPED_BITS).or_default().push_back(item);
    }

    /// Removes an item of the highest priority, and returns it with that priority rounded down.
    pub fn pop(&mut self) -> Option<(f64, T)> {
        let mut bucket = self.buckets.last_entry()?;
        let popped = (f64::from_bits(bucket.key() << Self::DROPPED_BITS), bucket.get_mut().pop_front()?);
        if bucket.get().is_empty() {
            bucket.remove();
        }
        Some(popped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_comes_first_and_near_ties_keep_their_order() {
        let mut queue = Queue::new();
        for (priority, item) in [(1.0, "low"), (8.0, "earlier"), (8.001, "later"), (64.0, "high")] {
            queue.push(priority, item);
        }
        let popped: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(popped, [(64.0, "high"), (8.0, "earlier"), (8.0, "later"), (1.0, "low")]);
    }
}
