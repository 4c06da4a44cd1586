//! The kernel's own symbol table, by which it prints stack traces and finds what to trace, probe and patch.
//!
//! A function's name goes to its copy, and the old entry gets `NAME.entry`, so that a pointer still prints as what it is.
//! That makes the arrays longer. They are placed anew, in their old space while that lasts and then in the padding, and
//! the few instructions that refer to them are changed.

mod names;
mod read;
mod uses;

use std::borrow::Cow;

use hotfold_base::{Addr, Span, Writer};
use hotfold_elf::Image;
use rustc_hash::FxHashSet;

use self::names::Tokens;
use crate::Error;
use crate::layout::MovedCode;
use crate::loaded::Loaded;
use crate::room::Room;
use crate::symbols::{RETIRED_SUFFIX, Symbols};

/// Ends the last copy in a gap, which would otherwise seem to reach the next function.
const END_MARKER: &[u8] = b"hotfold_text_end";
/// The letter of a local function, as `nm` prints it.
const LOCAL_CODE: u8 = b't';
/// There is a marker for every so many names.
const NAMES_PER_MARKER: usize = 256;
const ARRAY_ALIGN: u64 = 8;
const OFFSET_SIZE: usize = 4;

/// From the largest down, which is the order in which they get their places.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Array {
    /// Compressed, in the order of their addresses.
    Names,
    Offsets,
    /// The indices of the symbols, in the order of their names. Linux 6.1 gained it in an update.
    ByName,
    /// Offsets into the names.
    Markers,
    /// These two do not change, but lie among the others.
    Tokens,
    TokenOffsets,
}

impl Array {
    const ALL: [Self; 6] = [Self::Names, Self::Offsets, Self::ByName, Self::Markers, Self::Tokens, Self::TokenOffsets];

    fn symbol(self) -> &'static str {
        match self {
            Self::Names => "kallsyms_names",
            Self::Offsets => "kallsyms_offsets",
            Self::ByName => "kallsyms_seqs_of_names",
            Self::Markers => "kallsyms_markers",
            Self::Tokens => "kallsyms_token_table",
            Self::TokenOffsets => "kallsyms_token_index",
        }
    }
}

/// How an offset stands for an address.
#[derive(Clone, Copy)]
enum Offsets {
    /// They count up from this base.
    Above(Addr),
    /// They count down from -1 for this base, and leave the positive numbers to per-CPU variables.
    Negated(Addr),
    /// Each counts from its own address. Such a kernel has no `kallsyms_relative_base`.
    SelfRelative,
}

impl Offsets {
    /// The address that the `offset` at `field` stands for.
    fn addr(self, field: Addr, offset: u32) -> Addr {
        match self {
            Self::Above(base) => base + offset.into(),
            Self::Negated(_) if offset.cast_signed() >= 0 => Addr(offset.into()),
            Self::Negated(base) => base + (!offset).into(),
            Self::SelfRelative => field.offset(offset.cast_signed().into()),
        }
    }

    fn of(self, field: Addr, addr: Addr) -> u32 {
        match self {
            Self::Above(base) => (addr - base) as u32,
            Self::Negated(base) if addr < base => addr.0 as u32,
            Self::Negated(base) => !((addr - base) as u32),
            Self::SelfRelative => addr.relative_to(field) as u32,
        }
    }
}

struct Entry<'a> {
    addr: Addr,
    name: Vec<u8>,
    /// With its length and its letter.
    encoded: Cow<'a, [u8]>,
}

pub(crate) struct Kallsyms<'a> {
    count_at: Addr,
    /// The variables among the arrays, which stay where they are.
    fixed: Vec<Span>,
    arrays: Vec<(Array, Span)>,
    offsets: Offsets,
    tokens: Tokens<'a>,
    entries: Vec<Entry<'a>>,
    /// Indices into `entries`. Empty if the kernel has no such array.
    by_name: Vec<usize>,
}

/// The table of the output.
pub(crate) struct Rebuilt {
    count: u32,
    pub arrays: Vec<MovedArray>,
}

pub(crate) struct MovedArray {
    pub symbol: &'static str,
    old: Span,
    pub new: Addr,
    bytes: Vec<u8>,
}

impl<'a> Kallsyms<'a> {
    pub fn arrays(&self) -> impl Iterator<Item = Span> {
        self.arrays.iter().map(|array| array.1)
    }

