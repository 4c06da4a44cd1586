//! Split DWARF: reads the `.dwo` files or the `.dwp` package of an input, and writes the updated units in the same way.
//!
//! One package would be handier than many files, but gdb 13 crashes on any package of DWARF 5.
//!
//! In GNU's extension of DWARF 4, a split unit keeps its range lists in the program, and can name addresses in location
//! lists only by their index. Here it has its part of `.debug_ranges` as a section of its own, and knows where its part
//! of `.debug_addr` ends.

mod file;
mod package;

use std::ops::Range;
use std::path::{Path, PathBuf};

use gimli::UnitType;
use gimli::constants::*;
use hotfold_elf::write::Unloaded;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::Xxh3;

use self::file::Contents;
pub(crate) use self::package::Package;
use crate::dwarf::{self, Bytes, Dwarf, Header, Unit};
use crate::error::{Error, Result, of_units};
use crate::sections::{Changed, Kind, Sections};

/// Where the id is in the header of a split unit of DWARF 5, and in that of its skeleton, if offsets have 4 bytes.
const ID: Range<usize> = 12..20;

pub(crate) struct SplitUnit<'a> {
    /// The offset of the unit that stands for it in the program.
    pub skeleton: usize,
    pub id: u64,
    pub sections: Sections<'a>,
    /// Its part of the program's `.debug_addr`.
    pub addresses: Range<usize>,
    /// The other sections of its file, such as those of type units. None if it is in a package.
    rest_of_file: Option<Contents>,
}

/// The split units of a program, in order.
#[derive(Default)]
pub(crate) struct SplitUnits<'a> {
    pub found: Vec<SplitUnit<'a>>,
    /// The offset of each skeleton whose unit cannot be had, and why.
    pub missing: Vec<(usize, Error)>,
}

/// The new contents of a split unit. It has a new id, so that no reader takes another version for it.
pub(crate) struct NewSplitUnit {
    pub id: u64,
    pub changed: Changed,
}

/// The path of a file, and its sections.
pub type SplitFile = (PathBuf, Vec<Unloaded<'static>>);

impl<'a> SplitUnits<'a> {
    /// `program` is the path of the file that has `sections`.
    pub fn load(sections: &Sections, package: Option<&'a Package>, program: &Path) -> Result<Self> {
        let dwarf = sections.dwarf();
        let may_be_skeleton = |header: &Header| header.version() < 5 || matches!(header.type_(), UnitType::Skeleton(_));
        let headers = dwarf::headers(&dwarf)?;
        let skeletons = headers.par_iter().filter(|header| may_be_skeleton(header)).map(|&header| {
            let unit = dwarf.unit(header).map(|unit| unit.dwo_id.is_some().then_some(unit));
            (header.offset().0, unit.map_err(Error::from))
        });
        let skeletons: Vec<_> = of_units(skeletons.collect())?.into_iter().flatten().collect();
        let mut starts = [Vec::new(), Vec::new()];
        if skeletons.iter().any(|skeleton| skeleton.header.version() < 5) {
            for unit in headers.into_iter().filter_map(|header| dwarf.unit(header).ok()) {
                let header_size = if unit.header.version() < 5 { 0 } else { 2 * unit.header.format().word_size() };
                starts[0].push(unit.addr_base.0.saturating_sub(header_size.into()));
                starts[1].extend((unit.header.version() < 5).then_some(unit.rnglists_base.0));
            }
            starts.iter_mut().for_each(|starts| starts.sort_unstable());
        }
        let part = |kind, starts: &[usize], start| {
            let next = starts.get(starts.partition_point(|&other| other <= start));
            start..next.map_or(usize::MAX, |&next| next).min(sections[kind].len()).max(start)
        };

        let units = skeletons.par_iter().map(|skeleton| {
            let skeleton = skeleton.unit_ref(&dwarf);
            let mut unit = SplitUnit::load(skeleton, package, program)?;
            if skeleton.header.version() < 5 {
                unit.addresses = part(Kind::Addr, &starts[0], skeleton.addr_base.0);
                if dwarf::root_attributes(skeleton)?.iter().any(|it| it.name() == DW_AT_GNU_ranges_base) {
                    let ranges = sections[Kind::Ranges].get(part(Kind::Ranges, &starts[1], skeleton.rnglists_base.0));
                    unit.sections[Kind::Ranges] = ranges.unwrap_or_default().to_vec().into();
                }
            }
            Ok(unit)
        });
        let mut all = Self::default();
        for (unit, skeleton) in units.collect::<Vec<Result<_>>>().into_iter().zip(&skeletons) {
            match unit {
                Ok(unit) => all.found.push(unit),
                Err(error) => all.missing.push((skeleton.header.offset().0, error)),
            }
        }
        Ok(all)
    }

    pub fn of(&self, skeleton: usize) -> Option<&SplitUnit<'a>> {
        self.found.binary_search_by_key(&skeleton, |unit| unit.skeleton).ok().map(|index| &self.found[index])
    }

    /// The sections of the output's package, if the input has a `package`, and the new files in `directory`. `changed`
    /// has the new units by the offset of their skeleton.
    pub fn write(
        self,
        package: Option<&Package>,
        mut changed: FxHashMap<usize, NewSplitUnit>,
        directory: &Path,
    ) -> Result<(Vec<Unloaded<'static>>, Vec<SplitFile>)> {
        let (mut packed, mut files) = (FxHashMap::default(), Vec::new());
        for unit in self.found {
            let Some(NewSplitUnit { id, mut changed }) = changed.remove(&unit.skeleton) else { continue };
            let path = unit.new_file(directory);
            let Some((path, mut contents)) = path.zip(unit.rest_of_file) else {
                packed.insert(unit.id, (id, changed));
                continue;
            };
            for (kind, old) in Kind::ALL.into_iter().zip(unit.sections.0) {
                contents
                    .extend(file::name_of(kind).map(|name| (name, changed[kind].take().unwrap_or_else(|| old.into()))));
            }
            files.push((path, file::sections(contents)));
        }
        Ok((package.map(|package| package.rewritten(packed)).transpose()?.unwrap_or_default(), files))
    }
}

