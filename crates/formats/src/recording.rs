//! A recording of any number of programs, sorted by the file that the code came from.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use hotfold_base::Addr;
use rustc_hash::FxHashMap;

use crate::tally::Scale;
use crate::{OUTSIDE, Tally};

/// perf's name for the kernel. In a mapping, the name of a symbol follows it.
pub(crate) const KERNEL_PATH: &str = "[kernel.kallsyms]";
const DELETED: &str = " (deleted)";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Recording {
    /// The files that had samples, busiest first.
    pub files: Vec<SampledFile>,
    /// What its user should know, such as that it was cut short. Each completes "FILE: ...".
    pub warnings: Vec<String>,
    pub dropped: Dropped,
}

/// Why samples did not become part of a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DropReason {
    OtherFile,
    UnknownBuild,
    NoFile,
    NoFunction,
    OtherEvent,
    EmptyBranchStack,
    Lost,
}

impl fmt::Display for DropReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherFile => "in other files",
            Self::UnknownBuild => "in builds that were not found",
            Self::NoFile => "in no file",
            Self::NoFunction => "in no function",
            Self::OtherEvent => "of other events",
            Self::EmptyBranchStack => "with an empty branch stack",
            Self::Lost => "lost by the recorder",
        })
    }
}

/// The samples that were left out, by reason.
pub type Dropped = crate::Counter<DropReason>;

/// What the addresses of a tally count from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Origin {
    /// The addresses are offsets in the file.
    #[default]
    File,
    /// The addresses are link-time addresses already.
    Linked,
    /// The addresses are distances from this symbol, as in the kernel, which loads itself at a random address.
    Symbol(String),
}

/// Which file was mapped, on the machine that was recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Inode {
    /// Major and minor number.
    pub device: (u32, u32),
    pub number: u64,
    /// Tells files apart that had the same number one after the other. Zero if unknown.
    pub generation: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SampledFile {
    /// On the machine that was recorded.
    pub path: String,
    /// Empty if the recording does not tell. Old versions of perf pad a short one with zeros.
    pub build_id: Vec<u8>,
    /// A mapping comes with a build id or with this. Beside an inode, a build id is from perf's table of paths.
    pub inode: Option<Inode>,
    /// The first few processes that mapped it. While one runs, `/proc/PID/root` leads to the files of its container.
    pub pids: Vec<u32>,
    pub origin: Origin,
    /// The offset and length of each executable mapping, which hint at the file's identity when it has no build id.
    pub mappings: BTreeSet<(u64, u64)>,
    /// How many samples interrupted its code, each weighed by its period.
    pub sample_count: u64,
    pub tally: Tally,
}

impl SampledFile {
    /// Whether the file had been removed or replaced by the time that its mapping was reported.
    pub fn is_deleted(&self) -> bool {
        self.path.ends_with(DELETED)
    }

    /// The path, without the mark of a deleted file.
    pub fn plain_path(&self) -> &str {
        self.path.strip_suffix(DELETED).unwrap_or(&self.path)
    }

    /// The last part of the path.
    pub fn name(&self) -> &str {
        let path = self.plain_path();
        path.rsplit('/').next().unwrap_or(path)
    }

    pub fn is_kernel(&self) -> bool {
        self.path == KERNEL_PATH
    }

    pub fn has_build_id(&self, build_id: &[u8]) -> bool {
        // perf keeps 20 bytes.
        let kept = &build_id[..build_id.len().min(20)];
        let padding = self.build_id.strip_prefix(kept).filter(|_| !kept.is_empty());
        self.build_id == build_id && !kept.is_empty() || padding.is_some_and(|rest| rest.iter().all(|&byte| byte == 0))
    }
}

/// An index into [`Files`] and an address in that file, if the address is in one.
pub(crate) type Location = Option<(usize, Addr)>;

/// The files of a recording that is being read.
#[derive(Default)]
pub(crate) struct Files {
    pub list: Vec<SampledFile>,
    index: FxHashMap<(String, Vec<u8>, Option<Inode>, Origin), usize>,
}

