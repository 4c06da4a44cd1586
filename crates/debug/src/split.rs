//! Split DWARF: reads the `.dwo` files or the `.dwp` package of an input, and writes the updated units in the same way.
//!
//! One package would be handier than many files, but gdb 13 crashes on any package of DWARF 5.

use std::borrow::Cow;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hotfold_base::{Malformed, Writer};
use hotfold_elf::write::Unloaded;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use crate::dwarf::{self, Contribution, Unit};
use crate::error::{Error, Result};
use crate::sections::{self, Changed, Kind, PerSection, Sections};
use crate::splice::Splice;
use crate::{Paths, undo};

const INDEX: &str = ".debug_cu_index";
const STRINGS: &str = ".debug_str.dwo";
/// Where the id is in the header of a split unit, and in that of its skeleton.
const ID: Range<usize> = 12..20;
/// The sections of which each unit has its own part, with their numbers in the index and their names.
const COLUMNS: [(Kind, u32, &str); 7] = [
    (Kind::Info, 1, ".debug_info.dwo"),
    (Kind::Abbrev, 3, ".debug_abbrev.dwo"),
    (Kind::Line, 4, ".debug_line.dwo"),
    (Kind::LocLists, 5, ".debug_loclists.dwo"),
    (Kind::StrOffsets, 6, ".debug_str_offsets.dwo"),
    (Kind::Macro, 7, ".debug_macro.dwo"),
    (Kind::RngLists, 8, ".debug_rnglists.dwo"),
];

pub(crate) struct SplitUnit<'a> {
    /// The offset of the unit that stands for it in the program.
    pub skeleton: usize,
    id: u64,
    /// The strings are borrowed if they are those of a whole package.
    pub sections: Sections<'a>,
    /// The file that it gets if it changes. None if it goes into a package.
    pub new_file: Option<PathBuf>,
    is_changed: bool,
}

impl SplitUnit<'_> {
    /// Gives it new contents and a new id, so that no reader takes another version for it. Returns the change to its
    /// skeleton.
    pub fn replace(&mut self, changed: Changed) -> Splice {
        let mut hash = Xxh3::new();
        for (old, new) in self.sections.0.iter_mut().zip(changed.0).filter_map(|(old, new)| Some((old, new?))) {
            hash.update(&new);
            *old = new.into();
        }
        (self.id, self.is_changed) = (self.id ^ hash.digest(), true);
        self.sections[Kind::Info].to_mut()[ID].copy_from_slice(&self.id.to_le_bytes());
        Splice::replace(self.skeleton + ID.start..self.skeleton + ID.end, self.id.to_le_bytes().to_vec())
    }

    /// The path and the sections of the unit's new `.dwo` file, if it needs one.
    pub fn into_file(mut self) -> Option<(PathBuf, Vec<Unloaded<'static>>)> {
        let path = self.new_file.filter(|_| self.is_changed)?;
        let named = COLUMNS.into_iter().map(|column| (column.0, column.2)).chain([(Kind::Str, STRINGS)]);
        let sections =
            named.map(|(kind, name)| Unloaded::new(name, std::mem::take(&mut self.sections[kind]).into_owned()));
        Some((path, sections.filter(|section| !section.bytes.is_empty()).collect()))
    }
}

/// The contents of a package, with its index.
pub(crate) struct Package(Sections<'static>, Vec<u8>);

fn read_file(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then(|| std::fs::read(path).ok()).flatten()
}

fn parse_file(bytes: &[u8]) -> Result<Vec<Unloaded<'_>>> {
    Ok(Unloaded::all(bytes).map_err(|_| Malformed("a file of split units is no ELF file"))?)
}

fn owned(stored: &[Unloaded]) -> Result<Sections<'static>> {
    Ok(PerSection(Sections::load(stored)?.0.map(|bytes| Cow::Owned(bytes.into_owned()))))
}

impl Package {
    /// The package of the program at `path`. One that hotfold wrote describes copies, and does not count.
    pub fn beside(path: &Path) -> Result<Option<Self>> {
        let Some(bytes) = read_file(&path.with_added_extension("dwp")) else { return Ok(None) };
        let stored = parse_file(&bytes)?;
        let find = |name: &str| stored.iter().find(|section| section.header.name == name.as_bytes());
        let Some(index) = find(INDEX).filter(|_| find(undo::SECTION).is_none()) else { return Ok(None) };
        if find(".debug_tu_index").is_some_and(|types| types.bytes.len() > 16) {
            return Err(Error::Unsupported("split type units"));
        }
        Ok(Some(Self(owned(&stored)?, sections::contents(index)?.into_owned())))
    }

    fn unit(&self, id: u64) -> Result<Option<Sections<'_>>> {
        let index = gimli::DebugCuIndex::new(&self.1, gimli::LittleEndian).index()?;
        let Some(row) = index.find(id) else { return Ok(None) };
        let mut sections = Sections::default();
        sections[Kind::Str] = Cow::Borrowed(&self.0[Kind::Str]);
        for part in index.sections(row)? {
            let Some(kind) = Kind::of(part.section.dwo_name().as_bytes()) else { continue };
            let bytes = self.0[kind].get(part.offset as usize..).and_then(|rest| rest.get(..part.size as usize));
            sections[kind] = bytes.ok_or(Malformed("the index of a package leads outside it"))?.into();
        }
        Ok(Some(sections))
    }
}

