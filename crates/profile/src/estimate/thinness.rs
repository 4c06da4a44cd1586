//! Whether there are samples enough.

use crate::{Kind, Matched};

/// With fewer samples than this, even a small program's layout is left to chance.
const MIN_SAMPLES: u64 = 2000;
/// The share of samples that are alone on their block estimates the share of time spent in blocks that have none
/// (Good and Turing). Beyond the first figure little is gained; the advice aims at the second.
const MAX_UNSEEN: f64 = 0.3;
const GOOD_UNSEEN: f64 = 0.15;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Thinness {
    pub samples: u64,
    /// How many times as many samples would do.
    pub factor: u64,
}

impl Thinness {
    /// `None` if the profile has enough samples, or has more than samples.
    pub fn of(profile: &Matched) -> Option<Self> {
        if profile.kinds() != [Kind::Samples] || profile.functions.iter().any(|f| f.tallies.contains_key(&Kind::Prior))
        {
            return None;
        }
        let blocks = || profile.functions.iter().flat_map(|f| f.tallies.values()).flat_map(|tally| &tally.blocks);
        let samples = blocks().fold(0, |sum: u64, &count| sum.saturating_add(count)).max(1);
        let unseen = blocks().filter(|&&count| count == 1).count() as f64 / samples as f64;
        // In large programs, the unseen share falls with about the square root of the samples.
        let factor = (unseen / GOOD_UNSEEN).powi(2).max(2.0 * MIN_SAMPLES as f64 / samples as f64);
        (samples < MIN_SAMPLES || unseen > MAX_UNSEEN).then_some(Self { samples, factor: factor.ceil() as u64 })
    }
}
