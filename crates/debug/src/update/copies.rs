//! A fragment, as the unit of its function sees it.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};
use hotfold_records::Fragment;

use super::callees::{Callee, Callees};
use super::states::States;
use crate::dwarf::Row;
use crate::moves::{CallPart, Mapping, Moves, Translation};

pub(super) struct Copy<'a> {
    pub span: Span,
    /// The start of the old function.
    pub function: Addr,
    /// Whether a call of that function enters at the start.
    opens: bool,
    /// In the order of the new code.
    pub mappings: Vec<Mapping>,
    pub translation: Translation,
    /// The same, by the state of each piece and not by the scope that it is shown in.
    pub for_locations: Translation,
    /// By the address of the call, which has several callees after indirect call promotion or a tail call. A callee
    /// without debug information is not listed, and its code is attributed to the call.
    pub inlined: BTreeMap<Addr, Vec<Inlined<'a>>>,
    /// The entry jump of its function, if one breakpoint in this copy stops the calls that take that jump too.
    pub sole_entry: Option<Span>,
    pub states: States,
    /// The rows of its sequence in the line table, each with the place in the original that it comes from.
    pub rows: Vec<(Row, Origin)>,
    /// Whether a row at which a debugger stops is there twice.
    pub has_duplicates: bool,
}

/// An old address, and the call that it is inlined at.
pub(super) type Origin = (Addr, Option<Addr>);

/// Where gdb breaks on a function of some unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Breaks {
    /// Where the line table says that the prologue ends.
    AtMark,
    /// At the very start, since location lists say where the arguments are.
    AtStart,
    /// After what looks like a prologue, unless the line table says otherwise.
    ByGuess,
}

pub(super) struct Inlined<'a> {
    pub callee: &'a Callee<'a>,
    /// From the callee's old addresses to those of this inlined instance.
    pub translation: Translation,
    /// Where control enters the inlined instance. A tail that was duplicated may have more entries.
    pub entries: Vec<Addr>,
}

impl<'a> Inlined<'a> {
    /// The callees that `mappings`, which are inlined at one call, do the work of.
    fn all(mappings: &[Mapping], callees: &'a Callees<'a>) -> Vec<Self> {
        let copies = mappings.iter().filter(|mapping| mapping.is_copy);
        let mut found: Vec<_> = copies.filter_map(|mapping| callees.at(mapping.old.start)).collect();
        found.sort_by_key(|callee| callee.code[0]);
        found.dedup_by_key(|callee| callee.code[0]);
        let inlined = found.into_iter().filter_map(|callee| {
            let translation =
                Translation::new(mappings.iter().copied().filter(|mapping| callee.contains(mapping.old.start)));
            let firsts =
                mappings.iter().filter(|it| it.call_part == Some(CallPart::First) && callee.contains(it.old.start));
            let mut entries: Vec<_> = firsts.map(|first| first.new.start).collect();
            if entries.is_empty() {
                entries
                    .push(translation.entry(callee.code[0].start).or(translation.entry(translation.extent().start))?);
            }
            Some(Self { callee, translation, entries })
        });
        inlined.collect()
    }
}

impl<'a> Copy<'a> {
    pub fn new(moves: &Moves, fragment: &Fragment, mappings: Vec<Mapping>, callees: &'a Callees<'a>) -> Self {
        let (span, function, opens) = (fragment.span, fragment.function, moves.opens(fragment));
        let mut calls = BTreeMap::<_, Vec<Mapping>>::new();
        for (mapping, call) in mappings.iter().filter_map(|mapping| Some((mapping, mapping.inlined_at?))) {
            calls.entry(call.start).or_default().push(*mapping);
        }
        let inlined = calls.into_iter().map(|(call, mappings)| (call, Inlined::all(&mappings, callees)));
        let step = moves.isa.conventions().instruction_align;
        let translation = Translation::new(mappings.iter().flat_map(|&mapping| in_caller(mapping, step)));
        let by_state = |it: Mapping| it.state.map_or(it, |state| Mapping { old: Span::sized(state, 1), ..it });
        let for_locations = Translation::new(mappings.iter().flat_map(|&mapping| in_caller(by_state(mapping), step)));
        let (states, inlined) = (States::new(moves, span, &mappings), inlined.collect());
        let (rows, has_duplicates) = Default::default();
        Self {
            span,
            function,
            opens,
            inlined,
            translation,
            for_locations,
            mappings,
            sole_entry: None,
            states,
            rows,
            has_duplicates,
        }
    }

    /// An entry jump skips the markers that open the copy, such as `endbr64`. If a breakpoint would lie on those, the
    /// old entry needs one of its own.
    pub fn entered_by(self, jump: Option<Span>, breaks: Breaks) -> Self {
        let is_caught = |jump: &Span| {
            let markers = jump.start - self.function;
            let follows_markers = self.translation.entry(jump.start) == Some(self.span.start + markers);
            markers == 0 || breaks == Breaks::AtMark || breaks == Breaks::ByGuess && follows_markers
        };
        Self { sole_entry: jump.filter(|_| self.entry(self.function).is_some()).filter(is_caught), ..self }
    }

    /// Where a call of the function that starts at `old` enters this fragment.
    pub fn entry(&self, old: Addr) -> Option<Addr> {
        let opens =
            self.opens && old == self.function || self.mappings.first().is_some_and(|first| first.start() == old);
        if opens { Some(self.span.start) } else { self.translation.copies(old).next().map(|span| span.start) }
    }
}

/// The first `step` bytes of an inlined call stand for the call's own start: nothing of the callee has run there.
fn in_caller(mapping: Mapping, step: u64) -> impl Iterator<Item = Mapping> {
    let (whole, call) =
        (mapping.in_caller(), mapping.inlined_at.filter(|_| mapping.call_part == Some(CallPart::First)));
    let rest = whole.new.start + call.map_or(0, |_| step.min(whole.new.len()));
    let opening = |call: Span| Mapping {
        new: Span::new(whole.new.start, rest),
        old: Span::sized(call.start, 1),
        is_copy: true,
        ..whole
    };
    call.map(opening)
        .into_iter()
        .chain((rest < whole.new.end).then(|| Mapping { new: Span::new(rest, whole.new.end), ..whole }))
}
