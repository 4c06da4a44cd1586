use hotfold_base::{Addr, Span};

use crate::FlagUse;

/// One decoded instruction of any machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Insn {
    pub addr: Addr,
    /// Where a direct jump, branch or call leads, or what `reference` refers to.
    pub target: Addr,
    /// A constant operand that is wide enough to be an address; zero if there is none.
    pub immediate: u64,
    pub len: u8,
    pub flow: Flow,
    pub reference: Reference,
    pub role: Role,
    pub flags: FlagUse,
    /// The offset of the field that holds `target`, where fields are whole bytes.
    pub field: u8,
}

/// Where control goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Jump,
    /// To `target` or to the next instruction.
    Branch,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
    /// A signal handler may still resume at the next instruction.
    Trap,
    /// Not an instruction that hotfold knows, or one that it cannot move.
    Invalid,
}

/// How an instruction, other than by jumping there, uses `target`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    None,
    /// Reads or writes it, relative to the program counter.
    Access,
    /// Forms its address, relative to the program counter.
    Address,
    /// Forms the address of this page, to which another instruction adds.
    Page,
    /// Has it as an absolute displacement, which may as well be a plain number.
    Displacement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    Nop,
    /// Must stay where an indirect branch arrives, as `endbr64` must.
    Marker,
    /// An exclusive load. Any other access to memory may undo its reservation, on every try.
    Reserves,
    /// An exclusive store.
    Commits,
}

impl Insn {
    /// Stands for one byte of padding that is no instruction.
    pub fn trap(addr: Addr) -> Self {
        let (reference, role, flags) = (Reference::None, Role::Plain, FlagUse::NONE);
        Self { addr, target: Addr(0), immediate: 0, len: 1, flow: Flow::Trap, reference, role, flags, field: 0 }
    }

    #[inline]
    pub fn end(&self) -> Addr {
        self.addr + u64::from(self.len)
    }

    #[inline]
    pub fn span(&self) -> Span {
        Span::new(self.addr, self.end())
    }

    /// The target of a direct jump, branch or call.
    #[inline]
    pub fn destination(&self) -> Option<Addr> {
        matches!(self.flow, Flow::Jump | Flow::Branch | Flow::Call).then_some(self.target)
    }

    #[inline]
    pub fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call | Flow::IndirectCall)
    }

    /// Whether the next instruction normally runs after this one, at once or when a call returns.
    #[inline]
    pub fn continues(&self) -> bool {
        matches!(self.flow, Flow::Next | Flow::Branch | Flow::Call | Flow::IndirectCall)
    }

    /// Whether assemblers and linkers fill gaps with it.
    #[inline]
    pub fn is_filler(&self) -> bool {
        self.role == Role::Nop || self.flow == Flow::Trap
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn two_instructions_fit_a_cache_line() {
        assert_eq!(size_of::<super::Insn>(), 32);
    }
}
