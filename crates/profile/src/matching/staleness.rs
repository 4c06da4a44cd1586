//! How much of a profile still fits.

use hotfold_records::Stats;

/// How many of the functions that were not found the statistics name.
const LISTED_FUNCTIONS: usize = 10;

/// An amount of the profile, divided by how well it fits the new build.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Split<T> {
    /// In unchanged code.
    pub exact: T,
    /// In changed code, whose counts are inferred.
    pub inferred: T,
    pub lost: T,
}

impl<T: std::ops::AddAssign + Copy + ToString> Split<T> {
    fn add(&mut self, other: Self) {
        self.exact += other.exact;
        self.inferred += other.inferred;
        self.lost += other.lost;
    }

    fn record(&self, prefix: &str, stats: &mut Stats) {
        for (key, value) in [("exact", self.exact), ("inferred", self.inferred), ("lost", self.lost)] {
            stats.add(format!("{prefix}.{key}"), value);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Staleness {
    /// Shares of the profile's weight.
    pub weight: Split<f64>,
    pub functions: Split<u64>,
    /// The call sites that ran.
    pub call_sites: Split<u64>,
    /// The functions without a profile that were given counts, because profiled code calls them.
    pub new_functions: u64,
    /// The functions that were not found, each with its share of the weight.
    pub unmatched: Vec<(String, f64)>,
}

impl Staleness {
    pub(crate) fn add(&mut self, other: Self) {
        self.weight.add(other.weight);
        self.functions.add(other.functions);
        self.call_sites.add(other.call_sites);
        self.new_functions += other.new_functions;
        self.unmatched.extend(other.unmatched);
    }

    fn share(&self, part: f64) -> f64 {
        part / (self.weight.exact + self.weight.inferred + self.weight.lost).max(f64::MIN_POSITIVE)
    }

    /// The weight, scaled so that rounding cannot keep it from adding up to one.
    pub fn shares(&self) -> Split<f64> {
        let [inferred, lost] = [self.weight.inferred, self.weight.lost].map(|part| (self.share(part) * 1e6).round());
        Split { exact: (1e6 - inferred - lost).max(0.0) / 1e6, inferred: inferred / 1e6, lost: lost / 1e6 }
    }

    pub(crate) fn record(&self, stats: &mut Stats) {
        self.shares().record("stale", stats);
        self.functions.record("stale.functions", stats);
        stats.add("stale.functions.new", self.new_functions);
        self.call_sites.record("stale.call_sites", stats);
        let mut unmatched: Vec<_> = self.unmatched.iter().collect();
        unmatched.sort_by(|a, b| b.1.total_cmp(&a.1));
        for (rank, (name, weight)) in unmatched.into_iter().take(LISTED_FUNCTIONS).enumerate() {
            stats.add(format!("stale.unmatched.{rank}.name"), name);
            stats.add(format!("stale.unmatched.{rank}.weight"), format!("{:.6}", self.share(*weight)));
        }
    }
}
