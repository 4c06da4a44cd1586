//! Searches the original for a read of a flag or a register that new code has changed.
//!
//! The search goes forward, where the writer's analysis goes backward, and shares no code with that. It follows jumps and
//! calls. At a return or a jump through a pointer it asks the survey, which knows where any code of the file takes flags
//! that way. Past those, the ABI is believed: flags, the link register and the veneer registers are dead, and no others.

use hotfold_base::{Addr, Span};
use hotfold_isa::effects::Effects;
use hotfold_isa::{Flags, Flow, Insn, Locations, RegSet};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Files;
use crate::survey::Survey;

/// How many instructions a search looks at before it believes the ABI.
const SEARCH_LIMIT: usize = 1 << 11;
/// The same where only registers are left that the ABI lets die. Most code never touches those, so no search would end.
const SHORT_SEARCH: usize = 64;

pub(crate) struct Liveness<'a> {
    files: Files<'a>,
    functions: &'a [Span],
    /// Live where some pointer leads.
    at_pointers: Flags,
    /// Live after the return at each address.
    after_returns: FxHashMap<Addr, Flags>,
    /// For each function that has any: live where only a computed jump leads.
    at_cases: FxHashMap<Addr, Flags>,
    volatile: Locations,
}

/// A place to search from, where it returns to if that is known, and what may still have its value.
type Lead = (Addr, Option<Addr>, Locations);

impl<'a> Liveness<'a> {
    pub fn new(files: Files<'a>, survey: &'a Survey) -> Self {
        let conventions = files.isa.conventions();
        let registers = conventions.veneer_registers.with(conventions.link_register.map_or(RegSet(0), RegSet::of));
        let (at_pointers, after_returns, at_cases) = Default::default();
        let volatile = Locations { registers, flags: Flags::ALL };
        let mut liveness = Self { files, functions: &survey.functions, at_pointers, after_returns, at_cases, volatile };

        // A runtime that interrupts its own code saves all the flags, and is not called by pointers of any other.
        let is_a_use = |flags: &Flags| *flags != Flags::ALL;
        let after_pointers = survey
            .returned_flags
            .iter()
            .filter(|call| call.0.is_none() && is_a_use(&call.1))
            .fold(Flags::NONE, |all, call| all | call.1);
        let pointed_at =
            survey.pointed_at.iter().filter(|_| !after_pointers.is_empty()).map(|&entry| (entry, after_pointers));
        let called: FxHashSet<_> =
            survey.returned_flags.iter().filter_map(|&(callee, flags)| Some((callee?, flags))).collect();
        for (entry, flags) in called.into_iter().chain(pointed_at) {
            liveness
                .returns_from(entry)
                .into_iter()
                .for_each(|addr| *liveness.after_returns.entry(addr).or_default() |= flags);
        }
        let read_at = |entry| liveness.at(entry, None, Flags::ALL.into()).flags;
        let cases = survey
            .cases
            .par_iter()
            .map(|&(function, case)| (function, read_at(case)))
            .filter(|case| !case.1.is_empty());
        let (cases, at_pointers) = (
            cases.collect::<Vec<_>>(),
            survey
                .pointed_at
                .par_iter()
                .map(|&entry| read_at(entry))
                .filter(is_a_use)
                .reduce(Flags::default, |a, b| a | b),
        );
        cases.into_iter().for_each(|(function, flags)| *liveness.at_cases.entry(function).or_default() |= flags);
        Self { at_pointers, ..liveness }
    }

    /// Those of `changed` that are read from `addr` on.
    pub fn at(&self, addr: Addr, returns_to: Option<Addr>, changed: Locations) -> Locations {
        self.search(vec![(addr, returns_to, changed)], Locations::NONE)
    }

    /// Those of `changed` that are read wherever the computed jump, call or return at `addr` leads.
    pub fn past(&self, addr: Addr, changed: Locations) -> Locations {
        let Some(insn) = self.files.old_insn(addr) else { return changed };
        let mut pending = Vec::new();
        let read = self.go_on(&insn, None, changed, &mut pending);
        self.search(pending, read)
    }

