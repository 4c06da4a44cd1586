//! Return addresses that are used for more than returning.
//!
//! Merely passing one on, as `setjmp` and allocation tracers do, is harmless: it is a good address in the copy.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Insn, Memory, Operation, RegSet};
use rayon::prelude::*;

use crate::{FunctionId, Pin, Program, XrefKind};

/// Whether the function in `span` starts by taking data from its return address, by changing it, or by giving it back as
/// its result. Its callers then depend on where they are, or on what follows the call.
pub(crate) fn takes_its_return_address(program: &Program, span: Span) -> bool {
    const WINDOW: u64 = 20;
    let conventions = program.isa.conventions();
    let (stack, link) = (conventions.stack_pointer, conventions.link_register);
    let slot = link.is_none().then_some(Memory { base: Some(stack), index: None, scale: 1, offset: 0 });
    let mut holders = link.map(RegSet::of).unwrap_or_default();
    for (index, insn) in program.decode(Span::sized(span.start, span.len().min(WINDOW))).iter().enumerate() {
        if insn.flow != Flow::Next {
            return insn.flow == Flow::Return && index == 1 && holders.0.count_ones() > link.into_iter().count() as u32;
        }
        let effect = program.isa.effect(insn, program.image.bytes_from(insn.addr));
        let is_held = |reg| holders.contains(reg);
        match effect.operation {
            Operation::Load { to, from, .. } if Some(from) == slot => holders = holders.with(RegSet::of(to)),
            Operation::Move { to, from, .. } if is_held(from) => holders = holders.with(RegSet::of(to)),
            Operation::Load { from, .. } if from.base.is_some_and(is_held) => return true,
            Operation::Offset { from, .. } if is_held(from) => return true,
            Operation::Store { to, .. } if Some(to) == slot => return true,
            // Only a pop writes both the stack pointer and another register.
            _ if effect.writes.contains(stack) => return slot.is_some() && effect.writes != RegSet::of(stack),
            _ => holders = holders.without(effect.writes),
        }
    }
    false
}

pub(super) fn callers(program: &Program) -> Vec<(Span, Pin)> {
    let is_taker = |callee| {
        let callee = program.function_starting_at(callee);
        callee.is_some_and(|id| takes_its_return_address(program, program.functions[id].span))
    };
    let calls = program.xrefs.par_iter().filter(|xref| xref.kind == XrefKind::Call && is_taker(xref.target));
    calls.map(|call| (Span::sized(call.source, 1), Pin::ReturnAddress)).collect()
}

/// Whether this is the prologue of `-fsplit-stack`: two sizes, a call, and a return. The callee makes a new stack, and
/// calls what follows that return.
pub(crate) fn calls_for_more_stack(program: &Program, insns: &[Insn]) -> bool {
    let writes = |insn: &Insn| program.isa.effect(insn, program.image.bytes_from(insn.addr)).writes;
    insns.array_windows().any(|[first, second, call, after]| {
        call.is_call()
            && after.flow == Flow::Return
            && Some(writes(first).with(writes(second))) == program.isa.conventions().split_stack_sizes
    })
}

/// Functions whose inner addresses in data all follow a call. An interpreter's labels never do; a collector's keys do.
pub(super) fn tabulated(program: &Program) -> Vec<(Span, Pin)> {
    let is_tabulated = |&id: &FunctionId| {
        let span = program.functions[id].span;
        let inner = program.xrefs_in(Span::new(span.start + 1, span.end));
        let stored = inner.iter().filter(|xref| matches!(xref.kind, XrefKind::Pointer | XrefKind::Label { .. }));
        let targets: Vec<Addr> = stored.map(|xref| xref.target).collect();
        !targets.is_empty() && {
            let insns = program.decode(span);
            let returns = |insn: &Insn| insn.is_call() && !program.no_return.contains(&insn.target);
            targets
                .iter()
                .all(|target| insns.binary_search_by_key(target, Insn::end).is_ok_and(|at| returns(&insns[at])))
        }
    };
    program.function_ids().filter(is_tabulated).map(|id| (program.functions[id].span, Pin::ReturnAddress)).collect()
}

/// All the code of a program that was linked with `-pg`. Its profiler counts only the addresses within the old code.
/// In a static program, that code shows as a range between two addresses.
pub(super) fn under_gprof(program: &Program) -> Vec<(Span, Pin)> {
    let is_profiled = program.imports.iter().any(|import| import.name == b"__monstartup");
    program.code.iter().filter(|_| is_profiled).map(|&span| (span, Pin::Gprof)).collect()
}
