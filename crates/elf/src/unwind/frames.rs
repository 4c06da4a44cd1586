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
    /// The table, up to the end of its last entry, and where it is loaded.
    pub(super) table: &'a [u8],
    pub(super) addr: Addr,
    /// The FDEs that describe nothing, which a linker leaves for discarded code.
    pub(super) dead: Vec<Fde<'a>>,
    /// The terminators that come before an entry.
    pub(super) terminators: Vec<Addr>,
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
        let (start, bytes) = locate(image)?.unwrap_or_default();
        // Unwinders that use the index find entries beyond a terminator; without a section, it marks the end.
        Self::read(image.machine, start, if image.sections.is_empty() { leading_entries(bytes) } else { bytes })
    }

    /// Reads a table that is loaded at `start`.
    pub(super) fn read(machine: Machine, start: Addr, bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (cies, (fdes, table, dead, terminators)) =
            (vec![Cie::parse(Addr(0), standard_cie(machine))?], Default::default());
        let mut frames = Self { cies, fdes, machine, table, addr: start, dead, terminators };
        let mut reader = Reader::new(bytes);
        while let (addr, rest, Ok(length)) = (start + reader.position() as u64, reader.rest(), reader.u32()) {
            if length == 0 {
                frames.terminators.push(addr);
                continue;
            }
            let id = Reader::new(reader.take(length.into())?).u32()?;
            let entry = &rest[..4 + length as usize];
            frames.table = &bytes[..reader.position()];
            if id == 0 {
                frames.cies.push(Cie::parse(addr, entry)?);
                continue;
            }
            let owner = (addr + 4).offset(-i64::from(id));
            let owner = frames.cies.binary_search_by_key(&owner, |cie| cie.addr);
            let owner = CieId::new(owner.map_err(|_| Malformed("an unwind entry has no CIE"))?);
            let fde = Fde::parse(addr, entry, owner, &frames.cies[owner])?;
            if fde.span.is_empty() || fde.span.start == Addr(0) { &mut frames.dead } else { &mut frames.fdes }
                .push(fde);
        }
        frames.terminators.retain(|&addr| addr - start < frames.table.len() as u64);
        frames.fdes.sort_by_key(|fde| fde.span.start);
        Ok(frames)
    }

    pub fn covering(&self, addr: Addr) -> Option<&Fde<'a>> {
        Span::find(&self.fdes, addr, |fde| fde.span).map(|index| &self.fdes[index])
    }

    /// Where each entry of the table starts, in no order.
    pub fn entries(&self) -> impl Iterator<Item = Addr> {
        let cies = self.cies[1..].iter().map(|cie| cie.addr);
        cies.chain(self.fdes.iter().chain(&self.dead).map(|fde| fde.addr))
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

/// The whole entries at the front of `bytes`, up to a terminator.
pub(super) fn leading_entries(bytes: &[u8]) -> &[u8] {
    let (mut reader, mut end) = (Reader::new(bytes), 0);
    while reader.u32().is_ok_and(|length| length > 0 && reader.take(length.into()).is_ok()) {
        end = reader.position();
    }
    &bytes[..end]
}

/// The length and the id that open every entry.
pub(super) const ENTRY_HEADER_SIZE: u64 = 8;

impl<'a> Cie<'a> {
    pub(super) fn parse(addr: Addr, bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes);
        reader.take(ENTRY_HEADER_SIZE)?;
        let (version, augmentation) = (reader.u8()?, reader.c_string()?);
        if version == 4 {
            let [_address_size, _segment_size] = reader.array()?;
        }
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
        if !matches!(version, 1 | 3 | 4) || cie.code_scale == 0 || cie.data_scale == 0 {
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
    /// An entry that is in no loaded table, and is good only for its rows.
    pub fn unplaced(span: Span, cie: CieId, instructions: &'a [u8]) -> Self {
        Self { span, cie, addr: Addr(0), lsda: None, instructions }
    }

    fn parse(addr: Addr, bytes: &'a [u8], id: CieId, cie: &Cie) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes);
        reader.take(ENTRY_HEADER_SIZE)?;
        let start = cie.address_encoding.pointer(&mut reader, addr)?.target;
        let span = Span::sized(start, cie.address_encoding.number(&mut reader)?);
        let data_size = if cie.has_augmentation_data() { reader.count()? } else { 0 };
        let instructions = &reader.rest()[data_size..];
        let lsda = cie.lsda_encoding.filter(|_| data_size > 0).map(|to| to.pointer(&mut reader, addr)).transpose()?;
        Ok(Self { span, cie: id, addr, lsda: lsda.filter(|lsda| lsda.target != Addr(0)), instructions })
    }

    /// Where its exception table is.
    pub fn lsda(&self) -> Option<Addr> {
        self.lsda.map(|pointer| pointer.target)
    }
}
