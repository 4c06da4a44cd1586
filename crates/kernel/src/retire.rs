//! The edits that leave nothing of a moved function's original to run, but a jump wherever a pointer may lead.
//!
//! Pointers to functions never change: the kernel compares them, and modules are linked to them.
//!
//! ```text
//! before                   after
//! f:  endbr64              f:  endbr64        stays for indirect calls, unless it is sealed
//!     call __fentry__          jmp  f.copy
//!     ...                      int3 ...
//! g:  call f               g:  call f.copy    g has not moved
//! ```
//!
//! A function without room for its jumps has been [pinned](crate::pins), and so never comes here.

use hotfold_base::{Addr, Span};
use hotfold_elf::Encoding;
use hotfold_isa::{Code, Flow, Insn, Role, Target};
use hotfold_program::{Function, Pin, Program, XrefKind};
use hotfold_records::{Edit, EditKind};
use rayon::prelude::*;

use crate::layout::MovedCode;
use crate::loaded::Loaded;
use crate::sites::LONG_JUMP;
use crate::{Error, Kernel};

/// The size of the field that holds a long jump's target.
const DISTANCE: u64 = 4;

/// A jump in a retired function, to the copy of the block at `to`.
pub(crate) struct Jump {
    pub span: Span,
    pub to: Addr,
}

/// Those of the function in `span`, in order: at its entry, and at each label whose address it takes.
pub(crate) fn jumps(kernel: &Kernel, program: &Program, span: Span) -> Vec<Jump> {
    let jump = |at, to| Jump { span: Span::sized(at, LONG_JUMP.into()), to };
    let labels = program.xrefs_in(Span::new(span.start + 1, span.end)).iter();
    let labels = labels.filter(|xref| xref.kind == XrefKind::Address).map(|label| jump(label.target, label.target));
    let mut jumps: Vec<_> = [jump(after_marker(kernel, program, span), span.start)].into_iter().chain(labels).collect();
    jumps.dedup_by_key(|jump| jump.to);
    jumps
}

/// A marker stays for the pointers that lead to it. A sealed one has none, and its seal goes with the copy.
fn after_marker(kernel: &Kernel, program: &Program, function: Span) -> Addr {
    let is_sealed = kernel.is_sealed(function.start);
    let marker = unrevised(program, Span::sized(function.start, LONG_JUMP.into())).into_iter().next();
    marker.filter(|first| first.role == Role::Marker && !is_sealed).map_or(function.start, |marker| marker.end())
}

/// The instructions as the file has them.
pub(crate) fn unrevised(program: &Program, span: Span) -> Vec<Insn> {
    let mut insns = Vec::new();
    program.isa.decode(program.image.read(span).unwrap_or_default(), span.start, &mut insns);
    insns
}

/// Makes the edits, and returns them in order.
pub(crate) fn write<'a>(
    kernel: &Kernel<'a>,
    program: &Program,
    layout: &MovedCode,
    out: &mut Loaded,
) -> Result<Vec<Edit<'a>>, Error> {
    let mut edits = Vec::new();
    let mut note = |span: Span, kind| {
        let original = kernel.image.read(span).unwrap_or_default();
        edits.extend((!span.is_empty()).then_some(Edit { at: span.start, kind, original }));
    };
    for function in &layout.moved {
        let jumps = jumps(kernel, program, function.old);
        let ends = jumps.iter().skip(1).map(|next| next.span.start).chain([function.old.end]);
        for (jump, end) in jumps.iter().zip(ends) {
            let (mut code, traps) = (Code::default(), Span::new(jump.span.end, end));
            program.isa.jump(program.isa.conventions().jumps.len() - 1, Target::Fixed(jump.to), &mut code);
            out.put(jump.span.start, &code.bytes);
            aim(out, jump.span.end, layout.block(jump.to)?);
            out.at(traps).fill(program.isa.conventions().trap[0]);
            note(jump.span, EditKind::Redirect);
            note(traps, EditKind::Trap);
        }
    }
    let staying = program.functions.par_iter().filter(|function| layout.function_at(function.span.start).is_none());
    for insn in staying.flat_map_iter(|function| to_lead(program, layout, function)).collect::<Vec<_>>() {
        note(aim(out, insn.end(), layout.block(insn.target)?), EditKind::TableEntry { base: insn.end() });
    }
    edits.sort_by_key(|edit| edit.at);
    Ok(edits)
}

/// The direct jumps and calls of `function` that go to a copy from now on. A short one goes by the old entry. So does
/// any that can, if the function is pinned for what it is and not just for where it is.
fn to_lead(program: &Program, layout: &MovedCode, function: &Function) -> Vec<Insn> {
    let is_ordinary = function.pin.is_none_or(|pin| pin == Pin::MarkedRange);
    let mut insns = if function.opaque { Vec::new() } else { program.decode(function.span) };
    insns.retain(|insn| {
        let Some(callee) = insn.destination().and_then(|to| layout.function_at(to)) else { return false };
        // A static key's jump must agree with its table, and its no-op has no target to change.
        let is_needed = insn.target != callee.old.start || insn.flow == Flow::Branch;
        let holds_target = || unrevised(program, insn.span()).iter().any(|raw| raw.destination().is_some());
        insn.len >= LONG_JUMP && (is_ordinary || is_needed) && holds_target()
    });
    insns
}

/// Gives the long jump or call that ends at `end` its target. Returns the field.
fn aim(out: &mut Loaded, end: Addr, target: Addr) -> Span {
    let back = |addr: Addr| addr.offset(-(DISTANCE as i64));
    out.put_address(back(end), Encoding::RELATIVE, back(target));
    Span::new(back(end), end)
}