impl<'a> SplitUnit<'a> {
    fn load(skeleton: Unit, package: Option<&'a Package>, program: &Path) -> Result<Self> {
        let id = skeleton.dwo_id.map_or(0, |id| id.0);
        let (sections, rest_of_file) = match package.map(|package| package.unit(id)).transpose()?.flatten() {
            Some(sections) => (sections, None),
            None => own_file(skeleton, program).map(|(sections, rest)| (sections, Some(rest)))?,
        };
        let unit = Self { skeleton: skeleton.header.offset().0, id, sections, addresses: 0..0, rest_of_file };
        let (_, parsed) = unit.open(skeleton.dwarf, skeleton.unit)?;
        let (format, its_id) = (parsed.header.format(), parsed.dwo_id);
        drop(parsed);
        match format {
            _ if its_id != skeleton.dwo_id => Err(Error::Unsupported("a split unit from another build")),
            gimli::Format::Dwarf32 => Ok(unit),
            gimli::Format::Dwarf64 => Err(Error::Unsupported("a split unit with long offsets")),
        }
    }

    /// The unit as gimli reads it, with what it takes from its `skeleton`.
    pub fn open<'s>(
        &'s self,
        program: &Dwarf<'s>,
        skeleton: &gimli::Unit<Bytes<'s>>,
    ) -> Result<(Dwarf<'s>, gimli::Unit<Bytes<'s>>)> {
        let mut dwarf = self.sections.dwarf();
        let ranges = dwarf.ranges;
        dwarf.make_dwo(program);
        dwarf.ranges = ranges;
        let headers = dwarf::headers(&dwarf).map_err(|_| Error::Unsupported("a split unit that cannot be read"))?;
        let [header] = headers.into_iter().filter(is_compilation).collect::<Vec<_>>()[..] else {
            return Err(Error::Unsupported("several split units in one file"));
        };
        let mut parsed = dwarf.unit(header)?;
        (parsed.low_pc, parsed.addr_base) = (skeleton.low_pc, skeleton.addr_base);
        Ok((dwarf, parsed))
    }

    /// The file that it gets if it changes. None if it goes into a package.
    pub fn new_file(&self, directory: &Path) -> Option<PathBuf> {
        self.rest_of_file.as_ref().map(|_| directory.join(format!("{:016x}.dwo", self.id)))
    }

    /// `unit` is what [`open`](Self::open) gave. No change may lie ahead of its id.
    pub fn with_changes(&self, unit: Unit, mut changed: Changed) -> Result<NewSplitUnit> {
        let mut hash = Xxh3::new();
        changed.0.iter().flatten().for_each(|bytes| hash.update(bytes));
        let id = self.id ^ hash.digest();
        let info = changed[Kind::Info].get_or_insert_with(|| self.sections[Kind::Info].to_vec());
        info[id_field(unit)?].copy_from_slice(&id.to_le_bytes());
        Ok(NewSplitUnit { id, changed })
    }
}

/// Where the id of a split unit or of a skeleton lies in its section.
pub(crate) fn id_field(unit: Unit) -> Result<Range<usize>> {
    let start = unit.header.offset().0;
    if unit.header.version() >= 5 {
        return Ok(start + ID.start..start + ID.end);
    }
    let id = dwarf::root_attributes(unit)?.into_iter().find(|attribute| attribute.name() == DW_AT_GNU_dwo_id);
    id.map(|id| id.range)
        .filter(|range| range.len() == ID.len())
        .ok_or(Error::Unsupported("a split unit with a short id"))
}

fn is_compilation(header: &Header) -> bool {
    matches!(header.type_(), UnitType::Compilation | UnitType::SplitCompilation(_))
}

/// The sections of the unit that `skeleton` stands for, and the others of its file.
fn own_file(skeleton: Unit, program: &Path) -> Result<(Sections<'static>, Contents)> {
    let path = |bytes: Bytes| PathBuf::from(&*bytes.to_string_lossy());
    let name = skeleton.dwo_name()?.map(|name| skeleton.attr_string(name)).transpose()?.map(path).unwrap_or_default();
    let beside = |name: &Path| program.with_file_name("").join(name);
    let built = skeleton.comp_dir.map(path).unwrap_or_default().join(&name);
    let places = [built, beside(&name), beside(name.file_name().unwrap_or_default().as_ref())];
    let contents = places.iter().find_map(|place| file::read(place).transpose()).ok_or(Error::Missing(name))??;

    let (mut sections, mut rest) = (Sections::default(), Contents::new());
    for (name, bytes) in contents {
        let holds_the_unit = || {
            let units = gimli::DebugInfo::new(&bytes, gimli::LittleEndian).units();
            units.map_while(|header| header.ok()).any(|header| is_compilation(&header))
        };
        match Kind::of(name.as_bytes()) {
            Some(Kind::Info) if !holds_the_unit() => rest.push((name, bytes)),
            None | Some(Kind::Types | Kind::Macro) => rest.push((name, bytes)),
            Some(kind) => sections[kind] = bytes.into(),
        }
    }
    Ok((sections, rest))
}