/// The split units of the input, in order. All of them must be found.
pub(crate) fn load<'a>(sections: &Sections, package: Option<&'a Package>, paths: Paths) -> Result<Vec<SplitUnit<'a>>> {
    let dwarf = sections.dwarf();
    let units = dwarf::headers(&dwarf)?.into_par_iter().map(|header| {
        let (gimli::UnitType::Skeleton(gimli::DwoId(id)), 4) = (header.type_(), header.format().word_size()) else {
            let is_split =
                (header.version() < 5 || header.format().word_size() == 8) && dwarf.unit(header)?.dwo_id.is_some();
            return if is_split { Err(Error::Unsupported("split units other than 32-bit DWARF 5")) } else { Ok(None) };
        };
        let sections = match package.map(|package| package.unit(id)).transpose()?.flatten() {
            Some(sections) => sections,
            None => own_file(dwarf.unit(header)?.unit_ref(&dwarf), paths.input)?,
        };
        let is_its_own = match &dwarf::headers(&sections.dwarf())?[..] {
            [only] => {
                only.type_() == gimli::UnitType::SplitCompilation(gimli::DwoId(id)) && only.format() == header.format()
            }
            _ => return Err(Error::Unsupported("several split units in one file")),
        };
        let new_file = package.is_none().then(|| paths.split_units.join(format!("{id:016x}.dwo")));
        let unit = SplitUnit { skeleton: header.offset().0, id, sections, new_file, is_changed: false };
        is_its_own.then_some(Some(unit)).ok_or(Error::Unsupported("a split unit from another build"))
    });
    Ok(units.collect::<Vec<Result<_>>>().into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

fn own_file(skeleton: Unit, program: &Path) -> Result<Sections<'static>> {
    let path = |bytes: dwarf::Bytes| PathBuf::from(&*bytes.to_string_lossy());
    let name = skeleton.dwo_name()?.map(|name| skeleton.attr_string(name)).transpose()?.map(path).unwrap_or_default();
    let beside = |name: &Path| program.with_file_name("").join(name);
    let built = skeleton.comp_dir.map(path).unwrap_or_default().join(&name);
    let places = [built, beside(&name), beside(name.file_name().unwrap_or_default().as_ref())];
    let bytes = places.iter().find_map(|place| read_file(place)).ok_or(Error::Missing(name))?;
    owned(&parse_file(&bytes)?)
}

/// The sections of a package of `units`.
pub(crate) fn pack(units: Vec<SplitUnit>) -> Result<Vec<Unloaded<'static>>> {
    let (mut contents, mut shared_strings) = (PerSection::<Vec<u8>>::default(), None);
    let columns = COLUMNS.into_iter().filter(|column| units.iter().any(|unit| !unit.sections[column.0].is_empty()));
    let (columns, ids): (Vec<_>, Vec<_>) = (columns.collect(), units.iter().map(|unit| unit.id).collect());
    let (mut offsets, mut sizes) = (Vec::new(), Vec::new());
    for SplitUnit { mut sections, .. } in units {
        let strings = std::mem::take(&mut sections[Kind::Str]);
        let mut append = || {
            contents[Kind::Str].extend_from_slice(&strings);
            (contents[Kind::Str].len() - strings.len()) as u32
        };
        let shift =
            if matches!(strings, Cow::Borrowed(_)) { *shared_strings.get_or_insert_with(append) } else { append() };
        shift_strings(sections[Kind::StrOffsets].to_mut(), shift)?;
        for &(kind, ..) in &columns {
            offsets.u32(contents[kind].len() as u32);
            sizes.u32(sections[kind].len() as u32);
            contents[kind].extend_from_slice(&sections[kind]);
        }
    }
    if contents.0.iter().any(|bytes| u32::try_from(bytes.len()).is_err()) {
        return Err(Error::Unsupported("more split units than a package holds"));
    }

    let slots = hash_table(&ids);
    let mut index = Vec::new();
    [5, columns.len(), ids.len(), slots.len()].into_iter().for_each(|field| index.u32(field as u32));
    slots.iter().for_each(|slot| index.u64(slot.0));
    slots.iter().map(|slot| slot.1).chain(columns.iter().map(|column| column.1)).for_each(|field| index.u32(field));
    index.extend(offsets.into_iter().chain(sizes));
    let named = columns.iter().map(|column| (column.0, column.2)).chain([(Kind::Str, STRINGS)]);
    let sections = named.map(|(kind, name)| Unloaded::new(name, std::mem::take(&mut contents[kind])));
    Ok(sections.chain([Unloaded::new(INDEX, index), Unloaded::new(undo::SECTION, Vec::new())]).collect())
}

fn shift_strings(table: &mut [u8], shift: u32) -> Result<()> {
    const HEADER_SIZE: usize = 8;
    let parts: Vec<_> = Contribution::all(table)?.iter().map(|part| part.start + HEADER_SIZE..part.end).collect();
    for part in parts {
        for offset in table.get_mut(part).unwrap_or_default().as_chunks_mut().0 {
            *offset = u32::from_le_bytes(*offset).wrapping_add(shift).to_le_bytes();
        }
    }
    Ok(())
}

/// For each slot, an id and its row, counted from 1.
fn hash_table(ids: &[u64]) -> Vec<(u64, u32)> {
    let mut slots = vec![(0, 0); (ids.len() * 2).next_power_of_two()];
    let mask = slots.len() - 1;
    for (&id, row) in ids.iter().zip(1..) {
        let mut slot = id as usize & mask;
        while slots[slot].1 != 0 {
            slot = (slot + ((id >> 32) as usize & mask | 1)) & mask;
        }
        slots[slot] = (id, row);
    }
    slots
}
