//! A package of split units: GNU's version 2, and that of DWARF 5.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use hotfold_base::{Malformed, Reader, Writer};
use hotfold_elf::write::Unloaded;
use rustc_hash::FxHashMap;

use super::file::{self, STRINGS, TYPE_INDEX, UNIT_INDEX};
use crate::error::{Error, Result};
use crate::sections::{Changed, Kind, Sections};
use crate::undo;

/// The sections that the columns of an index stand for, from 1, in versions 2 and 5.
const COLUMNS: [[Option<Kind>; 8]; 2] = {
    use Kind::*;
    [
        [Some(Info), Some(Types), Some(Abbrev), Some(Line), Some(Loc), Some(StrOffsets), None, Some(Macro)],
        [Some(Info), None, Some(Abbrev), Some(Line), Some(LocLists), Some(StrOffsets), Some(Macro), Some(RngLists)],
    ]
};
/// The one column without a [`Kind`].
const MACINFO: &str = ".debug_macinfo.dwo";

/// Where the parts of a unit lie, by their column.
type Parts = BTreeMap<u32, Range<usize>>;

pub(crate) struct Package {
    contents: BTreeMap<&'static str, Vec<u8>>,
    version: u32,
    /// By their id.
    units: BTreeMap<u64, Parts>,
    types: BTreeMap<u64, Parts>,
}

impl Package {
    /// The package of the program at `path`.
    pub fn beside(path: &Path) -> Result<Option<Self>> {
        let mut contents = BTreeMap::from_iter(file::read(&path.with_added_extension("dwp"))?.unwrap_or_default());
        let Some(index) = contents.remove(UNIT_INDEX) else { return Ok(None) };
        let (version, units) = read_index(&index)?;
        let types = contents.remove(TYPE_INDEX).filter(|index| !index.is_empty()).map(|index| read_index(&index));
        Ok(Some(Self { contents, version, units, types: types.transpose()?.unwrap_or_default().1 }))
    }

    fn kind(&self, column: u32) -> Option<Kind> {
        *COLUMNS[usize::from(self.version == 5)].get((column as usize).checked_sub(1)?)?
    }

    fn name(&self, column: u32) -> &'static str {
        self.kind(column).and_then(file::name_of).unwrap_or(MACINFO)
    }

    fn part(&self, column: u32, range: &Range<usize>) -> Result<&[u8]> {
        let section = self.contents.get(self.name(column)).map_or(&[][..], Vec::as_slice);
        Ok(section.get(range.clone()).ok_or(Malformed("the index of a package leads outside it"))?)
    }

    pub(super) fn unit(&self, id: u64) -> Result<Option<Sections<'_>>> {
        let Some(parts) = self.units.get(&id) else { return Ok(None) };
        let mut sections = Sections::default();
        sections[Kind::Str] = self.contents.get(STRINGS).map_or(&[][..], Vec::as_slice).into();
        for (&column, range) in parts {
            if let Some(kind) = self.kind(column) {
                sections[kind] = self.part(column, range)?.into();
            }
        }
        Ok(Some(sections))
    }

    /// The sections of a package in which the units with these ids have a new id and new parts.
    pub(super) fn rewritten(&self, mut changed: FxHashMap<u64, (u64, Changed)>) -> Result<Vec<Unloaded<'static>>> {
        let mut out = BTreeMap::from([(STRINGS, self.contents.get(STRINGS).cloned().unwrap_or_default())]);
        // Type units share their parts with each other, and with the unit that they came from.
        let (mut moved, mut indexes) = (FxHashMap::default(), Vec::new());
        for (name, rows) in [(UNIT_INDEX, &self.units), (TYPE_INDEX, &self.types)] {
            let mut new_rows = BTreeMap::new();
            for (&id, parts) in rows {
                let (id, new) = changed.remove(&id).unwrap_or((id, Changed::default()));
                let row: &mut Parts = new_rows.entry(id).or_default();
                for column in 1..=COLUMNS[0].len() as u32 {
                    let mut append = |bytes: &[u8]| {
                        let section = out.entry(self.name(column)).or_default();
                        section.extend_from_slice(bytes);
                        section.len() - bytes.len()..section.len()
                    };
                    if let Some(bytes) = self.kind(column).and_then(|kind| new[kind].as_deref()) {
                        row.insert(column, append(bytes));
                    } else if let Some(old) = parts.get(&column) {
                        let bytes = self.part(column, old)?;
                        row.insert(column, moved.entry((column, old.clone())).or_insert_with(|| append(bytes)).clone());
                    }
                }
            }
            indexes.extend((!new_rows.is_empty()).then(|| (name, write_index(self.version, &new_rows))));
        }
        if out.values().any(|bytes| u32::try_from(bytes.len()).is_err()) {
            return Err(Error::Unsupported("more split units than a package holds"));
        }
        let mut sections = file::sections(out.into_iter().chain(indexes).collect());
        sections.push(Unloaded::new(undo::SECTION, Vec::new()));
        Ok(sections)
    }
}

