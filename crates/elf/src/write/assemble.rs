//! Joins the old bytes and the new into one file.

use super::output::{Output, copy, loaded_end};
use super::{Additions, Extension, Trailer, dynamic_symbols, sections};
use crate::headers::FILE_HEADER_SIZE;
use crate::{Error, Image};

/// Offsets of fields in the ELF header.
pub(super) mod field {
    pub const ENTRY: usize = 24;
    pub const SEGMENT_TABLE: usize = 32;
    pub const SECTION_TABLE: usize = 40;
    pub const SEGMENT_COUNT: usize = 56;
    pub const SECTION_COUNT: usize = 60;
    pub const SECTION_NAMES: usize = 62;
}

pub fn write<'a>(image: &Image<'a>, extension: &Extension, mut additions: Additions<'a>) -> Result<Vec<u8>, Error> {
    let grown = match additions.code.is_empty() {
        true => Vec::new(),
        false => {
            dynamic_symbols::grown(image, &additions.exported, extension.code, sections::code_index(image, extension))?
        }
    };
    extension.close(image, &mut additions.read_only, grown);
    let additions = &additions;
    let mut output = Output::new(image, extension, additions);
    let mut bytes = std::mem::take(&mut output.bytes);
    let shifted = &mut bytes[extension.headroom.file_shift() as usize..];
    let (entries, ()) = rayon::join(
        || sections::entries(&output),
        || {
            extension
                .holes
                .kept_bytes(loaded_end(image))
                .for_each(|(old, new)| copy(&image.bytes[old], &mut shifted[new..]))
        },
    );
    output.bytes = bytes;
    output.put_changes()?;
    output.write_dynamic()?;
    output.write_build_id()?;
    let table = sections::append(entries, &Trailer::of(image), &mut output.bytes)?;

    let segments = output.segments();
    let mut headers = image.bytes[..FILE_HEADER_SIZE as usize].to_vec();
    let mut set = |offset: usize, bytes: &[u8]| headers[offset..][..bytes.len()].copy_from_slice(bytes);
    set(field::ENTRY, &additions.entry.unwrap_or(image.entry).0.to_le_bytes());
    set(field::SEGMENT_TABLE, &FILE_HEADER_SIZE.to_le_bytes());
    set(field::SECTION_TABLE, &table.offset.to_le_bytes());
    set(field::SEGMENT_COUNT, &(segments.len() as u16).to_le_bytes());
    set(field::SECTION_COUNT, &table.count.to_le_bytes());
    set(field::SECTION_NAMES, &table.names_index.to_le_bytes());
    segments.iter().for_each(|segment| segment.write(&mut headers));
    output.bytes[..headers.len()].copy_from_slice(&headers);
    lead_old_header_to_new_table(&mut output.bytes, extension.headroom.file_shift(), segments.len() as u16);
    Ok(output.bytes)
}

/// If the first segment starts lower by `shift`, `__ehdr_start` still names the old ELF header. A static program with
/// glibc 2.36 finds its program headers from there, and its unwinder the copies from those.
fn lead_old_header_to_new_table(file: &mut [u8], shift: u64, segment_count: u16) {
    if shift > 0 {
        let old = &mut file[shift as usize..];
        old[field::SEGMENT_TABLE..][..8].copy_from_slice(&FILE_HEADER_SIZE.wrapping_sub(shift).to_le_bytes());
        old[field::SEGMENT_COUNT..][..2].copy_from_slice(&segment_count.to_le_bytes());
    }
}
