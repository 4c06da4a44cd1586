//! Gives each fragment its address, and then fills in the fields that were waiting for one.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Code, Isa, Target};
use hotfold_program::Program;
use hotfold_records::counts::COUNTER_SIZE;
use hotfold_records::{EditKind, Purpose};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::emit::safe_start;
use crate::error::Error;
use crate::fragment::Fragment;
use crate::redirect::PlannedEdit;
use crate::retarget;

pub(crate) struct Placement {
    isa: &'static dyn Isa,
    pub span: Span,
    /// Of each fragment.
    pub spans: Vec<Span>,
    /// From an old address to the code that stands for it.
    copies: FxHashMap<Addr, Addr>,
    veneers: FxHashMap<Addr, Vec<Addr>>,
    /// By the address of the lookup.
    pub own_tables: FxHashMap<Addr, Addr>,
    pub counters: Addr,
    pub recorder: Addr,
}

impl Placement {
    pub fn new(isa: &'static dyn Isa, fragments: &[Fragment], start: Addr) -> Self {
        let mut end = start;
        let place = |fragment: &Fragment| {
            // The verifier refuses a fragment that has no safe place.
            let start = safe_start(isa, &fragment.code.bytes, end, fragment.align).unwrap_or(end);
            let span = Span::sized(start, fragment.code.bytes.len() as u64);
            end = span.end;
            span
        };
        let spans = fragments.iter().map(place).collect();
        Self { span: Span::new(start, end), ..Self::scattered(isa, fragments, spans) }
    }

    /// Each fragment goes to its span, wherever that is.
    pub fn scattered(isa: &'static dyn Isa, fragments: &[Fragment], spans: Vec<Span>) -> Self {
        let (mut copies, mut veneers) = (FxHashMap::default(), FxHashMap::<_, Vec<_>>::default());
        copies.reserve(fragments.iter().map(|fragment| fragment.entries.len()).sum());
        for (fragment, span) in fragments.iter().zip(&spans) {
            let entries = fragment.entries.iter().map(|&(old, offset)| (old, span.start + offset.into()));
            match fragment.purpose {
                Purpose::Veneers => entries.for_each(|(old, veneer)| veneers.entry(old).or_default().push(veneer)),
                _ => copies.extend(entries),
            }
        }
        Self {
            isa,
            span: Span::default(),
            spans,
            copies,
            veneers,
            own_tables: FxHashMap::default(),
            counters: Addr(0),
            recorder: Addr(0),
        }
    }

    pub fn copy_of(&self, old: Addr) -> Option<Addr> {
        self.copies.get(&old).copied()
    }

    /// The bytes of the whole new code.
    pub fn link(&self, fragments: &[Fragment]) -> Result<Vec<u8>, Error> {
        let mut bytes = self.traps(self.span);
        let (mut rest, mut end) = (&mut bytes[..], self.span.start);
        let mut slots = Vec::with_capacity(fragments.len());
        for span in &self.spans {
            let (gap, slot);
            (gap, rest) = rest.split_at_mut((span.end - end) as usize);
            (_, slot) = gap.split_at_mut((span.start - end) as usize);
            slots.push(slot);
            end = span.end;
        }
        let linked = fragments.par_iter().zip(&self.spans).zip(slots);
        let failed = linked.find_map_first(|((fragment, span), slot)| {
            self.fill(slot, &fragment.code, span.start, fragment.first_counter).err()
        });
        failed.map_or(Ok(bytes), Err)
    }

    pub fn fill(&self, slot: &mut [u8], code: &Code, at: Addr, first_counter: u64) -> Result<(), Error> {
        slot.copy_from_slice(&code.bytes);
        code.fixups.iter().try_for_each(|fixup| {
            let to = match fixup.target {
                Target::Fixed(addr) => addr,
                Target::Code(addr) => self.copy_of(addr).unwrap_or(addr),
                Target::Local(offset) => at + offset.into(),
                Target::Counter(index) => self.counters + (first_counter + u64::from(index)) * COUNTER_SIZE,
                Target::Recorder => self.recorder,
                Target::OwnTable(lookup) => self.own_tables[&lookup],
            };
            let from = at + fixup.offset.into();
            let mut aim = |to| self.isa.patch(fixup.field, &mut slot[fixup.offset as usize..], from, to).is_ok();
            if aim(to) || self.veneers_to(fixup.target).iter().any(|&veneer| aim(veneer)) {
                Ok(())
            } else {
                Err(Error::OutOfReach { from, to })
            }
        })
    }

    /// The new bytes of an edit.
    pub fn edit(&self, program: &Program, edit: &PlannedEdit) -> Result<Vec<u8>, Error> {
        let from = edit.span.start;
        let to = self.copy_of(edit.target).unwrap_or(edit.target);
        Ok(match edit.kind {
            EditKind::Redirect => self.redirect(program, edit.span, to)?,
            EditKind::TableEntry { base } => {
                i32::try_from(to.relative_to(base)).map_err(|_| Error::OutOfReach { from, to })?.to_le_bytes().into()
            }
            EditKind::Label => to.0.to_le_bytes().into(),
            EditKind::Trap => self.traps(edit.span),
            EditKind::Retarget => {
                let code = program.decode(edit.span).first().and_then(|insn| retarget::code(program, insn));
                let (code, mut bytes) = (code.ok_or(Error::OutOfReach { from, to })?, self.traps(edit.span));
                self.fill(&mut bytes, &code, from, 0).map(|()| bytes)?
            }
        })
    }

    /// A far jump, if a direct one does not reach and there is room.
    fn redirect(&self, program: &Program, span: Span, to: Addr) -> Result<Vec<u8>, Error> {
        let (mut jump, forms) = (Code::default(), self.isa.conventions().jumps);
        let falls_short = !forms[forms.len() - 1].reach.contains(&to.relative_to(span.start));
        let far = self.isa.short_reach().filter(|far| falls_short && far.far_jump_size() <= span.len());
        match far.and_then(|far| Some((far, program.detour_to(span.start)?))) {
            Some((far, detour)) => far.far_jump(detour, Target::Fixed(to), &mut jump),
            None => self.isa.jump(forms.len() - 1, Target::Fixed(to), &mut jump),
        }
        let mut bytes = self.traps(span);
        self.fill(&mut bytes[..jump.bytes.len()], &jump, span.start, 0)?;
        Ok(bytes)
    }

    fn traps(&self, span: Span) -> Vec<u8> {
        let trap = self.isa.conventions().trap;
        trap.repeat(span.len() as usize / trap.len())
    }

    fn veneers_to(&self, target: Target) -> &[Addr] {
        let Target::Code(old) = target else { return &[] };
        self.veneers.get(&old).map_or(&[], Vec::as_slice)
    }
}
