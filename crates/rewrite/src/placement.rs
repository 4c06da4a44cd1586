//! Gives each fragment its address, and then fills in the fields that were waiting for one.
//!
//! ```text
//! fragment:  call Code(g)       g has a copy:      call g.copy
//!            lea  Fixed(g)      always:            lea  g
//!            jmp  Local(8)      with its start:    jmp  start + 8
//! ```
//!
//! Sizes are final before placement, so filling a field never moves code. A field that cannot reach its target takes a
//! veneer, or else is an error. Fragments get disjoint slices of the new code and are linked in parallel; traps fill the gaps.

use hotfold_base::{Addr, Offset, OutputAddr, OutputSpan, Span};
use hotfold_isa::{Code, Isa, Target};
use hotfold_program::Program;
use hotfold_records::{EditKind, Purpose};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::emit::safe_start;
use crate::error::Error;
use crate::fragment::Fragment;
use crate::redirect::PlannedEdit;
use crate::retarget;
use crate::runtime::Counters;

pub(crate) struct Placement {
    isa: &'static dyn Isa,
    pub span: OutputSpan,
    /// Of each fragment.
    pub spans: Vec<OutputSpan>,
    /// From an old address to the code that stands for it.
    copies: FxHashMap<Addr, OutputAddr>,
    veneers: FxHashMap<Addr, Vec<OutputAddr>>,
    /// By the address of the lookup.
    pub own_tables: FxHashMap<Addr, OutputAddr>,
    pub counters: Counters,
    pub recorder: OutputAddr,
}

impl Placement {
    pub fn new(isa: &'static dyn Isa, fragments: &[Fragment], start: OutputAddr) -> Self {
        let mut end = start;
        let place = |fragment: &Fragment| {
            // The verifier refuses a fragment that has no safe place.
            let start = safe_start(isa, &fragment.code.bytes, end.0, fragment.align).map_or(end, OutputAddr);
            let span = Span::sized(start, fragment.code.bytes.len() as u64);
            end = span.end;
            span
        };
        let spans = fragments.iter().map(place).collect();
        Self { span: Span::new(start, end), ..Self::scattered(isa, fragments, spans) }
    }

    /// Each fragment goes to its span, wherever that is.
    pub fn scattered(isa: &'static dyn Isa, fragments: &[Fragment], spans: Vec<OutputSpan>) -> Self {
        let (mut copies, mut veneers) = (FxHashMap::default(), FxHashMap::<_, Vec<_>>::default());
        copies.reserve(fragments.iter().map(|fragment| fragment.entries.len()).sum());
        for (fragment, span) in fragments.iter().zip(&spans) {
            let entries = fragment.entries.iter().map(|&(old, offset)| (old, span.start + offset));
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
            counters: Counters::default(),
            recorder: OutputAddr::default(),
        }
    }

    pub fn copy_of(&self, old: Addr) -> Option<OutputAddr> {
        self.copies.get(&old).copied()
    }

    /// Where control that went to `old` should go: to its copy, if it has one.
    pub fn destination(&self, old: Addr) -> OutputAddr {
        self.copy_of(old).unwrap_or(OutputAddr::unmoved(old))
    }

    /// The bytes of the whole new code.
    pub fn link(&self, fragments: &[Fragment]) -> Result<Vec<u8>, Error> {
        let mut bytes = self.traps(self.span.len());
        let (mut rest, mut end) = (&mut bytes[..], self.span.start);
        let mut slots = Vec::with_capacity(fragments.len());
        for span in &self.spans {
            let (gap, slot);
            (gap, rest) = rest.split_at_mut(span.end.relative_to(end) as usize);
            (_, slot) = gap.split_at_mut(span.start.relative_to(end) as usize);
            slots.push(slot);
            end = span.end;
        }
        let linked = fragments.par_iter().zip(&self.spans).zip(slots);
        let failed = linked.find_map_first(|((fragment, span), slot)| {
            self.fill(slot, &fragment.code, span.start, fragment.first_counter).err()
        });
        failed.map_or(Ok(bytes), Err)
    }

    pub fn fill(&self, slot: &mut [u8], code: &Code, at: OutputAddr, first_counter: u64) -> Result<(), Error> {
        slot.copy_from_slice(&code.bytes);
        code.fixups.iter().try_for_each(|fixup| {
            let to = match fixup.target {
                Target::Fixed(addr) => OutputAddr::unmoved(addr),
                Target::Code(addr) => self.destination(addr),
                Target::Local(offset) => at + Offset(offset),
                Target::Counter(index) => self.counters.address(first_counter + u64::from(index)),
                Target::Salt(byte) => self.counters.salt() + Offset(byte.into()),
                Target::Recorder => self.recorder,
                Target::OwnTable(lookup) => self.own_tables[&lookup],
            };
            let from = at + Offset(fixup.offset);
            let mut aim =
                |to: OutputAddr| self.isa.patch(fixup.field, &mut slot[fixup.offset as usize..], from.0, to.0).is_ok();
            if aim(to) || self.veneers_to(fixup.target).iter().any(|&veneer| aim(veneer)) {
                Ok(())
            } else {
                Err(out_of_reach(from, to))
            }
        })
    }

