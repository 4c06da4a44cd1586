//! What the address map says: which old code each run of new code stands for.
//!
//! Invariants: the pieces of a fragment cover it without gaps, so each new address has one old address. An old address may
//! have any number of new ones, through tail duplication and inlining. Translating a range costs a binary search, and a
//! scan of the pieces that may overlap it.

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_isa::{Flow, Insn, Isa, Role};
use hotfold_records::{AddressMap, EditKind, Fragment, Run, RunKind};
use rayon::prelude::*;
use smallvec::SmallVec;

use crate::error::Result;

pub(crate) struct Moves<'a> {
    pub original: &'a Image<'a>,
    pub isa: &'static dyn Isa,
    /// The old code, ascending.
    code: Vec<Span>,
    /// Sorted by their function.
    fragments: Vec<Fragment<'a>>,
    /// The jumps that lead from old code to new, ascending.
    pub jumps: Vec<Span>,
}

/// New code, and the old code that it stands for: byte for byte if they are as long, else all of it for one address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mapping {
    pub new: Span,
    pub old: Span,
    /// Whether the piece does the old code's work. Counters, padding and added jumps merely share its state.
    pub is_copy: bool,
    pub inlined_at: Option<Span>,
    /// Whether the piece is where a debugger should stop for a call, whose work lies in other mappings.
    pub is_breakpoint_site: bool,
}

impl Mapping {
    /// The new addresses of the part of `old` that it stands for, which must not be empty.
    pub fn translate(&self, old: Span) -> Span {
        if self.old.len() != self.new.len() {
            return self.new;
        }
        let new = |addr| self.new.start + (addr - self.old.start);
        Span::new(new(old.start.max(self.old.start)), new(old.end.min(self.old.end)))
    }

    /// The piece as the enclosing function sees it. Inlined code stands for the last byte of the call, where a backtrace looks too.
    pub fn in_caller(self) -> Self {
        self.inlined_at.map_or(self, |call| Self { old: last_byte(call), is_copy: false, ..self })
    }
}

pub(crate) fn last_byte(span: Span) -> Span {
    Span::new(span.end.offset(-1), span.end)
}

impl<'a> Moves<'a> {
    pub fn new(original: &'a Image<'a>, map: &AddressMap<'a>) -> Result<Self> {
        let isa = hotfold_isa::for_machine(original.machine);
        let mut fragments: Vec<_> = map.fragments.iter().copied().filter(|f| f.function != Addr(0)).collect();
        fragments.sort_by_key(|fragment| fragment.function);
        let jumps = map.edits.iter().filter(|edit| edit.kind == EditKind::Redirect).map(|edit| edit.span());
        Ok(Self { original, isa, code: original.code(), fragments, jumps: jumps.collect() })
    }

    /// Linkers give the functions that they discard an address outside the code.
    pub fn is_code(&self, addr: Addr) -> bool {
        Span::find(&self.code, addr, |&span| span).is_some()
    }

    /// The fragments of the functions that start in `span`.
    pub fn fragments_of(&self, span: Span) -> &[Fragment<'a>] {
        span.select(&self.fragments, |fragment| fragment.function)
    }

    pub fn jump_at(&self, addr: Addr) -> Option<Span> {
        Span::find(&self.jumps, addr, |&jump| jump).map(|index| self.jumps[index])
    }

    /// The jump that a call of the function at `start` runs into. Markers such as `endbr64` may lie between.
    pub fn entry_jump(&self, start: Addr) -> Option<Span> {
        const MOST_MARKER_BYTES: u64 = 32;
        let jump = *Span::sized(start, MOST_MARKER_BYTES + 1).select(&self.jumps, |jump| jump.start).first()?;
        let mut between = Vec::new();
        self.isa.decode(self.original.bytes_from(start).get(..(jump.start - start) as usize)?, start, &mut between);
        between.iter().all(|insn| matches!(insn.role, Role::Marker | Role::Nop)).then_some(jump)
    }

    /// The addresses of the code that was inlined somewhere, ascending.
    pub fn inlined(&self) -> Vec<Addr> {
        let runs = self.fragments.par_iter().flat_map_iter(|fragment| fragment.cursor().map_while(|run| run.ok()));
        let mut inlined: Vec<_> =
            runs.filter(|run| run.in_backtraces().inlined_at.is_some()).map(|run| run.of).collect();
        inlined.sort_unstable();
        inlined.dedup();
        inlined
    }

    /// In the order of the new code, which they cover. `is_own` says whether an address belongs to the function.
    pub fn mappings(&self, fragment: &Fragment, is_own: impl Fn(Addr) -> bool) -> Result<Vec<Mapping>> {
        let (mut mappings, mut scratch) = (Vec::<Mapping>::new(), Vec::new());
        for run in fragment.runs()?.into_iter().map(Run::in_backtraces) {
            let inlined_at = run.inlined_at.map(|call| self.decode(call, &mut scratch).0);
            let is_breakpoint_site = run.kind == RunKind::BreakpointSite;
            let mapping = |new, old, is_copy| Mapping { new, old, is_copy, inlined_at, is_breakpoint_site };
            let (new, point) = (run.span, Span::sized(run.of, 1));
            let is_foreign = inlined_at.is_none() && !is_own(run.of);
            match self.copied(&run, &mut scratch).filter(|_| !is_foreign || run.kind != RunKind::Jump) {
                Some(old) if old.len() == new.len() || old.len() == 1 => mappings.push(mapping(new, old, true)),
                // The end of a call must stand for the end of its original, since frames are looked up there.
                Some(old) => {
                    let rest = new.start + self.isa.conventions().instruction_align;
                    mappings.push(mapping(Span::new(new.start, rest), point, true));
                    mappings.extend((rest < new.end).then(|| mapping(Span::new(rest, new.end), last_byte(old), true)));
                }
                // An added jump belongs to the code before it. One that leaves for another function still runs in this
                // one, and one that leads to a scope must not open it: a breakpoint there would stop twice.
                None if is_foreign || run.kind == RunKind::Jump && inlined_at.is_none() && !mappings.is_empty() => {
                    let before = mappings.last().map_or(Span::sized(fragment.function, 1), |last| last.in_caller().old);
                    mappings.push(mapping(new, last_byte(before), false));
                }
                None => mappings.push(mapping(new, point, false)),
            }
        }
        Ok(mappings)
    }

