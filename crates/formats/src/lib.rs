//! Other tools' profile formats, as far as they can be understood without the binary.
//!
//! Every reader streams, and takes any bytes at all: what is wrong with them comes back as a [`ReadError`].

mod error;
pub mod fdata;
mod fitness;
mod input;
pub mod perf;
pub mod pprof;
pub mod preaggregated;
mod recording;
mod tally;
mod text;
pub mod yaml;

pub use error::ReadError;
pub use input::{Format, Input};
pub use recording::{DropReason, Dropped, Inode, Origin, Recording, SampledFile, parse_build_id};
pub use tally::{Counter, OUTSIDE, Tally};

/// A profile in any of the formats.
#[derive(Debug, PartialEq, Eq)]
pub enum Foreign {
    /// perf.data, pprof or pre-aggregated text, which may cover many programs.
    Recording(Recording),
    Fdata(fdata::Fdata),
    Yaml(yaml::Document),
}

/// Reads a profile in whichever format its first bytes show.
pub fn read(input: Input) -> Result<Foreign, ReadError> {
    Ok(match input.format().ok_or_else(|| input.why_unknown())? {
        Format::Perf => Foreign::Recording(perf::read(input)?),
        Format::Pprof => Foreign::Recording(pprof::read(&input.into_bytes()?)?),
        Format::Fdata => Foreign::Fdata(fdata::read(input)?),
        Format::Yaml => Foreign::Yaml(yaml::read(input)?),
        Format::Preaggregated => Foreign::Recording(preaggregated::read(input)?),
    })
}
