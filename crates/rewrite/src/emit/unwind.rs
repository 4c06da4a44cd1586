//! The unwind rows and the exception table of a fragment, built from the original's so as to be right at every instruction.
//!
//! Unwind instructions say how each row differs from the one before, so they cannot be reordered with their blocks. The
//! original's are expanded to whole rows, each run of new code takes the row of its origin, and the differences are encoded
//! afresh:
//!
//! ```text
//! original                     copy
//! A:  push rbx   cfa = sp+8    A:  push rbx   cfa = sp+8
//! B:  call g     cfa = sp+16   C:  pop  rbx   cfa = sp+16
//! C:  pop  rbx   cfa = sp+16       ret        cfa = sp+8
//!     ret        cfa = sp+8    B:  call g     cfa = sp+16
//! ```
//!
//! Inlined code has the row and the call site of its call. If the callee has a frame, that is added to the row. Where a
//! save is deferred, the row names the register that still holds the value.

use std::borrow::Cow;
use std::collections::BTreeMap;

use hotfold_base::{Addr, Extent, Malformed, Offset, Span};
use hotfold_elf::unwind::{CallSite, Cfa, CieId, Frames, NewCallSite, Row, RowWriter, Rows, Rule};
use hotfold_isa::{Code, Deferred, Isa, Source};
use hotfold_program::Program;
use hotfold_records::{Run, RunKind};

use super::old_frame::OldFrame;
use crate::fragment::Unwind;

pub(super) struct FrameWriter<'a> {
    program: &'a Program<'a>,
    old: &'a OldFrame<'a>,
    rows: RowWriter<'a>,
    /// Each part of the fragment that has a call site, with the original's.
    call_sites: Vec<(Extent, CallSite)>,
    /// The fragment's own, each with the index of its item.
    landing_pads: &'a BTreeMap<Addr, usize>,
    /// Whether added code needs call sites too.
    covers_everything: bool,
    /// Whether code without a call site has come since the last one.
    is_interrupted: bool,
    /// The rows of the other function that was asked for last.
    foreign: Option<(Span, Rows<'a>)>,
}

impl<'a> FrameWriter<'a> {
    pub fn new(
        program: &'a Program<'a>,
        old: &'a OldFrame<'a>,
        landing_pads: &'a BTreeMap<Addr, usize>,
    ) -> Result<Self, Malformed> {
        let rows = RowWriter::new(&program.frames, old.cie)?;
        let covers_everything = old.lsda.is_some() && program.may_cancel_anywhere();
        Ok(Self {
            program,
            old,
            rows,
            landing_pads,
            covers_everything,
            call_sites: Vec::new(),
            is_interrupted: true,
            foreign: None,
        })
    }

    /// Takes the runs in order. One that stands for an address in another function has the row of the `branch` that
    /// leads there, or else is the stub of a landing pad and has the pad's.
    pub fn describe(
        &mut self,
        run: &Run<Extent>,
        deferred: Option<&Deferred>,
        branch: Option<Addr>,
        stack_depths: &[(u32, u32)],
    ) {
        let (start, old) = (run.span.start.0, self.old);
        let of = run.inlined_at.unwrap_or(run.of);
        let own = Some(of).filter(|&of| old.span.contains(of) || of == old.span.end).or(branch);
        let (outer, inner) = (old.rows.at(own.unwrap_or(old.span.end)), own.is_none() || run.depth > 0);
        let foreign = inner.then(|| self.foreign_rows(run.of)).flatten().map(|rows| rows.at(run.of));
        let foreign = foreign.map(|row| if run.depth > 0 { nested(outer, row) } else { row.clone() });
        let row = foreign.as_ref().unwrap_or(outer);
        let isa = self.program.isa;
        self.rows.set(start, &lagging(isa, row, deferred));
        // The depth at the end counts too, since a comparison's run goes on over its branch.
        for &(offset, depth) in
            stack_depths.iter().filter(|depth| (run.span.start..=run.span.end).contains(&Offset(depth.0)))
        {
            self.rows.set(offset, &with_deeper_stack(self.program, old.cie, row, depth));
        }
        if run.depth > 0 {
            self.follow_the_callee(run, outer, deferred);
        }
        match run.kind {
            RunKind::Copy if run.inlined_at.is_none() => {
                let original = Span::sized(run.of, run.span.len());
                for (addr, row) in old.rows.after(run.of).iter().take_while(|row| row.0 < original.end) {
                    self.rows.set(start + (*addr - run.of) as u32, &lagging(isa, row, deferred));
                }
                self.cover(original, |addr| run.span.start + (addr - run.of));
            }
            RunKind::Copy | RunKind::Rewritten | RunKind::Call | RunKind::PromotionTest => {
                self.cover(Span::sized(of, 1), |addr| if addr == of { run.span.start } else { run.span.end });
            }
            // A thread that is cancelled may be at any of these.
            RunKind::Branch | RunKind::Jump | RunKind::Padding | RunKind::Counter
                if deferred.is_none() && run.depth == 0 =>
            {
                let at = Span::sized(run.inlined_at.or(branch).unwrap_or(of), 1);
                let is_known =
                    |site: &CallSite| site.landing_pad.is_none_or(|pad| self.landing_pads.contains_key(&pad));
                if self.covers_everything && old.call_sites(at).all(is_known) {
                    self.cover(at, |addr| if addr == at.start { run.span.start } else { run.span.end });
                }
            }
            _ => {}
        }
    }

