use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use hotfold_base::Addr;
use hotfold_records::{Shape, Tally};

/// Raw integers only, so that merging is addition, in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Profile {
    /// By build id.
    pub builds: BTreeMap<Vec<u8>, Build>,
}

/// What ran in one build of a program.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Build {
    pub functions: BTreeMap<Addr, FunctionProfile>,
    /// The names of the callees of those functions, by which another build can recognise them.
    pub names: BTreeMap<Addr, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FunctionProfile {
    pub shape: Shape,
    pub tallies: BTreeMap<Kind, Tally>,
}

/// How a tally was obtained. The kinds differ in scale and in what a zero means, so they are kept apart until the end.
///
/// The order of the variants is part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Executions, counted by hotfold's instrumentation.
    Counts,
    /// Executions according to branch records or to another tool. They need not add up.
    Branches,
    /// Samples on blocks, and on the calls that call chains went through. None are on edges.
    Samples,
    /// No measurement: the executions that a sampled output was laid out for. Two of these merge to their maximum, so
    /// that it does not matter how many recordings brought one.
    Prior,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Counts, Self::Branches, Self::Samples, Self::Prior];

    /// The kinds of measurement that any of the functions has.
    pub(crate) fn among<'a, I: Iterator<Item = &'a FunctionProfile>>(functions: impl Fn() -> I) -> Vec<Self> {
        let is_there = |kind: &Self| functions().any(|function| function.tallies.contains_key(kind));
        Self::ALL.into_iter().filter(|&kind| kind != Self::Prior).filter(is_there).collect()
    }
}

impl FunctionProfile {
    pub fn new(shape: Shape, kind: Kind, tally: Tally) -> Self {
        Self { shape, tallies: [(kind, tally)].into() }
    }

    /// The function's part of one kind's total: executed instructions, or samples.
    pub fn weight(&self, kind: Kind) -> u128 {
        self.tallies.get(&kind).map_or(0, |tally| match kind {
            Kind::Counts | Kind::Branches | Kind::Prior => tally.weight(&self.shape),
            Kind::Samples => tally.blocks.iter().copied().map(u128::from).sum(),
        })
    }

    /// Adds a profile of the same shape.
    pub fn add(&mut self, other: Self) {
        for (kind, tally) in other.tallies {
            match self.tallies.entry(kind) {
                Entry::Vacant(entry) => _ = entry.insert(tally),
                Entry::Occupied(mut entry) if kind == Kind::Prior => entry.get_mut().raise_to(&tally),
                Entry::Occupied(mut entry) => entry.get_mut().add(&tally),
            }
        }
    }
}

impl Build {
    /// Two versions of hotfold may divide one function into different blocks. Then the division that sorts first is
    /// kept, so that the order of merging still does not matter.
    pub fn add(&mut self, function: FunctionProfile) {
        let encoded = |shape: &Shape| {
            let mut bytes = Vec::new();
            shape.encode(&mut bytes);
            bytes
        };
        match self.functions.entry(function.shape.addr) {
            Entry::Vacant(entry) => _ = entry.insert(function),
            Entry::Occupied(entry) => {
                let sum = entry.into_mut();
                // A stripped file has the build id of its original, but not the names.
                let name = function.shape.name.clone().max(std::mem::take(&mut sum.shape.name));
                let other = FunctionProfile { shape: Shape { name: String::new(), ..function.shape }, ..function };
                if sum.shape == other.shape {
                    sum.add(other);
                } else if encoded(&other.shape) < encoded(&sum.shape) {
                    *sum = other;
                }
                sum.shape.name = name;
            }
        }
    }
}

impl Profile {
    pub fn merge(&mut self, other: Self) {
        for (id, build) in other.builds {
            let sum = self.builds.entry(id).or_default();
            sum.names.extend(build.names);
            build.functions.into_values().for_each(|function| sum.add(function));
        }
    }

    pub fn functions(&self) -> impl Iterator<Item = &FunctionProfile> {
        self.builds.values().flat_map(|build| build.functions.values())
    }

    pub fn kinds(&self) -> Vec<Kind> {
        Kind::among(|| self.functions())
    }

    /// Makes the profile count as `factor` copies of itself.
    pub fn multiply(&mut self, factor: u64) {
        if factor == 1 {
            return;
        }
        let functions = self.builds.values_mut().flat_map(|build| build.functions.values_mut());
        let tallies = functions.flat_map(|function| &mut function.tallies);
        for (_, tally) in tallies.filter(|(kind, _)| **kind != Kind::Prior) {
            counts_mut(tally).for_each(|count| *count = count.saturating_mul(factor));
        }
    }
}

pub(crate) fn counts_mut(tally: &mut Tally) -> impl Iterator<Item = &mut u64> {
    tally.blocks.iter_mut().chain(&mut tally.edges).chain(tally.calls.values_mut())
}
