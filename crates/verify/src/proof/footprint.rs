//! The words that each side of a proof has put on the stack, and the accesses that the new code has made.

use hotfold_base::{Addr, Span};
use hotfold_isa::Conventions;
use smallvec::SmallVec;

use crate::symbolic::{Access, State, Term, Terms};

/// What the new code has done to memory on one path.
#[derive(Clone, Default)]
pub(super) struct Footprint {
    /// For each of the original's accesses so far, the new instruction that made it.
    pub matched: SmallVec<[Span; 4]>,
    pub spills: Spills,
    /// The original's saves that it has made.
    pub saves: Spills,
    /// The accesses, by index, at which a landing pad would not find the original's frame.
    pub unready: SmallVec<[usize; 4]>,
    pub counter_stores: u32,
    /// Whether it has made any access of its own.
    pub has_added: bool,
    /// Whether a store that could be either the original's next or a spill or a late save is taken for the latter.
    pub prefers_spills: bool,
}

/// Words on the stack, each with its address.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Spills(pub SmallVec<[(Term, Term); 4]>);

pub(super) const WORD: u16 = 8;

impl Spills {
    pub fn get(&self, address: Term) -> Option<Term> {
        self.0.iter().find(|spill| spill.0 == address).map(|spill| spill.1)
    }

    /// Carries out an access of a whole word.
    pub fn access(&mut self, access: Access) -> Option<Term> {
        match access {
            Access::Load { address, size: WORD } => self.get(address),
            Access::Store { address, size: WORD, value } => {
                self.0.retain(|spill| spill.0.above(address).is_some() && !access.overlaps(spill.0, WORD));
                self.0.push((address, value));
                Some(value)
            }
            _ => None,
        }
    }

    /// Forgets the words that `access` stores to.
    pub fn overwrite(&mut self, access: Access) {
        self.0.retain(|word| !matches!(access, Access::Store { .. }) || !access.overlaps(word.0, WORD));
    }

    /// Whether `other` has all these words.
    pub fn are_made(&self, other: &Self) -> bool {
        self.0.iter().all(|&(address, value)| other.get(address) == Some(value))
    }

    /// Forgets what a signal may overwrite in this state.
    pub fn expose(&mut self, state: &State, conventions: &Conventions) {
        self.drop_below(state.reg(conventions.stack_pointer).plus(-i64::from(conventions.red_zone)));
    }

    pub fn drop_below(&mut self, limit: Term) {
        self.0.retain(|spill| spill.0.above(limit).is_some_and(|distance| distance >= 0));
    }
}

/// Whether all that `access` may touch lies in `counters`.
pub(super) fn is_to_counters(terms: &Terms, counters: Span, access: Access) -> bool {
    let span = |(address, size): (Term, u16)| {
        let (start, distance) = terms.in_file(address)?;
        Some(Span::new(start, Addr(start.0.checked_add(terms.upper_bound(distance))?.checked_add(size.into())?)))
    };
    access.place().and_then(span).is_some_and(|span| counters.covers(span))
}
