//! A tiny portable assembly language, in which the run-time code of an instrumented program is written once.

use crate::{Code, Target};

/// A 64-bit register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Var(pub(crate) u8);

impl Var {
    /// The arguments of a system call, which may overwrite them. They are scratch registers in the ABI too.
    pub const ARGS: [Self; 6] = [Self(0), Self(1), Self(2), Self(3), Self(4), Self(5)];
    /// The result of a system call, in a register apart from the arguments.
    pub const RESULT: Self = Self(6);
    /// Kept across system calls.
    pub const LOCALS: [Self; 6] = [Self(7), Self(8), Self(9), Self(10), Self(11), Self(12)];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Var(Var),
    Number(i64),
    Address(Target),
}

impl From<Var> for Operand {
    fn from(var: Var) -> Self {
        Self::Var(var)
    }
}

impl From<i64> for Operand {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl From<hotfold_base::Addr> for Operand {
    fn from(addr: hotfold_base::Addr) -> Self {
        Self::Address(Target::Fixed(addr))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    Byte,
    Word,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Equal,
    NotEqual,
    /// Signed.
    Less,
    /// Unsigned.
    Below,
    /// Unsigned.
    NotBelow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syscall {
    Read,
    Write,
    Close,
    Mmap,
    Munmap,
    Pread,
    Pwrite,
    Fcntl,
    OpenAt,
    UnlinkAt,
    LinkAt,
    Fallocate,
    Prlimit,
    RenameAt2,
    GetPid,
    GetPgid,
    ClockGetTime,
    Fstatfs,
    Ioctl,
}

/// Memory operands are a variable and an offset of less than 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Set(Var, Operand),
    Add(Var, Operand),
    Subtract(Var, Operand),
    Multiply(Var, Operand),
    And(Var, Operand),
    ShiftLeft(Var, u8),
    ShiftRight(Var, u8),
    Load(Var, Width, Var, u8),
    Store(Operand, Width, Var, u8),
    Increment {
        base: Var,
        offset: u8,
        atomic: bool,
    },
    /// The stack pointer with which start-up code was entered.
    EntryStack(Var),
    /// As a routine's last step, this leaves its caller the flags for a branch if equal.
    Compare(Var, Operand),
    If(Var, Condition, Operand, Label),
    Goto(Label),
    Mark(Label),
    System(Syscall),
}

/// How a routine is entered and left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linkage {
    /// Entered by an indirect jump or call, with its first three arguments in [`Var::ARGS`]; may use every variable.
    /// Goes on to the target, or else returns.
    Startup(Option<Target>),
    /// Called by a probe, with the site in the first argument and the target in the second. May use the first three.
    Recorder,
}

#[derive(Clone, Debug)]
pub struct Routine {
    pub linkage: Linkage,
    pub steps: Vec<Step>,
}

impl Routine {
    /// Lowers each step with `lower`, which refers to a label as `Target::Local` of its number, and resolves those.
    pub(crate) fn lower(&self, code: &mut Code, mut lower: impl FnMut(Step, &mut Code)) {
        let (first_fixup, mut marks) = (code.fixups.len(), std::collections::BTreeMap::new());
        for &step in &self.steps {
            if let Step::Mark(label) = step {
                marks.insert(label.0, code.offset());
            }
            lower(step, code);
        }
        for fixup in &mut code.fixups[first_fixup..] {
            if let Target::Local(label) = &mut fixup.target {
                *label = marks[label];
            }
        }
    }
}
