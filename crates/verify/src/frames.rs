//! The unwind entries as a whole: the old ones survive, the new ones belong to fragments, and the index has them all.

use hotfold_base::{Addr, Reader, Span};
use hotfold_elf::unwind::{Fde, Frames};
use hotfold_elf::{Image, abi};
use hotfold_records::WitnessedFragment;

use crate::{Error, Files, Require, Rule, require};

/// Version 1, a relative pointer to `.eh_frame`, a 32-bit count, and entries that count from the index: the one form
/// that every unwinder searches.
const INDEX_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];

pub(crate) struct Unwinding<'a> {
    pub old: Frames<'a>,
    pub new: Frames<'a>,
}

/// The unwind entries of a function and of a fragment of it.
#[derive(Clone, Copy)]
pub(crate) struct Entries<'a> {
    pub old: &'a Fde<'a>,
    pub new: &'a Fde<'a>,
}

impl<'a> Unwinding<'a> {
    pub fn check(files: &Files<'a>, fragments: &[WitnessedFragment], code: Span) -> Result<Self, Error> {
        let (old, new) = rayon::join(|| Frames::parse(files.input), || Frames::parse(files.output));
        let unwinding = Self { old: old?, new: new? };
        let (added, kept): (Vec<_>, Vec<_>) = unwinding.new.fdes.iter().partition(|fde| code.overlaps(fde.span));
        for (index, old) in unwinding.old.fdes.iter().enumerate() {
            let survives = |new: &&Fde| {
                (old.span, old.lsda(), old.instructions) == (new.span, new.lsda(), new.instructions)
                    && unwinding.same_cie(old, new)
            };
            require(kept.get(index).is_some_and(survives), old.span.start, Rule::UnwindEntry)?;
        }
        let mut spans = fragments.iter().map(|fragment| fragment.span);
        let stray = added.iter().find(|fde| !spans.any(|span| span == fde.span));
        if let Some(stray) = stray.or(kept.get(unwinding.old.fdes.len())) {
            return Err(Error::Broken { at: stray.span.start, rule: Rule::UnwindEntry });
        }
        if !added.is_empty() || index_addr(files.input) != index_addr(files.output) {
            let index = index_addr(files.output).or_break(code.start, Rule::UnwindIndex)?;
            unwinding.check_index(files.output, index)?;
        }
        Ok(unwinding)
    }

    /// Where the program could start to read the old tables in `holes`, sorted.
    pub fn lost_entries(&self, input: &Image, holes: &[Span]) -> Vec<Addr> {
        let is_lost = |addr: &Addr| holes.iter().any(|hole| hole.contains(*addr));
        let mut entries: Vec<_> = self.old.entries().chain(index_addr(input)).filter(is_lost).collect();
        entries.sort_unstable();
        entries
    }

    /// None if the function has no unwind entry.
    pub fn entries(&'a self, fragment: &WitnessedFragment) -> Result<Option<Entries<'a>>, Error> {
        match (self.old.covering(fragment.function), self.new.covering(fragment.span.start)) {
            (None, None) => Ok(None),
            (Some(old), Some(new)) if self.same_cie(old, new) => Ok(Some(Entries { old, new })),
            _ => Err(Error::Broken { at: fragment.span.start, rule: Rule::UnwindEntry }),
        }
    }

    fn same_cie(&self, old: &Fde, new: &Fde) -> bool {
        self.old.cies[old.cie].means_the_same_as(&self.new.cies[new.cie])
    }

    fn check_index(&self, output: &Image, index: Addr) -> Result<(), Error> {
        let mut reader = Reader::new(output.bytes_from(index));
        let (header, frames, count) = (reader.array()?, reader.u32()? as i32, reader.u32()?);
        let section = output.section(".eh_frame").map(|section| section.addr);
        let describes = section == Some((index + 4).offset(frames.into())) && count as usize == self.new.fdes.len();
        require(header == INDEX_HEADER && describes, index, Rule::UnwindIndex)?;
        for fde in &self.new.fdes {
            let entry = [reader.u32()?, reader.u32()?].map(|field| index.offset((field as i32).into()));
            require(entry == [fde.span.start, fde.addr], fde.span.start, Rule::UnwindIndex)?;
        }
        Ok(())
    }
}

fn index_addr(image: &Image) -> Option<Addr> {
    image.segment(abi::PT_GNU_EH_FRAME).map(|segment| segment.addr)
}
