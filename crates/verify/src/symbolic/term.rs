//! Symbolic values. Equal expressions are the same term, so a comparison takes constant time.
//!
//! A term is a node plus a constant. That one normal form makes `rsp - 8 + 8` the same as `rsp`, and a page plus an
//! offset the same as the address. Little other algebra is needed, since a copy mostly computes as its original does.

use hotfold_base::Addr;
use hotfold_isa::effects::{Arithmetic, Binary};
use hotfold_isa::{Extend, Flag};
use rustc_hash::FxHashMap;

/// The first nodes stand for themselves. Those of the locations follow.
const ZERO: u32 = 0;
const LOAD_BIAS: u32 = 1;
const ARBITRARY: u32 = 2;
const FIRST_INPUT: u32 = 3;
const FIRST_INTERNED: u32 = 64;
/// Clearing a table takes time for all its capacity, so one that a long block has grown is let go.
const KEPT_CAPACITY: usize = 256;

/// Packed, since each step of a proof copies a state of forty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C, packed(4))]
pub(crate) struct Term {
    node: u32,
    offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Node {
    ReturnAddress(Addr),
    /// What the original gets from its access with this index.
    Observed(u32),
    /// The entry at this many bytes into a switch table of the output.
    TableEntry {
        table: Addr,
        offset: Term,
    },
    Binary(Binary, Term, Term),
    Extend(Extend, Term),
    Select(Term, Term, Term),
    Flag {
        flag: Flag,
        of: Arithmetic,
        size: u8,
        left: Term,
        right: Term,
    },
    Function(u64),
    /// A value that equals no other. Unlike [`Term::ARBITRARY`], what is computed from it can be bounded.
    Unknown(u32),
    Apply(Term, Term),
}

impl Term {
    /// A value of which nothing is known, not even that it equals itself.
    pub const ARBITRARY: Self = Self { node: ARBITRARY, offset: 0 };

    pub fn constant(number: u64) -> Self {
        Self { node: ZERO, offset: number }
    }

    pub fn address(addr: Addr) -> Self {
        Self { node: LOAD_BIAS, offset: addr.0 }
    }

    /// The value that the location with this index has where a proof starts.
    pub const fn input(index: usize) -> Self {
        Self { node: FIRST_INPUT + index as u32, offset: 0 }
    }

    pub fn plus(self, offset: i64) -> Self {
        if self == Self::ARBITRARY { self } else { Self { offset: self.offset.wrapping_add_signed(offset), ..self } }
    }

    /// How far `self` lies above `origin`, if that is a constant.
    pub fn above(self, origin: Self) -> Option<i64> {
        (self.node == origin.node && self != Self::ARBITRARY).then(|| self.offset.wrapping_sub(origin.offset) as i64)
    }

    pub fn as_constant(self) -> Option<u64> {
        (self.node == ZERO).then_some(self.offset)
    }

    pub fn as_address(self) -> Option<Addr> {
        (self.node == LOAD_BIAS).then_some(Addr(self.offset))
    }

    fn bare(self) -> Self {
        Self { offset: 0, ..self }
    }
}

impl Node {
    fn operands(self) -> [Option<Term>; 3] {
        match self {
            Self::ReturnAddress(_) | Self::Observed(_) | Self::Function(_) | Self::Unknown(_) => [None; 3],
            Self::TableEntry { offset: only, .. } | Self::Extend(_, only) => [Some(only), None, None],
            Self::Binary(_, left, right) | Self::Apply(left, right) | Self::Flag { left, right, .. } => {
                [Some(left), Some(right), None]
            }
            Self::Select(condition, chosen, other) => [condition, chosen, other].map(Some),
        }
    }
}

/// The nodes of one proof.
#[derive(Default)]
pub(crate) struct Terms {
    nodes: Vec<Node>,
    ids: FxHashMap<Node, u32>,
}

impl Terms {
    pub fn clear(&mut self) {
        self.nodes.clear();
        self.ids.clear();
        self.ids.shrink_to(KEPT_CAPACITY);
    }

    pub fn make(&mut self, node: Node) -> Term {
        let operands = node.operands().into_iter().flatten();
        match node {
            _ if operands.clone().any(|operand| operand == Term::ARBITRARY) => Term::ARBITRARY,
            Node::Binary(Binary::Add, left, right) => {
                let sum = match (left.node, right.node) {
                    (ZERO, _) => right.bare(),
                    (_, ZERO) => left.bare(),
                    _ => self.intern(Node::Binary(Binary::Add, left.bare(), right.bare())),
                };
                Term { offset: left.offset.wrapping_add(right.offset), ..sum }
            }
            Node::Binary(binary, left, right) if (left.node, right.node) == (ZERO, ZERO) => {
                Term::constant(binary.apply(left.offset, right.offset))
            }
            Node::Extend(extend, value) if value.node == ZERO => Term::constant(extend.apply(value.offset)),
            Node::Extend(outer, value) => match self.node(value) {
                Some(Node::Extend(inner, narrowed)) if outer.size <= inner.size => {
                    self.make(Node::Extend(outer, narrowed))
                }
                _ => self.intern(node),
            },
            Node::Flag { flag, of, size, left, right } if (left.node, right.node) == (ZERO, ZERO) => {
                Term::constant(of.flag(flag, size, left.offset, right.offset).into())
            }
            Node::Flag { flag: Flag::Zero, of: Arithmetic::Subtract, size: 8, left, right }
                if left.node == right.node =>
            {
                Term::constant((left == right).into())
            }
            _ => self.intern(node),
        }
    }

    pub fn unknown(&mut self) -> Term {
        self.intern(Node::Unknown(self.nodes.len() as u32))
    }

