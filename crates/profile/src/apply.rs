//! From a profile to tallies on the blocks of the program that is being optimized.

use hotfold_base::hex;
use hotfold_program::Program;
use hotfold_records::Stats;
use rayon::prelude::*;

use crate::matching::{Scale, carry_over};
use crate::{Build, Error, FunctionProfile, Kind, Profile, Staleness};

pub struct Matched {
    /// With the shapes that the program gives, sorted by address.
    pub functions: Vec<FunctionProfile>,
    pub staleness: Staleness,
    /// The builds whose profiles were used.
    pub origins: Vec<Origin>,
    /// The ids of the profiled builds that are other programs, and are ignored.
    pub unrelated: Vec<Vec<u8>>,
}

pub struct Origin {
    pub build_id: Vec<u8>,
    /// The build's total of each kind: executed instructions, or samples.
    pub weights: Vec<(Kind, u128)>,
}

impl Profile {
    pub fn matched(mut self, program: &Program) -> Result<Matched, Error> {
        self.builds.retain(|_, build| !build.functions.is_empty());
        if self.builds.is_empty() {
            return Err(Error::Empty);
        }
        // The kinds differ in their units, so each counts for as much as any other.
        let total = |kind| self.builds.values().map(|build| weight(build, kind)).sum::<u128>();
        let scale = Scale(self.kinds().into_iter().map(|kind| (kind, (total(kind).max(1) as f64).recip())).collect());
        let wanted = program.image.identity().into_owned();
        let mut matched = Matched {
            functions: Vec::new(),
            staleness: Staleness::default(),
            origins: Vec::new(),
            unrelated: Vec::new(),
        };
        for (build_id, mut build) in self.builds {
            let origin = Origin::of(build_id, &build);
            let Some(mut carried) = carry_over(&mut build, origin.build_id == wanted, program, &scale) else {
                matched.unrelated.push(origin.build_id);
                continue;
            };
            matched.functions.append(&mut carried.functions);
            matched.staleness.add(carried.staleness);
            matched.origins.push(origin);
            rayon::spawn(move || drop(build));
        }
        if matched.origins.is_empty() {
            return Err(Error::OtherProgram { found: matched.unrelated, wanted });
        }
        matched.functions.sort_by_key(|function| function.shape.addr);
        matched.functions.dedup_by(|other, sum| {
            let is_same = other.shape.addr == sum.shape.addr;
            is_same
                .then(|| {
                    sum.add(FunctionProfile { shape: Default::default(), tallies: std::mem::take(&mut other.tallies) })
                })
                .is_some()
        });
        Ok(matched)
    }
}

impl Origin {
    fn of(build_id: Vec<u8>, build: &Build) -> Self {
        let kinds = Kind::among(|| build.functions.values());
        Self { build_id, weights: kinds.into_iter().map(|kind| (kind, weight(build, kind))).collect() }
    }
}

fn weight(build: &Build, kind: Kind) -> u128 {
    build.functions.par_iter().map(|(_, function)| function.weight(kind)).sum()
}

impl Matched {
    /// Where the profile came from, and how well it fits.
    pub fn stats(&self) -> Stats {
        let name = |kind| match kind {
            Kind::Counts => "counts",
            Kind::Branches => "branches",
            Kind::Samples => "samples",
            Kind::Prior => "prior",
        };
        let mut stats = Stats::default();
        self.staleness.record(&mut stats);
        stats.add("profile.origin", self.kinds().into_iter().map(name).collect::<Vec<_>>().join("+"));
        for (origin, index) in self.origins.iter().zip(0..) {
            stats.add(format!("profile.builds.{index}.build_id"), hex(&origin.build_id));
            for &(kind, weight) in &origin.weights {
                stats.add(format!("profile.builds.{index}.{}", name(kind)), weight);
            }
        }
        stats
    }
}
