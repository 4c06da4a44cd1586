//! The profile of a program: one model, whatever its source. Knows nothing of how programs are rewritten.

mod apply;
mod attribute;
pub mod bolt;
mod counts;
mod estimate;
pub mod locate;
mod matching;
mod model;
mod native;
mod prior;
mod settle;
pub mod translation;

pub use apply::{Matched, Origin};
pub use attribute::{Fit, Listing};
pub use estimate::Thinness;
use hotfold_base::hex;
pub use matching::{Split, Staleness};
pub use model::{Build, FunctionProfile, Kind, Profile};
pub use prior::Prior;
pub use settle::Emphasis;

/// Why a profile cannot be used. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Record(#[from] hotfold_records::Error),
    #[error("it is empty: no code of the program ran; run the instrumented program on a workload first")]
    Empty,
    #[error("it is a profile of another program (build id {}, not {}); profile this one", list(.found), hex(.wanted))]
    OtherProgram { found: Vec<Vec<u8>>, wanted: Vec<u8> },
}

fn list(ids: &[Vec<u8>]) -> String {
    ids.iter().map(|id| hex(id)).collect::<Vec<_>>().join(", ")
}
