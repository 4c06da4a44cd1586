//! Numbers at known places, and the offsets among them.

use std::ops::Range;

use hotfold_base::{Malformed, Reader};

use crate::error::{Error, Result};
use crate::sections::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Field {
    pub at: usize,
    pub size: u8,
    /// A LEB128 number, which is padded to keep its size.
    pub is_leb: bool,
}

impl Field {
    pub fn fixed(at: usize, size: u8) -> Self {
        Self { at, size, is_leb: false }
    }

    /// Passes over a number of `size` bytes.
    pub fn take(reader: &mut Reader, size: u8) -> Result<(Self, usize)> {
        let field = Self::fixed(reader.position(), size);
        Ok((field, little_endian(reader.take(size.into())?) as usize))
    }

    pub fn take_leb(reader: &mut Reader) -> Result<(Self, usize)> {
        let (at, value) = (reader.position(), reader.uleb()?);
        Ok((Self { at, size: (reader.position() - at) as u8, is_leb: true }, value as usize))
    }

    pub fn range(self) -> Range<usize> {
        self.at..self.at + usize::from(self.size)
    }

    pub fn read(self, section: &[u8]) -> Result<u64> {
        let bytes = section.get(self.range()).ok_or(OUTSIDE)?;
        Ok(if self.is_leb { Reader::new(bytes).uleb()? } else { little_endian(bytes) })
    }

    /// Writes at the start of `bytes`.
    pub fn write(self, mut value: u64, bytes: &mut [u8]) -> Result<()> {
        let bytes = bytes.get_mut(..self.size.into()).ok_or(OUTSIDE)?;
        for (index, byte) in (1..).zip(bytes) {
            *byte = if self.is_leb { value as u8 & 0x7f | u8::from(index < self.size) << 7 } else { value as u8 };
            value >>= if self.is_leb { 7 } else { 8 };
        }
        if value == 0 { Ok(()) } else { Err(Error::Unsupported("an offset that outgrows its field")) }
    }
}

const OUTSIDE: Malformed = Malformed("a field lies outside its section");

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Names the new bytes of a splice, so that other new bytes can refer to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Label {
    /// What the unit at this offset adds to a section other than `.debug_info`.
    Unit(usize),
    /// What replaces the entry at this offset.
    Entry(usize),
    /// What follows the children of the entry at this offset.
    After(usize),
}

/// A field that holds an offset into `section`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub field: Field,
    pub section: Kind,
    pub target: Target,
    /// The old offset from which it counts, if not the section's start.
    pub origin: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Old(usize),
    /// This far into the labelled bytes.
    New(Label, usize),
}

impl Link {
    pub fn absolute((field, offset): (Field, usize), section: Kind) -> Self {
        Self { field, section, target: Target::Old(offset), origin: None }
    }

    pub fn relative((field, offset): (Field, usize), section: Kind, origin: usize) -> Self {
        Self { field, section, target: Target::Old(origin.wrapping_add(offset)), origin: Some(origin) }
    }

    pub fn placed(self, at: usize) -> Self {
        Self { field: Field { at, ..self.field }, ..self }
    }
}

/// A part of a section that starts with its own length.
#[derive(Clone)]
pub(crate) struct Contribution<'a> {
    pub length: Field,
    /// Stands after the length, and ends where the contribution does. Its positions are those of the section.
    pub reader: Reader<'a>,
    pub start: usize,
    pub end: usize,
}

impl<'a> Contribution<'a> {
    pub fn at(section: &'a [u8], start: usize) -> Result<Self> {
        let mut reader = Reader::new(section);
        reader.take(start as u64)?;
        let (length, size) = match Field::take(&mut reader, 4)? {
            (_, 0xffff_ffff) => Field::take(&mut reader, 8)?,
            short => short,
        };
        let (contents, end) = (reader.position(), reader.position() + reader.take(size as u64)?.len());
        let mut reader = Reader::new(&section[..end]);
        reader.take(contents as u64)?;
        Ok(Self { length, reader, start, end })
    }

    pub fn all(section: &'a [u8]) -> Result<Vec<Self>> {
        let (mut all, mut end) = (Vec::new(), 0);
        while end < section.len() {
            let next = Self::at(section, end)?;
            end = next.end;
            // Zeros between contributions are a linker's padding.
            all.extend((!next.reader.is_empty()).then_some(next));
        }
        Ok(all)
    }

    /// Passes over an offset, whose size is that of the length.
    pub fn offset(&mut self) -> Result<(Field, usize)> {
        Field::take(&mut self.reader, self.length.size)
    }
}
