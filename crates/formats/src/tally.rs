//! What was seen at the addresses of one binary, before anything is known of its functions.

use std::hash::Hash;

use hotfold_base::Addr;
use rustc_hash::FxHashMap;

/// Stands for any address in another file, in the kernel or in no file at all.
pub const OUTSIDE: Addr = Addr(u64::MAX);

/// A number of samples, and their total weight in cycles, nanoseconds or the like.
///
/// Weights are turned back into samples of the mean weight, because how far an estimate trusts a count depends on its size.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Scale {
    pub samples: u64,
    pub weight: u128,
}

impl Scale {
    pub fn add(&mut self, samples: u64, weight: u64) {
        self.samples = self.samples.saturating_add(samples);
        self.weight += u128::from(weight);
    }

    pub fn with_carry(self, weight: u64, carry: &mut u128) -> u64 {
        let sum = (u128::from(weight) * u128::from(self.samples)).saturating_add(*carry);
        *carry = sum % self.weight.max(1);
        (sum / self.weight.max(1)).try_into().unwrap_or(u64::MAX)
    }
}

/// Counts that only ever add up, and saturate, so that the order in which they are added does not matter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counter<K: Hash + Eq>(FxHashMap<K, u64>);

impl<K: Hash + Eq> Default for Counter<K> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Ord + Copy> Counter<K> {
    pub fn add(&mut self, key: K, count: u64) {
        if count > 0 {
            let total = self.0.entry(key).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn total(&self) -> u64 {
        self.0.values().fold(0, |total, &count| total.saturating_add(count))
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (K, u64)> {
        self.0.iter().map(|(&key, &count)| (key, count))
    }

    fn multiply(&mut self, factor: u64) {
        self.0.values_mut().for_each(|count| *count = count.saturating_mul(factor));
    }

    /// Each remainder is carried to the next key, so that many small counts keep their sum.
    fn rescale(&mut self, scale: Scale) {
        let mut carry = scale.weight / 2;
        for (key, count) in std::mem::take(self).sorted() {
            self.add(key, scale.with_carry(count, &mut carry));
        }
    }

    pub fn sorted(&self) -> Vec<(K, u64)> {
        let mut entries: Vec<_> = self.iter().collect();
        entries.sort_unstable();
        entries
    }

    /// Adds the entries of `other`, under the keys that `map` gives them.
    pub fn add_mapped<Other: Hash + Eq + Copy>(&mut self, other: &Counter<Other>, map: impl Fn(Other) -> Option<K>) {
        for (key, &count) in other.0.iter().filter_map(|(&key, count)| Some((map(key)?, count))) {
            self.add(key, count);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Instructions that were interrupted.
    pub samples: Counter<Addr>,
    /// From call chains: an address within a call instruction, and one within the function that was running below it.
    pub frames: Counter<(Addr, Addr)>,
    /// Transfers of control, from an instruction to an instruction. Either may be [`OUTSIDE`].
    pub branches: Counter<(Addr, Addr)>,
    /// The first and the last instruction of a stretch that ran without a taken branch.
    pub runs: Counter<(Addr, Addr)>,
}

impl Tally {
    pub fn is_empty(&self) -> bool {
        self.samples.is_empty() && self.frames.is_empty() && self.branches.is_empty() && self.runs.is_empty()
    }

    /// Makes the tally count as `factor` copies of itself.
    pub fn multiply(&mut self, factor: u64) {
        self.samples.multiply(factor);
        [&mut self.frames, &mut self.branches, &mut self.runs].into_iter().for_each(|pairs| pairs.multiply(factor));
    }

    pub(crate) fn rescale(&mut self, scale: Scale) {
        self.samples.rescale(scale);
        [&mut self.frames, &mut self.branches, &mut self.runs].into_iter().for_each(|pairs| pairs.rescale(scale));
    }

    /// Adds `other`, with each address replaced by what `map` gives. An address that `map` rejects is [`OUTSIDE`].
    pub fn add_mapped(&mut self, other: &Self, map: impl Fn(Addr) -> Option<Addr>) {
        let inside = |addr| Some(addr).filter(|&addr| addr != OUTSIDE).and_then(&map);
        let anywhere = |addr| inside(addr).unwrap_or(OUTSIDE);
        self.samples.add_mapped(&other.samples, inside);
        self.frames.add_mapped(&other.frames, |(site, callee)| Some((inside(site)?, anywhere(callee))));
        self.runs.add_mapped(&other.runs, |(first, last)| Some((inside(first)?, inside(last)?)));
        self.branches.add_mapped(&other.branches, |(from, to)| {
            Some((anywhere(from), anywhere(to))).filter(|&ends| ends != (OUTSIDE, OUTSIDE))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rescaling_keeps_the_sum_of_counts_that_would_round_to_zero() {
        let mut counter = Counter::default();
        (0..100).for_each(|key| counter.add(key, 3));
        counter.rescale(Scale { samples: 10, weight: 300 });
        assert_eq!(counter.total(), 10);
    }

    #[test]
    fn a_branch_survives_mapping_if_either_end_does() {
        let (mut tally, mut mapped) = (Tally::default(), Tally::default());
        [(1, 2), (1, 20), (20, 21)].into_iter().for_each(|(from, to)| tally.branches.add((Addr(from), Addr(to)), 5));
        mapped.add_mapped(&tally, |addr| (addr.0 < 10).then_some(addr + 100));
        assert_eq!(mapped.branches.sorted(), [((Addr(101), Addr(102)), 5), ((Addr(101), OUTSIDE), 5)]);
    }
}
