//! Dynamic symbols for the copies, which `dladdr` finds and no look-up by name does.
//!
//! An export must keep its address, so a copy gets a second entry with the export's name: its *duplicate*. Duplicates
//! come after all of the input's symbols, whose indices relocations hold. `dladdr` walks every symbol that a hash table
//! counts, and a look-up by name takes the first match in one chain. So each duplicate is hashed where a look-up meets
//! the export first, or meets neither:
//!
//! - In `.hash`, it follows its export in the export's chain.
//! - In `.gnu.hash`, whose chains are runs of indices, it extends the last chain. Whatever name is looked up there has
//!   its export earlier in that chain.
//!
//! A duplicate has the export's type, visibility and version, so it passes no test that the export fails. Its version
//! is hidden, since glibc gives up on a name with two default versions. It is weak, so that linkers and tracers prefer
//! the export too.
//!
//! A look-up walks the duplicates only if the Bloom filter lets it into the last chain: on average, it compares one more
//! word for as many duplicates as there are buckets.

use hotfold_base::{Addr, Span, Writer};

use crate::exports::open_ended_symbol;
use crate::{Error, Image, Named, Symbol, abi};

/// The tables that grow, by their tag and their type of section.
pub const SYMBOL_TABLES: [(abi::DynamicTag, abi::SectionType); 4] = [
    (abi::DT_SYMTAB, abi::SHT_DYNSYM),
    (abi::DT_VERSYM, abi::SHT_GNU_VERSYM),
    (abi::DT_GNU_HASH, abi::SHT_GNU_HASH),
    (abi::DT_HASH, abi::SHT_HASH),
];
const HIDDEN_VERSION: u16 = 0x8000;
const END_OF_CHAIN: u32 = 1;

/// The new contents of those tables, by section index, for `names` in code that starts at `code` in section `section`.
pub(super) fn grown(image: &Image, names: &[Named], code: Addr, section: u16) -> Result<Vec<(usize, Vec<u8>)>, Error> {
    // A symbol with a size, just below the code, ends the reach of the last one without. glibc skips absolute symbols.
    let stop = open_ended_symbol(image).map(|symbol| Named { span: Span::new(code.offset(-1), code), symbol });
    let stop = stop.map(|stop| (stop, abi::SHN_ABS.0));
    let duplicates: Vec<_> = stop.into_iter().chain(names.iter().map(|&named| (named, section))).collect();
    if duplicates.is_empty() {
        return Ok(Vec::new());
    }
    let exports: Vec<_> = duplicates.iter().map(|(named, _)| named.symbol as usize).collect();
    let symbols = image.dynamic_symbols();

    let tables = SYMBOL_TABLES.into_iter().filter_map(|(tag, kind)| Some((image.dynamic.address(tag)?, kind)));
    let tables = tables.map(|(addr, kind)| {
        let index = image.sections.iter().position(|section| section.kind == kind)?;
        let old = image.contents(&image.sections[index]);
        let new = match kind {
            _ if image.sections[index].addr != addr || image.read(image.sections[index].span()) != Some(old) => None,
            abi::SHT_DYNSYM => Some(grown_symbols(old, &symbols, &duplicates)),
            abi::SHT_GNU_VERSYM => grown_versions(old, symbols.len(), &exports),
            abi::SHT_GNU_HASH => grown_gnu_hash(words(old)?, symbols.len(), &exports).map(bytes),
            _ => grown_hash(words(old)?, symbols.len(), &exports).map(bytes),
        };
        Some((index, new?))
    });
    let cause = "its dynamic symbols, versions and hash tables disagree; give the file as the linker wrote it";
    tables.collect::<Option<_>>().ok_or_else(|| Error::Unsupported(cause.into()))
}

fn grown_symbols(old: &[u8], symbols: &[Symbol], duplicates: &[(Named, u16)]) -> Vec<u8> {
    let (mut table, entries) = (old.to_vec(), old.as_chunks::<{ Symbol::SIZE as usize }>().0);
    for &(Named { span, symbol }, section) in duplicates {
        let [a, b, c, d, ..] = entries[symbol as usize];
        let (addr, size) = (span.start, span.len());
        let duplicate = Symbol { addr, size, section, binding: abi::STB_WEAK, ..symbols[symbol as usize] };
        duplicate.write(u32::from_le_bytes([a, b, c, d]), &mut table);
    }
    table
}

fn grown_versions(old: &[u8], count: usize, exports: &[usize]) -> Option<Vec<u8>> {
    let mut table = (old.len() == 2 * count).then(|| old.to_vec())?;
    for &export in exports {
        let version = u16::from_le_bytes(old.as_chunks().0[export]);
        // Zero and one are no versions, and checkers reject them hidden.
        table.u16(if version > 1 { version | HIDDEN_VERSION } else { version });
    }
    Some(table)
}

/// The table is a header, a Bloom filter of 64-bit words, the buckets, and the hash of each symbol from `first` on.
fn grown_gnu_hash(mut table: Vec<u32>, count: usize, exports: &[usize]) -> Option<Vec<u32>> {
    let [buckets, first, filter, _] = table.first_chunk()?.map(|word| word as usize);
    let hashes = 4 + 2 * filter + buckets;
    let last_chain = (*table.get(hashes - buckets..hashes)?.iter().max()? as usize).checked_sub(first)?;
    let last_length = table[hashes..].get(last_chain..)?.iter().position(|hash| hash & END_OF_CHAIN != 0)? + 1;
    if table.len() != hashes + last_chain + last_length || first + last_chain + last_length != count {
        return None;
    }
    *table.last_mut()? &= !END_OF_CHAIN;
    for &export in exports {
        table.push(table[hashes + export - first] & !END_OF_CHAIN);
    }
    *table.last_mut()? |= END_OF_CHAIN;
    Some(table)
}

/// The table is the numbers of buckets and of symbols, the buckets, and for each symbol the next in its chain.
fn grown_hash(mut table: Vec<u32>, count: usize, exports: &[usize]) -> Option<Vec<u32>> {
    let links = 2 + *table.first()? as usize;
    if table.len() != links + count || table[1] as usize != count || table[2..].iter().any(|&next| next >= table[1]) {
        return None;
    }
    for &export in exports {
        let index = table[1];
        table.push(table[links + export]);
        (table[links + export], table[1]) = (index, index + 1);
    }
    Some(table)
}

/// The table of `size` bytes that `table`, a section of this type in an output, has grown from.
pub fn before_growth(kind: abi::SectionType, table: &[u8], size: usize) -> Option<Vec<u8>> {
    let front = table.get(..size)?;
    match kind {
        abi::SHT_GNU_HASH if size < table.len() => {
            let mut old = words(front)?;
            *old.last_mut()? |= END_OF_CHAIN;
            Some(bytes(old))
        }
        abi::SHT_HASH if size < table.len() => {
            let (mut old, new) = (words(front)?, words(table)?);
            let links = 2 + *old.first()? as usize;
            let count = old.len().checked_sub(links)? as u32;
            let mut duplicates = 0..new.len() - old.len();
            for next in &mut old[links..] {
                while *next >= count {
                    // Each duplicate is in one chain, once.
                    duplicates.next()?;
                    *next = *new.get(links + *next as usize)?;
                }
            }
            old[1] = count;
            Some(bytes(old))
        }
        _ => Some(front.to_vec()),
    }
}

fn words(bytes: &[u8]) -> Option<Vec<u32>> {
    let (words, rest) = bytes.as_chunks();
    rest.is_empty().then(|| words.iter().map(|&word| u32::from_le_bytes(word)).collect())
}

fn bytes(words: Vec<u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}
