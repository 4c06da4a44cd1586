//! When a callee's frame can become part of its caller's: the two sets of unwind rules must add up to one.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{Cfa, Row, Rows, Rule};
use hotfold_isa::{Flow, Insn};
use hotfold_program::{Body, Program};

use crate::emit::{OldFrame, bytes_of};

/// A debugger would look for the caller's variables in the registers that the callee has taken over, and SFrame cannot
/// say where they went.
fn may_merge(program: &Program, function: Span) -> bool {
    program.isa.shortcuts().framing().is_some()
        && !program.debugged.overlaps(function)
        && program.image.section(crate::sframe::SECTION).is_none()
}

/// The size of the frame, if it is counted from the stack pointer and all that it saves lies at fixed places in it.
fn plain_size(program: &Program, row: &Row) -> Option<i64> {
    let Cfa::Register { register, offset } = row.cfa else { return None };
    let is_plain = row.rules.iter().all(|rule| matches!(rule.1, Rule::SavedAt(_) | Rule::Same));
    (is_plain && register == program.isa.conventions().dwarf_stack_pointer).then_some(offset)
}

/// Whether a frame can be inlined at this call. A landing pad would need the callee's frame to be unwound first.
pub(super) fn has_room(program: &Program, caller: &OldFrame, call: &Insn) -> bool {
    may_merge(program, caller.span)
        && plain_size(program, caller.rows.at(call.addr)).is_some()
        && caller.call_sites(call.span()).all(|site| site.landing_pad.is_none())
}

/// The unwind rows of a callee whose frame may be inlined.
pub(super) struct CalleeRows<'p> {
    program: &'p Program<'p>,
    span: Span,
    rows: Rows<'p>,
}

impl<'p> CalleeRows<'p> {
    pub fn read(program: &'p Program, body: &Body) -> Option<Self> {
        let fde = program.fde(&program.functions[body.id]).filter(|_| may_merge(program, body.span))?;
        Some(Self { program, span: fde.span, rows: program.frames.rows(fde).ok()? })
    }

    /// Whether the rules at `addr` describe a frame of this depth. Compilers may leave them wrong between calls.
    pub fn agree(&self, addr: Addr, depth: u32) -> bool {
        let (frames, agrees) = (&self.program.frames, |row: &Row| plain_size(self.program, row) == Some(depth.into()));
        match self.span.contains(addr) {
            true => agrees(self.rows.at(addr)),
            false => {
                frames.covering(addr).and_then(|fde| frames.rows(fde).ok()).is_some_and(|rows| agrees(rows.at(addr)))
            }
        }
    }
}

/// Whether the function keeps data below the stack pointer, where a call into its frame would overwrite it.
pub(super) fn uses_the_red_zone(program: &Program, body: &Body) -> bool {
    let Some(framing) = program.isa.shortcuts().framing() else { return false };
    let mut plain = body.insns.iter().filter(|insn| insn.flow == Flow::Next);
    plain.any(|insn| framing.stack_use(bytes_of(program, insn)).is_some_and(|used| used.accessed.start < 0))
}
