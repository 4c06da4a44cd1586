//! Functions that read their return address, and so can tell their callers apart.
//!
//! ```c
//! void log_once(const char *message) { if (first_time(__builtin_return_address(0))) puts(message); }
//! ```
//!
//! A copy of a call has another return address than its original, as it would after recompiling. But one call must
//! keep one address, and two calls two: a call to such a function is never duplicated, inlined or folded with another.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{Cfa, Rule};
use hotfold_isa::effects::Effects;
use hotfold_isa::{Flow, Insn, Memory, Reg};
use rustc_hash::FxHashSet;

use crate::solutions::ReturnAddressReaders;
use crate::{Function, FunctionId, Program, XrefKind};

impl ReturnAddressReaders {
    pub fn find(program: &Program) -> Self {
        let ids = || (0..program.functions.len()).map(FunctionId::new);
        let mut pending: Vec<_> = ids().filter(|&id| program.functions[id].traits.reads_return_address).collect();
        let mut readers = Self::default();
        while let Some(id) = pending.pop() {
            if !readers.functions.insert(id) {
                continue;
            }
            let span = program.functions[id].span;
            for xref in program.xrefs_in(span) {
                match xref.kind {
                    XrefKind::Jump => pending.extend(program.function_at(xref.source)),
                    kind if kind.is_value() && xref.target == span.start && !readers.is_pointed_at => {
                        readers.is_pointed_at = true;
                        pending.extend(ids().filter(|&id| may_jump_through_a_pointer(program, id)));
                    }
                    _ => {}
                }
            }
        }
        readers
    }
}

fn may_jump_through_a_pointer(program: &Program, id: FunctionId) -> bool {
    let function = &program.functions[id];
    function.traits.has_pointer_jump && !function.has_labels || function.traits.jumps_to_own_import
}

impl Program<'_> {
    /// Whether the callee of `call` may tell this call from any other.
    pub fn is_told_apart(&self, call: &Insn) -> bool {
        match call.flow {
            Flow::Call => self.may_read_return_address(call.target),
            Flow::IndirectCall => self.return_address_readers.is_pointed_at,
            _ => false,
        }
    }

    /// Whether the code at `callee` may read the return address with which it is entered.
    pub fn may_read_return_address(&self, callee: Addr) -> bool {
        let ReturnAddressReaders { functions, is_pointed_at } = &self.return_address_readers;
        !functions.is_empty()
            && match self.function_at(callee) {
                Some(id) => functions.contains(&id),
                None => *is_pointed_at && self.import_at(callee).is_some_and(|import| import.may_be_own),
            }
    }
}

/// Whether `function`, which has these instructions, uses its return address other than to return.
pub(crate) fn reads_return_address(program: &Program, function: &Function, insns: &[Insn]) -> bool {
    let mut effects = Effects::default();
    let is_read = match program.isa.conventions().link_register {
        Some(link) => copies_link_register(program, insns, link, &mut effects),
        None => function.fde.is_none() && reads_estimated_slot(program, insns, &mut effects),
    };
    is_read || reads_described_slot(program, function, insns, &mut effects)
}

/// Whether an instruction reads the link register into another register, on a path on which none has overwritten it.
/// Saving, signing and returning write no other register but the stack pointer.
fn copies_link_register(program: &Program, insns: &[Insn], link: Reg, effects: &mut Effects) -> bool {
    let conventions = program.isa.conventions();
    let index_of = |addr| insns.binary_search_by_key(&addr, |insn| insn.addr).ok();
    // Code that nothing falls or branches into is the case of a switch if there is one, and else another entry.
    let targets: FxHashSet<_> = insns.iter().filter_map(Insn::destination).collect();
    let is_unexplained = |&index: &usize| !insns[index - 1].continues() && !targets.contains(&insns[index].addr);
    let mut unexplained: Vec<_> = (1..insns.len()).filter(is_unexplained).collect();
    let (mut pending, mut is_seen) = (vec![0], vec![false; insns.len()]);
    if insns.iter().all(|insn| insn.flow != Flow::IndirectJump) {
        pending.append(&mut unexplained);
    }
    while let Some(index) = pending.pop() {
        let Some(insn) = insns.get(index).filter(|_| !std::mem::replace(&mut is_seen[index], true)) else { continue };
        let is_lifted = program.isa.lift(program.image.bytes_from(insn.addr), insn.addr, effects);
        let (reads, writes) = (effects.reads().registers, effects.writes().registers);
        let is_saved =
            effects.accesses().any(|(place, _, is_store)| is_store && place.base == Some(conventions.stack_pointer));
        let reads_it = is_lifted && reads.contains(link) && insn.flow == Flow::Next;
        let only_updates_it = writes.contains(link) && writes.without(conventions.linkage).is_empty();
        if reads_it && !is_saved && !only_updates_it {
            return true;
        }
        pending.extend(insn.destination().and_then(index_of));
        pending.extend((insn.continues() && (reads_it || !writes.contains(link))).then_some(index + 1));
        if insn.flow == Flow::IndirectJump {
            pending.append(&mut unexplained);
        }
    }
    false
}

