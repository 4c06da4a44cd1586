//! Signal handlers that change the registers of the code which they interrupt.
//!
//! ```c
//! void on_fault(int number, siginfo_t *info, void *context) { ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += 3; }
//! ```
//!
//! Such a program knows the registers, the frame or the length of an instruction that may fault, and nothing says which
//! instruction that is. So every copy in its file keeps its original's instructions and frames.
//!
//! A handler is known by its shape, which survives `strip`: a pointer leads to it, its first argument is no pointer, and
//! through its third it touches only what a context has, and stores to a general register there.

use std::ops::Range;

use hotfold_base::{Addr, Machine, Span};
use hotfold_elf::RelocationKind;
use hotfold_isa::effects::Effects;
use hotfold_isa::{Extend, Flow, Insn, Memory, Operation, Place, Reg};
use rustc_hash::FxHashSet;

use crate::{Program, Xref, XrefKind};

/// How many instructions of a handler and its callees are looked at, and how many functions on the way to `sigaction`.
const MOST_STEPS: usize = 512;
const MOST_INSTALLERS: usize = 32;

/// Linux's convention for handlers.
struct Abi {
    number: Reg,
    context: Reg,
    /// In a `ucontext_t`: all that a return from the handler restores, and the general registers with the program counter.
    state: Range<i64>,
    registers: Range<i64>,
}

impl Abi {
    fn of(machine: Machine) -> Self {
        match machine {
            Machine::X86_64 => Self { number: Reg(7), context: Reg(2), state: 0x28..0x3c8, registers: 0x28..0xb0 },
            Machine::Aarch64 => Self { number: Reg(0), context: Reg(2), state: 0x28..0x11d0, registers: 0xb8..0x1c0 },
        }
    }
}

impl Program<'_> {
    /// Whether a signal may unwind a thread from any instruction, and so lead to any landing pad.
    pub fn may_cancel_anywhere(&self) -> bool {
        self.imports.iter().any(|import| import.name == b"pthread_setcanceltype")
    }

    /// Whether a signal handler of this file may change a general register or the program counter.
    pub fn edits_interrupted_code(&self) -> bool {
        *self.edits_interrupted_code.get_or_init(|| {
            // Not on the pool: a thread that waits there could take up a job that asks again.
            self.functions.iter().any(|function| {
                let is_pointer = |xref: &&Xref| xref.kind.is_value() && !matches!(xref.kind, XrefKind::Virtual { .. });
                let mut pointers =
                    self.xrefs_in(Span::sized(function.span.start, 1)).iter().filter(is_pointer).peekable();
                pointers.peek().is_some()
                    && stores_to_registers(self, function.span.start)
                    && pointers.any(|xref| may_install(self, xref.source))
            })
        })
    }
}

/// The places that hold an address in the context, each with its offset there.
type Holders = Vec<(Place, i64)>;

fn stores_to_registers(program: &Program, entry: Addr) -> bool {
    let (abi, conventions, mut effects) =
        (Abi::of(program.image.machine), program.isa.conventions(), Effects::default());
    // With whether the first argument is still in its register.
    let mut pending: Vec<(Addr, Holders, bool)> = vec![(entry, vec![(Place::Reg(abi.context), 0)], true)];
    let (mut seen, mut stores) = (FxHashSet::default(), false);
    while let Some((addr, mut holders, has_number)) = pending.pop().filter(|_| seen.len() < MOST_STEPS) {
        let bytes = program.image.bytes_from(addr);
        let Some(insn) = program.isa.decode_one(bytes, addr).filter(|_| seen.insert(addr)) else { continue };
        if !program.isa.lift(bytes, addr, &mut effects) {
            continue;
        }
        if has_number && insn.flow == Flow::Next && effects.wide_reads().contains(abi.number) {
            return false;
        }
        let offset_in = |place| holders.iter().find(|holder| holder.0 == place).map(|holder| holder.1);
        for (Memory { base, offset, .. }, size, is_store) in effects.accesses() {
            let Some(at) = base.and_then(|base| offset_in(Place::Reg(base))?.checked_add(offset)) else { continue };
            if !abi.state.contains(&at) && (is_store || !(0..abi.state.start).contains(&at)) {
                return false;
            }
            stores |= is_store && size >= 8 && abi.registers.contains(&at);
        }
        let (gained, written) = match program.isa.effect(&insn, bytes).operation {
            Operation::Move { to, from, extend: Extend::NONE } => (offset_in(Place::Reg(from)), Some(Place::Reg(to))),
            Operation::Offset { to, from, by } => {
                (offset_in(Place::Reg(from)).map(|at| at.wrapping_add(by)), Some(Place::Reg(to)))
            }
            Operation::Load { to, from, .. } => (offset_in(Place::Memory(from)), Some(Place::Reg(to))),
            Operation::Store { from, to } => (offset_in(Place::Reg(from)), Some(Place::Memory(to))),
            _ => (None, None),
        };
        let writes = effects.writes().registers;
        holders
            .retain(|holder| Some(holder.0) != written && !matches!(holder.0, Place::Reg(reg) if writes.contains(reg)));
        holders.extend(written.zip(gained));
        if !holders.is_empty() {
            let has_number = has_number && !writes.contains(abi.number);
            let is_scratch =
                |holder: &(Place, i64)| matches!(holder.0, Place::Reg(reg) if conventions.scratch.contains(reg));
            let (passed, kept) = match insn.is_call() {
                true => holders.iter().copied().partition(is_scratch),
                false => (holders.clone(), holders),
            };
            pending.extend(insn.destination().filter(|_| !passed.is_empty()).map(|to| (to, passed, has_number)));
            pending.extend(insn.continues().then(|| (insn.end(), kept, has_number && !insn.is_call())));
        }
    }
    stores
}

/// Whether the reference at `source` may give its address to `sigaction`.
fn may_install(program: &Program, source: Addr) -> bool {
    let symbols = program.image.dynamic_symbols();
    let is_installer =
        |index: u32| symbols.get(index as usize).is_some_and(|symbol| symbol.name.ends_with(b"sigaction"));
    let slots =
        program.relocations.iter().filter(|it| matches!(it.kind, RelocationKind::Slot(index) if is_installer(index)));
    let slots: Vec<_> = slots.map(|relocation| relocation.at).collect();
    let Some(first) = program.function_at(source).filter(|_| !slots.is_empty()) else {
        // Data may be a `struct sigaction`. A file that imports nothing has a `sigaction` of its own, with no name.
        return !slots.is_empty() && has_siginfo_flag(program, source)
            || program.imports.iter().all(|it| it.name.is_empty());
    };
    let (mut found, mut next) = (vec![first], 0);
    while let Some(&id) = found.get(next).filter(|_| next < MOST_INSTALLERS) {
        let insns = program.decode(program.functions[id].span);
        let slot_of = |insn: &Insn| program.import_at(insn.target).map_or(insn.target, |import| import.slot);
        if insns.iter().any(|insn| slots.contains(&slot_of(insn))) {
            return true;
        }
        // The call that takes the address comes soon after it.
        let callees = insns.iter().filter(|insn| next > 0 || insn.addr >= source).filter_map(Insn::destination);
        found.extend(callees.filter_map(|callee| program.function_starting_at(callee)).take(4));
        next += 1;
    }
    false
}

fn has_siginfo_flag(program: &Program, action: Addr) -> bool {
    const FLAGS: u64 = 0x88;
    const SA_SIGINFO: u64 = 4;
    program.image.integer(action + FLAGS, 4).is_some_and(|flags| flags & 0xffff == SA_SIGINFO)
}
