//! The functions that hotfold has inlined, which any unit may have to describe.

use std::sync::Arc;

use gimli::constants::*;
use hotfold_base::{Addr, Span};

use super::home::Home;
use crate::dwarf::{LineTable, Tree, Unit};
use crate::spans::Spans;

pub(super) struct Callee<'a> {
    pub unit: Unit<'a>,
    pub home: Home,
    /// The contents of the section that holds the callee's entries.
    pub info: &'a [u8],
    /// The unit that has the callee's line table.
    pub skeleton: Unit<'a>,
    /// The callee's entries, with its own as the root.
    pub tree: Tree<'a>,
    /// All entries of its unit, if that is a split unit.
    pub whole_tree: Option<Arc<Tree<'a>>>,
    pub code: Spans,
    /// Only the rows of `code`.
    pub lines: LineTable<'a>,
}

impl Callee<'_> {
    pub fn contains(&self, addr: Addr) -> bool {
        self.code.iter().any(|span| span.contains(addr))
    }

    /// Whether the callee lacks the abstract instance that its inlined instances must refer to.
    pub fn lacks_origin(&self) -> bool {
        !self.tree.0[0].has(DW_AT_abstract_origin)
    }
}

pub(super) struct Callees<'a> {
    all: Vec<Callee<'a>>,
    /// Ascending, with indices into `all`.
    code: Vec<(Span, usize)>,
}

impl<'a> Callees<'a> {
    /// `all` are sorted by their unit, and then by the offset of their entry.
    pub fn new(all: Vec<Callee<'a>>) -> Self {
        let mut code: Vec<_> = all
            .iter()
            .zip(0..)
            .flat_map(|(callee, index)| callee.code.iter().map(move |&span| (span, index)))
            .collect();
        code.sort_unstable();
        code.dedup_by_key(|entry| entry.0.start);
        Self { all, code }
    }

    pub fn at(&self, addr: Addr) -> Option<&Callee<'a>> {
        Span::find(&self.code, addr, |entry| entry.0).map(|index| &self.all[self.code[index].1])
    }

    /// The callee whose entry is at this offset.
    pub fn with_entry(&self, home: Home, offset: usize) -> Option<&Callee<'a>> {
        self.all
            .binary_search_by_key(&(home, offset), |callee| (callee.home, callee.tree.0[0].start))
            .ok()
            .map(|index| &self.all[index])
    }
}
