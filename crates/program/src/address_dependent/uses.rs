//! What code does with the address of other code, besides calling it or passing it on.
//!
//! ```text
//! lea rax, [first]      lea rsi, [template]      lea rax, [patched]
//! cmp rdi, rax          call memcpy              mov byte [rax+1], 7
//! jb  outside
//! a bound               read as data             written as data
//! ```
//!
//! Each address is followed from the instruction that forms it, for a few dozen instructions along every path and into
//! direct calls. What goes further than that, or through memory other than the frame, shows no sign.

use hotfold_base::Addr;
use hotfold_isa::effects::{Arithmetic, Binary, Control, Effects, Location, Op, Value};
use hotfold_isa::{Flag, Flow, Insn, Locations, Memory, RegSet};
use smallvec::SmallVec;

use crate::Program;

/// How many instructions are looked at, on all paths together.
const BUDGET: usize = 96;

/// The imports that read or change the bytes behind one of their first two arguments.
const TAKE_BYTES: [&[u8]; 9] = [
    b"memcpy",
    b"memmove",
    b"memcmp",
    b"bcmp",
    b"__memcpy_chk",
    b"__memmove_chk",
    b"mprotect",
    b"write",
    // A static program's string functions are chosen by resolvers, and have no names.
    b"",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Uses {
    /// It is compared for order with another value, or subtracted from one, or one from it.
    pub is_bound: bool,
    /// The bytes at it are read or written.
    pub is_data: bool,
}

/// Where the address, or a value that is computed from it, is held.
#[derive(Clone, Default)]
struct Holders {
    /// A flag is among these if it tells the order of the address and another value.
    locations: Locations,
    frame_slots: SmallVec<[Memory; 2]>,
}

/// The uses of `address`, which the instruction at `source` forms.
pub(super) fn of(program: &Program, address: Addr, source: Addr) -> Uses {
    let mut tracer = Tracer { program, address, effects: Effects::default(), uses: Uses::default() };
    let mut paths = std::collections::VecDeque::from([(source, Holders::default())]);
    for _ in 0..BUDGET {
        let Some((addr, mut holders)) = paths.pop_front() else { break };
        let Some(insn) = program.instruction_at(addr).filter(|insn| tracer.step(insn, addr == source, &mut holders))
        else {
            continue;
        };
        if holders.locations.is_empty() && holders.frame_slots.is_empty() {
            continue;
        }
        let conventions = program.isa.conventions();
        match insn.destination().map(|target| (target, program.import_at(target))) {
            Some((_, Some(import))) => {
                let is_passed = holders.locations.registers.overlaps(conventions.first_arguments);
                tracer.uses.is_data |= is_passed && TAKE_BYTES.contains(&import.name);
            }
            Some((target, None)) if insn.is_call() || program.function_starting_at(target).is_some() => {
                let passed = holders.locations.registers.within(conventions.scratch);
                paths.extend(
                    (!passed.is_empty()).then(|| (target, Holders { locations: passed.into(), ..Holders::default() })),
                );
            }
            Some((target, None)) => paths.push_back((target, holders.clone())),
            None => {}
        }
        if insn.is_call() {
            holders.locations = holders.locations.registers.without(conventions.scratch).into();
        }
        let comes_back =
            !program.no_return.contains(&insn.target) && program.function_starting_at(insn.end()).is_none();
        paths.extend((insn.continues() && (comes_back || !insn.is_call())).then_some((insn.end(), holders)));
    }
    tracer.uses
}

struct Tracer<'a> {
    program: &'a Program<'a>,
    address: Addr,
    effects: Effects,
    uses: Uses,
}

impl Tracer<'_> {
    /// Moves `holders` past `insn`, and notes its uses. False if it is no instruction.
    fn step(&mut self, insn: &Insn, is_source: bool, holders: &mut Holders) -> bool {
        let Self { program, effects, uses, .. } = self;
        if !program.isa.lift(program.image.bytes_from(insn.addr), insn.addr, effects) {
            return false;
        }
        let conventions = program.isa.conventions();
        let in_frame = |place: &Memory| {
            place.index.is_none()
                && [Some(conventions.stack_pointer), Some(conventions.frame_pointer)].contains(&place.base)
        };
        let slot_at = |address| effects.sum(address).filter(|place| in_frame(place) && insn.flow == Flow::Next);
        uses.is_bound |= !(holders.locations.flags & insn.flags.reads).is_empty();
        let mut held: SmallVec<[bool; 32]> = SmallVec::new();
        for &op in &effects.ops {
            let is = |value: Value| held[usize::from(value.0)];
            let is_variable = |value| !matches!(effects[value], Op::Constant(_)) || is(value);
            let holds = match op {
                Op::Address(addr) => is_source && addr == self.address,
                Op::Constant(number) => {
                    // A constant is subtracted by adding its negation.
                    uses.is_bound |= is_source
                        && Addr(number.wrapping_neg()) == self.address
                        && !effects.writes().registers.is_empty();
                    is_source && Addr(number) == self.address
                }
                Op::Read(Location::Reg(reg)) => holders.locations.registers.contains(reg),
                Op::Binary(Binary::Subtract, left, right) if is_variable(left) && is_variable(right) => {
                    // A comparison subtracts too, and keeps only the flags.
                    uses.is_bound |= (is(left) || is(right)) && !effects.writes().registers.is_empty();
                    false
                }
                Op::Binary(Binary::Add | Binary::Subtract | Binary::And, left, right) | Op::Select(_, left, right) => {
                    is(left) || is(right)
                }
                Op::Extend(extend, value) => extend.size >= 4 && is(value),
                // Small numbers stand in for pointers to functions, and a range check against those is no bound.
                Op::Flag { flag: Flag::Carry | Flag::Sign, of: Arithmetic::Subtract, left, right, .. } => {
                    (is(left) || is(right)) && is_variable(left) && is_variable(right)
                }
                Op::Load { address, .. } => {
                    uses.is_data |= is(address);
                    slot_at(address).is_some_and(|slot| holders.frame_slots.contains(&slot))
                }
                Op::Store { address, value, .. } => {
                    uses.is_data |= is(address);
                    holders.frame_slots.retain(|known| Some(*known) != slot_at(address));
                    holders.frame_slots.extend(slot_at(address).filter(|_| is(value)));
                    false
                }
                _ => false,
            };
            held.push(holds || matches!(op, Op::Binary(Binary::Xor, left, _) if is(left)));
        }
        for &op in &effects.ops {
            let (written, value): (Locations, _) = match op {
                Op::Write(Location::Reg(reg), value) => (RegSet::of(reg).into(), value),
                Op::Write(Location::Flag(flag), value) => (hotfold_isa::Flags::of(&[flag]).into(), value),
                _ => continue,
            };
            // On AArch64 the source may add an offset to a page, which only a decoder of the whole function puts together.
            let is_formed = is_source && conventions.instruction_align > 1 && !written.registers.is_empty();
            let holds = held[usize::from(value.0)] || is_formed;
            holders.locations = if holds { holders.locations | written } else { holders.locations - written };
        }
        effects.control != Control::Trap
    }
}
