//! The counts files that instrumented programs write.

use hotfold_base::{Addr, Malformed};
use hotfold_records::Error;
use hotfold_records::counts::CountsFile;
use rayon::prelude::*;

use crate::{Build, FunctionProfile, Kind, Profile};

impl Profile {
    pub fn from_counts(bytes: &[u8]) -> Result<Self, Error> {
        let file = CountsFile::parse(bytes)?;
        let totals = file.totals();
        let mut rest = &totals[..];
        let functions = file.description.functions.iter().map(|function| {
            let values;
            (values, rest) = rest.split_at(function.counters as usize);
            (function, values)
        });
        let ran: Vec<_> = functions.filter(|(_, values)| values.iter().any(|&value| value > 0)).collect();
        let decoded = ran.into_par_iter().map(|(function, values)| {
            let (shape, counts) = function.decode(values)?;
            Ok((shape.addr, FunctionProfile::new(shape, Kind::Counts, counts)))
        });
        let mut build = Build { functions: decoded.collect::<Result<_, Malformed>>()?, ..Build::default() };

        for call in file.indirect_calls() {
            let Some((&start, caller)) = build.functions.range_mut(..=call.site).next_back() else { continue };
            if let Some(counts) = caller.tallies.get_mut(&Kind::Counts)
                && call.site - start < caller.shape.size.into()
            {
                counts.add_call((call.site - start) as u32, call.target, call.count);
            }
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
