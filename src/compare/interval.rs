//! A ratio and its uncertainty, from paired measurements.
//!
//! Timings have outliers and no known distribution, so the estimate is Hodges and Lehmann's, the median of the means
//! of all pairs, and the interval is the one that belongs to it, from Wilcoxon's signed-rank test. Both work on
//! logarithms, so that swapping the files gives the reciprocal.

/// The chance that an interval misses the truth. A comparison has two, and so holds with 99% confidence.
const RISK: f64 = 0.005;
/// A difference this small comes and goes with where a file happens to lie in memory.
const NEGLIGIBLE: f64 = 1.005;
/// With fewer pairs, no interval is sure enough.
pub const FEWEST_ROUNDS: usize = 9;

/// How many times as fast the second file is as the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpeedUp {
    pub estimate: f64,
    /// The bounds within which the true value lies.
    pub low: f64,
    pub high: f64,
}

/// What can be said of the second file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Faster,
    Slower,
    /// The difference is noise, or too small to matter.
    Level,
}

impl SpeedUp {
    /// From at least [`FEWEST_ROUNDS`] pairs of positive times.
    pub(super) fn of(pairs: &[[f64; 2]]) -> Self {
        let logs: Vec<_> = pairs.iter().map(|[first, second]| (first / second).ln()).collect();
        let means = (0..logs.len()).flat_map(|one| (one..logs.len()).map(move |other| (one, other)));
        let mut means: Vec<_> = means.map(|(one, other)| (logs[one] + logs[other]) / 2.0).collect();
        let estimate = median(&mut means).exp();
        let outside = critical_rank_sum(logs.len());
        Self { estimate, low: means[outside].exp(), high: means[means.len() - 1 - outside].exp() }
    }

    pub fn verdict(&self) -> Verdict {
        match self {
            Self { low, .. } if *low > NEGLIGIBLE => Verdict::Faster,
            Self { high, .. } if *high < NEGLIGIBLE.recip() => Verdict::Slower,
            _ => Verdict::Level,
        }
    }
}

/// Leaves the values sorted.
pub(super) fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The highest sum of the ranks 1 to `n`, each counted on the toss of a coin, that lies in the lower tail.
fn critical_rank_sum(n: usize) -> usize {
    let mut chances = vec![0.0; n * (n + 1) / 4 + 1];
    chances[0] = 1.0;
    for rank in 1..=n {
        for sum in (0..chances.len()).rev() {
            chances[sum] = (chances[sum] + sum.checked_sub(rank).map_or(0.0, |without| chances[without])) / 2.0;
        }
    }
    let tails = chances.iter().scan(0.0, |tail, chance| {
        *tail += chance;
        Some(*tail)
    });
    tails.take_while(|&tail| tail <= RISK / 2.0).count().saturating_sub(1)
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;

    use super::*;

    /// Times that scatter by 10%, and now and then double.
    fn rounds(random: &mut Random, count: usize, speed_up: f64) -> Vec<[f64; 2]> {
        let mut time = || (1.0 + random.below(1000) as f64 / 10_000.0) * if random.one_in(12) { 2.0 } else { 1.0 };
        (0..count).map(|_| [time() * speed_up, time()]).collect()
    }

    #[test]
    fn rank_sums_match_an_enumeration() {
        for n in FEWEST_ROUNDS..15 {
            let sum = |signs: usize| (1..=n).filter(|rank| signs >> (rank - 1) & 1 == 1).sum::<usize>();
            let tail = |limit| (0..1 << n).filter(|&signs| sum(signs) <= limit).count() as f64 / (1 << n) as f64;
            assert!(tail(critical_rank_sum(n)) <= RISK / 2.0 && tail(critical_rank_sum(n) + 1) > RISK / 2.0);
        }
    }

    #[test]
    fn intervals_hold_the_truth() {
        let mut random = Random::new(1);
        for (count, truth) in [(FEWEST_ROUNDS, 1.0), (20, 1.0), (20, 1.3)] {
            let intervals = (0..2000).map(|_| SpeedUp::of(&rounds(&mut random, count, truth)));
            let misses = intervals.filter(|interval| !(interval.low..=interval.high).contains(&truth)).count();
            assert!((1..20).contains(&misses), "{misses} of 2000 miss");
        }
    }

    #[test]
    fn differences_show_through_outliers() {
        let mut random = Random::new(2);
        for (truth, verdict) in [(1.1, Verdict::Faster), (0.9, Verdict::Slower), (1.0, Verdict::Level)] {
            assert_eq!(SpeedUp::of(&rounds(&mut random, 80, truth)).verdict(), verdict);
        }
    }
}
