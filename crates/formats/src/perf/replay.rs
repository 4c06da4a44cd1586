//! Follows the events of a recording in time order, and tallies each sample under the file that it hit.

use hotfold_base::{Addr, Span};
use rustc_hash::FxHashMap;

use super::abi::FIRST_CONTEXT_MARKER;
use super::processes::{Processes, Region};
use super::{Event, Fitness, Mapping, Sample, Stack};
use crate::recording::{Files, KERNEL_PATH, Location};
use crate::{Origin, Recording};

const PIDS_KEPT: usize = 8;

#[derive(Default)]
pub(super) struct Replay {
    processes: Processes,
    files: Files,
    /// The best event that has had a plain sample so far. Only its equals are tallied.
    fitness: Option<Fitness>,
}

impl Replay {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Sample(sample) => self.sample(&sample),
            Event::Map(mapping) => self.map(&mapping),
            Event::Fork { parent, child } => self.processes.fork(parent, child),
            Event::Exec { pid } => self.processes.exec(pid),
            Event::Exit { pid } => self.processes.exit(pid),
            Event::Lost(_) => {}
        }
    }

    fn map(&mut self, mapping: &Mapping) {
        let Mapping { pid, start, length, file_offset, path, build_id, inode } = mapping;
        // Anonymous memory hides nothing: over a file's code, it is that code, moved to huge pages.
        if *length == 0 || ["//anon", "/anon_hugepage", "/dev/zero"].iter().any(|prefix| path.starts_with(prefix)) {
            return;
        }
        let (path, origin, shift) = match path.strip_prefix(KERNEL_PATH) {
            None => (&path[..], Origin::File, file_offset.wrapping_sub(*start)),
            // The kernel's "offset" is the address at which the symbol lay, unless that was kept secret.
            Some(symbol) if symbol.is_empty() || *file_offset == 0 => (KERNEL_PATH, Origin::Linked, 0),
            Some(symbol) => (KERNEL_PATH, Origin::Symbol(symbol.into()), file_offset.wrapping_neg()),
        };
        let is_file = origin == Origin::File;
        let file = self.files.intern(path, build_id, *inode, origin);
        let pids = &mut self.files.list[file].pids;
        if pids.len() < PIDS_KEPT && !pids.contains(pid) {
            pids.push(*pid);
        }
        self.files.list[file].mappings.extend(is_file.then_some((*file_offset, *length)));
        self.processes.map(*pid, Region { span: Span::sized(Addr(*start), *length), file, shift });
    }

    fn sample(&mut self, sample: &Sample) {
        let has_history = sample.stack == Stack::AllBranches && sample.branches.iter().any(|b| b.was_executed());
        if !has_history && !self.admits(sample.fitness) {
            return;
        }
        let locate = self.processes.sample(sample.pid);
        if has_history {
            tally_history(&mut self.files, sample, locate);
        } else {
            self.files.add_sample(locate(sample.ip), 1);
            tally_callers(&mut self.files, sample, locate);
        }
    }

    /// Whether plain samples of this fitness count. The first of a better event displaces all before it.
    fn admits(&mut self, fitness: Fitness) -> bool {
        if self.fitness.is_some_and(|best| fitness > best) {
            for file in &mut self.files.list {
                file.sample_count -= std::mem::take(&mut file.tally.samples).total();
                std::mem::take(&mut file.tally.frames);
            }
        }
        self.fitness = self.fitness.max(Some(fitness));
        self.fitness == Some(fitness)
    }

    pub fn finish(mut self, build_ids: &[(String, Vec<u8>)], mut warnings: Vec<String>) -> Recording {
        let by_path: FxHashMap<_, _> = build_ids.iter().map(|(path, build_id)| (path, build_id)).collect();
        for file in self.files.list.iter_mut().filter(|file| file.build_id.is_empty()) {
            file.build_id = by_path.get(&file.path).map(|&build_id| build_id.clone()).unwrap_or_default();
        }
        if self.fitness == Some(Fitness::Poor) {
            warnings.push("its event does not measure time; record `cycles` or `cpu-clock` for a better layout".into());
        }
        self.files.into_recording(warnings)
    }
}

/// Each branch was taken, and straight-line code ran from its target to the next branch, or to the interrupt.
fn tally_history(files: &mut Files, sample: &Sample, locate: impl Fn(u64) -> Location) {
    let mut run_end = locate(sample.ip);
    files.note_sample(run_end, 1);
    for branch in sample.branches.iter().filter(|branch| branch.was_executed()) {
        let (from, to) = (locate(branch.from), locate(branch.to));
        files.add_branch(from, to, 1);
        files.add_run(to, run_end, 1);
        run_end = from;
    }
}

fn tally_callers(files: &mut Files, sample: &Sample, locate: impl Fn(u64) -> Location) {
    if sample.stack == Stack::Callers {
        sample.branches.iter().for_each(|call| files.add_frame(locate(call.from), locate(call.to), 1));
    }
    // Each context starts with an interrupted instruction, and goes on with return addresses.
    for context in sample.call_chain.split(|&address| address >= FIRST_CONTEXT_MARKER) {
        let mut callee = context.first().and_then(|&address| locate(address));
        for site in context.iter().skip(1).map(|address| locate(address.wrapping_sub(1))) {
            files.add_frame(site, callee, 1);
            callee = site;
        }
    }
}
