//! What the address map says: which old code each run of new code stands for.
//!
//! Invariants: the pieces of a fragment cover it without gaps, so each new address has one old address. An old address may
//! have any number of new ones, through tail duplication and inlining. Translating a range costs a binary search, and a
//! scan of the pieces that may overlap it.

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_elf::unwind::Frames;
use hotfold_isa::effects::Effects;
use hotfold_isa::{Flow, Insn, Isa, Role};
use hotfold_records::{EditKind, Fragment, Run, RunKind};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::changes::{Changes, Output};
use crate::error::Result;
use crate::spans::{Spans, merged};

pub(crate) struct Moves<'a> {
    pub original: &'a Image<'a>,
    pub isa: &'static dyn Isa,
    pub changes: &'a Changes,
    /// The entries of `.eh_frame` in the original, and in the output.
    pub frames: Option<(Frames<'a>, Frames<'a>)>,
    /// The old code, ascending.
    code: Vec<Span>,
    /// From the first fragment to the last.
    pub new_code: Span,
    /// Sorted by their function.
    pub fragments: Vec<Fragment<'a>>,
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
    /// If an inlined callee has a frame in the original: the call, and the address in the callee. A side exit has it too.
    pub frame: Option<(Addr, Addr)>,
    pub call_part: Option<CallPart>,
    /// The old instructions just before `old` in its block, which have no copy here.
    pub omitted: Span,
    /// The old address whose state the machine has, if that is not in `old`: the target of an added jump.
    pub state: Option<Addr>,
}

/// An inlined or promoted call goes on in several places: tests of its target, its callees, side exits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallPart {
    /// The piece that control reaches first, where a debugger stops for the call.
    First,
    Later,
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
        self.inlined_at.map_or(self, |call| Self {
            old: last_byte(call),
            is_copy: false,
            omitted: Span::default(),
            ..self
        })
    }

    /// The first old address that the piece stands for, with those that it omits.
    pub fn start(&self) -> Addr {
        if self.omitted.is_empty() { self.old.start } else { self.omitted.start }
    }

    /// Whether the piece opens with a later part of the call at `old`.
    pub fn resumes(&self, old: Addr) -> bool {
        self.call_part == Some(CallPart::Later) && self.inlined_at.is_none() && self.old.start == old
    }
}

/// `spans` are ascending.
fn hull(spans: impl Iterator<Item = Span>) -> Span {
    spans.reduce(|lower, higher| Span::new(lower.start, higher.end)).unwrap_or_default()
}

pub(crate) fn last_byte(span: Span) -> Span {
    Span::new(span.end.offset(-1), span.end)
}

impl<'a> Moves<'a> {
    pub fn new(original: &'a Image<'a>, Output { image, map, changes }: Output<'a>) -> Self {
        let isa = hotfold_isa::for_machine(original.machine);
        let mut fragments: Vec<_> = map.fragments.iter().copied().filter(|f| f.function != Addr(0)).collect();
        fragments.sort_by_key(|fragment| fragment.function);
        let jumps = map.edits.iter().filter(|edit| edit.kind == EditKind::Redirect).map(|edit| edit.span());
        let (old, new) = rayon::join(|| Frames::parse(original), || Frames::parse(image));
        let frames = old.ok().zip(new.ok());
        let new_code = hull(map.fragments.iter().map(|fragment| fragment.span));
        Self { original, isa, changes, frames, code: original.code(), new_code, fragments, jumps: jumps.collect() }
    }

    /// From the first byte of the old code to the last.
    pub fn old_code(&self) -> Span {
        hull(self.code.iter().copied())
    }

    /// Linkers give the functions that they discard an address outside the code.
    pub fn is_code(&self, addr: Addr) -> bool {
        Span::find(&self.code, addr, |&span| span).is_some()
    }

    /// The fragments of the functions that start in `span`.
    pub fn fragments_of(&self, span: Span) -> &[Fragment<'a>] {
        span.select(&self.fragments, |fragment| fragment.function)
    }

    /// The functions that start in `span` and run in another's copy, each with that other function.
    pub fn folded_in(&self, span: Span) -> &[(Addr, Addr)] {
        span.select(&self.changes.folded, |folded| folded.0)
    }

    pub fn has_moved(&self, function: Addr) -> bool {
        let start = Span::sized(function, 1);
        !self.fragments_of(start).is_empty() || !self.folded_in(start).is_empty()
    }

    /// Whether a call of its function enters `fragment` at the start.
    pub fn opens(&self, fragment: &Fragment) -> bool {
        let first = fragment.cursor().next().and_then(|run| run.ok()).map(|run| run.inlined_at.unwrap_or(run.of));
        let blocks = Span::sized(fragment.span.start, 1).select(&self.changes.lag.blocks, |block| block.0);
        blocks.iter().map(|block| block.1).chain(first).any(|origin| origin == fragment.function)
    }

