//! From a profile to counts on the blocks of the program that is being optimized.

use hotfold_program::Program;
use hotfold_records::{Stats, Tallied};
use rayon::prelude::*;

use crate::{Error, Profile};

pub struct Applied {
    /// With the shapes that the program gives, sorted by address.
    pub functions: Vec<Tallied>,
    pub staleness: Staleness,
}

/// The profile's weight, in executed instructions, by what became of it.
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
    pub fn apply(mut self, program: &Program) -> Result<Applied, Error> {
        self.builds.retain(|_, build| !build.functions.is_empty());
        let wanted = program.image.identity().into_owned();
        let build = match self.builds.remove(&wanted) {
            Some(build) => build,
            None if self.builds.is_empty() => return Err(Error::Empty),
            None => return Err(Error::OtherProgram { found: self.builds.into_keys().collect(), wanted }),
        };
        let weight = |function: &crate::FunctionProfile| function.counts.weight(&function.shape);
        let total: u128 =
            self.builds.values().chain([&build]).flat_map(|build| build.functions.values()).map(weight).sum();
        let matched = build.functions.into_par_iter().filter_map(|(addr, function)| {
            let shape = program.shape(&program.body(program.function_starting_at(addr)?));
            let fits = (shape.hash, shape.blocks.len(), &shape.edges)
                == (function.shape.hash, function.shape.blocks.len(), &function.shape.edges);
            fits.then_some(Tallied { shape, tally: function.counts })
        });
        let functions: Vec<_> = matched.collect();
        let exact = functions.iter().map(|function| function.tally.weight(&function.shape)).sum();
        Ok(Applied { functions, staleness: Staleness { exact, inferred: 0, lost: total.saturating_sub(exact) } })
    }
}
