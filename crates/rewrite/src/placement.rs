//! Gives each piece its address, and then fills in the fields that were waiting for one.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Code, Isa, Target};
use hotfold_records::EditKind;
use hotfold_records::counts::COUNTER_SIZE;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::emit::Piece;
use crate::redirect::PlannedEdit;

pub(crate) struct Placement {
    isa: &'static dyn Isa,
    pub span: Span,
    /// Of each piece.
    pub spans: Vec<Span>,
    /// From an old address to the code that stands for it.
    copies: FxHashMap<Addr, Addr>,
    pub counters: Addr,
    pub recorder: Addr,
}

impl Placement {
    pub fn new(isa: &'static dyn Isa, pieces: &[Piece], start: Addr) -> Self {
        let mut end = start;
        let place = |piece: &Piece| {
            let align = u64::from(piece.align).max(isa.conventions().instruction_align);
            let span = Span::sized(end.align_up(align), piece.code.bytes.len() as u64);
            end = span.end;
            span
        };
        let spans: Vec<_> = pieces.iter().map(place).collect();
        let mut copies = FxHashMap::default();
        copies.reserve(pieces.iter().map(|piece| piece.entries.len()).sum());
        for (piece, span) in pieces.iter().zip(&spans) {
            copies.extend(piece.entries.iter().map(|&(old, offset)| (old, span.start + offset.into())));
        }
        Self { isa, span: Span::new(start, end), spans, copies, counters: Addr(0), recorder: Addr(0) }
    }

    pub fn copy_of(&self, old: Addr) -> Option<Addr> {
        self.copies.get(&old).copied()
    }

    /// The bytes of the whole new code.
    pub fn link(&self, pieces: &[Piece]) -> Result<Vec<u8>, Error> {
        let trap = self.isa.conventions().trap;
        let mut bytes = trap.repeat(self.span.len() as usize / trap.len());
        let (mut rest, mut end) = (&mut bytes[..], self.span.start);
        let mut slots = Vec::with_capacity(pieces.len());
        for span in &self.spans {
            let (gap, slot);
            (gap, rest) = rest.split_at_mut((span.end - end) as usize);
            (_, slot) = gap.split_at_mut((span.start - end) as usize);
            slots.push(slot);
            end = span.end;
        }
        let linked = pieces.par_iter().zip(&self.spans).zip(slots);
        let failed = linked.find_map_first(|((piece, span), slot)| {
            self.fill(slot, &piece.code, span.start, piece.first_counter).err()
        });
        failed.map_or(Ok(bytes), Err)
    }

    fn fill(&self, slot: &mut [u8], code: &Code, at: Addr, first_counter: u64) -> Result<(), Error> {
        slot.copy_from_slice(&code.bytes);
        code.fixups.iter().try_for_each(|fixup| {
            let to = match fixup.target {
                Target::Fixed(addr) => addr,
                Target::Code(addr) => self.copy_of(addr).unwrap_or(addr),
                Target::Local(offset) => at + offset.into(),
                Target::Counter(index) => self.counters + (first_counter + u64::from(index)) * COUNTER_SIZE,
                Target::Recorder => self.recorder,
            };
            let from = at + fixup.offset.into();
            self.isa
                .patch(fixup.field, &mut slot[fixup.offset as usize..], from, to)
                .map_err(|_| Error::OutOfReach { from, to })
        })
    }

    /// The new bytes of an edit.
    pub fn edit(&self, edit: &PlannedEdit) -> Result<Vec<u8>, Error> {
        let (conventions, from) = (self.isa.conventions(), edit.span.start);
        let to = self.copy_of(edit.target).unwrap_or(edit.target);
        Ok(match edit.kind {
            EditKind::Redirect => {
                let (mut jump, mut bytes) = (Code::default(), vec![0; edit.span.len() as usize]);
                self.isa.jump(conventions.jumps.len() - 1, Target::Fixed(to), &mut jump);
                self.fill(&mut bytes, &jump, from, 0)?;
                bytes
            }
            EditKind::TableEntry { base } => {
                i32::try_from(to.relative_to(base)).map_err(|_| Error::OutOfReach { from, to })?.to_le_bytes().into()
            }
            EditKind::Label => to.0.to_le_bytes().into(),
            EditKind::Trap => conventions.trap.iter().copied().cycle().take(edit.span.len() as usize).collect(),
        })
    }
}
