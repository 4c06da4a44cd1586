//! The checks on control flow that a file asks the processor to make.

use hotfold_base::{Machine, Reader};

use crate::{Image, Note, abi};

/// A file's property note claims these for all of its code, so new code must keep to them too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Guards {
    /// An indirect jump or call must arrive at a marker: IBT or BTI.
    pub targets: bool,
    /// A return must match a call: a shadow stack, or GCS.
    pub returns: bool,
}

impl Image<'_> {
    pub fn guards(&self) -> Guards {
        let (property, returns_bit) = match self.machine {
            Machine::X86_64 => (0xc000_0002, 2),
            Machine::Aarch64 => (0xc000_0000, 4),
        };
        let segments =
            self.segments.iter().filter(|segment| [abi::PT_NOTE, abi::PT_GNU_PROPERTY].contains(&segment.kind));
        let notes =
            segments.flat_map(|segment| Note::all(self.read(segment.file_span()).unwrap_or_default(), segment.align));
        let mut lists = notes.filter(|note| note.owner == b"GNU" && note.kind == abi::NT_GNU_PROPERTY_TYPE_0.0);
        let bits = lists.find_map(|note| property_value(note.contents, property)).unwrap_or(0);
        Guards { targets: bits & 1 != 0, returns: bits & returns_bit != 0 }
    }
}

fn property_value(list: &[u8], wanted: u32) -> Option<u32> {
    let mut reader = Reader::new(list);
    loop {
        let (kind, size) = (reader.u32().ok()?, reader.u32().ok()?);
        if kind == wanted {
            return reader.u32().ok();
        }
        reader.take(u64::from(size).next_multiple_of(8)).ok()?;
    }
}
