//! The two headers of a boot image: that of Linux's boot protocol, and the PE header by which UEFI loads the same bytes.
//!
//! Every position here is an offset in the file. In a boot image that is also its address relative to the PE image.

use std::ops::Range;

use hotfold_base::Reader;

use crate::error::Error;

/// Where the fields of the boot protocol are.
mod setup {
    pub const SECTORS: usize = 0x1f1;
    /// Of the protected-mode code, in paragraphs.
    pub const CODE_SIZE: usize = 0x1f4;
    pub const MAGIC: usize = 0x202;
    pub const PROTOCOL: usize = 0x206;
    pub const VERSION_TEXT: usize = 0x20e;
    pub const LOAD_FLAGS: usize = 0x236;
    pub const PAYLOAD_OFFSET: usize = 0x248;
    pub const PAYLOAD_LENGTH: usize = 0x24c;
    pub const INIT_SIZE: usize = 0x260;
    pub const HANDOVER_OFFSET: usize = 0x264;
    pub const KERNEL_INFO_OFFSET: usize = 0x268;
    pub const END: usize = 0x26c;
}

/// Where the fields of a PE32+ header are, from its signature on, and those of a section's header.
mod pe {
    pub const POINTER: usize = 0x3c;
    pub const SECTION_COUNT: usize = 6;
    pub const OPTIONAL_HEADER_SIZE: usize = 20;
    pub const OPTIONAL_HEADER: usize = 24;
    pub const CODE_SIZE: usize = 28;
    pub const ENTRY: usize = 40;
    pub const IMAGE_SIZE: usize = 80;
    pub const CHECKSUM: usize = 88;
    pub const CERTIFICATES: usize = 168;

    pub const SECTION_HEADER_SIZE: usize = 40;
    pub const SECTION_SIZES: [usize; 2] = [8, 16];
    pub const SECTION_PLACES: [usize; 2] = [12, 20];
}

const SECTOR_SIZE: usize = 512;
const PARAGRAPH_SIZE: usize = 16;
/// Since Linux 5.5. A later one may have more offsets.
const KNOWN_PROTOCOL: u16 = 0x20f;
const IS_64_BIT: u16 = 1;
const HAS_32_BIT_HANDOVER: u16 = 4;
/// How `kernel_info` starts as long as it holds no offsets: its mark, its size, and its size with what follows.
const PLAIN_KERNEL_INFO: &[u8] = b"LToP\x10\0\0\0\x10\0\0\0";

pub(crate) struct Headers {
    /// Where the protected-mode code starts, with its 32-bit entry.
    pub code_start: usize,
    pub payload: Range<usize>,
    /// A signature may follow.
    pub image_end: usize,
    /// The entries for 32-bit UEFI.
    pub efi_32_entries: Vec<usize>,
    /// The fields that grow with the payload.
    pub forward_offsets: Vec<usize>,
    pe_start: Option<usize>,
    /// Until Linux 6.14, the image ends with a checksum.
    has_crc: bool,
}

impl Headers {
    pub fn read(file: &[u8]) -> Result<Self, Error> {
        let is_boot_image = file.len() >= setup::END && file[setup::MAGIC..].starts_with(b"HdrS");
        if !is_boot_image || half(file, setup::LOAD_FLAGS)? & IS_64_BIT == 0 {
            return Err(Error::NotBootImage);
        }
        if half(file, setup::PROTOCOL)? != KNOWN_PROTOCOL {
            return Err(Error::UnknownLayout("setup header"));
        }
        let code_start = (usize::from(file[setup::SECTORS]) + 1) * SECTOR_SIZE;
        let in_code = |field| Ok::<_, Error>(code_start + word(file, field)?);
        let payload_start = in_code(setup::PAYLOAD_OFFSET)?;
        let payload = payload_start..payload_start + word(file, setup::PAYLOAD_LENGTH)?;
        let image_end = code_start + word(file, setup::CODE_SIZE)? * PARAGRAPH_SIZE;
        let image = file.get(..image_end).filter(|_| payload.end + 4 <= image_end).ok_or(Error::Truncated)?;
        let info = image.get(in_code(setup::KERNEL_INFO_OFFSET)?..);
        if code_start < setup::END || !info.is_some_and(|info| info.starts_with(PLAIN_KERNEL_INFO)) {
            return Err(Error::UnknownLayout("setup header"));
        }

        let mut headers = Self {
            code_start,
            payload,
            image_end,
            efi_32_entries: Vec::new(),
            forward_offsets: Vec::new(),
            pe_start: image.starts_with(b"MZ").then(|| word(image, pe::POINTER)).transpose()?,
            has_crc: word(image, image_end - 4)? != 0,
        };
        for field in [setup::HANDOVER_OFFSET, setup::KERNEL_INFO_OFFSET] {
            headers.note(field, in_code(field)?);
        }
        if half(file, setup::LOAD_FLAGS)? & HAS_32_BIT_HANDOVER != 0 {
            headers.efi_32_entries.push(in_code(setup::HANDOVER_OFFSET)?);
        }
        if let Some(start) = headers.pe_start {
            headers.read_pe(&image[..code_start], start).map_err(|_| Error::UnknownLayout("PE header"))?;
        }
        Ok(headers)
    }

