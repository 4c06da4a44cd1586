//! The sections of a `.dwo` or `.dwp` file.

use std::path::Path;

use hotfold_base::Malformed;
use hotfold_elf::write::Unloaded;

use crate::error::Result;
use crate::sections::{self, Kind};
use crate::undo;

pub(super) const STRINGS: &str = ".debug_str.dwo";
pub(super) const UNIT_INDEX: &str = ".debug_cu_index";
pub(super) const TYPE_INDEX: &str = ".debug_tu_index";
const NAMES: [&str; 13] = [
    ".debug_info.dwo",
    ".debug_types.dwo",
    ".debug_abbrev.dwo",
    ".debug_line.dwo",
    ".debug_loc.dwo",
    ".debug_loclists.dwo",
    ".debug_str_offsets.dwo",
    ".debug_macinfo.dwo",
    ".debug_macro.dwo",
    ".debug_rnglists.dwo",
    STRINGS,
    UNIT_INDEX,
    TYPE_INDEX,
];

/// Uncompressed. A name may repeat: gcc gives each type unit a section of its own.
pub(super) type Contents = Vec<(&'static str, Vec<u8>)>;

/// None if there is no such file, or it is a package that hotfold wrote, which describes copies.
pub(super) fn read(path: &Path) -> Result<Option<Contents>> {
    let Some(bytes) = path.is_file().then(|| std::fs::read(path).ok()).flatten() else { return Ok(None) };
    let stored = Unloaded::all(&bytes).map_err(|_| Malformed("a file of split units is no ELF file"))?;
    if stored.iter().any(undo::is_record) {
        return Ok(None);
    }
    let known = stored.iter().filter_map(|section| {
        let is_it = |name: &&str| name.as_bytes() == section.header.name || is_of(name, Kind::of(section.header.name));
        Some((NAMES.into_iter().find(is_it)?, section))
    });
    known.map(|(name, section)| Ok((name, sections::contents(section)?.into_owned()))).collect::<Result<_>>().map(Some)
}

fn is_of(name: &str, kind: Option<Kind>) -> bool {
    kind.is_some() && Kind::of(name.as_bytes()) == kind
}

/// None for a section that only the program has.
pub(super) fn name_of(kind: Kind) -> Option<&'static str> {
    NAMES.into_iter().find(|name| is_of(name, Some(kind)))
}

pub(super) fn sections(contents: Contents) -> Vec<Unloaded<'static>> {
    contents.into_iter().filter(|it| !it.1.is_empty()).map(|(name, bytes)| Unloaded::new(name, bytes)).collect()
}
