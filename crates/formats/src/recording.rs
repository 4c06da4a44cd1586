//! A recording of any number of programs, sorted by the file that the code came from.

use std::collections::BTreeSet;

use hotfold_base::Addr;
use rustc_hash::FxHashMap;

use crate::{OUTSIDE, Tally};

/// perf's name for the kernel. In a mapping, the name of a symbol follows it.
pub(crate) const KERNEL_PATH: &str = "[kernel.kallsyms]";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Recording {
    /// The files that had samples, busiest first.
    pub files: Vec<SampledFile>,
    /// What its user should know, such as that it was cut short. Each completes "FILE: ...".
    pub warnings: Vec<String>,
}

/// What the addresses of a tally count from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Origin {
    /// They are offsets in the file.
    #[default]
    File,
    /// They are link-time addresses already.
    Linked,
    /// They are distances from this symbol, as in the kernel, which loads itself at a random address.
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
    /// A mapping comes with a build id or with this, never both.
    pub inode: Option<Inode>,
    /// The first few processes that mapped it. While one runs, `/proc/PID/root` leads to the files of its container.
    pub pids: Vec<u32>,
    pub origin: Origin,
    /// The offset and length of each executable mapping, which hint at the file's identity when it has no build id.
    pub mappings: BTreeSet<(u64, u64)>,
    /// How many samples interrupted its code.
    pub sample_count: u64,
    pub tally: Tally,
}

impl SampledFile {
    /// The last part of the path.
    pub fn name(&self) -> &str {
        let path = self.path.strip_suffix(" (deleted)").unwrap_or(&self.path);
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

    /// Counts a sample towards its file's share of the recording, without keeping its address.
    pub fn note_sample(&mut self, at: Location, count: u64) {
        if let Some((file, _)) = at {
            self.list[file].sample_count = self.list[file].sample_count.saturating_add(count);
        }
    }

    pub fn add_sample(&mut self, at: Location, count: u64) {
        self.note_sample(at, count);
        if let Some((file, addr)) = at {
            self.list[file].tally.samples.add(addr, count);
        }
    }

    /// A branch between two files counts in both.
    pub fn add_branch(&mut self, from: Location, to: Location, count: u64) {
        if let Some((file, addr)) = from {
            self.list[file].tally.branches.add((addr, seen_from(file, to)), count);
        }
        if let Some((file, addr)) = to.filter(|&(file, _)| seen_from(file, from) == OUTSIDE) {
            self.list[file].tally.branches.add((OUTSIDE, addr), count);
        }
    }

    pub fn add_run(&mut self, first: Location, last: Location, count: u64) {
        if let (Some((file, first)), Some((last_file, last))) = (first, last)
            && file == last_file
            && first <= last
        {
            self.list[file].tally.runs.add((first, last), count);
        }
    }

    pub fn add_frame(&mut self, site: Location, callee: Location, count: u64) {
        if let Some((file, addr)) = site {
            self.list[file].tally.frames.add((addr, seen_from(file, callee)), count);
        }
    }

    pub fn into_recording(self, warnings: Vec<String>) -> Recording {
        let mut files = self.list;
        files.retain(|file| !file.tally.is_empty());
        files.sort_by_key(|file| std::cmp::Reverse(file.sample_count));
        Recording { files, warnings }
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