    fn intern(&mut self, node: Node) -> Term {
        let fresh = FIRST_INTERNED + self.nodes.len() as u32;
        let id = *self.ids.entry(node).or_insert(fresh);
        self.nodes.extend((id == fresh).then_some(node));
        Term { node: id, offset: 0 }
    }

    /// None if a constant is added to it, or if it is an input or a constant.
    pub fn node(&self, term: Term) -> Option<Node> {
        self.nodes.get(term.node.checked_sub(FIRST_INTERNED)? as usize).copied().filter(|_| term.offset == 0)
    }

    /// What must be added to `part` to give `sum`, if `sum` was formed so.
    pub fn difference(&self, sum: Term, part: Term) -> Option<Term> {
        let rest = match self.node(sum.bare()) {
            _ if sum.node == part.node => Term::constant(0),
            Some(Node::Binary(Binary::Add, left, right)) if left == part.bare() => right,
            Some(Node::Binary(Binary::Add, left, right)) if right == part.bare() => left,
            _ => return None,
        };
        Some(Term { offset: sum.offset.wrapping_sub(part.offset), ..rest })
    }

    /// `address` as a place in the file, and a distance from there that has no constant part.
    pub fn in_file(&self, address: Term) -> Option<(Addr, Term)> {
        let rest = self.difference(address, Term::address(Addr(0)))?;
        Some((Addr(rest.offset), rest.bare()))
    }

    /// No value of `term` is greater.
    pub fn upper_bound(&self, term: Term) -> u64 {
        let bound = match self.node(term) {
            Some(Node::Binary(Binary::ShiftRight, value, count)) => {
                count.as_constant().map(|count| self.upper_bound(value) >> (count % 64))
            }
            Some(Node::Binary(Binary::And, left, right)) => {
                right.as_constant().map(|mask| mask.min(self.upper_bound(left)))
            }
            Some(Node::Extend(extend, value)) if !extend.signed => {
                Some(extend.apply(u64::MAX).min(self.upper_bound(value)))
            }
            Some(Node::Binary(Binary::ShiftLeft, value, count)) => {
                count.as_constant().and_then(|count| self.upper_bound(value).checked_mul(1 << (count % 64)))
            }
            _ => term.as_constant(),
        };
        bound.unwrap_or(u64::MAX)
    }

    /// The first node that `term` is computed from by arithmetic alone, and that is `wanted`.
    pub fn find(&self, term: Term, depth: u8, wanted: &impl Fn(Node) -> bool) -> Option<(Term, Node)> {
        match self.node(term.bare())? {
            node if wanted(node) => Some((term.bare(), node)),
            node @ (Node::Binary(..) | Node::Extend(..)) if depth > 0 => {
                node.operands().into_iter().flatten().find_map(|operand| self.find(operand, depth - 1, wanted))
            }
            _ => None,
        }
    }

    /// `term` with `value` in place of `leaf`, as far down as `depth` levels of arithmetic.
    pub fn substitute(&mut self, term: Term, depth: u8, leaf: Term, value: Term) -> Term {
        let node = self.node(term.bare()).filter(|_| depth > 0);
        let mut below = |operand| self.substitute(operand, depth.saturating_sub(1), leaf, value);
        let node = match node {
            _ if term.bare() == leaf => return value.plus(term.offset as i64),
            Some(Node::Binary(binary, left, right)) => Node::Binary(binary, below(left), below(right)),
            Some(Node::Extend(extend, only)) => Node::Extend(extend, below(only)),
            _ => return term,
        };
        self.make(node).plus(term.offset as i64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STACK: Term = Term::input(4);
    const X: Term = Term::input(0);

    fn with(terms: &mut Terms, binary: Binary, left: Term, right: u64) -> Term {
        terms.make(Node::Binary(binary, left, Term::constant(right)))
    }

    #[test]
    fn constants_gather_in_one_place() {
        let terms = &mut Terms::default();
        let lowered = with(terms, Binary::Add, STACK, 8u64.wrapping_neg());
        assert_eq!((lowered.above(STACK), with(terms, Binary::Add, lowered, 8)), (Some(-8), STACK));
        let element = terms.make(Node::Binary(Binary::Add, X.plus(2), Term::address(Addr(0x100))));
        assert_eq!(terms.in_file(element), Some((Addr(0x102), X)));
        assert_eq!(terms.substitute(element, 4, X, Term::constant(1)).as_address(), Some(Addr(0x103)));
    }

    #[test]
    fn nothing_is_known_of_what_an_arbitrary_value_flows_into() {
        let terms = &mut Terms::default();
        assert_eq!(with(terms, Binary::Xor, Term::ARBITRARY.plus(1), 1), Term::ARBITRARY);
        assert_eq!(Term::ARBITRARY.above(Term::ARBITRARY), None);
    }

    #[test]
    fn shifts_bound_a_value_unless_they_overflow() {
        let terms = &mut Terms::default();
        let byte = with(terms, Binary::ShiftRight, X, 56);
        let bounds =
            [4, 60].map(|count| with(terms, Binary::ShiftLeft, byte, count)).map(|term| terms.upper_bound(term));
        assert_eq!((bounds, terms.upper_bound(byte.plus(-1))), ([0xff0, u64::MAX], u64::MAX));
    }

    #[test]
    fn only_a_narrower_extension_sees_through_another() {
        let terms = &mut Terms::default();
        let mut low = |size, value| terms.make(Node::Extend(Extend { size, signed: false }, value));
        let (half, byte) = (low(4, X), low(1, X));
        assert_eq!((low(1, half), low(4, half)), (byte, half));
        assert!(low(4, byte) != half && low(1, half.plus(1)) != byte);
    }
}