impl Files {
    pub fn intern(&mut self, path: &str, build_id: &[u8], inode: Option<Inode>, origin: Origin) -> usize {
        *self.index.entry((path.to_owned(), build_id.to_vec(), inode, origin)).or_insert_with_key(|key| {
            let (path, build_id, inode, origin) = key.clone();
            self.list.push(SampledFile { path, build_id, inode, origin, ..SampledFile::default() });
            self.list.len() - 1
        })
    }

    pub fn into_recording(self, tallies: Tallies, mut dropped: Dropped, warnings: Vec<String>) -> Recording {
        let mut files = self.list;
        for (index, (sample_count, tally)) in tallies.by_file {
            (files[index].sample_count, files[index].tally) = (sample_count, tally);
        }
        dropped.add(DropReason::NoFile, tallies.in_no_file);
        files.retain(|file| !file.tally.is_empty() || file.sample_count > 0);
        files.sort_by_key(|file| std::cmp::Reverse(file.sample_count));
        Recording { files, warnings, dropped }
    }
}

/// What was seen in each of the [`Files`].
#[derive(Default)]
pub(crate) struct Tallies {
    /// The samples that interrupted the file's code, and its tally.
    by_file: BTreeMap<usize, (u64, Tally)>,
    in_no_file: u64,
}

impl Tallies {
    fn of(&mut self, file: usize) -> &mut Tally {
        &mut self.by_file.entry(file).or_default().1
    }

    /// Counts a sample towards its file's share of the recording, without keeping its address.
    pub fn note_sample(&mut self, at: Location, count: u64) {
        let sum = match at {
            Some((file, _)) => &mut self.by_file.entry(file).or_default().0,
            None => &mut self.in_no_file,
        };
        *sum = sum.saturating_add(count);
    }

    pub fn add_sample(&mut self, at: Location, count: u64) {
        self.note_sample(at, count);
        if let Some((file, addr)) = at {
            self.of(file).samples.add(addr, count);
        }
    }

    /// A branch between two files counts in both.
    pub fn add_branch(&mut self, from: Location, to: Location, count: u64) {
        if let Some((file, addr)) = from {
            self.of(file).branches.add((addr, seen_from(file, to)), count);
        }
        if let Some((file, addr)) = to.filter(|&(file, _)| seen_from(file, from) == OUTSIDE) {
            self.of(file).branches.add((OUTSIDE, addr), count);
        }
    }

    pub fn add_run(&mut self, first: Location, last: Location, count: u64) {
        if let (Some((file, first)), Some((last_file, last))) = (first, last)
            && file == last_file
            && first <= last
        {
            self.of(file).runs.add((first, last), count);
        }
    }

    pub fn add_frame(&mut self, site: Location, callee: Location, count: u64) {
        if let Some((file, addr)) = site {
            self.of(file).frames.add((addr, seen_from(file, callee)), count);
        }
    }

    /// Adds tallies of weights, as samples.
    pub fn add_rescaled(&mut self, weights: Self, scale: Scale) {
        let in_samples = |weight| scale.with_carry(weight, &mut (scale.weight / 2));
        self.note_sample(None, in_samples(weights.in_no_file));
        for (file, (weight, mut tally)) in weights.by_file {
            tally.rescale(scale);
            let count = if tally.samples.is_empty() { in_samples(weight) } else { tally.samples.total() };
            self.note_sample(Some((file, OUTSIDE)), count);
            self.of(file).add_mapped(&tally, Some);
        }
    }
}

fn seen_from(file: usize, location: Location) -> Addr {
    location.filter(|&(other, _)| other == file).map_or(OUTSIDE, |(_, addr)| addr)
}

pub fn parse_build_id(digits: &str) -> Option<Vec<u8>> {
    let (pairs, []) = digits.as_bytes().as_chunks() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8)).collect()
}