/// Whether an instruction touches the word in which the unwind rows say that the return address is.
fn reads_described_slot(program: &Program, function: &Function, insns: &[Insn], effects: &mut Effects) -> bool {
    let Some(fde) = program.fde(function) else { return false };
    let (conventions, column) = (program.isa.conventions(), program.frames.cies[fde.cie].return_register);
    let mut found = false;
    // A function whose rows cannot be read is pinned.
    _ = program.frames.for_each_row(fde, |span, row| {
        let slot = match (row.cfa, row.rule(column)) {
            (Cfa::Register { register, offset }, Some(Rule::SavedAt(at))) => {
                program.isa.register_of_dwarf(register).map(|base| (base, offset.wrapping_add(at)))
            }
            // A function that realigns its stack keeps a copy of the address above its frame pointer.
            (Cfa::Expression(_), _) => Some((conventions.frame_pointer, 8)),
            _ => None,
        };
        if let Some((base, offset)) = slot
            && program.isa.may_address(program.image.read(span).unwrap_or_default(), base, offset)
        {
            found |=
                span.select(insns, |insn| insn.addr).iter().any(|insn| reads(program, insn, base, offset, effects));
        }
    });
    found
}

/// The same without unwind rows. The depth of the stack is followed in address order, and code that follows a return
/// or a jump is taken to have the whole frame.
fn reads_estimated_slot(program: &Program, insns: &[Insn], effects: &mut Effects) -> bool {
    let conventions = program.isa.conventions();
    let (mut depth, mut deepest, mut has_frame_pointer) = (0, 0, false);
    insns.iter().any(|insn| {
        program.isa.lift(program.image.bytes_from(insn.addr), insn.addr, effects);
        let found = reads(program, insn, conventions.stack_pointer, depth, effects)
            || has_frame_pointer && reads(program, insn, conventions.frame_pointer, 8, effects);
        has_frame_pointer |= depth == 8
            && effects.writes().registers.contains(conventions.frame_pointer)
            && effects.reads().registers == hotfold_isa::RegSet::of(conventions.stack_pointer)
            && effects.accesses().next().is_none();
        if insn.flow == Flow::Next {
            depth = depth.wrapping_sub(effects.stack_step(conventions.stack_pointer).unwrap_or(0));
        }
        deepest = deepest.max(depth);
        depth = if insn.continues() { depth } else { deepest };
        found
    })
}

/// Whether `insn` loads the word at `base + offset`, other than to return there or to restore the link register.
fn reads(program: &Program, insn: &Insn, base: Reg, offset: i64, effects: &mut Effects) -> bool {
    let slot = Span::sized(Addr(offset as u64), 8);
    let is_slot = |place: Memory, size: u16| {
        place.base == Some(base)
            && place.index.is_none()
            && slot.overlaps(Span::sized(Addr(place.offset as u64), size.into()))
    };
    let bytes = program.image.read(insn.span()).unwrap_or_default();
    insn.flow != Flow::Return
        && program.isa.may_address(bytes, base, offset)
        && program.isa.lift(bytes, insn.addr, effects)
        && effects.accesses().any(|(place, size, is_store)| !is_store && is_slot(place, size))
        && program.isa.conventions().link_register.is_none_or(|link| !effects.writes().registers.contains(link))
}