    fn search(&self, mut pending: Vec<Lead>, mut read: Locations) -> Locations {
        let (mut searched, mut effects) = (FxHashSet::default(), Effects::default());
        for step in 0..SEARCH_LIMIT {
            let Some((addr, returns_to, open)) = pending.pop() else { return read };
            if step >= SHORT_SEARCH && (open - self.volatile.registers.into()).is_empty() {
                continue;
            }
            // Where there is no code, as at a weak function that is missing, nothing is read.
            let Some(insn) = self.files.old_insn(addr) else { continue };
            let (mut reads, mut overwrites) =
                (Locations::from(insn.flags.reads), Locations::from(insn.flags.overwrites));
            if !open.registers.is_empty() && self.files.lift_old(addr, &mut effects) {
                (reads.registers, overwrites.registers) = (effects.reads().registers, effects.writes().registers);
            }
            // A profiler that interrupts the callee follows the frame pointer.
            if insn.is_call() {
                reads.registers = reads.registers.with(RegSet::of(self.files.isa.conventions().frame_pointer));
            }
            // A debugger sees every register at a trap, and depends on none.
            read = read | open & if insn.flow == Flow::Trap { reads - self.volatile } else { reads };
            let open = open - overwrites - read;
            if !open.is_empty() && (insn.flow == Flow::Next || searched.insert((addr, returns_to, open))) {
                read = read | self.go_on(&insn, returns_to, open, &mut pending);
            }
        }
        pending.iter().fold(read, |read, lead| read | (lead.2 - self.volatile))
    }

    /// Adds the places that `insn` leads to. Returns what is read in those that it cannot name.
    fn go_on(&self, insn: &Insn, returns_to: Option<Addr>, open: Locations, pending: &mut Vec<Lead>) -> Locations {
        let flags_at = |table: &FxHashMap<Addr, Flags>, addr| table.get(&addr).copied().unwrap_or_default();
        let flags =
            match (insn.flow, returns_to) {
                (Flow::Next | Flow::Jump | Flow::Branch, _) => {
                    pending.extend(
                        insn.destination()
                            .into_iter()
                            .chain(insn.continues().then(|| insn.end()))
                            .map(|to| (to, returns_to, open)),
                    );
                    return Locations::NONE;
                }
                (Flow::Call, _) | (Flow::Return, Some(_)) => {
                    pending.push(insn.destination().map_or((returns_to.unwrap_or_default(), None, open), |callee| {
                        (callee, Some(insn.end()), open)
                    }));
                    return Locations::NONE;
                }
                (Flow::Return, None) => flags_at(&self.after_returns, insn.addr),
                (Flow::IndirectCall, _) => {
                    pending.push((insn.end(), returns_to, open.flags.into()));
                    self.at_pointers
                }
                (Flow::IndirectJump, _) if self.is_import(insn.addr) => Flags::NONE,
                (Flow::IndirectJump, _) => {
                    self.at_pointers
                        | self
                            .function_at(insn.addr)
                            .map_or(Flags::NONE, |function| flags_at(&self.at_cases, function.start))
                }
                (Flow::Trap | Flow::Invalid, _) => Flags::NONE,
            };
        (open - self.volatile) | (open & flags.into())
    }

    fn is_import(&self, addr: Addr) -> bool {
        self.files.input.section_at(addr).is_some_and(|section| section.name.starts_with(b".plt"))
    }

    fn function_at(&self, addr: Addr) -> Option<Span> {
        Span::find(self.functions, addr, |&function| function).map(|index| self.functions[index])
    }

    /// Whether only padding follows `insn` in its function.
    fn ends_its_function(&self, insn: &Insn) -> bool {
        let end = self.function_at(insn.addr).map_or(insn.end(), |function| function.end);
        let rest = std::iter::successors(self.files.old_insn(insn.end()), |last| self.files.old_insn(last.end()));
        rest.take_while(|next| next.addr < end).all(|next| next.is_filler())
    }

    /// The returns that control gets to from `entry` by direct jumps, and over calls within a function.
    fn returns_from(&self, entry: Addr) -> Vec<Addr> {
        let (mut pending, mut seen, mut returns) = (vec![entry], FxHashSet::default(), Vec::new());
        while let Some(addr) = pending.pop().filter(|_| seen.len() < SEARCH_LIMIT) {
            let Some(insn) = self.files.old_insn(addr).filter(|_| seen.insert(addr)) else { continue };
            let goes_on = insn.continues() && !(insn.is_call() && self.ends_its_function(&insn));
            pending
                .extend(insn.destination().filter(|_| !insn.is_call()).into_iter().chain(goes_on.then(|| insn.end())));
            returns.extend((insn.flow == Flow::Return).then_some(addr));
        }
        returns
    }
}
