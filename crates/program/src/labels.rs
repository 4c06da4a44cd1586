//! Addresses inside a function that are held as values.
//!
//! In a function that jumps through pointers, such a value is a label. Labels get compared, so one moves only if every
//! place that holds it can be changed at once. In any other function it keys on the code's own addresses.
//!
//! ```text
//! before                                 after
//! table: .quad 1f     Pointer            Label { stored_at: table }: may lead to the copy
//!        lea rax, [2f]                   Address: code holds it, so no word that holds 2f may change
//!        jmp [table + rdi * 8]
//! ```
//!
//! The fragments of a function are judged together. A verdict depends on no other verdict, so all are made in parallel.

use hotfold_base::{Addr, Span};
use hotfold_elf::RelocationKind;
use rayon::prelude::*;

use crate::groups::Groups;
use crate::{FunctionId, Pin, Program, Xref, XrefKind};

/// Fewer addresses than this, outside any known table, are more likely a side table's than an interpreter's.
const FEWEST_LOOSE_LABELS: usize = 3;

/// What the fragments of a function have between them.
#[derive(Clone, Copy, Default)]
struct Jumps {
    through_pointers: bool,
    /// From a label, by a distance that the linker fixed.
    by_distances: bool,
    /// Some such sum may be a value of the program. One that scales its distances is a compiler's switch.
    sums_are_labels: bool,
    opaque: bool,
}

/// What the addresses inside one function mean for it.
pub(crate) struct Verdict {
    /// Whether it or one of its fragments has a jump that is not understood.
    pub opaque: bool,
    pub pin: Option<Pin>,
    /// New kinds for the xrefs with these indices.
    pub labels: Vec<(usize, XrefKind)>,
}

/// A verdict for each function.
pub(crate) fn classify(program: &Program, groups: &Groups) -> Vec<Verdict> {
    let mut jumps = vec![Jumps::default(); program.functions.len()];
    for (index, function) in program.functions.iter().enumerate() {
        let group = &mut jumps[groups.of(FunctionId::new(index))];
        group.through_pointers |= function.traits.has_pointer_jump;
        group.opaque |= function.opaque;
        for table in
            function.switches.tables.iter().filter(|table| table.format.base.is_some_and(|base| program.is_code(base)))
        {
            group.by_distances = true;
            group.sums_are_labels |= table.format.shift == 0;
        }
    }
    program.function_ids().map(|id| Judge { program, groups, id, jumps: jumps[groups.of(id)] }.judge()).collect()
}

/// For each function, whether it or one of its fragments has a label. The xrefs must have been classified.
pub(crate) fn holders(program: &Program, groups: &Groups) -> Vec<bool> {
    let mut has_labels = vec![false; program.functions.len()];
    let values = program
        .xrefs
        .iter()
        .filter(|xref| is_stored(xref) || matches!(xref.kind, XrefKind::Address | XrefKind::Constant));
    for xref in values.filter(|xref| program.starts.contains(xref.target)) {
        if let Some(id) = program.function_at(xref.target).filter(|&id| program.functions[id].span.start != xref.target)
        {
            has_labels[groups.of(id)] = true;
        }
    }
    program.function_ids().map(|id| program.functions[id].opaque || has_labels[groups.of(id)]).collect()
}

struct Judge<'a> {
    program: &'a Program<'a>,
    groups: &'a Groups,
    id: FunctionId,
    jumps: Jumps,
}

