//! The DWARF sections of a file, by kind and uncompressed.

use std::borrow::Cow;
use std::io::Read;
use std::ops::{Index, IndexMut};

use hotfold_base::{Malformed, Reader, Writer};
use hotfold_elf::write::Unloaded;
use hotfold_elf::{Section, abi};
use rayon::prelude::*;

use crate::dwarf::{Bytes, Dwarf};
use crate::error::{Error, Result};

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        /// The order of the variants is part of the format of the undo record.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) enum Kind {
            $($kind,)*
        }

        impl Kind {
            pub const ALL: [Self; [$($name,)*].len()] = [$(Self::$kind,)*];

            pub fn name(self) -> &'static str {
                [$($name,)*][self as usize]
            }
        }
    };
}

kinds! {
    Abbrev ".debug_abbrev",
    Addr ".debug_addr",
    Aranges ".debug_aranges",
    Frame ".debug_frame",
    GdbIndex ".gdb_index",
    GnuPubNames ".debug_gnu_pubnames",
    GnuPubTypes ".debug_gnu_pubtypes",
    Info ".debug_info",
    Line ".debug_line",
    LineStr ".debug_line_str",
    Loc ".debug_loc",
    LocLists ".debug_loclists",
    Macro ".debug_macro",
    Names ".debug_names",
    PubNames ".debug_pubnames",
    PubTypes ".debug_pubtypes",
    Ranges ".debug_ranges",
    RngLists ".debug_rnglists",
    Str ".debug_str",
    StrOffsets ".debug_str_offsets",
    Types ".debug_types",
}

/// The prefix of the sections that old linkers compress.
const OLD_COMPRESSED: &[u8] = b".zdebug_";

impl Kind {
    pub fn of(name: &[u8]) -> Option<Self> {
        let name = name.strip_suffix(b".dwo").unwrap_or(name);
        let name = name.get(if name.starts_with(OLD_COMPRESSED) { 2 } else { 1 }..)?;
        Self::ALL.into_iter().find(|kind| &kind.name().as_bytes()[1..] == name)
    }
}

/// A value for each kind of section.
#[derive(Clone, Default)]
pub(crate) struct PerSection<T>(pub [T; Kind::ALL.len()]);

impl<T> Index<Kind> for PerSection<T> {
    type Output = T;
    fn index(&self, kind: Kind) -> &T {
        &self.0[kind as usize]
    }
}

impl<T> IndexMut<Kind> for PerSection<T> {
    fn index_mut(&mut self, kind: Kind) -> &mut T {
        &mut self.0[kind as usize]
    }
}

pub(crate) type Sections<'a> = PerSection<Cow<'a, [u8]>>;
/// New contents for the sections that have changed.
pub(crate) type Changed = PerSection<Option<Vec<u8>>>;

impl<'a> Sections<'a> {
    pub fn load(stored: &'a [Unloaded]) -> Result<Self> {
        let known = stored.par_iter().filter_map(|section| Some((Kind::of(section.header.name)?, section)));
        let contents: Vec<_> = known.map(|(kind, section)| Ok((kind, contents(section)?))).collect::<Result<_>>()?;
        let mut sections = Self::default();
        for (kind, bytes) in contents {
            if !std::mem::replace(&mut sections[kind], bytes).is_empty() {
                return Err(Error::Unsupported("two sections of one name"));
            }
        }
        Ok(sections)
    }

    pub fn dwarf(&self) -> Dwarf<'_> {
        let bytes = |id: gimli::SectionId| Kind::of(id.name().as_bytes()).map_or(&[][..], |kind| &self[kind]);
        let Ok(dwarf) = Dwarf::load(|id| Ok::<_, std::convert::Infallible>(Bytes::new(bytes(id), gimli::LittleEndian)));
        dwarf
    }

    /// A reader of the section from `offset` on, whose positions count from the section's start.
    pub fn reader(&self, kind: Kind, offset: usize) -> Result<Reader<'_>> {
        let mut reader = Reader::new(&self[kind]);
        reader.take(offset as u64)?;
        Ok(reader)
    }
}

/// Puts `changed` in the place of what is `stored`, compressed if that was. A section that is now empty goes.
pub(crate) fn store<'a>(mut stored: Vec<Unloaded<'a>>, mut changed: Changed) -> Vec<Unloaded<'a>> {
    let present: Vec<_> = stored.iter().filter_map(|section| Kind::of(section.header.name)).collect();
    let missing = Kind::ALL.into_iter().filter(|kind| changed[*kind].is_some() && !present.contains(kind));
    stored.extend(missing.map(|kind| Unloaded::new(kind.name(), Vec::new())));
    let contents: Vec<_> = stored.iter().map(|section| changed[Kind::of(section.header.name)?].take()).collect();
    let updated = stored.into_par_iter().zip(contents).filter_map(|(section, bytes)| match bytes {
        None => Some(section),
        Some(bytes) if bytes.is_empty() => None,
        Some(bytes) => Some(Unloaded { bytes: compress_like(&section.header, bytes).into(), ..section }),
    });
    updated.collect()
}

pub(crate) fn contents<'a>(section: &'a Unloaded) -> Result<Cow<'a, [u8]>> {
    let mut reader = Reader::new(&section.bytes);
    let (method, size) = if section.header.has(abi::SHF_COMPRESSED) {
        let (method, _, size, _) = (reader.u32()?, reader.u32()?, reader.u64()?, reader.u64()?);
        (method, size)
    } else if section.header.name.starts_with(OLD_COMPRESSED) && reader.take(4) == Ok(b"ZLIB") {
        (ZLIB, u64::from_be_bytes(reader.array()?))
    } else {
        return Ok(Cow::Borrowed(&section.bytes));
    };
    // The size comes from the file, so it is trusted only as far as real sections shrink.
    let mut bytes = Vec::with_capacity(size.min(section.bytes.len() as u64 * 32) as usize);
    let read = match method {
        ZLIB => flate2::bufread::ZlibDecoder::new(reader.rest()).take(size).read_to_end(&mut bytes).is_ok(),
        ZSTD => read_zstd_frames(reader.rest(), size, &mut bytes).is_some(),
        _ => return Err(Error::Unsupported("an unknown kind of compression")),
    };
    if read && bytes.len() as u64 == size {
        Ok(bytes.into())
    } else {
        Err(Malformed("a section does not unpack").into())
    }
}

const ZLIB: u32 = 1;
const ZSTD: u32 = 2;

fn read_zstd_frames(mut frames: &[u8], size: u64, bytes: &mut Vec<u8>) -> Option<()> {
    while !frames.is_empty() && (bytes.len() as u64) < size {
        let frame = ruzstd::decoding::StreamingDecoder::new(&mut frames).ok()?;
        frame.take(size - bytes.len() as u64).read_to_end(bytes).ok()?;
    }
    Some(())
}

/// Always with zlib, which every reader of zstd reads too.
fn compress_like(header: &Section, bytes: Vec<u8>) -> Vec<u8> {
    let mut out = Vec::new();
    if header.has(abi::SHF_COMPRESSED) {
        [ZLIB.into(), bytes.len() as u64, 1].into_iter().for_each(|field| out.u64(field));
    } else if header.name.starts_with(OLD_COMPRESSED) {
        out.extend(b"ZLIB".iter().chain(&(bytes.len() as u64).to_be_bytes()));
    } else {
        return bytes;
    }
    let mut encoder = flate2::bufread::ZlibEncoder::new(&bytes[..], flate2::Compression::new(2));
    encoder.read_to_end(&mut out).expect("reading from memory cannot fail");
    out
}
