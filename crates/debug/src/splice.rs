//! Changes to sections, as replaced and inserted bytes.
//!
//! Debug sections are full of offsets into one another. A change is stated in the offsets of the input alone; [`apply`]
//! makes all changes at once, and corrects every offset in the bytes that stay. That can be undone by the same means:
//! the inverse of a list of splices is a list of splices.
//!
//! ```text
//! old   | unit A | entry x | entry y -> x |          insert `new` before x
//! new   | unit A | new | entry x | entry y -> x |    A's length and y's offset of x are corrected
//! ```
//!
//! Invariant: the splices of a section do not overlap. Cost: one pass over every offset in the debug information, with a
//! binary search among the splices for each.

use std::collections::BTreeMap;
use std::ops::Range;

use hotfold_base::Malformed;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::dwarf::{Dwarf, Field, Holder, Label, Link, Target};
use crate::error::{Error, Result};
use crate::sections::{Changed, Kind, PerSection, Sections};

/// New bytes, with the offsets that they will hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct Blob {
    pub bytes: Vec<u8>,
    pub links: Vec<Link>,
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, links: Vec::new() }
    }
}

impl Blob {
    /// Appends room for the offset of `target`.
    pub fn link(&mut self, size: u8, section: Kind, target: Target, origin: Option<usize>) {
        self.links.push(Link { field: Field::fixed(self.bytes.len(), size), section, target, origin });
        self.bytes.resize(self.bytes.len() + usize::from(size), 0);
    }

    pub fn truncate(&mut self, size: usize) {
        self.bytes.truncate(size);
        while self.links.pop_if(|link| link.field.at >= size).is_some() {}
    }

    pub fn append(&mut self, other: &Self) {
        let start = self.bytes.len();
        self.links.extend(other.links.iter().map(|link| link.placed(start + link.field.at)));
        self.bytes.extend_from_slice(&other.bytes);
    }
}

#[derive(Debug)]
pub(crate) struct Splice {
    /// The bytes that are replaced. An offset of their start will point at the new bytes; after a pure insertion, it still
    /// points at the old byte.
    pub old: Range<usize>,
    pub new: Blob,
    pub label: Option<Label>,
    /// The length field of the unit or table that grows by this.
    pub length: Option<Field>,
}

impl Splice {
    pub fn replace(old: Range<usize>, new: impl Into<Blob>) -> Self {
        Self { old, new: new.into(), label: None, length: None }
    }

    pub fn insert(at: usize, new: impl Into<Blob>) -> Self {
        Self::replace(at..at, new)
    }

    pub fn labelled(self, label: Label) -> Self {
        Self { label: Some(label), ..self }
    }

    pub fn within(self, length: Field) -> Self {
        Self { length: Some(length), ..self }
    }
}

/// Insertions at one offset keep their order.
pub(crate) type Splices = PerSection<Vec<Splice>>;

impl Splices {
    pub fn extend(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(all, more)| all.extend(more));
    }
}

/// Where the bytes of one section go.
#[derive(Default)]
struct Shifts {
    /// The old and the new range of each splice, ascending.
    ranges: Vec<(Range<usize>, Range<usize>)>,
    labels: FxHashMap<Label, usize>,
}

impl Shifts {
    fn new(splices: &[Splice], size: usize) -> Result<Self> {
        let (mut shifts, mut old_end, mut new_end) = (Self::default(), 0, 0);
        for Splice { old, new, label, .. } in splices {
            if old.start < old_end || old.end < old.start || old.end > size {
                return Err(Error::Unsupported("a table that several units share"));
            }
            let start = new_end + (old.start - old_end);
            (old_end, new_end) = (old.end, start + new.bytes.len());
            shifts.ranges.push((old.clone(), start..new_end));
            shifts.labels.extend(label.map(|label| (label, start)));
        }
        Ok(shifts)
    }

    /// The new offset of a byte; for one that is replaced, `Err` with the start of what replaces it.
    fn follow(&self, offset: usize) -> std::result::Result<usize, usize> {
        match self.ranges[..self.ranges.partition_point(|(old, _)| old.start <= offset)].last() {
            None => Ok(offset),
            Some((old, new)) if offset < old.end => Err(new.start),
            Some((old, new)) => Ok(new.end.wrapping_add(offset - old.end)),
        }
    }
}

/// Where everything is once the splices are made.
pub(crate) struct SplicedOffsets(PerSection<Shifts>);

impl SplicedOffsets {
    /// Sorts `splices`, and adds those of the length fields.
    pub fn new(sections: &Sections, splices: &mut Splices) -> Result<Self> {
        let mut layout = PerSection::default();
        for kind in Kind::ALL {
            let mut growth = BTreeMap::<Field, u64>::new();
            for (splice, field) in splices[kind].iter().filter_map(|splice| Some((splice, splice.length?))) {
                let sum = growth.entry(field).or_default();
                *sum = sum.wrapping_add(splice.new.bytes.len().wrapping_sub(splice.old.len()) as u64);
            }
            for (field, growth) in growth {
                let mut bytes = vec![0; field.size.into()];
                field.write(field.read(&sections[kind])?.wrapping_add(growth), &mut bytes)?;
                splices[kind].push(Splice::replace(field.range(), bytes));
            }
            splices[kind].sort_by_key(|splice| (splice.old.start, splice.old.end));
            layout[kind] = Shifts::new(&splices[kind], sections[kind].len())?;
        }
        Ok(Self(layout))
    }

