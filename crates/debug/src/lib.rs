//! Makes debug information describe an output of hotfold, from the original's debug sections and the address map.

// gimli spells its constants as the DWARF standard does.
#![allow(non_upper_case_globals)]

mod addresses;
mod changes;
mod dwarf;
mod error;
mod lost_units;
mod mini;
mod moves;
mod probes;
mod sections;
mod source_profile;
mod spans;
mod splice;
mod split;
mod undo;
mod update;

use std::borrow::Cow;
use std::path::Path;

use hotfold_elf::Image;
use hotfold_elf::write::Unloaded;

pub use self::addresses::{Original, original_address};
pub use self::changes::{Changes, Output};
pub use self::error::Error;
use self::error::Result;
pub use self::mini::{MINI_SECTION, mini_debug_info};
use self::moves::Moves;
pub use self::probes::probe_notes;
use self::sections::{Changed, Kind, Sections};
pub use self::source_profile::source_profile;
use self::splice::SplicedOffsets;
pub use self::split::SplitFile;
use self::split::{Package, SplitUnits};

/// Debug sections that hold neither code addresses nor offsets that could change.
const UNAFFECTED: [&[u8]; 4] = [b".debug_gdb_scripts", b".debug_macinfo", b".debug_sup", b".gnu_debugaltlink"];

/// Each step of an update finds all of its faulty units at once, so this is about the number of steps.
const MOST_ATTEMPTS: usize = 8;
const MOST_WARNINGS: usize = 20;

/// The debug information of an output.
#[derive(Default)]
pub struct Updated<'a> {
    pub sections: Vec<Unloaded<'a>>,
    /// The sections of its `.dwp` file. Empty if it needs none.
    pub package: Vec<Unloaded<'static>>,
    /// The output's new `.dwo` files, each with its sections.
    pub split_files: Vec<SplitFile>,
}

#[derive(Clone, Copy)]
pub struct Paths<'p> {
    /// The split units of the original are looked for beside it.
    pub input: &'p Path,
    /// The directory for new `.dwo` files. It must be absolute, since readers start from that of the compilation.
    pub split_units: &'p Path,
}

/// The debug information for `output`, given that of its `original`.
///
/// `warn` hears of each section and each unit that has to be left out. After an error, none of them may be used.
pub fn update<'a>(
    mut stored: Vec<Unloaded<'a>>,
    original: &Image,
    paths: Paths,
    output: Output,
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
    let (mut sections, moves) = (Sections::load(&stored)?, Moves::new(original, output));
    let package = Package::beside(paths.input).inspect_err(|error| warn(format!("its .dwp file is not used: {error}")));
    let (package, mut lost) = (package.ok().flatten(), Vec::new());
    let mut attempts = 1..MOST_ATTEMPTS;
    let Attempt { mut changed, record, package, split_files, warnings } = loop {
        match Attempt::new(&sections, package.as_ref(), &moves, paths) {
            Err(Error::InUnits(units)) if attempts.next().is_some() => {
                let name = |unit| lost_units::name(&sections, unit);
                lost.extend(units.iter().map(|(unit, error)| format!("{} is left out: {error}", name(*unit))));
                lost_units::empty(&mut sections, units.iter().map(|unit| unit.0))?;
            }
            result => break result?,
        }
    };
    lost.extend(warnings);
    let unnamed = lost.split_off(MOST_WARNINGS.min(lost.len())).len();
    lost.into_iter().chain((unnamed > 0).then(|| format!("the like holds for {unnamed} more units"))).for_each(warn);
    // Another rewrite of the output starts from these as hotfold compresses them, and must give the same bytes.
    for kind in Kind::ALL.into_iter().filter(|&kind| kind != Kind::Str && matches!(sections[kind], Cow::Owned(_))) {
        changed[kind].get_or_insert_with(|| sections[kind].to_vec());
    }
    drop(sections);
    let mut updated = sections::store(stored, changed);
    updated.push(Unloaded::new(undo::SECTION, record));
    Ok(Updated { sections: updated, package, split_files })
}

/// An update that has found no fault in any unit.
struct Attempt {
    changed: Changed,
    record: Vec<u8>,
    package: Vec<Unloaded<'static>>,
    split_files: Vec<SplitFile>,
    warnings: Vec<String>,
}

impl Attempt {
    fn new(sections: &Sections, package: Option<&Package>, moves: &Moves, paths: Paths) -> Result<Self> {
        let (split, mut warnings) = (SplitUnits::load(sections, package, paths.input)?, Vec::new());
        let (mut splices, new_split) = update::splices(sections, &split, paths.split_units, moves, &mut warnings)?;
        let layout = SplicedOffsets::new(sections, &mut splices)?;
        let changed = splice::apply(sections, &sections.dwarf(), splices, &layout)?;
        let (package, split_files) = split.write(package, new_split, paths.split_units)?;
        Ok(Self { changed, record: undo::record(sections, &layout), package, split_files, warnings })
    }
}

/// The debug sections that [`update`] was given, from those that it returned. Others have no original.
pub fn original_sections(mut stored: Vec<Unloaded>) -> Result<Vec<Unloaded>> {
    let Some(index) = stored.iter().position(undo::is_record) else {
        return Ok(Vec::new());
    };
    let record = stored.remove(index);
    let changed = undo::replay(&sections::contents(&record)?, &Sections::load(&stored)?)?;
    Ok(sections::store(stored, changed))
}
