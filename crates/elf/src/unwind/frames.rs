//! The entries of `.eh_frame`.

use hotfold_base::{Addr, Machine, Malformed, Reader, Span, id};

use super::pointer::{Encoding, Pointer};
use crate::{Image, abi};

id!(pub CieId indexes Cie<'a>);

/// What a group of frame descriptions have in common.
#[derive(Clone, Debug)]
pub struct Cie<'a> {
    /// Whether the frame belongs to a signal trampoline.
    pub is_signal: bool,
    /// The letters that say which optional fields are present, and which key signs return addresses.
    pub augmentation: &'a [u8],
    pub return_register: u16,
    pub(super) addr: Addr,
    pub(super) bytes: &'a [u8],
    pub(super) code_scale: u64,
    pub(super) data_scale: i64,
    pub(super) address_encoding: Encoding,
    pub(super) lsda_encoding: Option<Encoding>,
    pub(super) personality: Option<Pointer>,
    pub(super) instructions: &'a [u8],
}

/// The description of the frames of one range of code.
#[derive(Clone, Debug)]
pub struct Fde<'a> {
    pub span: Span,
    pub cie: CieId,
    /// Where the entry itself is loaded.
    pub addr: Addr,
    pub(super) bytes: &'a [u8],
    pub(super) lsda: Option<Pointer>,
    pub instructions: &'a [u8],
}

/// The unwind entries of an image.
#[derive(Clone, Debug)]
pub struct Frames<'a> {
    pub cies: Vec<Cie<'a>>,
    /// Sorted by address, without those that describe nothing.
    pub fdes: Vec<Fde<'a>>,
    pub(super) machine: Machine,
}

/// A CIE in which each machine's function has just been called, with 32-bit relative addresses.
fn standard_cie(machine: Machine) -> &'static [u8] {
    match machine {
        Machine::X86_64 => b"\x14\0\0\0\0\0\0\0\x01zR\0\x01\x78\x10\x01\x1b\x0c\x07\x08\x90\x01\0\0",
        Machine::Aarch64 => b"\x10\0\0\0\0\0\0\0\x01zR\0\x04\x78\x1e\x01\x1b\x0c\x1f\0",
    }
}

impl<'a> Frames<'a> {
    /// A CIE that is in no input, for code that hotfold generates.
    pub const STANDARD_CIE: CieId = CieId(0);

    pub fn parse(image: &Image<'a>) -> Result<Self, Malformed> {
        let mut frames = Self {
            cies: vec![Cie::parse(Addr(0), standard_cie(image.machine))?],
            fdes: vec![],
            machine: image.machine,
        };
        let Some((start, bytes)) = locate(image)? else { return Ok(frames) };
        let mut reader = Reader::new(bytes);
        while let (addr, rest, Ok(length)) = (start + reader.position() as u64, reader.rest(), reader.u32()) {
            // Unwinders that use the index find entries beyond a terminator; without a section, it marks the end.
            match length {
                0 if image.sections.is_empty() => break,
                0 => continue,
                _ => {}
            }
            let id = Reader::new(reader.take(length.into())?).u32()?;
            let entry = &rest[..4 + length as usize];
            if id == 0 {
                frames.cies.push(Cie::parse(addr, entry)?);
                continue;
            }
            let owner = (addr + 4).offset(-i64::from(id));
            let owner = frames.cies.binary_search_by_key(&owner, |cie| cie.addr);
            let owner = CieId::new(owner.map_err(|_| Malformed("an unwind entry has no CIE"))?);
            frames.fdes.push(Fde::parse(addr, entry, owner, &frames.cies[owner])?);
        }
        frames.fdes.retain(|fde| !fde.span.is_empty() && fde.span.start != Addr(0));
        frames.fdes.sort_by_key(|fde| fde.span.start);
        Ok(frames)
    }

    pub fn covering(&self, addr: Addr) -> Option<&Fde<'a>> {
        Span::find(&self.fdes, addr, |fde| fde.span).map(|index| &self.fdes[index])
    }

    /// Whether an entry holds an absolute address, which the loader of a position-independent file must relocate.
    pub fn has_absolute_pointers(&self) -> bool {
        self.cies.iter().any(|cie| {
            let encodings = [Some(cie.address_encoding), cie.lsda_encoding, cie.personality.map(|to| to.encoding)];
            encodings.into_iter().flatten().any(|encoding| !encoding.is_relative())
        })
    }
}