    /// The old instructions whose work the run does.
    fn copied(&self, run: &Run, scratch: &mut Vec<Insn>) -> Option<Span> {
        match run.kind {
            RunKind::Copy => Some(Span::sized(run.of, run.span.len())),
            RunKind::Padding | RunKind::Counter | RunKind::TargetProbe | RunKind::Compensation => None,
            RunKind::Jump => Some(self.decode(run.of, scratch)).filter(|old| old.1 == Flow::Jump).map(|old| old.0),
            // It starts the work of a call, but nothing returns to its end.
            RunKind::PromotionTest | RunKind::BreakpointSite => Some(Span::sized(run.of, 1)),
            _ => Some(self.decode(run.of, scratch).0),
        }
    }

    fn decode(&self, addr: Addr, scratch: &mut Vec<Insn>) -> (Span, Flow) {
        const LONGEST_INSTRUCTION: usize = 16;
        let bytes = self.original.bytes_from(addr);
        scratch.clear();
        self.isa.decode(&bytes[..bytes.len().min(LONGEST_INSTRUCTION)], addr, scratch);
        scratch.first().map_or((Span::sized(addr, 1), Flow::Invalid), |insn| (insn.span(), insn.flow))
    }
}

pub(crate) type Spans = SmallVec<[Span; 2]>;

/// From old addresses to new ones. An old address may have any number of them.
pub(crate) struct Translation {
    /// Sorted by their old start.
    mappings: Vec<Mapping>,
    /// For each mapping, the highest old end up to it.
    reach: Vec<Addr>,
}

impl Translation {
    pub fn new(mappings: impl Iterator<Item = Mapping>) -> Self {
        let mut mappings: Vec<_> = mappings.collect();
        mappings.sort_unstable_by_key(|mapping| (mapping.old.start, mapping.new.start));
        let reach = mappings.iter().scan(Addr(0), |reach, mapping| {
            *reach = mapping.old.end.max(*reach);
            Some(*reach)
        });
        Self { reach: reach.collect(), mappings }
    }

    /// From the lowest old address to the highest.
    pub fn extent(&self) -> Span {
        self.mappings
            .first()
            .zip(self.reach.last())
            .map_or(Span::default(), |(first, &end)| Span::new(first.old.start, end))
    }

    pub fn mappings_over(&self, old: Span) -> impl Iterator<Item = &Mapping> {
        let first =
            if old.is_empty() { self.mappings.len() } else { self.reach.partition_point(|&end| end <= old.start) };
        let mappings = self.mappings[first..].iter();
        mappings
            .take_while(move |mapping| mapping.old.start < old.end)
            .filter(move |mapping| mapping.old.end > old.start)
    }

    /// All new code that stands for any of `old`, ascending and merged.
    pub fn spans(&self, old: &[Span]) -> Spans {
        let new = old.iter().flat_map(|&old| self.mappings_over(old).map(move |mapping| mapping.translate(old)));
        merged(new.collect())
    }

    /// The copies of the byte at `old`.
    pub fn copies(&self, old: Addr) -> impl Iterator<Item = Span> {
        let old = Span::sized(old, 1);
        self.mappings_over(old).filter(|mapping| mapping.is_copy).map(move |mapping| mapping.translate(old))
    }

    /// Where control enters for the instruction at `old`.
    pub fn entry(&self, old: Addr) -> Option<Addr> {
        let standing = || self.mappings_over(Span::sized(old, 1)).map(|mapping| mapping.translate(Span::sized(old, 1)));
        self.copies(old).chain(standing()).next().map(|span| span.start)
    }
}

pub(crate) fn merged(mut spans: Spans) -> Spans {
    spans.sort_unstable();
    spans.dedup_by(|later, earlier| {
        let joins = later.start <= earlier.end;
        earlier.end = if joins { later.end.max(earlier.end) } else { earlier.end };
        joins
    });
    spans
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;

    use super::*;

    #[test]
    fn a_range_translates_as_its_bytes_do() {
        let mut random = Random::new(3);
        for _ in 0..200 {
            let mut below = |bound| random.below(bound) as u64;
            let (mut mappings, mut end) = (Vec::new(), Addr(1000));
            for _ in 0..below(12) {
                let new = Span::sized(end, 1 + below(9));
                let old = Span::sized(Addr(below(50)), if below(3) == 0 { 1 } else { new.len() });
                mappings.push(Mapping { new, old, is_copy: true, inlined_at: None, is_breakpoint_site: false });
                end = new.end;
            }
            let old = Span::sized(Addr(below(50)), 1 + below(20));
            let spans = Translation::new(mappings.iter().copied()).spans(&[old]);
            assert!(spans.is_sorted_by(|lower, higher| lower.end < higher.start));
            for (mapping, offset) in
                mappings.iter().flat_map(|mapping| (0..mapping.new.len()).map(move |at| (mapping, at)))
            {
                let original = mapping.old.start + offset.min(mapping.old.len() - 1);
                assert_eq!(spans.iter().any(|span| span.contains(mapping.new.start + offset)), old.contains(original));
            }
        }
    }
}
