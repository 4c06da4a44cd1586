//! Which file is mapped where in each process, as time goes by.

use std::collections::VecDeque;
use std::rc::Rc;

use hotfold_base::{Addr, Span};
use rustc_hash::FxHashMap;

use super::event::Mapping;
use crate::recording::Location;

/// A process is forgotten when this many more have ended, if it had no sample since: its threads can outlive the main thread.
const ENDED_PROCESSES_KEPT: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Region {
    pub span: Span,
    pub file: usize,
    /// What to add to an address to get one in the file.
    pub shift: u64,
}

#[derive(Default)]
struct Process {
    /// Sorted and disjoint. Shared with the parent until either maps something.
    regions: Rc<Vec<Region>>,
    has_ended: bool,
    sampled_since: bool,
}

#[derive(Default)]
pub(super) struct Processes {
    by_pid: FxHashMap<u32, Process>,
    ended: VecDeque<u32>,
}

impl Processes {
    /// The new region replaces whatever it overlaps.
    pub fn map(&mut self, pid: u32, new: Region) {
        let regions = Rc::make_mut(&mut self.by_pid.entry(pid).or_default().regions);
        let first = regions.partition_point(|region| region.span.end <= new.span.start);
        let overlapped = &regions[first..first + regions[first..].partition_point(|r| r.span.start < new.span.end)];
        let below = overlapped.first().map(|old| Region { span: Span::new(old.span.start, new.span.start), ..*old });
        let above = overlapped.last().map(|old| Region { span: Span::new(new.span.end, old.span.end), ..*old });
        let replaced = first..first + overlapped.len();
        regions.splice(replaced, [below, Some(new), above].into_iter().flatten().filter(|r| !r.span.is_empty()));
    }

    pub fn fork(&mut self, parent: u32, child: u32) {
        let regions = self.by_pid.get(&parent).map(|parent| Rc::clone(&parent.regions)).unwrap_or_default();
        self.by_pid.insert(child, Process { regions, ..Process::default() });
    }

    pub fn exec(&mut self, pid: u32) {
        self.by_pid.remove(&pid);
    }

    pub fn exit(&mut self, pid: u32) {
        self.retire(pid);
        while self.ended.len() > ENDED_PROCESSES_KEPT
            && let Some(pid) = self.ended.pop_front()
        {
            match self.by_pid.get(&pid) {
                Some(Process { has_ended: true, sampled_since: true, .. }) => self.retire(pid),
                Some(Process { has_ended: true, .. }) => drop(self.by_pid.remove(&pid)),
                _ => {}
            }
        }
    }

    fn retire(&mut self, pid: u32) {
        if let Some(process) = self.by_pid.get_mut(&pid) {
            (process.has_ended, process.sampled_since) = (true, false);
            self.ended.push_back(pid);
        }
    }

    /// Notes a sample of the process, and returns the way to locate its addresses.
    pub fn sample(&mut self, pid: u32) -> impl Fn(u64) -> Location + use<'_> {
        if let Some(process) = self.by_pid.get_mut(&pid) {
            process.sampled_since = true;
        }
        let spaces =
            [pid, Mapping::KERNEL].map(|pid| self.by_pid.get(&pid).map_or(&[][..], |process| &process.regions));
        move |address| {
            let find = |regions: &&[Region]| Some(regions[Span::find(regions, Addr(address), |region| region.span)?]);
            spaces.iter().find_map(find).map(|region| (region.file, Addr(address) + region.shift))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(start: u64, end: u64, file: usize) -> Region {
        Region { span: Span::new(Addr(start), Addr(end)), file, shift: 0 }
    }

    fn file_at(processes: &mut Processes, pid: u32, address: u64) -> Option<usize> {
        processes.sample(pid)(address).map(|location| location.0)
    }

    #[test]
    fn a_mapping_splits_the_one_that_it_lands_in() {
        let mut processes = Processes::default();
        processes.map(1, region(10, 40, 0));
        processes.map(1, region(20, 30, 1));
        let files = [9, 19, 20, 29, 30, 40].map(|address| file_at(&mut processes, 1, address));
        assert_eq!(files, [None, Some(0), Some(1), Some(1), Some(0), None]);
    }

    #[test]
    fn a_child_inherits_the_mappings_at_its_fork_until_it_execs() {
        let mut processes = Processes::default();
        processes.map(1, region(10, 20, 0));
        processes.fork(1, 2);
        processes.map(1, region(10, 20, 1));
        assert_eq!(file_at(&mut processes, 2, 15), Some(0));
        processes.exec(2);
        assert_eq!([1, 2].map(|pid| file_at(&mut processes, pid, 15)), [Some(1), None]);
    }
}
