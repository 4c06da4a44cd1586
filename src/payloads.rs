//! Whether a program will still find the data that its file carries outside its segments.
//!
//! An output is longer than its input, so such data has another offset there. What follows the ELF image still ends the
//! file and follows the section headers, and a section keeps its name. A second copy at the old offset would be no cure:
//! a program that reads from there to the end, or searches for a marker, would get the wrong bytes without a word.

use hotfold_elf::{Image, Section, abi};
use memchr::memmem;

/// How much of a payload's end is read as its footer.
const FOOTER: usize = 64;
/// How much of each end of a payload is searched for an index.
const INDEX: usize = 1 << 16;
const PYINSTALLER_COOKIE: &[u8] = b"MEI\x0c\x0b\x0a\x0b\x0e";
const BUN_FOOTER: &[u8] = b"\n---- Bun! ----\n";
const SIGNATURE_FOOTER: &[u8] = b"~Module signature appended~\n";
/// Formats that say where they end and know nothing of what precedes them: gzip, xz, zstd, bzip2, 7z and squashfs.
const ARCHIVES: [&[u8]; 6] = [b"\x1f\x8b\x08", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"BZh", b"7z\xbc\xaf", b"hsqs"];
/// The sections of compilers and linkers, which no program reads from its file.
const TOOLS_SECTIONS: [&str; 10] =
    [".ARM", ".BTF", ".GCC", ".bolt", ".comment", ".ctf", ".gnu", ".llvm", ".note", ".rustc"];

/// Why the output of `image` may not find its payload.
pub(crate) fn obstacle(image: &Image) -> Option<String> {
    let size = image.trailer().len();
    let trailer = trailer_obstacle(image).map(|cause| format!("the {size} bytes after its ELF image {cause}"));
    trailer.or_else(|| {
        let name = image.sections.iter().find(|section| is_found_by_offset(image, section))?.name.escape_ascii();
        Some(format!("it holds the file offset of its section {name}, which will change"))
    })
}

/// A payload is taken only if its form shows that its offset does not matter.
fn trailer_obstacle(image: &Image) -> Option<&'static str> {
    const BY_OFFSET: &str = "are found by an offset from the file's start, which will change";
    let trailer = image.trailer();
    let payload = &trailer[trailer.iter().position(|&byte| byte != 0)?..];
    if trailer.ends_with(SIGNATURE_FOOTER) {
        return Some("are a signature, which will no longer fit");
    }
    if is_known_bundle(image, payload) {
        return None;
    }
    let (end, footer) = (image.bytes.len(), tail(trailer, FOOTER));
    let starts = [end - trailer.len(), end - payload.len()];
    let holders = || ends(trailer).into_iter().chain(own_contents(image, |_| true));
    if starts.iter().any(|&start| holders().any(|bytes| holds_number(bytes, start))) {
        return Some(BY_OFFSET);
    }
    if let Some(is_relative) = zip_counts_from_its_own_start(payload) {
        return (!is_relative).then_some(BY_OFFSET);
    }
    let is_length = |number: usize| (payload.len().saturating_sub(FOOTER).max(1)..=trailer.len()).contains(&number);
    // In a large payload, some four bytes of any footer would pass for an offset.
    let offsets = numbers::<8>(footer).chain(numbers::<4>(footer).filter(|_| trailer.len() < 1 << 20));
    if offsets.filter(|&number| !is_length(number)).any(|number| (starts[0]..=end).contains(&number)) {
        return Some(BY_OFFSET);
    }
    let is_tar = payload.get(257..262) == Some(b"ustar");
    let is_archive = is_tar || ARCHIVES.iter().any(|magic| payload.starts_with(magic));
    let is_movable = is_archive || numbers::<4>(footer).any(is_length) || is_plain_text(payload);
    (!is_movable).then_some("are in an unknown format, and may hold an offset, a hash or a signature of the file")
}

/// An AppImage of type 2 finds its payload after the section headers. PyInstaller and bun find theirs from the end.
fn is_known_bundle(image: &Image, payload: &[u8]) -> bool {
    let footer = tail(payload, INDEX);
    is_appimage(image) || [PYINSTALLER_COOKIE, BUN_FOOTER].iter().any(|mark| memmem::find(footer, mark).is_some())
}

