//! `.debug_names`, written afresh as one index for all units.
//!
//! A new entry is found under the names of the entry that it copies. That may be in another unit, whose names the
//! index of this one lacked.

use std::collections::BTreeMap;

use gimli::constants::*;
use hotfold_base::{Malformed, Reader, Writer};
use rustc_hash::FxHashMap;

use crate::dwarf::{Contribution, Target};
use crate::error::{Error, Result};
use crate::sections::{Kind, Sections};
use crate::splice::{Blob, Splice};

/// A new entry of `.debug_info`.
pub(super) struct Instance {
    /// The offset of the entry that it copies.
    pub of: usize,
    pub tag: DwTag,
    pub unit: usize,
    pub target: Target,
}

struct Listed {
    tag: DwTag,
    unit: usize,
    target: Target,
}

/// The offset of a name's text, and what has that name.
type Listings = (u32, Vec<Listed>);

#[derive(Default)]
struct Index<'a> {
    /// The offsets of the units, each with its number.
    units: BTreeMap<usize, u32>,
    /// By hash and text.
    names: BTreeMap<(u32, &'a [u8]), Listings>,
}

/// Replaces the whole section.
pub(super) fn rebuilt(sections: &Sections, instances: &[Instance]) -> Result<Splice> {
    let mut index = Index::default();
    Contribution::all(&sections[Kind::Names])?.into_iter().try_for_each(|old| index.read(old, sections))?;
    let mut copies = FxHashMap::<_, Vec<_>>::default();
    instances.iter().for_each(|instance| copies.entry(instance.of).or_default().push(instance));
    for (_, listed) in index.names.values_mut() {
        let new = listed
            .iter()
            .filter_map(|old| if let Target::Old(offset) = old.target { copies.get(&offset) } else { None });
        let new = new.flatten().filter(|new| index.units.contains_key(&new.unit));
        listed.extend(new.map(|&&Instance { tag, unit, target, .. }| Listed { tag, unit, target }).collect::<Vec<_>>());
    }
    index.units.values_mut().zip(0..).for_each(|(number, next)| *number = next);
    Ok(Splice::replace(0..sections[Kind::Names].len(), index.encode()))
}

impl<'a> Index<'a> {
    fn read(&mut self, Contribution { length, mut reader, .. }: Contribution, sections: &'a Sections) -> Result<()> {
        let mut field = || reader.u32().map(u64::from);
        let (version, units, types, foreign_types) = (field()?, field()?, field()?, field()?);
        let (buckets, names, shapes_size, vendor_size) = (field()?, field()?, field()?, field()?);
        if version != 5 || length.size != 4 || types + foreign_types > 0 || buckets == 0 && names > 0 {
            return Err(Error::Unsupported("an index with type units, long offsets or no hashes"));
        }
        reader.take(vendor_size.next_multiple_of(4))?;
        let mut words = |count: u64| {
            reader.take(count * 4).map(|bytes| bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)))
        };
        let units: Vec<_> = words(units)?.map(|offset| offset as usize).collect();
        let (_, hashes, texts, lists) = (words(buckets)?, words(names)?, words(names)?, words(names)?);
        let (shapes, pool) = (shapes(reader.take(shapes_size)?)?, reader.rest());
        let is_skeleton = |&unit| {
            let header = sections.dwarf().unit_header(gimli::DebugInfoOffset(unit));
            header.is_ok_and(|header| matches!(header.type_(), gimli::UnitType::Skeleton(_)))
        };
        if units.iter().any(is_skeleton) {
            return Err(Error::Unsupported("an index of split units"));
        }
        self.units.extend(units.iter().map(|&unit| (unit, 0)));
        for ((hash, text), list) in hashes.zip(texts).zip(lists) {
            let name = sections.reader(Kind::Str, text as usize)?.c_string()?;
            let listed = &mut self.names.entry((hash, name)).or_insert((text, Vec::new())).1;
            let mut reader = Reader::new(pool.get(list as usize..).unwrap_or_default());
            while let Some((tag, fields)) = shapes.get(&reader.uleb()?) {
                let (mut unit, mut offset) = (0, None);
                for &(field, form) in fields {
                    match (field, number(&mut reader, form)?) {
                        (DW_IDX_compile_unit, value) => unit = value,
                        (DW_IDX_die_offset, value) => offset = Some(value),
                        _ => {}
                    }
                }
                let (&unit, offset) =
                    units.get(unit).zip(offset).ok_or(Error::Unsupported("an index that names no entries"))?;
                listed.push(Listed { tag: *tag, unit, target: Target::Old(unit.wrapping_add(offset)) });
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
        let mut tags = std::collections::BTreeSet::new();
        for ((hash, _, listed), number) in names.iter().zip(1..) {
            let bucket = &mut buckets[(hash % bucket_count) as usize];
            *bucket = if *bucket == 0 { number } else { *bucket };
            lists.push(pool.bytes.len() as u32);
            // The tag serves as the code of the abbreviation.
            for Listed { tag, unit, target } in listed {
                tags.insert(tag.0.into());
                pool.bytes.uleb(tag.0.into());
                pool.bytes.u32(self.units[unit]);
                pool.link(4, Kind::Info, *target, Some(*unit));
            }
            pool.bytes.push(0);
        }
        let fields = [DW_IDX_compile_unit.0, DW_FORM_data4.0, DW_IDX_die_offset.0, DW_FORM_ref4.0, 0, 0].map(u64::from);
        let mut shapes = Vec::new();
        tags.into_iter()
            .flat_map(|tag| [tag, tag].into_iter().chain(fields))
            .chain([0])
            .for_each(|number| shapes.uleb(number));

        let mut out = Blob::default();
        let counts = [0, 5, self.units.len(), 0, 0, buckets.len(), names.len(), shapes.len(), 0];
        counts.into_iter().for_each(|field| out.bytes.u32(field as u32));
        self.units.keys().for_each(|&unit| out.link(4, Kind::Info, Target::Old(unit), None));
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
