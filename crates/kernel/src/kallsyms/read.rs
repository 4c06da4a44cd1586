//! Reads the table, and accepts it only if its parts agree with one another and with `.symtab`.

use hotfold_base::{Addr, Reader, Span};
use hotfold_elf::Image;

use super::names::Tokens;
use super::{Array, Entry, Kallsyms, NAMES_PER_MARKER, OFFSET_SIZE, Offsets};
use crate::Error;
use crate::symbols::Symbols;

/// The size of an index in the array that is sorted by name. Its highest byte comes first.
const INDEX_SIZE: usize = 3;

impl<'a> Kallsyms<'a> {
    /// None if the kernel is built without one.
    pub fn read(image: &Image<'a>, symbols: &Symbols, text: Span) -> Result<Option<Self>, Error> {
        match symbols.addr(Array::Names.symbol()) {
            Some(_) => Self::parse(image, symbols, text).map(Some).ok_or(Error::UnknownLayout("kallsyms")),
            None => Ok(None),
        }
    }

    fn parse(image: &Image<'a>, symbols: &Symbols, text: Span) -> Option<Self> {
        let (count_at, base_at) = (symbols.addr("kallsyms_num_syms")?, symbols.addr("kallsyms_relative_base"));
        let (table, index) = (symbols.addr(Array::Tokens.symbol())?, symbols.addr(Array::TokenOffsets.symbol())?);
        let (count, tokens) = (image.integer(count_at, 4)? as usize, Tokens::read(image, table, index)?);
        let contents = |array: Array, size: usize| image.read(Span::sized(symbols.addr(array.symbol())?, size as u64));
        let words =
            |array, count| Some(contents(array, 4 * count)?.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));

        let mut reader = Reader::new(image.bytes_from(symbols.addr(Array::Names.symbol())?));
        let (mut entries, mut markers) = (Vec::new(), words(Array::Markers, count.div_ceil(NAMES_PER_MARKER))?);
        let first_offset = symbols.addr(Array::Offsets.symbol())?;
        for (index, offset) in words(Array::Offsets, count)?.enumerate() {
            if index.is_multiple_of(NAMES_PER_MARKER) && markers.next()? as usize != reader.position() {
                return None;
            }
            entries.push((first_offset + (index * OFFSET_SIZE) as u64, offset, tokens.decode(&mut reader)?));
        }
        let candidates = match base_at {
            Some(at) => {
                image.integer(at, 8).map(|base| vec![Offsets::Negated(Addr(base)), Offsets::Above(Addr(base))])?
            }
            None => vec![Offsets::SelfRelative],
        };
        let &(field, known, _) = entries.iter().find(|(_, _, (_, name))| name == b"_stext")?;
        let offsets = candidates.into_iter().find(|offsets| offsets.addr(field, known) == text.start)?;
        let entry = |(field, offset, (encoded, name)): (Addr, u32, (&'a [u8], _))| Entry {
            addr: offsets.addr(field, offset),
            name,
            encoded: encoded.into(),
        };
        let entries: Vec<_> = entries.into_iter().map(entry).collect();

        let indices = match symbols.addr(Array::ByName.symbol()) {
            Some(_) => contents(Array::ByName, INDEX_SIZE * count)?,
            None => &[],
        };
        let by_name =
            indices.chunks(INDEX_SIZE).map(|bytes| bytes.iter().fold(0, |index, &byte| index << 8 | usize::from(byte)));
        let by_name: Vec<_> = by_name.collect();
        let makes_sense = entries.is_sorted_by_key(|entry| entry.addr)
            && entries.iter().all(|entry| entry.name != b"_etext" || entry.addr == text.end)
            && by_name.iter().all(|&index| index < count)
            && by_name.is_sorted_by_key(|&index| &entries[index].name);

        let sizes = [reader.position(), 4 * count, indices.len(), 4 * count.div_ceil(NAMES_PER_MARKER)];
        let arrays = Array::ALL.into_iter().zip(sizes.into_iter().chain(tokens.sizes));
        let arrays =
            arrays.filter_map(|(array, size)| Some((array, Span::sized(symbols.addr(array.symbol())?, size as u64))));
        let fixed = base_at.map(|at| Span::sized(at, 8)).into_iter().chain([Span::sized(count_at, 4)]).collect();
        makes_sense.then(|| Self { count_at, fixed, arrays: arrays.collect(), offsets, tokens, entries, by_name })
    }
}
