//! The counts files that instrumented programs write.

use hotfold_base::{Addr, Malformed};
use hotfold_records::Error;
use hotfold_records::counts::{CountsFile, IndirectCall};
use rayon::prelude::*;

use crate::{Build, FunctionProfile, Kind, Profile};

impl Profile {
    pub fn from_counts(bytes: &[u8]) -> Result<Self, Error> {
        Self::from_counts_file(&CountsFile::parse(bytes)?)
    }

    pub fn from_counts_file(file: &CountsFile) -> Result<Self, Error> {
        let mut rest = &file.totals[..];
        let functions = file.description.functions.iter().map(|function| {
            let values;
            (values, rest) = rest.split_at(function.counters as usize);
            (function, values)
        });
        let ran: Vec<_> = functions.filter(|(_, values)| values.iter().any(|&value| value > 0)).collect();
        let decoded = ran.into_par_iter().map(|(function, values)| function.decode(file.geometry.version, values));
        // A word that only paces the recorder may be all that is not zero.
        let decoded = decoded.filter(|it| !it.as_ref().is_ok_and(|it| it.1.blocks.iter().all(|&count| count == 0)));
        let functions =
            decoded.map(|it| it.map(|(shape, counts)| (shape.addr, FunctionProfile::new(shape, Kind::Counts, counts))));
        let mut build = Build { functions: functions.collect::<Result<_, Malformed>>()?, ..Build::default() };

        let mut calls = file.indirect_calls.clone();
        calls.sort_unstable_by_key(|call| (call.site, call.target));
        for calls in calls.chunk_by(|left, right| left.site == right.site) {
            add_targets(&mut build, calls, file.geometry.version > 1);
        }
        let sites = build.functions.values().flat_map(|function| &function.shape.calls);
        let mut callees: Vec<Addr> = sites.filter_map(|site| site.callee).collect();
        callees.par_sort_unstable();
        let described = file.description.functions.par_iter().filter_map(|function| function.name().ok());
        let names = described.chain(file.description.other_names.par_iter().copied());
        let names = names.filter(|(addr, name)| !name.is_empty() && callees.binary_search(addr).is_ok());
        build.names = names.map(|(addr, name)| (addr, name.into())).collect();
        Ok(Self { builds: [(file.description.build_id.to_vec(), build)].into() })
    }
}

/// `calls` are those of one site. If they are a sample, they share out the runs of its block.
fn add_targets(build: &mut Build, calls: &[IndirectCall], is_a_sample: bool) -> Option<()> {
    let (&start, caller) = build.functions.range_mut(..=calls[0].site).next_back()?;
    let (offset, counts) = (u32::try_from(calls[0].site - start).ok()?, caller.tallies.get_mut(&Kind::Counts)?);
    let recorded: u128 = calls.iter().map(|call| u128::from(call.count)).sum();
    let runs = counts.blocks[caller.shape.block_at(offset)?];
    let total = if is_a_sample { recorded.max(runs.into()) } else { recorded };
    for call in calls {
        let count = u128::from(call.count).saturating_mul(total) / recorded;
        call.target.into_iter().for_each(|target| counts.add_call(offset, target, count as u64));
    }
    Some(())
}