fn locate<'a>(image: &Image<'a>) -> Result<Option<(Addr, &'a [u8])>, Malformed> {
    if let Some(section) = image.section(".eh_frame") {
        return Ok(Some((section.addr, image.contents(section))));
    }
    let Some(index) = image.segment(abi::PT_GNU_EH_FRAME).filter(|index| index.file_size > 0) else { return Ok(None) };
    let mut reader = Reader::new(image.bytes_from(index.addr));
    let [_version, encoding, _, _] = reader.array()?;
    let start = Encoding(encoding).pointer(&mut reader, index.addr)?.target;
    Ok(Some((start, image.bytes_from(start))))
}

/// The length and the id that open every entry.
pub(super) const ENTRY_HEADER_SIZE: u64 = 8;

impl<'a> Cie<'a> {
    fn parse(addr: Addr, bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes);
        reader.take(ENTRY_HEADER_SIZE)?;
        let (version, augmentation) = (reader.u8()?, reader.c_string()?);
        let mut cie = Self {
            is_signal: augmentation.contains(&b'S'),
            augmentation,
            addr,
            bytes,
            code_scale: reader.uleb()?,
            data_scale: reader.sleb()?,
            return_register: if version == 1 { reader.u8()?.into() } else { reader.uleb()? as u16 },
            address_encoding: Encoding::ABSOLUTE,
            lsda_encoding: None,
            personality: None,
            instructions: reader.rest(),
        };
        if !matches!(version, 1 | 3) || cie.code_scale == 0 || cie.data_scale == 0 {
            return Err(Malformed("an unwind entry has an unknown version or no scale"));
        }
        for letter in augmentation {
            match letter {
                b'z' => {
                    let size = reader.count()?;
                    cie.instructions = &reader.rest()[size..];
                }
                b'R' => cie.address_encoding = Encoding(reader.u8()?),
                b'L' => cie.lsda_encoding = Some(Encoding(reader.u8()?)).filter(|&to| to != Encoding::OMITTED),
                b'P' => cie.personality = Some(Encoding(reader.u8()?).pointer(&mut reader, addr)?),
                b'S' | b'B' | b'G' => {}
                _ => return Err(Malformed("an unwind entry has an unknown augmentation")),
            }
        }
        Ok(cie)
    }

    /// The personality routine, or the slot that holds it.
    pub fn personality(&self) -> Option<Addr> {
        self.personality.map(|pointer| pointer.target)
    }

    /// Whether an FDE means the same under this CIE as under `other`.
    pub fn means_the_same_as(&self, other: &Cie) -> bool {
        let numbers = |cie: &Cie| {
            let personality = cie.personality.map(|pointer| (pointer.target, pointer.encoding));
            (cie.return_register, cie.code_scale, cie.data_scale, cie.lsda_encoding, personality)
        };
        (self.augmentation, self.instructions, numbers(self))
            == (other.augmentation, other.instructions, numbers(other))
    }

    pub(super) fn has_augmentation_data(&self) -> bool {
        self.augmentation.starts_with(b"z")
    }
}

impl<'a> Fde<'a> {
    fn parse(addr: Addr, bytes: &'a [u8], id: CieId, cie: &Cie) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes);
        reader.take(ENTRY_HEADER_SIZE)?;
        let start = cie.address_encoding.pointer(&mut reader, addr)?.target;
        let span = Span::sized(start, cie.address_encoding.number(&mut reader)?);
        let data_size = if cie.has_augmentation_data() { reader.count()? } else { 0 };
        let instructions = &reader.rest()[data_size..];
        let lsda = cie.lsda_encoding.filter(|_| data_size > 0).map(|to| to.pointer(&mut reader, addr)).transpose()?;
        Ok(Self { span, cie: id, addr, bytes, lsda: lsda.filter(|lsda| lsda.target != Addr(0)), instructions })
    }

    /// Where its exception table is.
    pub fn lsda(&self) -> Option<Addr> {
        self.lsda.map(|pointer| pointer.target)
    }
}