pub(crate) fn is_appimage(image: &Image) -> bool {
    image.bytes[8..].starts_with(b"AI\x02")
}

/// None if `payload` is no zip archive.
fn zip_counts_from_its_own_start(payload: &[u8]) -> Option<bool> {
    let footer = payload.starts_with(b"PK\x03\x04").then(|| tail(payload, INDEX + FOOTER))?;
    let record = &footer[memmem::rfind(footer, b"PK\x05\x06")?..];
    let field = |at: usize| Some(u32::from_le_bytes(*record.get(at..)?.first_chunk()?) as usize);
    let (directory_size, directory) = (field(12)?, field(16)?);
    Some(directory + directory_size == payload.len() - record.len())
}

/// Text whose last words are neither numbers nor long enough for a digest.
fn is_plain_text(payload: &[u8]) -> bool {
    let is_plain = |word: &[u8]| word.len() < 32 && word.iter().filter(|byte| byte.is_ascii_digit()).count() < 4;
    let text = str::from_utf8(payload).map(|text| text.trim_end_matches('\0'));
    text.is_ok_and(|text| {
        text.chars().all(|letter| letter.is_whitespace() || !letter.is_control())
            && tail(text.as_bytes(), 2 * FOOTER).split(u8::is_ascii_whitespace).all(is_plain)
    })
}

fn is_found_by_offset(image: &Image, section: &Section) -> bool {
    let is_own = section.kind == abi::SHT_PROGBITS && !section.is_loaded() && !section.is_debug() && section.size > 0;
    let ends = ends(image.contents(section));
    is_own
        && !TOOLS_SECTIONS.iter().any(|prefix| section.name.starts_with(prefix.as_bytes()))
        && memmem::find(ends[1], PYINSTALLER_COOKIE).is_none()
        && (ends.into_iter().chain(own_contents(image, |section| !section.is_code())))
            .any(|bytes| holds_number(bytes, section.offset as usize))
}

/// The contents of the loaded sections that are `wanted`, and hold more than addresses for the loader and the unwinder.
pub(crate) fn own_contents<'a>(image: &Image<'a>, wanted: fn(&Section) -> bool) -> impl Iterator<Item = &'a [u8]> {
    let is_own = |section: &&Section| {
        let generated: [&[u8]; 5] = [b".got", b".plt", b".eh_frame", b".data.rel.ro", b".hotfold"];
        section.is_loaded()
            && [abi::SHT_PROGBITS, abi::SHT_NOTE].contains(&section.kind)
            && !generated.iter().any(|prefix| section.name.starts_with(prefix))
    };
    image.sections.iter().filter(is_own).filter(move |section| wanted(section)).map(|section| image.contents(section))
}

/// Whether `bytes` hold `number` in binary, in either byte order, or in decimal.
fn holds_number(bytes: &[u8], number: usize) -> bool {
    let (word, decimal) = (number as u32, number.to_string());
    let is_digit = |at: Option<usize>| at.and_then(|at| bytes.get(at)).is_some_and(|byte| matches!(byte, b'1'..=b'9'));
    [word.to_le_bytes(), word.to_be_bytes()].iter().any(|binary| memmem::find(bytes, binary).is_some())
        || memmem::find_iter(bytes, &decimal)
            .any(|at| !is_digit(at.checked_sub(1)) && !is_digit(Some(at + decimal.len())))
}

/// Every number of `WIDTH` bytes that `bytes` may hold, in either byte order.
fn numbers<const WIDTH: usize>(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let push = |number: usize, &byte: &u8| number << 8 | usize::from(byte);
    bytes.windows(WIDTH).flat_map(move |field| [field.iter().fold(0, push), field.iter().rfold(0, push)])
}

fn ends(bytes: &[u8]) -> [&[u8]; 2] {
    [&bytes[..bytes.len().min(INDEX)], tail(bytes, INDEX)]
}

fn tail(bytes: &[u8], length: usize) -> &[u8] {
    &bytes[bytes.len().saturating_sub(length)..]
}
