//! The functions that hotfold has inlined, which any unit may have to describe.

use gimli::constants::*;
use hotfold_base::{Addr, Span};
use rayon::prelude::*;

use super::Home;
use super::source::Source;
use crate::dwarf::{LineTable, Tree, Unit, attributes, code_ranges};
use crate::error::Result;
use crate::moves::{Moves, Spans};
use crate::sections::{Kind, Sections};

pub(super) struct Callee<'a> {
    pub unit: Unit<'a>,
    pub home: Home,
    /// The contents of the section that holds its entries.
    pub info: &'a [u8],
    /// The unit that has its line table.
    pub skeleton: Unit<'a>,
    /// Its own entry is the root.
    pub tree: Tree<'a>,
    pub code: Spans,
    /// Only the rows of `code`.
    pub lines: LineTable<'a>,
}

impl Callee<'_> {
    pub fn contains(&self, addr: Addr) -> bool {
        self.code.iter().any(|span| span.contains(addr))
    }

    /// Whether no entry describes it apart from its code, as its inlined instances need one to.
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
    pub fn find(
        sections: &'a Sections<'a>,
        sources: &'a [Source<'a>],
        moves: &Moves,
        inlined: &[Addr],
    ) -> Result<Self> {
        let holds_one = |spans: &[Span]| spans.iter().any(|span| !span.select(inlined, |&addr| addr).is_empty());
        let found = sources.par_iter().filter(|source| holds_one(&source.code)).map(|source| {
            let (skeleton, (unit, own_sections, home), mut callees) =
                (source.unit(), source.entries(sections), Vec::new());
            let Some(lines) = LineTable::read(sections, skeleton, |addr| moves.is_code(addr))? else {
                return Ok(callees);
            };
            let tree = Tree::read(unit)?;
            for index in tree.functions() {
                let mut code = code_ranges(unit, &attributes(unit, tree.0[index].start)?)?;
                code.retain(|span| moves.is_code(span.start));
                if holds_one(&code) {
                    let own = Tree(tree.0[index..tree.descendants(index).end].to_vec());
                    let info = &own_sections[Kind::Info];
                    callees.push(Callee { unit, home, info, skeleton, tree: own, lines: lines.excerpt(&code), code });
                }
            }
            Ok(callees)
        });
        let all: Vec<_> = found.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        let mut code: Vec<_> = all
            .iter()
            .zip(0..)
            .flat_map(|(callee, index)| callee.code.iter().map(move |&span| (span, index)))
            .collect();
        code.sort_unstable();
        code.dedup_by_key(|entry| entry.0.start);
        Ok(Self { all, code })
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
