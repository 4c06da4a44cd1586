//! `.debug_names`, written afresh as one index for all units.
//!
//! A new entry is found under the names of the entry that it copies. That may be in another unit, whose names the
//! index of this one lacked.

use std::collections::BTreeMap;

use gimli::constants::*;
use hotfold_base::{Malformed, Reader, Writer};
use rustc_hash::FxHashMap;

use super::grown::Grown;
use super::home::Home;
use crate::dwarf::{Contribution, Target};
use crate::error::{Error, Result};
use crate::sections::{Kind, Sections};
use crate::splice::{Blob, Splice};

#[derive(Clone, Copy)]
struct Listed {
    tag: DwTag,
    /// None for an entry of a type unit that is in the program, or may be in any split file.
    unit: Option<Home>,
    type_unit: Option<TypeUnit>,
    /// It counts from the start of its unit, unless that is in the program and no type unit.
    target: Target,
}

/// In the order in which an index numbers them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TypeUnit {
    At(usize),
    Split { signature: u64 },
}

/// The offset of a name's text, and what has that name.
type Listings = (u32, Vec<Listed>);

#[derive(Default)]
struct Index<'a> {
    /// The offsets of the units, each with its number.
    units: BTreeMap<usize, u32>,
    type_units: BTreeMap<TypeUnit, u32>,
    /// By hash and text.
    names: BTreeMap<(u32, &'a [u8]), Listings>,
}

/// Replaces the whole section.
pub(super) fn rebuilt(sections: &Sections, grown: &[Grown]) -> Result<Splice> {
    let mut index = Index::default();
    Contribution::all(&sections[Kind::Names])?.into_iter().try_for_each(|old| index.read(old, sections))?;
    let split = |home: Home| Grown::of(grown, home.offset).and_then(|grown| grown.split.as_ref());
    let mut copies = FxHashMap::<_, Vec<_>>::default();
    for unit in grown.iter().filter(|grown| index.units.contains_key(&grown.unit)) {
        let home = Home { offset: unit.unit, is_split: unit.split.is_some() };
        for instance in &unit.instances {
            let listed = Listed { tag: instance.tag, unit: Some(home), type_unit: None, target: instance.target };
            copies.entry(instance.of).or_default().push(listed);
        }
    }
    for (_, listed) in index.names.values_mut() {
        let mut new = Vec::<Listed>::new();
        for old in listed.iter_mut().filter(|old| old.type_unit.is_none()) {
            let (Some(home), Target::Old(offset)) = (old.unit, old.target) else { continue };
            let offset = offset.wrapping_add(split(home).map_or(0, |split| split.start));
            old.target = Target::Old(offset);
            new.extend(copies.get(&(home, offset)).into_iter().flatten());
        }
        listed.extend(new);
        // The changes to a split unit have been made already.
        for entry in listed.iter_mut().filter(|entry| entry.type_unit.is_none()) {
            if let Some(split) = entry.unit.and_then(split) {
                entry.target = Target::Old(split.layout.offset(Kind::Info, entry.target)?.wrapping_sub(split.start));
            }
        }
    }
    index.units.values_mut().zip(0..).for_each(|(number, next)| *number = next);
    index.type_units.values_mut().zip(0..).for_each(|(number, next)| *number = next);
    Ok(Splice::replace(0..sections[Kind::Names].len(), index.encode()))
}

