//! Signs that a hash or a signature of a whole file, or of a whole segment, is stored in it or beside it.
//!
//! Any rewrite changes such a hash, and a program that checks it then stops. A hash of a marked range of code is another
//! matter: the range is pinned.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use hotfold_base::hex;
use hotfold_elf::{Image, Section, Symbol, abi};
use memchr::memmem;
use regex::bytes::Regex;
use sha2::{Digest, Sha256};

use crate::payloads::{is_appimage, own_contents};

/// The suffixes of the files that certified modules check themselves against.
const FIPS_SUFFIXES: [&str; 2] = [".hmac", ".chk"];
/// Files with these come with many downloads, so they count only if the program knows the suffix.
const OTHER_SUFFIXES: [&str; 9] = [".sha1", ".sha256", ".sha512", ".md5", ".crc", ".sum", ".hash", ".checksum", ".sig"];
/// The ways in which a program gets at its own file or segments.
const INTROSPECTION: [&str; 5] = ["/proc/self/exe", "dl_iterate_phdr", "getauxval", "dladdr", "__ehdr_start"];
const HASH: &str = r"(hash|hmac|checksum|digest|crc\d*|sha\d+|md5|signature|integrity)";

static SECTION_NAME: LazyLock<Regex> = LazyLock::new(|| Regex::new(&format!(r"(?-u)({HASH}|[._]sig)$")).unwrap());
static SYMBOL_NAME: LazyLock<Regex> = LazyLock::new(|| {
    let owner = "(self|own|exe|file|binary|image|segment|expected|stored|integrity)";
    Regex::new(&format!(r"(?i-u)(^|[^a-z])k?{owner}_?({HASH}|sum)$")).unwrap()
});

/// Where the file at `path` has a hash of itself.
pub(crate) fn place(path: &Path, image: &Image) -> Option<String> {
    let path = path.canonicalize().ok().into_iter().chain([path.to_owned()]).find_map(|path| beside(&path, image));
    path.map(|file| file.display().to_string())
        .or_else(|| Some(format!("its section {}", section(image)?.name.escape_ascii())))
        .or_else(|| in_trailer(image).then(|| "the bytes after its ELF image".into()))
        .or_else(|| looks_at_itself(image).then(|| in_data(image))?)
}

fn beside(path: &Path, image: &Image) -> Option<PathBuf> {
    let name = path.file_name()?.to_string_lossy();
    if name == "fips.so" {
        return Some("OpenSSL's fipsmodule.cnf".into());
    }
    let stem = name.trim_end_matches(".so");
    // Red Hat keeps them in directories of their own.
    let folders = ["fipscheck", "hmaccalc", "../lib64/fipscheck", "../lib64/hmaccalc"];
    let prefixes = [format!(".{name}"), name.to_string(), stem.to_owned()];
    let prefixes = prefixes.into_iter().chain(folders.map(|folder| format!("{folder}/{name}"))).collect::<Vec<_>>();
    FIPS_SUFFIXES.into_iter().chain(OTHER_SUFFIXES).find_map(|suffix| {
        let file =
            prefixes.iter().map(|prefix| path.with_file_name(format!("{prefix}{suffix}"))).find(|it| it.is_file())?;
        (FIPS_SUFFIXES.contains(&suffix) || holds(image, format!("{suffix}\0").as_bytes())).then_some(file)
    })
}

/// An AppImage has sections for its signature, which only other tools read.
fn section<'a>(image: &'a Image) -> Option<&'a Section<'a>> {
    const LARGEST: u64 = 16 << 10;
    let split_by_symbol: [&[u8]; 3] = [b".data.", b".rodata.", b".text."];
    image.sections.iter().filter(|_| !is_appimage(image)).find(|section| {
        [abi::SHT_PROGBITS, abi::SHT_NOTE].contains(&section.kind)
            && !section.is_code()
            && !section.is_debug()
            && section.size <= LARGEST
            && SECTION_NAME.is_match(section.name)
            && !split_by_symbol.iter().any(|prefix| section.name.starts_with(prefix))
            && is_filled(image.contents(section))
    })
}

fn in_trailer(image: &Image) -> bool {
    const NEAR: usize = 4096;
    let trailer = image.trailer();
    let (front, back) = (&trailer[..trailer.len().min(NEAR)], &trailer[trailer.len().saturating_sub(NEAR)..]);
    is_filled(trailer)
        && digests(&image.bytes[..image.bytes.len() - trailer.len()])
            .iter()
            .any(|digest| [front, back].iter().any(|bytes| memmem::find(bytes, digest).is_some()))
}

fn looks_at_itself(image: &Image) -> bool {
    let tables = image.sections.iter().filter(|section| section.kind == abi::SHT_STRTAB);
    let tables: Vec<_> = tables.map(|table| image.contents(table)).collect();
    INTROSPECTION
        .iter()
        .map(|text| text.as_bytes())
        .any(|text| tables.iter().any(|table| memmem::find(table, text).is_some()) || holds(image, text))
}

/// A variable that is named like such a hash and has a value, or the very digest of a segment of code.
fn in_data(image: &Image) -> Option<String> {
    /// A packer's stub or a guarded module is small, and in more data than this a CRC turns up by chance.
    const LARGEST_FILE: usize = 4 << 20;
    let is_hash = |symbol: &Symbol| {
        symbol.kind == abi::STT_OBJECT
            && (4..=129).contains(&symbol.size)
            && SYMBOL_NAME.is_match(symbol.name)
            && image.read(symbol.span()).is_some_and(is_filled)
    };
    if let Some(symbol) = image.symbols().into_iter().chain(image.dynamic_symbols()).find(is_hash) {
        return Some(format!("its variable {}", symbol.name.escape_ascii()));
    }
    let is_small = image.loads().iter().map(|load| load.file_size as usize).sum::<usize>() <= LARGEST_FILE;
    let code = image.loads().iter().filter(|load| is_small && load.is_executable() && load.file_size > 0);
    let mut digests = code.filter_map(|load| image.read(load.file_span())).flat_map(digests);
    let variables: Vec<_> = own_contents(image, |section| section.has(abi::SHF_WRITE)).collect();
    let is_stored = |digest: Vec<u8>| match digest.len() {
        4 => variables.iter().any(|bytes| bytes.chunks(4).any(|word| word == digest)),
        _ => holds(image, &digest),
    };
    digests.any(is_stored).then(|| "its data".into())
}

/// The CRC-32 and the SHA-256 of `bytes`, as they are commonly stored.
fn digests(bytes: &[u8]) -> [Vec<u8>; 4] {
    let (crc, sha) = (crc32fast::hash(bytes), Sha256::digest(bytes));
    [crc.to_le_bytes().to_vec(), crc.to_be_bytes().to_vec(), sha.to_vec(), hex(&sha).into_bytes()]
}

fn holds(image: &Image, text: &[u8]) -> bool {
    let is_data = |section: &Section| !section.is_code();
    own_contents(image, is_data).any(|bytes| memmem::find(bytes, text).is_some())
}

fn is_filled(bytes: &[u8]) -> bool {
    bytes.iter().any(|&byte| byte != 0)
}
