//! Arguments that several commands take.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;
use hotfold::{Keep, Profiles};
use regex::bytes::Regex;

#[derive(clap::Args)]
pub struct Files {
    /// The program or shared library, as it is shipped
    #[arg(value_name = "BIN")]
    pub input: PathBuf,
    /// The file to write
    #[arg(short, long, value_name = "OUT")]
    pub output: PathBuf,
}

#[derive(clap::Args)]
pub struct ProfileArgs {
    /// Profiles or directories of them, in any supported format; they are merged, and PROFILE:N counts N times
    #[arg(short, long, value_name = "PROFILE", num_args = 1..)]
    profile: Vec<PathBuf>,
    /// A copy of the binary that was recorded, or a directory of them, if that was another build or an optimized one
    /// and is no longer at its path or in perf's cache, or if the recording has no build id for it; may be repeated
    #[arg(long, value_name = "FILE", requires = "profile")]
    profiled_binary: Vec<PathBuf>,
    /// Fail if more of the profile than this had to be inferred or was lost, because the code has changed
    #[arg(long, value_name = "PERCENT", requires = "profile", value_parser = percentage)]
    max_stale: Option<f64>,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("give a number from 0 to 100")
}

impl From<ProfileArgs> for Profiles {
    fn from(args: ProfileArgs) -> Self {
        Self { paths: args.profile, binaries: args.profiled_binary, max_stale: args.max_stale }
    }
}

#[derive(clap::Args)]
pub struct KeepArgs {
    /// Leave the functions whose mangled name matches exactly as they are; may be repeated
    #[arg(long, value_name = "REGEX")]
    skip: Vec<Regex>,
    /// Leave the functions that overlap these hexadecimal addresses exactly as they are; may be repeated
    #[arg(long, value_name = "START-END", value_parser = address_range)]
    keep: Vec<Range<u64>>,
    /// Write the output even if a stored hash will no longer fit, a payload may not be found, privileges are lost, or
    /// a kernel's copies lie in the pages that page-table isolation leaves mapped in user space
    #[arg(long)]
    force: bool,
}

impl From<KeepArgs> for Keep {
    fn from(args: KeepArgs) -> Self {
        Self { names: args.skip, ranges: args.keep, force: args.force }
    }
}

fn address_range(text: &str) -> Result<Range<u64>, &'static str> {
    let address = |digits: &str| u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok();
    let range = text.split_once('-').and_then(|(start, end)| Some(address(start)?..address(end)?));
    range.filter(|range| !range.is_empty()).ok_or("give two addresses, the lower first, as in 0x401000-0x402800")
}

/// Whether an input is a bundle, even a damaged one. Any other directory is refused as a program is.
pub(super) fn is_bundle(input: &Path) -> bool {
    input.join("manifest.json").exists()
}

pub fn use_threads(count: Option<usize>) -> Result<()> {
    Ok(count.map_or(Ok(()), |count| rayon::ThreadPoolBuilder::new().num_threads(count).build_global())?)
}