    pub fn offset(&self, section: Kind, target: Target) -> Result<usize> {
        match target {
            Target::Old(offset) => Ok(self.0[section].follow(offset).unwrap_or_else(|start| start)),
            Target::New(label, within) => {
                Ok(self.0[section].labels.get(&label).ok_or(Malformed("an entry refers to nothing"))? + within)
            }
        }
    }

    fn value(&self, link: &Link) -> Result<u64> {
        let origin = link.origin.map_or(Ok(0), |origin| self.offset(link.section, Target::Old(origin)))?;
        Ok(self.offset(link.section, link.target)?.wrapping_sub(origin) as u64)
    }

    /// The splices that lead back to `sections`.
    pub fn inverse<'a>(&self, kind: Kind, sections: &'a Sections) -> Vec<(Range<usize>, &'a [u8])> {
        self.0[kind].ranges.iter().map(|(old, new)| (new.clone(), &sections[kind][old.clone()])).collect()
    }

    /// Where `link`, which is in the section `holder`, will be and its value there; nothing if that has not changed.
    fn correction(&self, holder: Kind, link: &Link) -> Result<Option<(Field, u64)>> {
        let Target::Old(old) = link.target else { return Ok(None) };
        let value = self.value(link)?;
        if value == old.wrapping_sub(link.origin.unwrap_or(0)) as u64 {
            return Ok(None);
        }
        Ok(self.0[holder].follow(link.field.at).ok().map(|at| (Field { at, ..link.field }, value)))
    }

    fn spliced(&self, old: &[u8], splices: Vec<Splice>) -> Result<Vec<u8>> {
        let added: usize = splices.iter().map(|splice| splice.new.bytes.len()).sum();
        let (mut bytes, mut copied) = (Vec::with_capacity(old.len() + added), 0);
        for splice in splices {
            bytes.extend_from_slice(&old[std::mem::replace(&mut copied, splice.old.end)..splice.old.start]);
            let start = bytes.len();
            bytes.extend_from_slice(&splice.new.bytes);
            for link in &splice.new.links {
                link.field.write(self.value(link)?, &mut bytes[start + link.field.at..])?;
            }
        }
        bytes.extend_from_slice(&old[copied..]);
        Ok(bytes)
    }
}

/// How many units are searched for offsets at a time, which bounds the memory that their corrections take.
const BATCH: usize = 64;

/// `layout` must come from these `splices`.
pub(crate) fn apply<'a>(
    sections: &'a Sections,
    dwarf: &Dwarf<'a>,
    splices: Splices,
    layout: &SplicedOffsets,
) -> Result<Changed> {
    let spliced = Vec::from(splices.0)
        .into_par_iter()
        .zip(Kind::ALL)
        .map(|(splices, kind)| (!splices.is_empty()).then(|| layout.spliced(&sections[kind], splices)).transpose());
    let mut changed = Changed::default();
    changed.0.iter_mut().zip(spliced.collect::<Result<Vec<_>>>()?).for_each(|(slot, bytes)| *slot = bytes);

    let mut faults = Vec::new();
    for batch in Holder::all(dwarf)?.chunks(BATCH) {
        let corrections = batch.par_iter().map(|holder| {
            let mut corrections = Vec::new();
            holder.links(sections, dwarf, &mut |kind, link| {
                corrections.extend(layout.correction(kind, &link)?.map(|correction| (kind, correction)));
                Ok(())
            })?;
            Ok(corrections)
        });
        for (corrections, holder) in corrections.collect::<Vec<Result<_>>>().into_iter().zip(batch) {
            let write = |(kind, (field, value)): (Kind, (Field, u64))| {
                let bytes = changed[kind].get_or_insert_with(|| sections[kind].to_vec());
                field.write(value, bytes.get_mut(field.at..).unwrap_or_default())
            };
            match (corrections.and_then(|all| all.into_iter().try_for_each(write)), holder.unit()) {
                (Err(error), Some(unit)) => faults.push((unit, error)),
                (result, _) => result?,
            }
        }
    }
    if faults.is_empty() { Ok(changed) } else { Err(Error::InUnits(faults)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_follow_their_bytes() {
        let splices = [Splice::insert(2, vec![0; 3]), Splice::replace(4..8, vec![0]).labelled(Label::Entry(4))];
        let shifts = Shifts::new(&splices, 10).unwrap();
        assert_eq!(
            [1, 2, 3, 4, 7, 8].map(|offset| shifts.follow(offset)),
            [Ok(1), Ok(5), Ok(6), Err(7), Err(7), Ok(8)]
        );
        assert_eq!(shifts.labels[&Label::Entry(4)], 7);
    }

    #[test]
    fn splices_may_neither_overlap_nor_leave_the_section() {
        let splices = |ranges: [Range<usize>; 2]| ranges.map(|old| Splice::replace(old, Vec::new()));
        assert!(Shifts::new(&splices([0..4, 4..10]), 10).is_ok());
        assert!(Shifts::new(&splices([0..4, 3..6]), 10).is_err());
        assert!(Shifts::new(&splices([0..4, 4..11]), 10).is_err());
    }

    #[test]
    fn links_move_and_vanish_with_their_bytes() {
        let (mut linked, mut all) = (Blob::from(vec![0]), Blob::from(vec![0; 2]));
        linked.link(4, Kind::Info, Target::Old(0), None);
        all.append(&linked);
        all.append(&linked);
        let places = |blob: &Blob| blob.links.iter().map(|link| link.field.at).collect::<Vec<_>>();
        assert_eq!(places(&all), [3, 8]);
        all.truncate(7);
        assert_eq!(places(&all), [3]);
    }
}