impl<'a> Index<'a> {
    fn read(&mut self, Contribution { length, mut reader, .. }: Contribution, sections: &'a Sections) -> Result<()> {
        let mut field = || reader.u32().map(u64::from);
        let (version, units, types, foreign_types) = (field()?, field()?, field()?, field()?);
        let (buckets, names, shapes_size, vendor_size) = (field()?, field()?, field()?, field()?);
        if version != 5 || length.size != 4 || buckets == 0 && names > 0 {
            return Err(Error::Unsupported("an index with long offsets or no hashes"));
        }
        reader.take(vendor_size.next_multiple_of(4))?;
        let mut words = |count: u64| {
            reader.take(count * 4).map(|bytes| bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)))
        };
        let units: Vec<_> = words(units)?.map(|offset| offset as usize).collect();
        let mut type_units: Vec<_> = words(types)?.map(|offset| TypeUnit::At(offset as usize)).collect();
        let halves: Vec<_> = words(foreign_types * 2)?.map(u64::from).collect();
        type_units
            .extend(halves.as_chunks().0.iter().map(|[low, high]| TypeUnit::Split { signature: high << 32 | low }));
        let (_, hashes, texts, lists) = (words(buckets)?, words(names)?, words(names)?, words(names)?);
        let (shapes, pool) = (shapes(reader.take(shapes_size)?)?, reader.rest());
        let dwarf = sections.dwarf();
        let home = |offset| {
            let header = dwarf.unit_header(gimli::DebugInfoOffset(offset));
            Home { offset, is_split: header.is_ok_and(|header| matches!(header.type_(), gimli::UnitType::Skeleton(_))) }
        };
        let units: Vec<_> = units.into_iter().map(home).collect();
        self.units.extend(units.iter().map(|unit| (unit.offset, 0)));
        self.type_units.extend(type_units.iter().map(|&unit| (unit, 0)));
        for ((hash, text), list) in hashes.zip(texts).zip(lists) {
            let name = sections.reader(Kind::Str, text as usize)?.c_string()?;
            let listed = &mut self.names.entry((hash, name)).or_insert((text, Vec::new())).1;
            let mut reader = Reader::new(pool.get(list as usize..).unwrap_or_default());
            while let Some((tag, fields)) = shapes.get(&reader.uleb()?) {
                let (mut unit, mut type_unit, mut offset) = (None, None, None);
                for &(field, form) in fields {
                    match (field, number(&mut reader, form)?) {
                        (DW_IDX_compile_unit, value) => unit = Some(value),
                        (DW_IDX_type_unit, value) => type_unit = Some(value),
                        (DW_IDX_die_offset, value) => offset = Some(value),
                        _ => {}
                    }
                }
                const NO_ENTRY: Malformed = Malformed("an index names no entry");
                let type_unit = type_unit.map(|number| type_units.get(number).copied().ok_or(NO_ENTRY)).transpose()?;
                let unit = match type_unit {
                    Some(TypeUnit::At(_)) => None,
                    Some(_) if unit.is_none() && units.len() != 1 => None,
                    _ => Some(*units.get(unit.unwrap_or(0)).ok_or(NO_ENTRY)?),
                };
                let start = unit.filter(|unit| !unit.is_split && type_unit.is_none()).map_or(0, |unit| unit.offset);
                let target = Target::Old(start.wrapping_add(offset.ok_or(NO_ENTRY)?));
                listed.push(Listed { tag: *tag, unit, type_unit, target });
            }
        }
        Ok(())
    }

    fn encode(self) -> Blob {
        let bucket_count = self.names.len().div_ceil(2).max(1) as u32;
        let mut names: Vec<_> =
            self.names.into_iter().map(|((hash, _), (text, listed))| (hash, text, listed)).collect();
        names.sort_by_key(|name| name.0 % bucket_count);
        let (mut buckets, mut lists, mut pool) = (vec![0; bucket_count as usize], Vec::new(), Blob::default());
        let mut codes = std::collections::BTreeSet::new();
        for ((hash, _, listed), number) in names.iter().zip(1..) {
            let bucket = &mut buckets[(hash % bucket_count) as usize];
            *bucket = if *bucket == 0 { number } else { *bucket };
            lists.push(pool.bytes.len() as u32);
            for &Listed { tag, unit, type_unit, target } in listed {
                let code = u64::from(tag.0) << 2 | u64::from(type_unit.is_some()) << 1 | u64::from(unit.is_some());
                codes.insert(code);
                pool.bytes.uleb(code);
                let numbers = [unit.map(|unit| self.units[&unit.offset]), type_unit.map(|unit| self.type_units[&unit])];
                numbers.into_iter().flatten().for_each(|number| pool.bytes.u32(number));
                match (unit.filter(|unit| !unit.is_split && type_unit.is_none()), target) {
                    (None, Target::Old(offset)) => pool.bytes.u32(offset as u32),
                    (unit, _) => pool.link(4, Kind::Info, target, unit.map(|unit| unit.offset)),
                }
            }
            pool.bytes.push(0);
        }
        let mut shapes = Vec::new();
        for code in codes {
            let units = [(1, DW_IDX_compile_unit), (2, DW_IDX_type_unit)].into_iter().filter(|unit| code & unit.0 != 0);
            let fields =
                units.flat_map(|unit| [unit.1.0, DW_FORM_data4.0]).chain([DW_IDX_die_offset.0, DW_FORM_ref4.0, 0, 0]);
            [code, code >> 2].into_iter().chain(fields.map(u64::from)).for_each(|number| shapes.uleb(number));
        }
        shapes.push(0);

        let mut out = Blob::default();
        let local = self.type_units.keys().filter(|unit| matches!(unit, TypeUnit::At(_))).count();
        let counts =
            [0, 5, self.units.len(), local, self.type_units.len() - local, buckets.len(), names.len(), shapes.len(), 0];
        counts.into_iter().for_each(|field| out.bytes.u32(field as u32));
        self.units.keys().for_each(|&unit| out.link(4, Kind::Info, Target::Old(unit), None));
        self.type_units.keys().for_each(|&unit| match unit {
            TypeUnit::At(offset) => out.link(4, Kind::Info, Target::Old(offset), None),
            TypeUnit::Split { signature } => out.bytes.u64(signature),
        });
        let words = buckets.into_iter().chain(names.iter().map(|name| name.0)).chain(names.iter().map(|name| name.1));
        words.chain(lists).for_each(|word| out.bytes.u32(word));
        out.bytes.extend(shapes);
        out.append(&pool);
        let length = out.bytes.len() as u32 - 4;
        out.bytes[..4].copy_from_slice(&length.to_le_bytes());
        out
    }
}

/// A tag, and the fields of an entry in the index that has it.
type Shape = (DwTag, Vec<(DwIdx, DwForm)>);

fn shapes(bytes: &[u8]) -> Result<FxHashMap<u64, Shape>> {
    let (mut reader, mut shapes) = (Reader::new(bytes), FxHashMap::default());
    while let code @ 1.. = reader.uleb()? {
        let (tag, mut fields) = (DwTag(reader.uleb()? as u16), Vec::new());
        while let (field @ 1.., form) = (reader.uleb()?, reader.uleb()?) {
            fields.push((DwIdx(field as u16), DwForm(form as u16)));
        }
        shapes.insert(code, (tag, fields));
    }
    Ok(shapes)
}

fn number(reader: &mut Reader, form: DwForm) -> Result<usize> {
    Ok(match form {
        DW_FORM_flag_present => 1,
        DW_FORM_data1 | DW_FORM_ref1 => reader.u8()?.into(),
        DW_FORM_data2 | DW_FORM_ref2 => reader.u16()?.into(),
        DW_FORM_data4 | DW_FORM_ref4 => reader.u32()? as usize,
        DW_FORM_data8 | DW_FORM_ref8 => reader.u64()? as usize,
        DW_FORM_udata | DW_FORM_ref_udata => reader.uleb()? as usize,
        _ => return Err(Malformed("an index has a field of an unknown form").into()),
    })
}
