//! Points direct jumps and calls of the old code at the copies, which saves them the way over a redirect.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Code, Flow, Insn, Target};
use hotfold_program::{BlockId, Body, Program};
use hotfold_records::EditKind;

use crate::reach::Reach;
use crate::redirect::PlannedEdit;

pub(crate) const NAME: &str = "retarget-cold-calls";

/// The edits for a block that has no copy. `has_copy` says which of its targets are worth one.
pub(crate) fn edits(
    program: &Program,
    body: &Body,
    block: BlockId,
    reach: Reach,
    has_copy: impl Fn(Addr) -> bool,
) -> impl Iterator<Item = PlannedEdit> {
    let insns = if body.blocks[block].is_certain { body.insns_of(block) } else { &[] };
    let is_editable = move |insn: &&Insn| {
        insn.destination().is_some_and(&has_copy)
            && reach.is_near(program, insn.addr)
            && body.xrefs_in(Span::new(insn.addr + 1, insn.end())).is_empty()
            && code(program, insn).is_some()
    };
    insns.iter().filter(is_editable).map(|it| PlannedEdit {
        span: it.span(),
        kind: EditKind::Retarget,
        target: it.target,
    })
}

/// The instruction for its target's copy. None if it is of a form that may not reach.
pub(crate) fn code(program: &Program, insn: &Insn) -> Option<Code> {
    let (isa, bytes, target, mut code) =
        (program.isa, program.image.read(insn.span())?, Target::Code(insn.target), Code::default());
    let jumps = isa.conventions().jumps;
    match insn.flow {
        Flow::Call => isa.copy(insn, bytes, &mut code),
        Flow::Jump => isa.jump(jumps.len() - 1, target, &mut code),
        Flow::Branch if isa.can_invert(bytes) && isa.short_reach().is_none() => {
            isa.branch(bytes, isa.branch_forms(bytes).len() - 1, false, target, &mut code);
        }
        _ => return None,
    }
    (code.bytes.len() == bytes.len()).then_some(code)
}