fn read_index(bytes: &[u8]) -> Result<(u32, BTreeMap<u64, Parts>)> {
    let mut reader = Reader::new(bytes);
    let [version, columns, rows, slots] = [reader.u32()?, reader.u32()?, reader.u32()?, reader.u32()?];
    if version != 2 && version != 5 || columns as usize > COLUMNS[0].len() {
        return Err(Error::Unsupported("a package of an unknown version"));
    }
    let ids = reader.take(u64::from(slots) * 8)?.as_chunks().0.iter().map(|&id| u64::from_le_bytes(id));
    let mut words = |count: u64| -> Result<Vec<u32>> {
        Ok(reader.take(count * 4)?.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    };
    let cells = u64::from(rows) * u64::from(columns);
    let (numbers, names, offsets, sizes) = (words(slots.into())?, words(columns.into())?, words(cells)?, words(cells)?);
    let parts = |number: u32| {
        let cells = names.iter().zip((number as usize - 1) * names.len()..);
        cells
            .map(|(&name, cell)| (name, offsets[cell] as usize..offsets[cell] as usize + sizes[cell] as usize))
            .collect()
    };
    let used = ids.zip(numbers).filter(|(_, number)| (1..=rows).contains(number));
    Ok((version, used.map(|(id, number)| (id, parts(number))).collect()))
}

fn write_index(version: u32, rows: &BTreeMap<u64, Parts>) -> Vec<u8> {
    let mut columns: Vec<_> = rows.values().flat_map(|parts| parts.keys().copied()).collect();
    columns.sort_unstable();
    columns.dedup();
    // For each slot, an id and its row, counted from 1.
    let mut slots = vec![(0, 0); (rows.len() * 2).next_power_of_two()];
    let mask = slots.len() - 1;
    for (&id, row) in rows.keys().zip(1..) {
        let mut slot = id as usize & mask;
        while slots[slot].1 != 0 {
            slot = (slot + ((id >> 32) as usize & mask | 1)) & mask;
        }
        slots[slot] = (id, row);
    }
    let mut index = Vec::new();
    [version, columns.len() as u32, rows.len() as u32, slots.len() as u32]
        .into_iter()
        .for_each(|field| index.u32(field));
    slots.iter().for_each(|slot| index.u64(slot.0));
    slots.iter().map(|slot| slot.1).chain(columns.iter().copied()).for_each(|field| index.u32(field));
    let cells =
        || rows.values().flat_map(|parts| columns.iter().map(|column| parts.get(column).cloned().unwrap_or_default()));
    cells().map(|cell| cell.start).chain(cells().map(|cell| cell.len())).for_each(|field| index.u32(field as u32));
    index
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_round_trips() {
        let rows = [1, 9, 17 << 32 | 1].map(|id| (id, Parts::from([(1, id as u8 as usize..40), (3, 0..7)])));
        let rows = BTreeMap::from(rows);
        assert_eq!(read_index(&write_index(2, &rows)).unwrap(), (2, rows));
    }
}
