//! Follows the events of a recording in time order, and finds the file that each sample hit.

use std::collections::{BTreeMap, BTreeSet};

use hotfold_base::{Addr, Span};

use super::event::{Event, Mapping, Sample};
use super::processes::{Processes, Region};
use super::weighing::Weighing;
use crate::recording::{Files, KERNEL_PATH};
use crate::{DropReason, Origin, Recording};

const PIDS_KEPT: usize = 8;
/// How much memory may go to samples that wait for a mapping.
const MAX_WAITING_MEMORY: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Replay {
    processes: Processes,
    files: Files,
    weighing: Weighing,
    guest_samples: u64,
    /// Samples in no known mapping. `perf record --tail-synthesize` describes the running processes only at the end.
    waiting: Vec<Sample>,
    waiting_memory: usize,
    /// The mappings that were described, which is to say without a time, after some sample had begun to wait.
    described_late: Processes,
}

impl Replay {
    pub fn apply(&mut self, time: u64, event: Event) {
        let memory = event.memory();
        match event {
            Event::Sample(sample) => {
                let locate = self.processes.sample(sample.pid);
                if self.waiting_memory < MAX_WAITING_MEMORY && locate(sample.ip).is_none() {
                    self.waiting_memory += memory;
                    self.waiting.push(sample);
                } else {
                    self.weighing.add(&sample, locate);
                }
            }
            Event::GuestSample => self.guest_samples += 1,
            Event::Map(mapping) => {
                if let Some(region) = self.region_of(&mapping) {
                    self.processes.map(mapping.pid, region);
                    if time == 0 && !self.waiting.is_empty() {
                        self.described_late.map(mapping.pid, region);
                    }
                }
            }
            Event::Fork { parent, child } => self.processes.fork(parent, child),
            Event::Exec { pid } => self.processes.exec(pid),
            Event::Exit { pid } => self.processes.exit(pid),
            Event::Lost(_) => {}
        }
    }

    fn region_of(&mut self, mapping: &Mapping) -> Option<Region> {
        let Mapping { pid, start, length, file_offset, path, build_id, inode } = mapping;
        // Anonymous memory hides nothing: over a file's code, it is that code, moved to huge pages.
        if *length == 0 || ["//anon", "/anon_hugepage", "/dev/zero"].iter().any(|prefix| path.starts_with(prefix)) {
            return None;
        }
        let (path, origin, shift) = match path.strip_prefix(KERNEL_PATH) {
            None => (&path[..], Origin::File, file_offset.wrapping_sub(*start)),
            // The kernel's "offset" is the address at which the symbol lay, unless that was kept secret.
            Some(symbol) if symbol.is_empty() || *file_offset == 0 => (KERNEL_PATH, Origin::Linked, 0),
            Some(symbol) => (KERNEL_PATH, Origin::Symbol(symbol.into()), file_offset.wrapping_neg()),
        };
        let is_file = origin == Origin::File;
        let index = self.files.intern(path, build_id, *inode, origin);
        let file = &mut self.files.list[index];
        file.mappings.extend(is_file.then_some((*file_offset, *length)));
        if file.pids.len() < PIDS_KEPT && !file.pids.contains(pid) {
            file.pids.push(*pid);
        }
        Some(Region { span: Span::sized(Addr(*start), *length), file: index, shift })
    }

    pub fn finish(mut self, build_ids: &[(String, Vec<u8>)], mut warnings: Vec<String>) -> Recording {
        for sample in &self.waiting {
            self.weighing.add(sample, self.described_late.sample(sample.pid));
        }
        add_build_ids(&mut self.files, build_ids);
        let (tallies, mut dropped) = self.weighing.finish(&mut warnings);
        dropped.add(DropReason::NoFile, self.guest_samples);
        self.files.into_recording(tallies, dropped, warnings)
    }
}

/// perf fills its table at the end, from whatever is then at each path. That says nothing of a path at which several
/// files were mapped.
fn add_build_ids(files: &mut Files, table: &[(String, Vec<u8>)]) {
    #[derive(Default)]
    struct AtPath<'a> {
        build_ids: BTreeSet<&'a [u8]>,
        inodes: BTreeSet<u64>,
        generations: BTreeSet<u64>,
    }
    let mut by_path = BTreeMap::<&str, AtPath>::new();
    for (path, build_id) in table {
        by_path.entry(path).or_default().build_ids.insert(build_id);
    }
    for file in &files.list {
        if let Some((seen, inode)) = by_path.get_mut(&file.path[..]).zip(file.inode) {
            seen.inodes.insert(inode.number);
            seen.generations.extend(Some(inode.generation).filter(|&generation| generation != 0));
        }
    }
    by_path.retain(|_, seen| seen.build_ids.len() == 1 && seen.inodes.len() <= 1 && seen.generations.len() <= 1);
    for file in files.list.iter_mut().filter(|file| file.build_id.is_empty()) {
        file.build_id
            .extend(by_path.get(&file.path[..]).into_iter().flat_map(|seen| &seen.build_ids).copied().flatten());
    }
}
