//! What hotfold stores in an output. Every format here is versioned, and `docs/formats.md` describes each.
//!
//! The records are loaded sections, since no other kind survives every strip tool. They hold no paths or times.

mod address_map;
mod blocks;
mod columns;
pub mod counts;
mod lag;
mod own_table;
mod runs;
mod shape;
mod stats;
mod stored_map;
mod stored_witness;
mod witness;

pub use address_map::{AddressMap, Edit, EditKind};
pub use blocks::{BlockCounts, CopiedBlock};
use hotfold_base::{Malformed, Reader};
pub use lag::Lag;
pub use own_table::OwnTable;
pub use runs::{Fragment, Run, RunCursor, RunKind};
pub use shape::{Anchor, BlockShape, CallKind, CallSite, Edge, EdgeKind, Shape, Tallied, Tally};
pub use stats::Stats;
pub use stored_map::StoredMap;
pub use stored_witness::StoredWitness;
pub use witness::{CutPoint, Purpose, Witness, WitnessedFragment};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is damaged: {0}")]
    Malformed(#[from] Malformed),
    #[error("it is in format {found}, and this hotfold reads up to {known}; upgrade hotfold")]
    TooNew { found: u32, known: u32 },
}

/// Reads the magic number and the version that open a stored format, and returns the version.
pub fn read_preamble(reader: &mut Reader, magic: &[u8; 8], known: u32) -> Result<u32, Error> {
    if reader.array()? != *magic {
        return Err(Malformed("it does not start with its magic number").into());
    }
    match reader.u32()? {
        found if found > known => Err(Error::TooNew { found, known }),
        found => Ok(found),
    }
}
