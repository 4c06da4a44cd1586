//! The code of each kind of step.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Code, Insn, Target};
use hotfold_program::Program;
use hotfold_records::ClaimKind;

use super::bytes_of;
use crate::draft::{Callee, SLOT, Step};

/// Appends the code of a step, and reports each claim that it makes: its kind, its original and where it ends.
pub(super) fn append_step(
    program: &Program,
    step: &Step,
    at: Addr,
    code: &mut Code,
    mut claim: impl FnMut(ClaimKind, Addr, u32),
) {
    let shortcuts = program.isa.shortcuts();
    match step {
        Step::Copy(insns) => {
            let mut rest = &insns[..];
            for lookup in program.lookups_in(Span::new(insns[0].addr, insns[insns.len() - 1].end())) {
                let own = lookup.span.select(rest, |insn| insn.addr);
                if let Some(reach) = program.isa.short_reach()
                    && own.last().is_some_and(|last| last.end() == lookup.span.end)
                {
                    let before = rest.partition_point(|insn| insn.addr < lookup.span.start);
                    append_copies(program, &rest[..before], code, &mut claim);
                    let start = lookup.span.start;
                    reach.look_up_in(program.image.bytes_from(start), Target::OwnTable(start), code);
                    claim(ClaimKind::Lookup, start, code.offset());
                    rest = &rest[before + own.len()..];
                }
            }
            append_copies(program, rest, code, &mut claim);
        }
        &Step::Count { index, style } => {
            program.isa.count(Target::Counter(index), style, code);
            claim(ClaimKind::Counter, at, code.offset());
        }
        &Step::Space(of) | &Step::Landmark(of) => {
            program.isa.pad(program.isa.conventions().instruction_align as u32, code);
            claim(if let Step::Space(_) = step { ClaimKind::Padding } else { ClaimKind::Landmark }, of, code.offset());
        }
        Step::Probe(call) => {
            program.isa.probe_target(
                call,
                bytes_of(program, call),
                (call.addr - program.image.span().start) as u32,
                code,
            );
            claim(ClaimKind::TargetProbe, call.addr, code.offset());
        }
        Step::Compare { insn, expected } => {
            let (bytes, is_loaded_as_linked) = (bytes_of(program, insn), !program.image.position_independent);
            let expected =
                if program.is_only_virtual(*expected) { Target::Code(*expected) } else { Target::Fixed(*expected) };
            shortcuts.compare(insn, bytes, expected, is_loaded_as_linked, code);
            claim(ClaimKind::Guard, insn.addr, code.offset());
        }
        &Step::Reserve(of) => {
            shortcuts.framing().iter().for_each(|framing| framing.reserve_slot(code));
            claim(ClaimKind::Slot, of, code.offset());
        }
        &Step::Release(of) => {
            shortcuts.framing().iter().for_each(|framing| framing.release_slot(code));
            claim(ClaimKind::Slot, of, code.offset());
        }
        Step::Call(callee) => {
            match callee {
                Callee::Direct => program.isa.call(Target::Code(at), code),
                Callee::Framed(depth) => {
                    shortcuts.framing().iter().for_each(|it| it.call_into_frame(depth - SLOT, Target::Code(at), code));
                }
                Callee::Slot(slot) => shortcuts.through_slot(*slot, true, code),
                Callee::Pointer(jump) => shortcuts.call_instead(jump, bytes_of(program, jump), code),
            }
            claim(ClaimKind::Call, at, code.offset());
        }
        &Step::JumpThrough { from, slot } => {
            shortcuts.through_slot(slot, false, code);
            claim(ClaimKind::Jump, from, code.offset());
        }
    }
}

fn append_copies(program: &Program, insns: &[Insn], code: &mut Code, claim: &mut impl FnMut(ClaimKind, Addr, u32)) {
    let mut bytes = insns.first().map_or(&[][..], |first| program.image.bytes_from(first.addr));
    for insn in insns {
        let (start, (own, rest)) = (code.offset(), bytes.split_at(insn.len.into()));
        program.isa.copy(insn, own, code);
        let kept_its_length = code.offset() - start == u32::from(insn.len);
        claim(if kept_its_length { ClaimKind::Copy } else { ClaimKind::Rewritten }, insn.addr, code.offset());
        bytes = rest;
    }
}
