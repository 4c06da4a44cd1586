//! The one model of an instruction: what it does to registers, flags, memory and control.
//!
//! An instruction lifts to a short list of operations in static single assignment form, which run in order. Its
//! writes come last, at most one to a location, so every read gives the state before the instruction.
//!
//! ```text
//! add rax, [rbx+8]      v0 = Read(rbx)      v3 = Load(v2, 8 bytes)    Write(zero, Flag(Zero of v4 + v3)), ...
//!                       v1 = Constant(8)    v4 = Read(rax)            Write(rax, v5)
//!                       v2 = Add(v0, v1)    v5 = Add(v4, v3)
//! ```
//!
//! What is not modelled is an uninterpreted function of everything that the instruction reads, so the model is sound
//! for every instruction. Tests compare it with real execution.

use hotfold_base::Addr;

use crate::{Extend, Flag, Flags, Locations, Memory, Reg, RegSet};

/// A part of the processor's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    Reg(Reg),
    /// Holds zero or one.
    Flag(Flag),
    /// All other state as one value: vector and floating-point registers, segment bases, control bits.
    Rest,
}

/// The result of the operation with this index. It has 64 bits, unless it is uninterpreted or loaded from more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Constant(u64),
    /// A link-time address that is formed from the program counter, and so moves with the file.
    Address(Addr),
    /// The address after this call.
    ReturnAddress(Addr),
    Read(Location),
    Write(Location, Value),
    Binary(Binary, Value, Value),
    Extend(Extend, Value),
    /// The second value if the first is not zero, and else the third.
    Select(Value, Value, Value),
    /// The flag that arithmetic on the low `size` bytes of two values gives.
    Flag {
        flag: Flag,
        of: Arithmetic,
        size: u8,
        left: Value,
        right: Value,
    },
    /// The flags register as a word, as `pushf` stores it. Reads every flag, and the rest.
    SaveFlags,
    /// The inverse. Writes every flag, and the rest.
    RestoreFlags(Value),
    /// The value is widened with zeros.
    Load {
        address: Value,
        size: u16,
    },
    Store {
        address: Value,
        size: u16,
        value: Value,
    },
    /// An uninterpreted function, named by a hash of what selects it: the operation and its constants. Neither the
    /// general registers that hold its operands nor the instruction's address are part of the name.
    Function(u64),
    /// A function applied to one more argument. Several results are told apart by a last, constant argument.
    Apply(Value, Value),
    /// Carries out an applied function that may touch any memory, trap, or give another result each time: a system
    /// call, an atomic access, a fence, a division. No two of these may be merged, dropped or reordered.
    Perform(Value),
}

impl Op {
    /// The values that it uses.
    pub fn operands(self) -> impl Iterator<Item = Value> {
        let operands = match self {
            Self::Constant(_)
            | Self::Address(_)
            | Self::ReturnAddress(_)
            | Self::Read(_)
            | Self::SaveFlags
            | Self::Function(_) => [None; 3],
            Self::Write(_, only)
            | Self::Extend(_, only)
            | Self::RestoreFlags(only)
            | Self::Perform(only)
            | Self::Load { address: only, .. } => [Some(only), None, None],
            Self::Binary(_, left, right)
            | Self::Apply(left, right)
            | Self::Flag { left, right, .. }
            | Self::Store { address: left, value: right, .. } => [Some(left), Some(right), None],
            Self::Select(condition, chosen, other) => [condition, chosen, other].map(Some),
        };
        operands.into_iter().flatten()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    And,
    Or,
    Xor,
    /// Counts are taken modulo 64.
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    /// One if the two are equal, and else zero.
    Equal,
}

impl Binary {
    pub fn apply(self, left: u64, right: u64) -> u64 {
        match self {
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::And => left & right,
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::ShiftLeft => left.wrapping_shl(right as u32),
            Self::ShiftRight => left.wrapping_shr(right as u32),
            Self::ShiftRightSigned => (left as i64).wrapping_shr(right as u32) as u64,
            Self::Equal => (left == right).into(),
        }
    }
}

/// An operation that sets flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    Add,
    /// The carry is set on a borrow, as on x86-64. AArch64 has its complement.
    Subtract,
    /// Clears the carry, overflow and adjust flags.
    And,
}

impl Arithmetic {
    /// The value that `flag` gets from the low `size` bytes of two numbers.
    pub fn flag(self, flag: Flag, size: u8, left: u64, right: u64) -> bool {
        let unsigned = |value| i128::from(Extend { size, signed: false }.apply(value));
        let signed = |value| i128::from(Extend { size, signed: true }.apply(value) as i64);
        let exactly = |left: i128, right: i128| match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::And => left & right,
        };
        let result = exactly(unsigned(left), unsigned(right)) as u64;
        match flag {
            Flag::Carry => exactly(unsigned(left), unsigned(right)) != unsigned(result),
            Flag::Overflow => exactly(signed(left), signed(right)) != signed(result),
            Flag::Zero => unsigned(result) == 0,
            Flag::Sign => signed(result) < 0,
            Flag::Parity => (result as u8).count_ones().is_multiple_of(2),
            Flag::Adjust => !(0..16).contains(&exactly(unsigned(left) & 15, unsigned(right) & 15)),
        }
    }
}

