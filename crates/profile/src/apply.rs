//! From a profile to tallies on the blocks of the program that is being optimized.

use hotfold_program::Program;
use hotfold_records::Stats;
use rayon::prelude::*;

use crate::{Error, FunctionProfile, Kind, Profile};

pub struct Matched {
    /// With the shapes that the program gives, sorted by address.
    pub functions: Vec<FunctionProfile>,
    pub staleness: Staleness,
}

/// The profile's weight, by what became of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Staleness {
    pub exact: u128,
    pub inferred: u128,
    pub lost: u128,
}

impl Staleness {
    pub fn record(&self, stats: &mut Stats) {
        let total = (self.exact + self.inferred + self.lost).max(1) as f64;
        for (key, weight) in [("exact", self.exact), ("inferred", self.inferred), ("lost", self.lost)] {
            stats.add(format!("stale.{key}"), weight as f64 / total);
        }
    }
}

impl Profile {
    pub fn matched(mut self, program: &Program) -> Result<Matched, Error> {
        let weight = |function: &FunctionProfile| Kind::ALL.iter().map(|&kind| function.weight(kind)).sum::<u128>();
        let total: u128 = self.functions().map(weight).sum();
        self.builds.retain(|_, build| !build.functions.is_empty());
        let wanted = program.image.identity().into_owned();
        let build = match self.builds.remove(&wanted) {
            Some(build) => build,
            None if self.builds.is_empty() => return Err(Error::Empty),
            None => return Err(Error::OtherProgram { found: self.builds.into_keys().collect(), wanted }),
        };
        let matched = build.functions.into_par_iter().filter_map(|(addr, function)| {
            let shape = program.shape(&program.body(program.function_starting_at(addr)?));
            let fits = (shape.hash, shape.blocks.len(), &shape.edges)
                == (function.shape.hash, function.shape.blocks.len(), &function.shape.edges);
            fits.then_some(FunctionProfile { shape, ..function })
        });
        let functions: Vec<_> = matched.collect();
        let exact = functions.iter().map(weight).sum();
        Ok(Matched { functions, staleness: Staleness { exact, inferred: 0, lost: total.saturating_sub(exact) } })
    }
}
