//! The fields that hold the address of one of the arrays.

use hotfold_base::{Addr, Span};
use hotfold_isa::Reference;
use hotfold_program::{Program, Xref, XrefKind};

use super::Kallsyms;
use crate::Error;

/// A compiler folds the constant in `array[index - 1]` into the address, so that may be off by this much.
const SLACK: i64 = 8;

/// Four bytes that must change by as much as an array moves.
pub(crate) struct Use {
    pub field: Addr,
    pub(super) value: u32,
    /// Its index among the arrays.
    pub(super) array: usize,
}

impl Kallsyms<'_> {
    pub fn uses(&self, program: &Program) -> Result<Vec<Use>, Error> {
        let xrefs_in = |span| program.xrefs_in(span).iter().filter(|xref| xref.kind != XrefKind::Suspect);
        let inside = self.arrays().chain(self.fixed.iter().copied()).flat_map(xrefs_in);
        let readers: Vec<_> = inside.filter_map(|xref| program.function_at(xref.source)).collect();
        // What lies just below an array may as well be something else, which other code reads.
        let is_of_reader = |xref: &&Xref| {
            !self.fixed.iter().any(|variable| variable.contains(xref.target))
                && program.function_at(xref.source).is_some_and(|id| readers.contains(&id))
        };

        let mut uses = Vec::new();
        for (array, span) in self.arrays().enumerate() {
            let below = xrefs_in(Span::new(span.start.offset(-SLACK), span.start)).filter(is_of_reader);
            let front = Span::new(span.start, span.end.min(span.start.offset(SLACK)));
            for xref in below.chain(xrefs_in(front)) {
                let field = field(program, xref).and_then(|field| Some((field, program.image.integer(field, 4)?)));
                let (field, value) = field.ok_or(Error::UnknownLayout("kallsyms"))?;
                uses.push(Use { field, value: value as u32, array });
            }
            if xrefs_in(Span::new(front.end, span.end.offset(-SLACK))).next().is_some() {
                return Err(Error::UnknownLayout("kallsyms"));
            }
        }
        Ok(uses)
    }
}

/// Where the lower four bytes of the address are, or of the distance to it.
fn field(program: &Program, xref: &Xref) -> Option<Addr> {
    if xref.kind == XrefKind::Pointer {
        return program.image.file_offset(xref.source).map(|_| xref.source);
    }
    let insn = program.instruction_at(xref.source)?;
    let offset = match insn.reference {
        Reference::Access | Reference::Address if insn.target == xref.target => insn.field.into(),
        _ => {
            let address = (xref.target.0 as u32).to_le_bytes();
            program.image.read(insn.span())?.array_windows().position(|bytes| *bytes == address)?
        }
    };
    Some(insn.addr + offset as u64)
}