    /// The new bytes of an edit.
    pub fn edit(&self, program: &Program, edit: &PlannedEdit) -> Result<Vec<u8>, Error> {
        let from = OutputAddr::unmoved(edit.span.start);
        let to = self.destination(edit.target);
        Ok(match edit.kind {
            EditKind::Redirect => self.redirect(program, edit.span, to)?,
            EditKind::TableEntry { base } => i32::try_from(to.relative_to(OutputAddr::unmoved(base)))
                .map_err(|_| out_of_reach(from, to))?
                .to_le_bytes()
                .into(),
            EditKind::Label => to.0.0.to_le_bytes().into(),
            EditKind::Trap => self.traps(edit.span.len()),
            EditKind::Retarget => {
                let code = program.decode(edit.span).first().and_then(|insn| retarget::code(program, insn));
                let (code, mut bytes) = (code.ok_or(out_of_reach(from, to))?, self.traps(edit.span.len()));
                self.fill(&mut bytes, &code, from, 0).map(|()| bytes)?
            }
        })
    }

    /// A far jump, if a direct one does not reach and there is room.
    fn redirect(&self, program: &Program, span: Span, to: OutputAddr) -> Result<Vec<u8>, Error> {
        let from = OutputAddr::unmoved(span.start);
        let (mut jump, forms) = (Code::default(), self.isa.conventions().jumps);
        let falls_short = !forms[forms.len() - 1].reach.contains(&to.relative_to(from));
        let far = self.isa.short_reach().filter(|far| falls_short && far.far_jump_size() <= span.len());
        match far.and_then(|far| Some((far, program.detour_to(span.start)?))) {
            Some((far, detour)) => far.far_jump(detour, Target::Fixed(to.0), &mut jump),
            None => self.isa.jump(forms.len() - 1, Target::Fixed(to.0), &mut jump),
        }
        let mut bytes = self.traps(span.len());
        self.fill(&mut bytes[..jump.bytes.len()], &jump, from, 0)?;
        Ok(bytes)
    }

    fn traps(&self, size: u64) -> Vec<u8> {
        let trap = self.isa.conventions().trap;
        trap.repeat(size as usize / trap.len())
    }

    fn veneers_to(&self, target: Target) -> &[OutputAddr] {
        let Target::Code(old) = target else { return &[] };
        self.veneers.get(&old).map_or(&[], Vec::as_slice)
    }
}

fn out_of_reach(from: OutputAddr, to: OutputAddr) -> Error {
    Error::OutOfReach { from: from.0, to: to.0 }
}

#[cfg(test)]
mod tests {
    use hotfold_base::Machine;

    use super::*;

    const START: OutputAddr = OutputAddr(Addr(0x9000));

    /// A long jump to `target`, which stands for the old code at `old`.
    fn jump(old: u64, target: Target) -> Fragment {
        let mut fragment = Fragment { align: 8, entries: vec![(Addr(old), Offset(0))], ..Fragment::default() };
        let isa = hotfold_isa::for_machine(Machine::X86_64);
        isa.jump(isa.conventions().jumps.len() - 1, target, &mut fragment.code);
        fragment
    }

    fn link(fragments: &[Fragment]) -> Result<Vec<u8>, Error> {
        Placement::new(hotfold_isa::for_machine(Machine::X86_64), fragments, START).link(fragments)
    }

    #[test]
    fn a_jump_leads_to_the_copy_of_its_target_or_else_to_the_original() {
        let bytes =
            link(&[jump(0x1000, Target::Code(Addr(0x2000))), jump(0x2000, Target::Code(Addr(0x3000)))]).unwrap();
        assert_eq!(bytes[..8], *b"\xe9\x03\0\0\0\xcc\xcc\xcc");
        assert_eq!(bytes[9..], (0x3000 - 0x900d_i32).to_le_bytes());
    }

    #[test]
    fn a_fixed_target_ignores_its_copy() {
        let bytes = link(&[jump(0x1000, Target::Fixed(Addr(0x1000)))]).unwrap();
        assert_eq!(bytes[1..], (0x1000 - 0x9005_i32).to_le_bytes());
    }

    #[test]
    fn a_target_out_of_reach_is_an_error() {
        let far = Addr(1 << 32);
        assert!(matches!(link(&[jump(0x1000, Target::Code(far))]), Err(Error::OutOfReach { to, .. }) if to == far));
    }
}