    pub fn rebuild(&self, image: &Image, symbols: &Symbols, layout: &MovedCode) -> Result<Rebuilt, Error> {
        let (addresses, added) = self.rename(symbols, layout)?;
        let entries: Vec<_> = self.entries.iter().chain(&added).collect();
        let addresses: Vec<_> = addresses.into_iter().chain(added.iter().map(|entry| entry.addr)).collect();
        // The first name at an address is the one that is printed, so an old entry's goes before any marker's.
        let mut order: Vec<_> = (self.entries.len()..entries.len()).chain(0..self.entries.len()).collect();
        order.sort_by_key(|&index| addresses[index]);

        let (mut names, mut markers, mut places) = (Vec::new(), Vec::new(), vec![0; order.len()]);
        for (place, &index) in order.iter().enumerate() {
            if place.is_multiple_of(NAMES_PER_MARKER) {
                markers.u32(names.len() as u32);
            }
            names.extend_from_slice(&entries[index].encoded);
            places[index] = place as u32;
        }
        // Namesakes keep their order, since a live patch tells them apart by it.
        let mut by_name: Vec<_> = self.by_name.iter().copied().chain(self.entries.len()..entries.len()).collect();
        by_name.sort_by_key(|&index| &entries[index].name);
        let by_name = by_name.iter().flat_map(|&index| places[index].to_be_bytes().into_iter().skip(1)).collect();

        let offsets = vec![0; order.len() * OFFSET_SIZE];
        let (mut room, mut contents) = (self.room(&layout.room), [names, offsets, by_name, markers]);
        let arrays = self.arrays.iter().map(|&(array, old)| {
            let unchanged = || image.read(old).unwrap_or_default().to_vec();
            let mut bytes = contents.get_mut(array as usize).map_or_else(unchanged, std::mem::take);
            let new = room.take(0, bytes.len() as u64, ARRAY_ALIGN).ok_or(Error::NoRoom)?.start;
            if array == Array::Offsets {
                let fields = (new.0..).step_by(OFFSET_SIZE).map(Addr).zip(&order);
                bytes =
                    fields.flat_map(|(field, &index)| self.offsets.of(field, addresses[index]).to_le_bytes()).collect();
            }
            Ok(MovedArray { symbol: array.symbol(), old, new, bytes })
        });
        Ok(Rebuilt { count: order.len() as u32, arrays: arrays.collect::<Result<_, Error>>()? })
    }

    /// The new address of each entry, and the entries to add.
    fn rename(&self, symbols: &Symbols, layout: &MovedCode) -> Result<(Vec<Addr>, Vec<Entry<'a>>), Error> {
        let functions = symbols.all.iter().filter(|symbol| symbol.is_function());
        let functions: FxHashSet<_> = functions.map(|symbol| (symbol.addr, symbol.name)).collect();
        let new_entry = |addr, name: Vec<u8>| {
            let encoded = self.tokens.encode(LOCAL_CODE, &name).ok_or(Error::UnknownLayout("kallsyms"))?;
            Ok::<_, Error>(Entry { addr, name, encoded: encoded.into() })
        };
        let (mut addresses, mut added) = (Vec::new(), Vec::<Entry>::new());
        for Entry { addr, name, .. } in &self.entries {
            let moved = layout.function_at(*addr).filter(|_| functions.contains(&(*addr, name)));
            addresses.push(moved.map_or(*addr, |function| function.fragment.span.start));
            if moved.is_some() && added.last().is_none_or(|alias| alias.addr != *addr) {
                added.push(new_entry(*addr, [name, RETIRED_SUFFIX].concat())?);
            }
        }
        for end in layout.ends() {
            added.push(new_entry(end, END_MARKER.into())?);
        }
        Ok((addresses, added))
    }

    /// The arrays' own space, and then `rest`.
    fn room(&self, rest: &Room) -> Room {
        let mut own: Vec<_> = self.arrays().collect();
        own.sort_unstable();
        own.dedup_by(|later, earlier| {
            let between = Span::new(earlier.end, later.start);
            let touches = between.len() < ARRAY_ALIGN && !self.fixed.iter().any(|variable| between.covers(*variable));
            earlier.end = if touches { later.end } else { earlier.end };
            touches
        });
        Room([own, rest.0.clone()].concat())
    }

    pub fn write(&self, rebuilt: &Rebuilt, program: &hotfold_program::Program, out: &mut Loaded) -> Result<(), Error> {
        out.put(self.count_at, &rebuilt.count.to_le_bytes());
        rebuilt.arrays.iter().for_each(|array| out.at(array.old).fill(0));
        rebuilt.arrays.iter().for_each(|array| out.put(array.new, &array.bytes));
        for using in self.uses(program)? {
            let MovedArray { old, new, .. } = rebuilt.arrays[using.array];
            out.put(using.field, &using.value.wrapping_add((new - old.start) as u32).to_le_bytes());
        }
        Ok(())
    }
}