    /// `field` holds the place of `target`.
    fn note(&mut self, field: usize, target: usize) {
        self.forward_offsets.extend((target >= self.payload.end).then_some(field));
    }

    /// Knows the layout of Linux 6.7, which 6.1 and 6.6 gained in updates. Before it, the EFI stub had offsets of its own.
    fn read_pe(&mut self, setup: &[u8], start: usize) -> Result<(), Error> {
        const COMPAT_ENTRY: usize = 4;
        let table = start + pe::OPTIONAL_HEADER + usize::from(half(setup, start + pe::OPTIONAL_HEADER_SIZE)?);
        if !setup[start..].starts_with(b"PE\0\0") || !(start + pe::CERTIFICATES + 8..=setup.len()).contains(&table) {
            return Err(Error::NotBootImage);
        }
        self.forward_offsets.extend([start + pe::CODE_SIZE, start + pe::IMAGE_SIZE]);
        self.note(start + pe::ENTRY, word(setup, start + pe::ENTRY)?);
        for index in 0..usize::from(half(setup, start + pe::SECTION_COUNT)?) {
            let header = table + index * pe::SECTION_HEADER_SIZE;
            let [addr, offset] = pe::SECTION_PLACES.map(|field| word(setup, header + field));
            let (addr, offset) = (addr?, offset?);
            match &setup[header..][..8] {
                _ if addr != offset => return Err(Error::NotBootImage),
                b".setup\0\0" => {}
                b".compat\0" => {
                    let entry = word(setup, offset + COMPAT_ENTRY)?;
                    self.note(offset + COMPAT_ENTRY, entry);
                    self.efi_32_entries.push(entry);
                }
                b".text\0\0\0" if offset == self.code_start => {
                    self.forward_offsets.extend(pe::SECTION_SIZES.map(|field| header + field));
                }
                _ if offset >= self.payload.end => {
                    self.forward_offsets.extend(pe::SECTION_PLACES.map(|field| header + field));
                }
                _ => return Err(Error::NotBootImage),
            }
        }
        Ok(())
    }

    /// Completes `image`, whose payload now has this `length`.
    ///
    /// The kernel is unpacked over its own payload, which the entry code first moves to the end of a buffer. So the buffer
    /// grows by the `padding` that now follows the payload.
    pub fn finish(&self, image: &mut [u8], length: u32, growth: u32, padding: u32) {
        put(image, setup::PAYLOAD_LENGTH, length);
        add(image, setup::CODE_SIZE, growth / PARAGRAPH_SIZE as u32);
        add(image, setup::INIT_SIZE, padding);
        self.clear_signature(image);
        if let Some((covered, crc)) = image.split_last_chunk_mut().filter(|_| self.has_crc) {
            *crc = (!crc32fast::hash(covered)).to_le_bytes();
        }
    }

    /// Zeroes what [`finish`](Self::finish) writes.
    pub fn clear_lengths_and_checksums(&self, image: &mut [u8]) {
        let fields = [setup::PAYLOAD_LENGTH, setup::CODE_SIZE, setup::INIT_SIZE, image.len() - 4];
        fields.into_iter().for_each(|field| put(image, field, 0));
        self.clear_signature(image);
    }

    fn clear_signature(&self, image: &mut [u8]) {
        let fields = [pe::CHECKSUM, pe::CERTIFICATES, pe::CERTIFICATES + 4];
        self.pe_start.into_iter().flat_map(|start| fields.map(|field| start + field)).for_each(|at| put(image, at, 0));
    }
}

pub(crate) fn release(image: &[u8]) -> String {
    let start = half(image, setup::VERSION_TEXT).map(|offset| usize::from(offset) + SECTOR_SIZE);
    let text = start.ok().and_then(|start| image.get(start..)).unwrap_or_default();
    text.iter().take_while(|byte| byte.is_ascii_graphic()).map(|&byte| char::from(byte)).collect()
}

fn half(bytes: &[u8], at: usize) -> Result<u16, Error> {
    Reader::new(bytes.get(at..).unwrap_or_default()).u16().map_err(|_| Error::Truncated)
}

pub(crate) fn word(bytes: &[u8], at: usize) -> Result<usize, Error> {
    Reader::new(bytes.get(at..).unwrap_or_default()).u32().map(|word| word as usize).map_err(|_| Error::Truncated)
}

/// The field at `at` must have been read before.
pub(crate) fn put(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..][..4].copy_from_slice(&value.to_le_bytes());
}

pub(crate) fn add(bytes: &mut [u8], at: usize, amount: u32) {
    put(bytes, at, (word(bytes, at).unwrap_or_default() as u32).wrapping_add(amount));
}
