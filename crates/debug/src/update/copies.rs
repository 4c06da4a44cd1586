//! A fragment, as the unit of its function sees it.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};

use super::callees::{Callee, Callees};
use crate::moves::{Mapping, Translation};

pub(super) struct Copy<'a> {
    pub span: Span,
    /// The start of the old function.
    pub function: Addr,
    /// In the order of the new code.
    pub mappings: Vec<Mapping>,
    pub translation: Translation,
    /// By the address of the call, which has several callees after indirect call promotion or a tail call. A callee
    /// without debug information is not listed, and its code is attributed to the call.
    pub inlined: BTreeMap<Addr, Vec<Inlined<'a>>>,
    /// The entry jump of its function, if one breakpoint in this copy stops the calls that take that jump too.
    pub sole_entry: Option<Span>,
}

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
    /// Where control enters the inlined instance.
    pub entry: Addr,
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
            let entry = translation.entry(callee.code[0].start).or(translation.entry(translation.extent().start))?;
            Some(Self { callee, translation, entry })
        });
        inlined.collect()
    }
}

impl<'a> Copy<'a> {
    pub fn new(span: Span, function: Addr, mappings: Vec<Mapping>, callees: &'a Callees<'a>) -> Self {
        let mut calls = BTreeMap::<_, Vec<Mapping>>::new();
        for (mapping, call) in mappings.iter().filter_map(|mapping| Some((mapping, mapping.inlined_at?))) {
            calls.entry(call.start).or_default().push(*mapping);
        }
        let inlined = calls.into_iter().map(|(call, mappings)| (call, Inlined::all(&mappings, callees)));
        let translation = Translation::new(mappings.iter().map(|mapping| mapping.in_caller()));
        Self { span, function, inlined: inlined.collect(), translation, mappings, sole_entry: None }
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
        let opens = self.mappings.first().is_some_and(|first| first.old.start == old && first.inlined_at.is_none());
        if opens { Some(self.span.start) } else { self.translation.copies(old).next().map(|span| span.start) }
    }
}
