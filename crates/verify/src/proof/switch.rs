//! A jump by a table of the output's own, where the original jumps by one of the input. Each entry is a path.

use hotfold_base::Addr;
use hotfold_isa::effects::Binary;
use hotfold_records::OwnTable;

use super::Prover;
use super::path::Path;
use crate::cut_points::Origin;
use crate::symbolic::{Node, Term};
use crate::{Error, Require, Rule, require};

/// How many levels of arithmetic may lie between an entry and the target.
const DEPTH: u8 = 6;

impl Prover<'_> {
    /// `index` is that of the original's step after its jump.
    pub(super) fn switch(&mut self, path: &Path, index: usize) -> Result<(), Error> {
        let old = self.original.steps[index].state.clone();
        let mut cases = self.cases(path.state.pc, old.pc).or_break(path.at, Rule::Target)?;
        cases.sort_unstable();
        cases.dedup();
        for (found, expected) in cases {
            require(old.call.or(path.state.call).is_none(), path.at, Rule::Target)?;
            self.compare(path, index, &Origin::at(expected))?;
            self.check_landing(path, old.came_by, found, expected)?;
            self.edges.push((path.at, found, expected));
        }
        self.finish(path, index)
    }

    /// The two targets for each index. That the index stays within the table is taken from the table's own header, as
    /// is where the original's table lies if no instruction of this segment says so.
    fn cases(&mut self, new: Term, old: Term) -> Option<Vec<(Addr, Addr)>> {
        let (files, terms) = (self.context.files, &mut self.terms);
        let (new_entry, Node::TableEntry { table, offset }) =
            terms.find(new, DEPTH, &|node| matches!(node, Node::TableEntry { .. }))?
        else {
            return None;
        };
        let (old_entry, Node::Observed(load)) = terms.find(old, DEPTH, &|node| matches!(node, Node::Observed(_)))?
        else {
            return None;
        };
        let (address, size) =
            self.original.accesses[load as usize].access.place().filter(|place| matches!(place.1, 1 | 2 | 4))?;
        let Node::Binary(Binary::ShiftLeft, index, count) = terms.node(offset)? else { return None };
        let scale = Term::constant(size.ilog2().into());
        let old_offset = if size == 1 { index } else { terms.make(Node::Binary(Binary::ShiftLeft, index, scale)) };

        let header = table.offset(-(OwnTable::HEADER_SIZE as i64));
        let own = OwnTable::parse(files.output.bytes_from(header), header).ok()?;
        let is_sound = count == Term::constant(2)
            && terms.difference(address, old_offset)?.as_address().is_none_or(|base| base == own.original)
            && files.output.is_constant(header)
            && files.input.is_constant(own.original);
        is_sound.then_some(())?;

        let case = |index: u64| {
            let new_value = files.output.integer(table + index * 4, 4)?;
            let old_value = files.input.integer(own.original + index * u64::from(size), size as u8)?;
            let found = terms.substitute(new, DEPTH + 1, new_entry, Term::constant(new_value));
            found.as_address().zip(terms.substitute(old, DEPTH + 1, old_entry, Term::constant(old_value)).as_address())
        };
        (0..own.targets.len() as u64).map(case).collect()
    }
}
