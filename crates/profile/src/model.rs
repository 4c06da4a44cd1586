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
    pub counts: Tally,
}

impl Profile {
    pub fn merge(&mut self, other: Self) {
        for (id, build) in other.builds {
            let sum = self.builds.entry(id).or_default();
            sum.names.extend(build.names);
            for (addr, function) in build.functions {
                match sum.functions.entry(addr) {
                    Entry::Vacant(entry) => _ = entry.insert(function),
                    Entry::Occupied(mut entry) if entry.get().shape == function.shape => {
                        entry.get_mut().counts.add(&function.counts)
                    }
                    Entry::Occupied(_) => {}
                }
            }
        }
    }
}