/// Where control goes once the operations have run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Control {
    #[default]
    Next,
    /// To `target` if `condition` is not zero, or if `negated`, if it is. Opposite branches differ in `negated` alone.
    Branch { condition: Value, negated: bool, target: Addr },
    /// The operations have already stored or dropped any return address.
    Transfer { kind: Transfer, target: Value, landing: Landing },
    /// A signal handler may still resume at the next instruction.
    Trap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    Jump,
    Call,
    Return,
}

/// Which marker a processor that guards branch targets demands where a transfer arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// A direct transfer, a return, or one with `notrack`.
    Unchecked,
    /// Any marker: `endbr64`; any `bti` after a jump through x16 or x17.
    AnyMarker,
    /// `bti c` or a signing instruction.
    CallMarker,
    /// `bti j`.
    JumpMarker,
}

/// One instruction, lifted. It can be used again for the next, which saves an allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Effects {
    /// Empty for a no-op, and for a marker that does nothing else.
    pub ops: Vec<Op>,
    pub control: Control,
    /// The size of the instruction.
    pub len: u8,
}

impl std::ops::Index<Value> for Effects {
    type Output = Op;
    fn index(&self, value: Value) -> &Op {
        &self.ops[usize::from(value.0)]
    }
}

impl Effects {
    /// The general registers and flags on which any result depends, with those that a write may leave as they were.
    pub fn reads(&self) -> Locations {
        self.ops.iter().fold(Locations::NONE, |set, op| match *op {
            Op::Read(location) => set | location.into(),
            Op::SaveFlags => set | Flags::ALL.into(),
            _ => set,
        })
    }

    /// The general registers and flags that may change.
    pub fn writes(&self) -> Locations {
        self.ops.iter().fold(Locations::NONE, |set, op| match *op {
            Op::Write(location, _) => set | location.into(),
            Op::RestoreFlags(_) => set | Flags::ALL.into(),
            _ => set,
        })
    }

    /// The value that an [`Op::Write`] gives to `location`.
    pub fn written(&self, location: Location) -> Option<Value> {
        self.ops.iter().rev().find_map(|op| match *op {
            Op::Write(to, value) if to == location => Some(value),
            _ => None,
        })
    }

    /// The constant that is added to the stack pointer; `None` if the stack pointer changes in another way.
    pub fn stack_step(&self, stack_pointer: Reg) -> Option<i64> {
        let Some(value) = self.written(Location::Reg(stack_pointer)) else { return Some(0) };
        let sum = self.sum(value)?;
        (sum.base == Some(stack_pointer) && sum.index.is_none()).then_some(sum.offset)
    }

    /// The address and size of each load and store, and whether it is a store. Leaves out those whose address is no
    /// [`sum`](Self::sum), and whatever an [`Op::Perform`] touches.
    pub fn accesses(&self) -> impl Iterator<Item = (Memory, u16, bool)> {
        self.ops.iter().filter_map(|op| match *op {
            Op::Load { address, size } => Some((self.sum(address)?, size, false)),
            Op::Store { address, size, .. } => Some((self.sum(address)?, size, true)),
            _ => None,
        })
    }

    /// `value` as `base + index * scale + offset`, in terms of the registers before the instruction.
    pub fn sum(&self, value: Value) -> Option<Memory> {
        const ZERO: Memory = Memory { base: None, index: None, scale: 1, offset: 0 };
        match self[value] {
            Op::Constant(number) | Op::Address(Addr(number)) => Some(Memory { offset: number as i64, ..ZERO }),
            Op::Read(Location::Reg(reg)) => Some(Memory { base: Some(reg), ..ZERO }),
            Op::Binary(Binary::ShiftLeft, index, count) => match (self[index], self[count]) {
                (Op::Read(Location::Reg(reg)), Op::Constant(count @ ..8)) => {
                    Some(Memory { index: Some(reg), scale: 1 << count, ..ZERO })
                }
                _ => None,
            },
            Op::Binary(Binary::Add, left, right) => self.sum(left)?.plus(self.sum(right)?),
            _ => None,
        }
    }
}

impl From<Location> for Locations {
    fn from(location: Location) -> Self {
        match location {
            Location::Reg(reg) => RegSet::of(reg).into(),
            Location::Flag(flag) => Flags::of(&[flag]).into(),
            Location::Rest => Self::NONE,
        }
    }
}
