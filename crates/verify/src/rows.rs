//! The unwind row of every byte of a fragment.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{Cfa, Frames, Row, Rows, Rule as Saved};

use crate::frames::Entries;
use crate::positions::Position;
use crate::{Error, Require, Rule, Unwinding, require};

pub(crate) struct RowCheck<'a> {
    old_frames: &'a Frames<'a>,
    /// None if the function has no unwind entry.
    tables: Option<Tables<'a>>,
    /// The rows of the callee that was last seen inlined with a frame.
    callee: Option<(Span, Rows<'a>)>,
}

struct Tables<'a> {
    original: Span,
    old: Rows<'a>,
    new: Rows<'a>,
    stack_pointer: u16,
    return_register: u16,
}

impl<'a> RowCheck<'a> {
    pub fn new(unwinding: &'a Unwinding<'a>, entries: Option<Entries<'a>>, stack_pointer: u16) -> Result<Self, Error> {
        let tables = entries.map(|Entries { old, new }| {
            Ok::<_, Error>(Tables {
                original: old.span,
                old: unwinding.old.rows(old)?,
                new: unwinding.new.rows(new)?,
                stack_pointer,
                return_register: unwinding.old.cies[old.cie].return_register,
            })
        });
        Ok(Self { old_frames: &unwinding.old, tables: tables.transpose()?, callee: None })
    }

    /// Checks the copy at `at` of the bytes in `original`.
    pub fn copy(&self, original: Span, at: Addr) -> Result<(), Error> {
        let Some(tables) = &self.tables else {
            return require(self.old_frames.covering(original.start).is_none(), at, Rule::UnwindEntry);
        };
        let foreign =
            if tables.original.covers(original) { None } else { Some(self.foreign_rows(at, original.start)?) };
        let rows = foreign.as_ref().unwrap_or(&tables.old);
        let changes = changes(rows, original).chain(changes(&tables.new, Span::sized(at, original.len())));
        [0].into_iter().chain(changes).try_for_each(|offset| {
            let (old, new) = (original.start + offset, at + offset);
            require(equal(rows.at(old), tables.new.at(new)), new, Rule::UnwindRow(old))
        })
    }

    /// Whether the function's own rows describe `addr`.
    pub fn is_own(&self, addr: Addr) -> bool {
        self.tables.as_ref().is_none_or(|tables| tables.original.contains(addr) || addr == tables.original.end)
    }

    /// Whether the function's unwind entry shows that `addr` is part of it.
    pub fn is_inside(&self, addr: Addr) -> bool {
        self.tables.as_ref().is_some_and(|tables| tables.original.contains(addr))
    }

    /// The stub of a landing pad may stand for an address in another fragment of the function.
    fn foreign_rows(&self, at: Addr, of: Addr) -> Result<Rows<'a>, Error> {
        Ok(self.old_frames.rows(self.old_frames.covering(of).or_break(at, Rule::UnwindEntry)?)?)
    }

    /// Checks code that stands for `of` throughout, while it moves the stack pointer as `depths` says.
    pub fn stub(&self, stub: Span, of: Addr, depths: &[(Addr, u32)]) -> Result<(), Error> {
        let Some(tables) = &self.tables else { return Ok(()) };
        // A landing pad that is never reached may lie in no function at all. Any row will do there, so it has the last.
        let foreign = if self.is_own(of) { None } else { self.old_frames.covering(of) };
        let foreign = foreign.map(|fde| self.old_frames.rows(fde)).transpose()?;
        let own = if self.is_own(of) { of } else { tables.original.end };
        let old = foreign.as_ref().map_or(tables.old.at(own), |rows| rows.at(of));
        tables.require(stub, old, of, depths)
    }

    /// The same, for code of a callee that is inlined at `call` and has a frame.
    pub fn framed(&mut self, stub: Span, call: Addr, of: Position, depths: &[(Addr, u32)]) -> Result<(), Error> {
        let callee = match self.callee.take().filter(|(span, _)| span.contains(of.addr)) {
            Some(callee) => callee,
            None => {
                let fde = self.old_frames.covering(of.addr).or_break(stub.start, Rule::UnwindEntry)?;
                (fde.span, self.old_frames.rows(fde)?)
            }
        };
        let tables =
            self.tables.as_ref().filter(|it| it.original.contains(call)).or_break(stub.start, Rule::UnwindEntry)?;
        let row = tables.stacked(tables.old.at(call), self.callee.insert(callee).1.at(of.addr), of.depth);
        tables.require(stub, &row.or_break(stub.start, Rule::UnwindRow(of.addr))?, of.addr, depths)
    }
}

impl<'a> Tables<'a> {
    fn require(&self, stub: Span, old: &Row<'a>, of: Addr, depths: &[(Addr, u32)]) -> Result<(), Error> {
        let moves = depths.iter().map(|&(addr, _)| addr).filter(|&addr| stub.contains(addr));
        let changes = changes(&self.new, stub).map(|offset| stub.start + offset);
        [stub.start].into_iter().chain(moves).chain(changes).try_for_each(|addr| {
            let depth = depths.iter().rfind(|depth| depth.0 <= addr).map_or(0, |depth| depth.1);
            let new = self.new.at(addr);
            let holds = if depth == 0 { equal(old, new) } else { equal(&self.lowered(old, depth), new) };
            require(holds, addr, Rule::UnwindRow(of))
        })
    }

    /// What unwinding `callee` and then `caller` comes to, if both only have registers at fixed places of the stack.
    fn stacked(&self, caller: &Row<'a>, callee: &Row<'a>, depth: u32) -> Option<Row<'a>> {
        let size = |row: &Row| match row.cfa {
            Cfa::Register { register, offset } if register == self.stack_pointer => Some(offset),
            _ => None,
        };
        let outer = size(caller).filter(|_| size(callee) == Some(depth.into()))?;
        let mut row = Row { rules: Vec::new(), ..self.lowered(caller, depth) };
        for (frame, distance) in [(callee, outer), (caller, 0)] {
            for &(register, rule) in frame.rules.iter().filter(|rule| rule.1 != Saved::Same) {
                let Saved::SavedAt(offset) = rule else { return None };
                row.set(register, Some(Saved::SavedAt(offset.wrapping_sub(distance))));
            }
        }
        Some(row)
    }

    /// What `row` becomes while the stack pointer is lower by `depth`.
    fn lowered(&self, row: &Row<'a>, depth: u32) -> Row<'a> {
        let mut row = row.clone();
        match &mut row.cfa {
            Cfa::Register { register, offset } if *register == self.stack_pointer => {
                *offset = offset.wrapping_add(depth.into());
            }
            Cfa::Register { .. } => {}
            // An expression may use the stack pointer, so unwinders are told to stop.
            Cfa::Expression(_) => row.set(self.return_register, Some(Saved::Undefined)),
        }
        row
    }
}

/// The offsets inside `span` at which a row begins.
fn changes(rows: &Rows, span: Span) -> impl Iterator<Item = u64> {
    rows.after(span.start).iter().take_while(move |row| row.0 < span.end).map(move |row| row.0 - span.start)
}

fn equal(old: &Row, new: &Row) -> bool {
    let says_something = |rule: &&(u16, Saved)| rule.1 != Saved::Same;
    (old.cfa, old.args_size, old.return_address_signed) == (new.cfa, new.args_size, new.return_address_signed)
        && old.rules.iter().filter(says_something).eq(new.rules.iter().filter(says_something))
}
