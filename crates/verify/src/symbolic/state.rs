//! The state of a processor, and what one lifted instruction makes of it.

use hotfold_base::{Addr, Span};
use hotfold_isa::effects::{Control, Effects, Landing, Location, Op, Transfer, Value};
use hotfold_isa::{Flag, Locations, Reg};
use smallvec::SmallVec;

use super::term::{Node, Term, Terms};

const REGISTERS: usize = 32;
const REST: usize = REGISTERS + Flag::ALL.len();
const LOCATIONS: usize = REST + 1;

// The functions that put the flags in a word, and take them out. No instruction has these names.
const SAVED_FLAGS: u64 = u64::MAX;
const RESTORED_FLAG: u64 = u64::MAX - LOCATIONS as u64;

/// What an instruction does that another thread, a signal handler or the kernel could notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Load { address: Term, size: u16 },
    Store { address: Term, size: u16, value: Term },
    Perform(Term),
}

pub(crate) trait Memory {
    /// The result of `access`, or none if it is not allowed. `state` is the one before the instruction.
    fn access(&mut self, terms: &mut Terms, state: &State, access: Access) -> Option<Term>;
}

/// A call that has not returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Call {
    pub insn: Span,
    /// Where it has stored its return address. None if that is in a register.
    pub slot: Option<Term>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct State {
    values: [Term; LOCATIONS],
    pub pc: Term,
    /// A proof follows one call at a time.
    pub call: Option<Call>,
    /// How control came to `pc`, unless it fell or branched there.
    pub came_by: Option<(Transfer, Landing)>,
}

pub(crate) enum Outcome {
    Done,
    /// The state is the one after falling through. The branch is taken if whether `condition` holds is `taken_if`.
    Branch {
        condition: Term,
        taken_if: bool,
        target: Addr,
    },
}

fn index(location: Location) -> usize {
    match location {
        Location::Reg(reg) => reg.0.into(),
        Location::Flag(flag) => REGISTERS + flag as usize,
        Location::Rest => REST,
    }
}

impl Access {
    /// The address and the size of a load or a store.
    pub fn place(self) -> Option<(Term, u16)> {
        match self {
            Self::Load { address, size } | Self::Store { address, size, .. } => Some((address, size)),
            Self::Perform(_) => None,
        }
    }

    /// Whether it is known to touch one of these bytes.
    pub fn overlaps(self, start: Term, length: u16) -> bool {
        let overlaps =
            |(address, size): (Term, u16)| Some((1 - i64::from(size)..length.into()).contains(&address.above(start)?));
        self.place().and_then(overlaps).unwrap_or(false)
    }
}

impl State {
    /// Nothing is known of any location.
    pub fn at(addr: Addr) -> Self {
        Self { values: std::array::from_fn(Term::input), pc: Term::address(addr), call: None, came_by: None }
    }

    pub fn reg(&self, reg: Reg) -> Term {
        self.values[index(Location::Reg(reg))]
    }

    pub fn set_reg(&mut self, reg: Reg, value: Term) {
        self.values[index(Location::Reg(reg))] = value;
    }

    pub fn forget(&mut self, locations: Locations) {
        let all = locations.registers.iter().map(Location::Reg).chain(locations.flags.iter().map(Location::Flag));
        all.for_each(|location| self.values[index(location)] = Term::ARBITRARY);
    }

    /// The registers and flags in which the two may differ. None if anything else may.
    pub fn differences(&self, other: &Self) -> Option<Locations> {
        let differs = |at: usize| self.values[at] != other.values[at] || self.values[at] == Term::ARBITRARY;
        let registers = (0..REGISTERS).fold(0, |set, reg| set | u32::from(differs(reg)) << reg);
        let flags = Flag::ALL.into_iter().filter(|&flag| differs(index(Location::Flag(flag)))).collect();
        (!differs(REST)).then_some(Locations { registers: hotfold_isa::RegSet(registers), flags })
    }

    /// Whether a location other than `except` has gained a value since `before` that `is_wanted`.
    pub fn has_gained(&self, before: &Self, except: Reg, is_wanted: impl Fn(Term) -> bool) -> bool {
        let changed = (0..LOCATIONS).filter(|&at| self.values[at] != before.values[at]);
        changed.filter(|&at| at != index(Location::Reg(except))).any(|at| is_wanted(self.values[at]))
    }