impl Judge<'_> {
    fn judge(&self) -> Verdict {
        let span = self.program.functions[self.id].span;
        let first = self.program.xrefs.partition_point(|xref| xref.target <= span.start);
        let inner = Span::new(span.start + 1, span.end).select(&self.program.xrefs[first..], |xref| xref.target);
        let by_target = || inner.chunk_by(|left, right| left.target == right.target);
        let pointed_at = by_target().filter(|same| same.iter().any(|xref| xref.kind == XrefKind::Pointer)).count();

        let (mut pin, mut labels, mut index) = (None, Vec::new(), first);
        for same in by_target() {
            let is_case = same.iter().any(|xref| matches!(xref.kind, XrefKind::Case { .. } | XrefKind::Label { .. }));
            pin = pin.or(same.iter().find_map(|xref| self.objection(xref, is_case)));
            if self.jumps.through_pointers && self.program.starts.contains(same[0].target) {
                let movable = (is_case || pointed_at >= FEWEST_LOOSE_LABELS) && self.can_move(same);
                for (xref, index) in same.iter().zip(index..).filter(|(xref, _)| is_stored(xref)) {
                    let stored_at = self.stored_at(xref.source).filter(|_| movable);
                    labels.push((index, XrefKind::Label { stored_at }));
                }
            }
            index += same.len();
        }
        Verdict { opaque: self.jumps.opaque, pin, labels }
    }

    fn objection(&self, xref: &Xref, is_case: bool) -> Option<Pin> {
        let Jumps { through_pointers, by_distances, opaque, .. } = self.jumps;
        let is_instruction = self.program.starts.contains(xref.target);
        let is_own =
            || self.program.function_at(xref.source).is_some_and(|id| self.groups.of(id) == self.groups.of(self.id));
        let is_label = match xref.kind {
            XrefKind::Address | XrefKind::Pointer if !is_instruction => return Some(Pin::DataInCode),
            XrefKind::Address => is_own() && (is_case || through_pointers || by_distances || opaque),
            XrefKind::Pointer => through_pointers && self.is_ordinary_data(xref.source),
            XrefKind::Word if is_instruction && !self.is_ordinary_data(xref.source) => false,
            XrefKind::Word | XrefKind::Constant if is_instruction => {
                through_pointers || by_distances || opaque || !self.is_credible(xref, is_own())
            }
            _ => true,
        };
        (!is_label).then_some(Pin::InnerAddress)
    }

    /// Whether a number that equals the address of an instruction is likely to be meant as one. In a large program
    /// thousands are so by chance, mostly in its large functions; code that keys on its own addresses is small assembly,
    /// names them itself, or lists them in pairs.
    fn is_credible(&self, xref: &Xref, is_own: bool) -> bool {
        const SMALL_FUNCTION: u64 = 192;
        const FEW_HOLDERS: usize = 2;
        let span = self.program.functions[self.id].span;
        let is_paired =
            [-8, 8].into_iter().filter_map(|step| self.program.pointer_at(xref.source.offset(step))).any(|other| {
                xref.kind == XrefKind::Word
                    && other != xref.target
                    && span.contains(other)
                    && self.program.starts.contains(other)
            });
        let is_rare = self.program.xrefs_in(Span::sized(xref.target, 1)).len() <= FEW_HOLDERS;
        !is_likely_a_number(xref.target) && (is_own || is_paired || is_rare && span.len() <= SMALL_FUNCTION)
    }

    /// Whether every xref of one target that yields its value can be changed.
    fn can_move(&self, same: &[Xref]) -> bool {
        let is_changeable = |xref: &Xref| match xref.kind {
            XrefKind::Address | XrefKind::Constant | XrefKind::Export => false,
            _ => !is_stored(xref) || self.stored_at(xref.source).is_some(),
        };
        !self.jumps.opaque && !self.jumps.sums_are_labels && same.iter().all(is_changeable)
    }

    /// Where the file keeps the word at `source`, if that word is proven to be an address.
    fn stored_at(&self, source: Addr) -> Option<Addr> {
        if let Some(relocation) = self.program.relocation_at(source) {
            return (relocation.kind == RelocationKind::Relative).then_some(relocation.addend_at);
        }
        let owner = &self.program.functions[self.program.function_at(self.program.table_owner(source)?)?];
        let table = &owner.switches.tables[Span::find(&owner.switches.tables, source, crate::Table::span)?];
        (table.format.base.is_none() && source < table.format.entry_addr(table.proven)).then_some(source)
    }

    /// A section with a name of its own is a side table, which something reads for its own ends.
    fn is_ordinary_data(&self, addr: Addr) -> bool {
        let names: [&[u8]; 4] = [b".data", b".rodata", b".ldata", b".lrodata"];
        self.program
            .image
            .section_at(addr)
            .is_none_or(|section| names.iter().any(|name| section.name.starts_with(name)))
    }
}

fn is_stored(xref: &Xref) -> bool {
    matches!(xref.kind, XrefKind::Pointer | XrefKind::Word | XrefKind::Label { .. })
}

/// Text, sizes and masks fall among a position-dependent program's addresses all the time.
fn is_likely_a_number(value: Addr) -> bool {
    let is_text =
        value.0.to_le_bytes().iter().all(|byte| *byte == 0 || byte.is_ascii_graphic() || byte.is_ascii_whitespace());
    let is_mask = value.0.count_ones() <= 4 || value.0.trailing_zeros() >= 8 || value.0.trailing_ones() >= 8;
    is_text || is_mask || value.0.is_multiple_of(1000)
}