    /// The start of each body in which a call of `function` may run, as a debugger knows it. Empty if it has not moved.
    pub fn bodies(&self, function: Addr) -> Vec<Addr> {
        let function = self.folded_in(Span::sized(function, 1)).first().map_or(function, |folded| folded.1);
        let start = |fragment: &Fragment| {
            let mappings = (!self.opens(fragment)).then(|| self.mappings(fragment, |_| true).unwrap_or_default());
            let is_entry = |it: &Mapping| {
                it.inlined_at.map_or(it.is_copy && it.start() == function, |call| call.start == function)
            };
            mappings.into_iter().flatten().find(is_entry).map_or(fragment.span.start, |entry| entry.new.start)
        };
        let mut bodies: Vec<_> = self.fragments_of(Span::sized(function, 1)).iter().map(start).collect();
        bodies.extend((!bodies.is_empty()).then_some(function));
        bodies
    }

    /// The target of each direct call or jump that could end at `end`, the likeliest first.
    pub fn targets_before(&self, end: Addr) -> impl Iterator<Item = Addr> {
        const LENGTHS: [u64; 4] = [5, 4, 2, 6];
        let lengths = LENGTHS.into_iter().filter(|length| length % self.isa.conventions().instruction_align == 0);
        let insns = lengths.filter_map(move |length| self.instruction(end.offset(-(length as i64)), &mut Vec::new()));
        insns.filter(move |insn| insn.end() == end).filter_map(|insn| insn.destination())
    }

    /// The target of the direct call or jump at `addr`.
    pub fn target_at(&self, addr: Addr) -> Option<Addr> {
        self.instruction(addr, &mut Vec::new())?.destination()
    }

    /// The last instruction of the piece, unless that stores to a variable. A piece that is no plain copy has just one.
    pub fn last_without_store(&self, mapping: &Mapping) -> Option<Addr> {
        let (mut insns, mut effects) = (Vec::new(), Effects::default());
        self.isa.decode(
            self.original.bytes_from(mapping.old.start).get(..mapping.old.len() as usize)?,
            mapping.old.start,
            &mut insns,
        );
        let Some(last) = insns.last().filter(|_| mapping.is_copy) else { return Some(mapping.new.start) };
        let is_lifted = self.isa.lift(self.original.read(last.span())?, last.addr, &mut effects);
        let is_push = effects.writes().registers.contains(self.isa.conventions().stack_pointer);
        (is_lifted && (is_push || !effects.uses_memory())).then(|| mapping.translate(last.span()).start)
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
        let (mut mappings, mut scratch, runs) = (Vec::<Mapping>::new(), Vec::new(), fragment.runs()?);
        let omissions = self.omissions(fragment, &runs);
        for ((&run, call_part), &omitted) in runs.iter().zip(self.call_parts(&runs, &omissions)).zip(&omissions) {
            let (frame, run) =
                (run.inlined_at.filter(|_| run.depth > 0).map(|call| (call, run.of)), run.in_backtraces());
            let inlined_at = run.inlined_at.map(|call| self.decode(call, &mut scratch).0);
            let mapping =
                |new, old, is_copy| Mapping { new, old, is_copy, inlined_at, frame, call_part, omitted, state: None };
            let (new, point) = (run.span, Span::sized(run.of, 1));
            let is_foreign = inlined_at.is_none() && !is_own(run.of);
            match self.copied(&run, &mut scratch).filter(|_| !is_foreign || run.kind != RunKind::Jump) {
                Some(old) if old.len() == new.len() || old.len() == 1 => mappings.push(mapping(new, old, true)),
                // The end of a call must stand for the end of its original, since frames are looked up there.
                Some(old) => {
                    let rest = new.start + self.isa.conventions().instruction_align;
                    mappings.push(mapping(Span::new(new.start, rest), point, true));
                    let end = Mapping {
                        call_part: None,
                        omitted: Span::default(),
                        ..mapping(Span::new(rest, new.end), last_byte(old), true)
                    };
                    mappings.extend((rest < new.end).then_some(end));
                }
                // An added jump belongs to the code before it. One that leaves for another function still runs in this
                // one, and one that leads to a scope must not open it: a breakpoint there would stop twice.
                None if is_foreign || run.kind == RunKind::Jump && inlined_at.is_none() && !mappings.is_empty() => {
                    let before = mappings.last().map_or(Span::sized(fragment.function, 1), |last| last.in_caller().old);
                    mappings.push(Mapping { state: Some(run.of), ..mapping(new, last_byte(before), false) });
                }
                None => mappings.push(mapping(new, point, false)),
            }
        }
        Ok(mappings)
    }