    /// Writes the rows that begin inside a run at which an inlined callee has a frame.
    fn follow_the_callee(&mut self, run: &Run<Extent>, outer: &Row<'a>, deferred: Option<&Deferred>) {
        match (run.kind, &self.foreign) {
            (RunKind::Copy, Some((_, rows))) => {
                for (addr, row) in rows.after(run.of).iter().take_while(|row| row.0 - run.of < run.span.len()) {
                    let both = nested(outer, row);
                    self.rows.set((run.span.start + (*addr - run.of)).0, &lagging(self.program.isa, &both, deferred));
                }
            }
            // Once it is called, the callee describes its frame itself. Unwinders look at the last byte of a call.
            (RunKind::Call, _) => self.rows.set(run.span.end.0 - 1, outer),
            _ => {}
        }
    }

    fn foreign_rows(&mut self, addr: Addr) -> Option<&Rows<'a>> {
        if self.foreign.as_ref().is_none_or(|(span, _)| !span.contains(addr)) {
            let frames = &self.program.frames;
            self.foreign = frames.covering(addr).and_then(|fde| Some((fde.span, frames.rows(fde).ok()?)));
        }
        self.foreign.as_ref().map(|(_, rows)| rows)
    }

    /// Gives the copy of `original` its call sites. Added code between equal ones joins them, which keeps the table small.
    fn cover(&mut self, original: Span, offset: impl Fn(Addr) -> Offset) {
        let mut covered = original.start;
        for site in self.old.call_sites(original) {
            self.is_interrupted |= site.span.start > covered;
            covered = site.span.end.min(original.end);
            let extent = Extent::new(offset(site.span.start.max(original.start)), offset(covered));
            match self.call_sites.last_mut() {
                Some((joined, last))
                    if !self.is_interrupted && (last.landing_pad, last.action) == (site.landing_pad, site.action) =>
                {
                    joined.end = extent.end
                }
                _ => self.call_sites.push((extent, *site)),
            }
            self.is_interrupted = false;
        }
        self.is_interrupted |= covered < original.end;
    }

    pub fn finish(self, pad_offset: impl Fn(Addr) -> Offset) -> Result<Unwind, Malformed> {
        let new_site = |&(extent, old): &(Extent, CallSite)| NewCallSite {
            extent,
            landing_pad: old.landing_pad.map(&pad_offset),
            action: old.action,
        };
        let call_sites: Vec<_> = self.call_sites.iter().map(new_site).collect();
        let lsda = self.old.lsda.as_ref().map(|lsda| lsda.encode(&call_sites)).transpose()?;
        Ok(Unwind { cie: self.old.cie, instructions: self.rows.finish(), lsda })
    }
}

/// One row for a caller's frame and that of its inlined callee. What both have saved, the caller saved first.
fn nested<'a>(caller: &Row<'a>, callee: &Row) -> Row<'a> {
    let mut row = caller.clone();
    if let (Cfa::Register { offset, .. }, Cfa::Register { offset: depth, .. }) = (&mut row.cfa, callee.cfa) {
        let outer_size = std::mem::replace(offset, offset.wrapping_add(depth));
        for &(register, rule) in &callee.rules {
            if let (Rule::SavedAt(place), None | Some(Rule::Same)) = (rule, caller.rule(register)) {
                row.set(register, Some(Rule::SavedAt(place.wrapping_sub(outer_size))));
            }
        }
    }
    row
}

/// `row`, for code that has not yet done what is `deferred`.
fn lagging<'r, 'a>(isa: &dyn Isa, row: &'r Row<'a>, deferred: Option<&Deferred>) -> Cow<'r, Row<'a>> {
    let (Some(deferred), Cfa::Register { register, offset }) = (deferred, row.cfa) else { return Cow::Borrowed(row) };
    let stack_pointer = isa.conventions().dwarf_stack_pointer;
    let size = match isa.register_of_dwarf(register).and_then(|base| deferred.source_of(base)) {
        Some(Source::Stack(base)) => offset.wrapping_add(base.into()),
        _ if register == stack_pointer => offset,
        _ => return Cow::Borrowed(row),
    };
    let cfa = Cfa::Register { register: stack_pointer, offset: size.wrapping_sub(deferred.stack.into()) };
    let mut new = Row { cfa, ..row.clone() };
    for &(number, rule) in &row.rules {
        if let Rule::SavedAt(place) = rule
            && let Some(holder) = size.wrapping_add(place).try_into().ok().and_then(|slot| deferred.saved_in(slot))
        {
            let holder = isa.dwarf_number(holder);
            new.set(number, (holder != number).then_some(Rule::InRegister(holder)));
        }
    }
    Cow::Owned(new)
}

/// The row while added code has pushed `depth` bytes.
fn with_deeper_stack<'a>(program: &Program, cie: CieId, row: &Row<'a>, depth: u32) -> Row<'a> {
    let mut row = row.clone();
    match &mut row.cfa {
        Cfa::Register { register, offset } if *register == program.isa.conventions().dwarf_stack_pointer => {
            *offset = offset.wrapping_add(depth.into());
        }
        // The expression may read the stack pointer. A backtrace that ends here is better than a wrong one.
        Cfa::Expression(_) if depth > 0 => row.set(program.frames.cies[cie].return_register, Some(Rule::Undefined)),
        _ => {}
    }
    row
}

/// The unwind entry of a generated routine. One that is `outermost` ends every backtrace.
pub(crate) fn routine_unwind(program: &Program, code: &Code, outermost: bool) -> Result<Unwind, Malformed> {
    let cie = Frames::STANDARD_CIE;
    let (mut rows, mut row) = (RowWriter::new(&program.frames, cie)?, program.frames.initial_row(cie)?);
    if outermost {
        row.set(program.frames.cies[cie].return_register, Some(Rule::Undefined));
    }
    rows.set(0, &row);
    code.stack_depths
        .iter()
        .for_each(|&(offset, depth)| rows.set(offset, &with_deeper_stack(program, cie, &row, depth)));
    Ok(Unwind { cie, instructions: rows.finish(), lsda: None })
}
