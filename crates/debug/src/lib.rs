//! Makes debug information describe an output of hotfold, from the original's debug sections and the address map alone.

// gimli spells its constants as the DWARF standard does.
#![allow(non_upper_case_globals)]

mod addresses;
mod dwarf;
mod error;
mod moves;
mod probes;
mod sections;
mod source_profile;
mod splice;
mod split;
mod undo;
mod update;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use hotfold_elf::Image;
use hotfold_elf::write::Unloaded;
use hotfold_records::AddressMap;

pub use self::addresses::{Original, original_address};
pub use self::error::Error;
use self::error::Result;
use self::moves::Moves;
pub use self::probes::probe_notes;
use self::sections::{Kind, Sections};
pub use self::source_profile::source_profile;
use self::splice::SplicedOffsets;
use self::split::{Package, SplitUnit};

/// Debug sections that hold neither code addresses nor offsets that could change.
const UNAFFECTED: [&[u8]; 4] = [b".debug_gdb_scripts", b".debug_macinfo", b".debug_sup", b".gnu_debugaltlink"];

/// The debug information of an output.
#[derive(Default)]
pub struct Updated<'a> {
    pub sections: Vec<Unloaded<'a>>,
    /// The sections of its `.dwp` file. Empty if it needs none.
    pub package: Vec<Unloaded<'static>>,
    /// The output's new `.dwo` files, each with its sections.
    pub split_files: Vec<(PathBuf, Vec<Unloaded<'static>>)>,
}

#[derive(Clone, Copy)]
pub struct Paths<'p> {
    /// The split units of the original are looked for beside it.
    pub input: &'p Path,
    /// The directory for new `.dwo` files. It must be absolute, since readers start from that of the compilation.
    pub split_units: &'p Path,
}

/// The debug information for the output that has this `map`, given that of its `original`.
///
/// `warn` hears of each section that has to be left out. After an error, none of them may be used.
pub fn update<'a>(
    mut stored: Vec<Unloaded<'a>>,
    original: &Image,
    paths: Paths,
    map: &AddressMap,
    warn: &mut dyn FnMut(String),
) -> Result<Updated<'a>> {
    stored.retain(|section| {
        let name = section.header.name;
        let is_known = Kind::of(name).is_some() || UNAFFECTED.contains(&name);
        if !is_known {
            warn(format!("{} is left out, since hotfold cannot update it", name.escape_ascii()));
        }
        is_known
    });
    if stored.is_empty() {
        return Ok(Updated::default());
    }
    let sections = Sections::load(&stored)?;
    let mut unsplit = |error: &Error| warn(format!("the copies of split units get lines, but no entries: {error}"));
    let package = Package::beside(paths.input).inspect_err(&mut unsplit);
    let load = |package| split::load(&sections, Option::as_ref(package), paths).inspect_err(unsplit).ok();
    let mut split = package.as_ref().ok().and_then(load).unwrap_or_default();
    let mut splices = update::splices(&sections, &mut split, &Moves::new(original, map)?, warn)?;
    let (package, split_files) = match split.iter().any(|unit| unit.new_file.is_none()) {
        true => (split::pack(split)?, Vec::new()),
        false => (Vec::new(), split.into_iter().filter_map(SplitUnit::into_file).collect()),
    };
    let layout = SplicedOffsets::new(&sections, &mut splices)?;
    let (mut changed, record) =
        (splice::apply(&sections, &sections.dwarf(), splices, &layout)?, undo::record(&sections, &layout));
    // Another rewrite of the output starts from these as hotfold compresses them, and must give the same bytes.
    for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::Str && matches!(sections[kind], Cow::Owned(_))) {
        changed[kind].get_or_insert_with(|| sections[kind].to_vec());
    }
    drop(sections);
    let mut updated = sections::store(stored, changed);
    updated.push(Unloaded::new(undo::SECTION, record));
    Ok(Updated { sections: updated, package, split_files })
}

/// The debug sections that [`update`] was given, from those that it returned. Others have no original.
pub fn original_sections(mut stored: Vec<Unloaded>) -> Result<Vec<Unloaded>> {
    let Some(index) = stored.iter().position(|section| section.header.name == undo::SECTION.as_bytes()) else {
        return Ok(Vec::new());
    };
    let record = stored.remove(index);
    let changed = undo::replay(&sections::contents(&record)?, &Sections::load(&stored)?)?;
    Ok(sections::store(stored, changed))
}