    /// For each run, the instructions that its block has omitted just before it.
    fn omissions(&self, fragment: &Fragment, runs: &[Run]) -> Vec<Span> {
        let blocks = fragment.span.select(&self.changes.lag.blocks, |block| block.0);
        let (mut omissions, mut next, mut scratch) = (vec![Span::default(); runs.len()], None, Vec::new());
        for (run, omitted) in runs.iter().zip(&mut omissions).filter(|_| !blocks.is_empty()) {
            // An empty block may not be on the way to the next. But calls enter the first.
            let starting = Span::sized(run.span.start, 1).select(blocks, |block| block.0);
            let entry = starting.iter().find(|block| block.1 == fragment.function && block.0 == fragment.span.start);
            next = entry.or(starting.last()).map(|block| block.1).or(next);
            let is_in_block = entry.is_some() || !matches!(run.kind, RunKind::Padding | RunKind::Jump | RunKind::Call);
            if let Some(start) = next.filter(|&start| is_in_block && start != run.of) {
                let mut end = start;
                while let (insn, Flow::Next) = self.decode(end, &mut scratch)
                    && end != run.of
                {
                    end = insn.end;
                }
                *omitted = if end == run.of || entry.is_some() {
                    Span::new(start, end.max(start + 1))
                } else {
                    Span::default()
                };
            }
            let is_own = !matches!(
                run.kind,
                RunKind::Jump | RunKind::Branch | RunKind::Padding | RunKind::PromotionTest | RunKind::Call
            );
            next = is_own.then(|| self.copied(run, &mut scratch).map_or(run.of, |old| old.end));
        }
        omissions
    }

    /// What each run is to the call that it replaces or belongs to, if any.
    fn call_parts(&self, runs: &[Run], omissions: &[Span]) -> Vec<Option<CallPart>> {
        let start = |index: usize| if omissions[index].is_empty() { runs[index].of } else { omissions[index].start };
        // For each call, the best guess at its first run, by rank. A tail that was duplicated has another.
        let mut firsts = FxHashMap::<Addr, (u8, usize)>::default();
        for (index, run) in runs.iter().enumerate() {
            let (call, rank) = match (run.inlined_at, run.kind) {
                (None, RunKind::PromotionTest) => (run.of, 0),
                (None, _) => continue,
                (Some(call), _) => (call, if self.target_at(call) == Some(start(index)) { 1 } else { 2 }),
            };
            firsts.entry(call).and_modify(|first| *first = (rank, index).min(*first)).or_insert((rank, index));
        }
        let part = |(index, run): (usize, &Run)| {
            let call = run.inlined_at.unwrap_or(run.of);
            let first = firsts.get(&call)?.1;
            let before = index.checked_sub(1).map(|before| &runs[before]).filter(|before| before.inlined_at.is_none());
            let is_fallen_into = before.is_some_and(|before| before.of != call || before.kind == RunKind::Compensation);
            let is_like_the_first = (run.kind, start(index)) == (runs[first].kind, start(first));
            Some(if index == first || is_fallen_into && is_like_the_first { CallPart::First } else { CallPart::Later })
        };
        runs.iter().enumerate().map(part).collect()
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
        self.instruction(addr, scratch).map_or((Span::sized(addr, 1), Flow::Invalid), |insn| (insn.span(), insn.flow))
    }

    fn instruction(&self, addr: Addr, scratch: &mut Vec<Insn>) -> Option<Insn> {
        const LONGEST_INSTRUCTION: usize = 16;
        let bytes = self.original.bytes_from(addr);
        scratch.clear();
        self.isa.decode(&bytes[..bytes.len().min(LONGEST_INSTRUCTION)], addr, scratch);
        scratch.first().copied()
    }
}

/// From old addresses to new ones. An old address may have any number of them.
pub(crate) struct Translation {
    /// Sorted by their old start.
    mappings: Vec<Mapping>,
    /// For each mapping, the highest old end up to it.
    reach: Vec<Addr>,
}

impl Translation {
    pub fn new(mappings: impl Iterator<Item = Mapping>) -> Self {
        // An omitted instruction has a place, at which a scope can be entered, and no code.
        let omitted = |it: Mapping| Mapping { new: Span::sized(it.new.start, 0), old: it.omitted, is_copy: true, ..it };
        let mappings = mappings.flat_map(|it| [Some(it), (!it.omitted.is_empty()).then(|| omitted(it))]);
        let mut mappings: Vec<_> = mappings.flatten().collect();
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
        merged(new.filter(|span| !span.is_empty()).collect())
    }

    /// The copies of the byte at `old`.
    pub fn copies(&self, old: Addr) -> impl Iterator<Item = Span> {
        let byte = Span::sized(old, 1);
        let copies = self.mappings_over(byte).filter(move |mapping| mapping.is_copy && !mapping.resumes(old));
        copies.map(move |mapping| mapping.translate(byte))
    }

    /// Where control enters for the instruction at `old`.
    pub fn entry(&self, old: Addr) -> Option<Addr> {
        let standing = || self.mappings_over(Span::sized(old, 1)).map(|mapping| mapping.translate(Span::sized(old, 1)));
        self.copies(old).chain(standing()).next().map(|span| span.start)
    }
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
                mappings.push(Mapping {
                    new,
                    old,
                    is_copy: true,
                    inlined_at: None,
                    frame: None,
                    call_part: None,
                    omitted: Span::default(),
                    state: None,
                });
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
