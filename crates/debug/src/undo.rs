//! The record that leads from the debug sections of an output back to those of its original.

use hotfold_base::{Reader, Writer};
use hotfold_elf::write::Unloaded;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{Error, Result};
use crate::sections::{Changed, Kind, Sections};
use crate::splice::{self, Splice, SplicedOffsets, Splices};

/// strip and objcopy send a section with the prefix `.debug` wherever they send the others. dwz and debugedit object to
/// one that they do not know, if it has the prefix `.debug_`.
pub(crate) const SECTION: &str = ".debug.hotfold";
/// What 0.1.0 called it.
const FIRST_NAME: &str = ".debug_hotfold";
const MAGIC: &[u8; 8] = b"HFDEBUG\0";
const VERSION: u32 = 1;

pub(crate) fn is_record(section: &Unloaded) -> bool {
    [SECTION, FIRST_NAME].map(str::as_bytes).contains(&section.header.name)
}

pub(crate) fn record(sections: &Sections, layout: &SplicedOffsets) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    out.u32(VERSION);
    out.u64(digest(|kind| &sections[kind]));
    for kind in Kind::ALL {
        let mut end = 0;
        out.list(&layout.inverse(kind, sections), |out, (new, old)| {
            out.uleb((new.start - std::mem::replace(&mut end, new.end)) as u64);
            out.uleb(new.len() as u64);
            out.blob(old);
        });
    }
    out
}

pub(crate) fn replay(record: &[u8], sections: &Sections) -> Result<Changed> {
    let mut reader = Reader::new(record);
    if reader.array() != Ok(*MAGIC) || reader.u32() != Ok(VERSION) {
        return Err(Error::Unsupported("a record from another version of hotfold"));
    }
    let (expected, mut splices) = (reader.u64()?, Splices::default());
    for kind in Kind::ALL {
        let mut end = 0usize;
        splices[kind] = reader.list(|reader| {
            let start = end.saturating_add(reader.uleb()? as usize);
            end = start.saturating_add(reader.uleb()? as usize);
            Ok(Splice::replace(start..end, reader.blob()?.to_vec()))
        })?;
    }
    // Whatever goes wrong with a sound record has that one cause.
    let layout = SplicedOffsets::new(sections, &mut splices);
    let changed = layout.and_then(|layout| splice::apply(sections, &sections.dwarf(), splices, &layout)).ok();
    let is_original =
        |changed: &Changed| digest(|kind| changed[kind].as_deref().unwrap_or(&sections[kind])) == expected;
    changed.filter(is_original).ok_or(Error::Edited)
}

fn digest<'a>(contents: impl Fn(Kind) -> &'a [u8]) -> u64 {
    let mut hash = Xxh3::new();
    Kind::ALL.into_iter().for_each(|kind| hash.update(contents(kind)));
    hash.digest()
}
