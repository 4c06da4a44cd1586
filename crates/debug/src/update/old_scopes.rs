//! Keeps the scopes and labels of old code from starting in a jump that hotfold has put there.
//!
//! A debugger puts its breakpoint for an inlined function or a label at that start. On the jump's first byte it would
//! stop a second time in the copy, and on any other byte it would change where the jump leads.

use gimli::constants::*;
use hotfold_base::{Addr, Span};

use super::functions::PLACES;
use super::lists;
use super::unit::Update;
use crate::dwarf::{Value, code_ranges};
use crate::error::Result;
use crate::moves::Moves;
use crate::sections::Kind;
use crate::spans::Spans;
use crate::splice::Splice;

fn past_jumps(moves: &Moves, mut addr: Addr) -> Addr {
    while let Some(jump) = moves.jump_at(addr) {
        addr = jump.end;
    }
    addr
}

fn clipped(moves: &Moves, span: Span) -> Span {
    Span::new(past_jumps(moves, span.start).min(span.end), span.end)
}

impl Update<'_, '_> {
    /// `code` is that of the function at `function`.
    pub fn clear_jumps(&mut self, function: usize, code: &[Span]) -> Result<()> {
        if code.iter().all(|span| span.select(&self.context.moves.jumps, |jump| jump.start).is_empty()) {
            return Ok(());
        }
        let mut all = self.tree.descendants(function);
        while let Some(index) = all.next() {
            let entry = self.tree.0[index];
            match entry.tag() {
                DW_TAG_subprogram => all.start = self.tree.descendants(index).end,
                DW_TAG_label if entry.has(DW_AT_low_pc) => self.clear_scope(index)?,
                _ if entry.has_ranges() => self.clear_scope(index)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn clear_scope(&mut self, index: usize) -> Result<()> {
        let (moves, attributes) = (self.context.moves, self.attributes(index)?);
        let find = |name| attributes.iter().find(|attribute| attribute.name() == name);
        let mut code = code_ranges(self.unit, &attributes)?;
        if let Some(Value::RangeListsRef(list)) = find(DW_AT_ranges).map(|ranges| ranges.value())
            && self.unit.header.version() < 5
        {
            self.clip_in_place(list.0)?;
            code.clear();
        }
        let point = find(if self.tree.0[index].has_ranges() { DW_AT_entry_pc } else { DW_AT_low_pc });
        let point =
            point.map(|point| point.address(self.unit).map(|addr| Some((point.name(), addr?)))).transpose()?.flatten();
        let is_clipped = code.iter().any(|span| moves.jump_at(span.start).is_some());
        if !is_clipped && point.is_none_or(|point| moves.jump_at(point.1).is_none()) {
            return Ok(());
        }

        let omitted = if is_clipped { &PLACES[..] } else { &[point.map_or(DW_AT_null, |point| point.0)] };
        let mut entry = self.like(index, self.tree.0[index].shape.has_children(), omitted)?;
        if is_clipped {
            let mut kept: Spans =
                code.iter().map(|&span| clipped(moves, span)).filter(|span| !span.is_empty()).collect();
            kept.extend(kept.is_empty().then(|| clipped(moves, code[0])));
            self.lists.cover(&mut entry, &kept);
        }
        point.into_iter().for_each(|(name, addr)| entry.address(name, past_jumps(moves, addr)));
        self.replace(index, entry);
        Ok(())
    }

    /// readelf objects to a DWARF 4 list that nothing refers to. Scopes may share a list, or its tail.
    fn clip_in_place(&mut self, list: usize) -> Result<()> {
        for (at, base, old) in lists::old_ranges(self.context, self.unit, list)?.0 {
            let new = clipped(self.context.moves, old);
            if new != old && self.replaced.insert((Kind::Ranges, at)) {
                let mut bytes = Vec::new();
                lists::bounds(self.unit, new, base, &mut bytes);
                self.splices[Kind::Ranges].push(Splice::replace(at..at + bytes.len(), bytes));
            }
        }
        Ok(())
    }
}
