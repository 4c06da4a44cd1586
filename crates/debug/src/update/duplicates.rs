//! Scopes for code that tail duplication has repeated.
//!
//! gdb gives a line one breakpoint in each scope, and an inlined function one at the entry of each instance. So each
//! further copy of either gets a scope of its own.

use gimli::constants::*;
use hotfold_base::{Addr, Span};
use rustc_hash::FxHashMap;

use super::copies::Copy;
use super::encode::NewEntry;
use super::unit::{END, Update};
use crate::spans::{Spans, difference};
use crate::splice::Blob;

/// Divides the `code` of an inlined call among its `entries`: the code of each instance, and where control enters it.
pub(super) fn instances(code: Spans, entries: impl Iterator<Item = Addr>) -> Vec<(Spans, Option<Addr>)> {
    let mut entries: Vec<_> = entries.filter_map(|entry| Some((entry, Span::find(&code, entry, |&it| it)?))).collect();
    entries.sort_unstable();
    entries.dedup();
    let ends = entries.iter().skip(1).map(|next| next.0).chain([Addr(u64::MAX)]);
    let further = entries.iter().zip(ends).skip(1).map(|(&(entry, at), end)| Span::new(entry, end.min(code[at].end)));
    let further: Vec<_> = further.collect();
    let first = (difference(&code, &further), entries.first().map(|entry| entry.0));
    let further = further.into_iter().map(|span| (Spans::from_slice(&[span]), Some(span.start)));
    [first].into_iter().chain(further).filter(|instance| !instance.0.is_empty()).collect()
}

impl Update<'_, '_> {
    /// `code` is what a scope of `copy` has outside its children.
    pub fn add_duplicated_stops(&mut self, copy: &Copy, code: &[Span], out: &mut Blob) {
        if !copy.has_duplicates {
            return;
        }
        let (mut firsts, mut last) = (FxHashMap::default(), None);
        let rows = code.iter().flat_map(|span| span.select(&copy.rows, |row| row.0.addr));
        for &(row, origin) in rows.filter(|row| row.0.is_statement) {
            let first = *firsts.entry((row.file, row.line)).or_insert((row.addr, origin));
            if first.1 != origin || first.0 == row.addr || last.replace(row.addr) == Some(row.addr) {
                continue;
            }
            let mut block = NewEntry::new(&self.unit.header, DW_TAG_lexical_block, true);
            block.bounds(row.addr, row.addr + self.context.moves.isa.conventions().instruction_align);
            // gdb ignores a block that names nothing. No index lists a declaration.
            let mut label = NewEntry::new(&self.unit.header, DW_TAG_label, false);
            label.text(DW_AT_name, b"duplicate");
            label.address(DW_AT_low_pc, row.addr);
            label.flag(DW_AT_declaration, true);
            [block, label].iter().for_each(|entry| self.shapes.write(entry, out));
            out.bytes.push(END);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_further_entry_takes_the_code_up_to_the_next() {
        let spans = |all: &[(u64, u64)]| all.iter().map(|&(start, end)| Span::new(Addr(start), Addr(end))).collect();
        let found = instances(spans(&[(0, 10), (20, 40)]), [30, 2, 15, 24].map(Addr).into_iter());
        let expected = [(&[(0, 10), (20, 24)][..], 2), (&[(24, 30)], 24), (&[(30, 40)], 30)];
        assert_eq!(found, expected.map(|(code, entry)| (spans(code), Some(Addr(entry)))));
    }
}