    /// Runs the instruction at `addr`. None if `memory` refuses an access, or at a second call.
    pub fn run(
        &mut self,
        addr: Addr,
        effects: &Effects,
        terms: &mut Terms,
        memory: &mut impl Memory,
    ) -> Option<Outcome> {
        let (mut results, mut slot) = (SmallVec::<[Term; 32]>::new(), None);
        for &op in &effects.ops {
            let of = |value: Value| results[usize::from(value.0)];
            let result = match op {
                Op::Constant(number) => Term::constant(number),
                Op::Address(addr) => Term::address(addr),
                Op::ReturnAddress(addr) => terms.make(Node::ReturnAddress(addr)),
                Op::Read(location) => self.values[index(location)],
                Op::Write(location, value) => std::mem::replace(&mut self.values[index(location)], of(value)),
                Op::Binary(binary, left, right) => terms.make(Node::Binary(binary, of(left), of(right))),
                Op::Extend(extend, value) => terms.make(Node::Extend(extend, of(value))),
                Op::Select(condition, chosen, other) => terms.make(Node::Select(of(condition), of(chosen), of(other))),
                Op::Flag { flag, of: arithmetic, size, left, right } => {
                    terms.make(Node::Flag { flag, of: arithmetic, size, left: of(left), right: of(right) })
                }
                Op::SaveFlags => self.saved_flags(terms),
                Op::RestoreFlags(word) => self.restore_flags(terms, of(word)),
                Op::Function(name) => terms.make(Node::Function(name)),
                Op::Apply(function, argument) => terms.make(Node::Apply(of(function), of(argument))),
                Op::Load { address, size } => {
                    memory.access(terms, self, Access::Load { address: of(address), size })?
                }
                Op::Perform(function) => memory.access(terms, self, Access::Perform(of(function)))?,
                Op::Store { address, size, value } => {
                    slot = matches!(effects[value], Op::ReturnAddress(_)).then(|| of(address));
                    memory.access(terms, self, Access::Store { address: of(address), size, value: of(value) })?
                }
            };
            results.push(result);
        }

        let insn = Span::sized(addr, effects.len.into());
        (self.pc, self.came_by) = (Term::address(insn.end), None);
        match effects.control {
            Control::Next | Control::Trap => {}
            Control::Branch { condition, negated, target } => {
                return Some(Outcome::Branch {
                    condition: results[usize::from(condition.0)],
                    taken_if: !negated,
                    target,
                });
            }
            Control::Transfer { kind, target, landing } => {
                (self.pc, self.came_by) = (results[usize::from(target.0)], Some((kind, landing)));
                match (kind, self.call) {
                    (Transfer::Call, Some(_)) => return None,
                    (Transfer::Call, None) => self.call = Some(Call { insn, slot }),
                    (Transfer::Return, Some(call))
                        if terms.node(self.pc) == Some(Node::ReturnAddress(call.insn.end)) =>
                    {
                        (self.pc, self.call) = (Term::address(call.insn.end), None);
                    }
                    _ => {}
                }
            }
        }
        Some(Outcome::Done)
    }

    fn saved_flags(&self, terms: &mut Terms) -> Term {
        let function = terms.make(Node::Function(SAVED_FLAGS));
        self.values[REGISTERS..].iter().fold(function, |word, &flag| terms.make(Node::Apply(word, flag)))
    }

    /// Undoes [`saved_flags`](Self::saved_flags), if `word` comes from there and the rest has not changed since.
    fn restore_flags(&mut self, terms: &mut Terms, word: Term) -> Term {
        let (mut saved, mut function) = ([Term::ARBITRARY; LOCATIONS - REGISTERS], Some(word));
        for value in saved.iter_mut().rev() {
            (function, *value) = match function.and_then(|function| terms.node(function)) {
                Some(Node::Apply(inner, argument)) => (Some(inner), argument),
                _ => (None, Term::ARBITRARY),
            };
        }
        let is_saved = function.and_then(|function| terms.node(function)) == Some(Node::Function(SAVED_FLAGS));
        if is_saved && saved.last() == self.values.last() {
            self.values[REGISTERS..].copy_from_slice(&saved);
            return word;
        }
        for at in REGISTERS..LOCATIONS {
            let function = terms.make(Node::Function(RESTORED_FLAG + at as u64));
            let value = terms.make(Node::Apply(function, word));
            self.values[at] = if at == REST { terms.make(Node::Apply(value, self.values[REST])) } else { value };
        }
        word
    }
}
