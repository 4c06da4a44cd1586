//! The fields that hold the address of one of the arrays.

use hotfold_base::{Addr, Span};
use hotfold_isa::Reference;
use hotfold_program::{Mention, MentionKind, Program};

use super::Kallsyms;
use crate::Error;
use crate::pins::insn_at;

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
        let mentions_in =
            |span| program.mentions_in(span).iter().filter(|mention| mention.kind != MentionKind::Suspect);
        let inside = self.arrays().chain(self.fixed.iter().copied()).flat_map(mentions_in);
        let readers: Vec<_> = inside.filter_map(|mention| program.function_at(mention.source)).collect();
        // What lies just below an array may as well be something else, which other code reads.
        let is_of_reader = |mention: &&Mention| {
            !self.fixed.iter().any(|variable| variable.contains(mention.target))
                && program.function_at(mention.source).is_some_and(|id| readers.contains(&id))
        };

        let mut uses = Vec::new();
        for (array, span) in self.arrays().enumerate() {
            let below = mentions_in(Span::new(span.start.offset(-SLACK), span.start)).filter(is_of_reader);
            let front = Span::new(span.start, span.end.min(span.start.offset(SLACK)));
            for mention in below.chain(mentions_in(front)) {
                let field = field(program, mention).and_then(|field| Some((field, program.image.integer(field, 4)?)));
                let (field, value) = field.ok_or(Error::UnknownLayout("kallsyms"))?;
                uses.push(Use { field, value: value as u32, array });
            }
            if mentions_in(Span::new(front.end, span.end.offset(-SLACK))).next().is_some() {
                return Err(Error::UnknownLayout("kallsyms"));
            }
        }
        Ok(uses)
    }
}

/// Where the lower four bytes of the address are, or of the distance to it.
fn field(program: &Program, mention: &Mention) -> Option<Addr> {
    if mention.kind == MentionKind::Pointer {
        return program.image.file_offset(mention.source).map(|_| mention.source);
    }
    let insn = insn_at(program, mention.source)?;
    let offset = match insn.reference {
        Reference::Access | Reference::Address if insn.target == mention.target => insn.field.into(),
        _ => {
            let address = (mention.target.0 as u32).to_le_bytes();
            program.image.read(insn.span())?.array_windows().position(|bytes| *bytes == address)?
        }
    };
    Some(insn.addr + offset as u64)
}
