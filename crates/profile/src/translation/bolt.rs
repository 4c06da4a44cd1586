//! Translation through the table that `llvm-bolt --enable-bat` leaves in its output.
//!
//! The table gives offsets in the original's functions, and leaves it to the output's symbols to say which those are.

use hotfold_base::{Addr, Malformed, Reader, Span};
use hotfold_elf::{Image, Note, Symbol};
use hotfold_formats::{OUTSIDE, Tally};
use rustc_hash::FxHashMap;

const SECTION: &str = ".note.bolt_bat";

/// BOLT gives its output the original's build id, with one bit flipped.
pub fn is_bolt_id_of(output: &[u8], original: &[u8]) -> bool {
    output.split_last().zip(original.split_last()).is_some_and(|(new, old)| new.0 ^ old.0 == 1 && new.1 == old.1)
}

/// Whether BOLT wrote `output` from `original`, and both have all that it takes to translate.
pub fn is_bolt_output_of(output: &Image, original: &Image) -> bool {
    let is_derived = output.build_id().zip(original.build_id()).is_some_and(|(new, old)| is_bolt_id_of(new, old));
    is_derived && output.section(SECTION).is_some() && !output.symbols().is_empty() && !original.symbols().is_empty()
}

/// `tally` was recorded on `output`, which [is BOLT's](is_bolt_output_of) of `original`.
pub fn from_bolt(tally: &Tally, output: &Image, original: &Image) -> Result<Tally, Malformed> {
    let table = Table::read(output, original)?;
    let mut result = Tally::default();
    result.samples.add_mapped(&tally.samples, |addr| table.instruction(addr));
    result.frames.add_mapped(&tally.frames, |(site, running)| {
        Some((table.instruction(site)?, table.instruction(running).unwrap_or(OUTSIDE)))
    });
    result.branches.add_mapped(&tally.branches, |(from, to)| table.branch(from, to));
    for ((first, last), count) in tally.runs.sorted() {
        let Some(fragment) = table.fragment_at(first) else {
            result.runs.add((first, last), count);
            continue;
        };
        let blocks = fragment.blocks_up_to(last).take_while(|_| fragment.span.contains(last));
        let mut blocks = blocks.peekable();
        while let Some((to, from)) = blocks.next().filter(|block| block.addr > first).zip(blocks.peek()) {
            fragment.function.into_iter().for_each(|at| result.branches.add((at + from.offset, at + to.offset), count));
        }
    }
    Ok(result)
}

/// A block's start, or a branch.
#[derive(Clone, Copy)]
struct Entry {
    addr: Addr,
    /// In the original function.
    offset: u64,
    is_branch: bool,
}

struct Fragment {
    span: Span,
    /// Its start in the original, if that has its symbol.
    function: Option<Addr>,
    entries: Vec<Entry>,
}

impl Fragment {
    /// The last comes first.
    fn entries_up_to(&self, addr: Addr) -> impl Iterator<Item = &Entry> {
        self.entries[..self.entries.partition_point(|entry| entry.addr <= addr)].iter().rev()
    }

    fn blocks_up_to(&self, addr: Addr) -> impl Iterator<Item = &Entry> {
        self.entries_up_to(addr).filter(|entry| !entry.is_branch)
    }
}

/// Sorted. Code that is in no fragment has stayed as it was.
struct Table(Vec<Fragment>);

impl Table {
    fn read(output: &Image, original: &Image) -> Result<Self, Malformed> {
        let notes = output.section(SECTION).map(|section| output.contents(section)).unwrap_or_default();
        let mut reader =
            Reader::new(Note::all(notes, 4).next().ok_or(Malformed("BOLT's table is cut short"))?.contents);
        let (originals, symbols) = (numbered(original), numbered(output));
        let mut by_address = FxHashMap::<Addr, (u64, Option<Addr>)>::default();
        for (name, symbol) in &symbols {
            let (size, function) = by_address.entry(symbol.addr).or_default();
            (*size, *function) = (symbol.size.max(*size), originals.get(name).map(|symbol| symbol.addr).max(*function));
        }

        let (mut fragments, mut cursor, mut parent) = (Vec::<Fragment>::new(), Addr(0), 0usize);
        for is_hot in [true, false] {
            for _ in 0..reader.count()? {
                cursor += reader.uleb()?;
                let (size, named) = by_address.get(&cursor).copied().unwrap_or_default();
                let (span, mut secondary_entries, mut skew) = (Span::sized(cursor, size), 0, 0);
                let function = if is_hot {
                    let (_hash, _blocks) = (reader.u64()?, reader.uleb()?);
                    secondary_entries = reader.count()?;
                    named
                } else {
                    (parent, skew) = (parent.wrapping_add(reader.uleb()? as usize), reader.uleb()?);
                    fragments.get(parent).ok_or(Malformed("BOLT's table has a cold part of no function"))?.function
                };
                fragments.push(Fragment { span, function, entries: read_entries(&mut reader, &mut cursor, skew)? });
                (0..secondary_entries).try_for_each(|_| reader.uleb().map(drop))?;
            }
        }
        fragments.sort_by_key(|fragment| fragment.span);
        Ok(Self(fragments))
    }

    fn fragment_at(&self, addr: Addr) -> Option<&Fragment> {
        Span::find(&self.0, addr, |fragment| fragment.span).map(|index| &self.0[index])
    }

    /// An instruction in the same block of the original. Others than the table's may have changed their length.
    fn instruction(&self, addr: Addr) -> Option<Addr> {
        let Some(fragment) = self.fragment_at(addr) else { return Some(addr).filter(|&addr| addr != OUTSIDE) };
        Some(fragment.function? + fragment.entries_up_to(addr).next()?.offset)
    }

    /// A jump within a function may be one that BOLT added, so it counts from the start of its block.
    fn branch(&self, from: Addr, to: Addr) -> Option<(Addr, Addr)> {
        let source = self.instruction(from).unwrap_or(OUTSIDE);
        let Some(fragment) = self.fragment_at(to) else { return Some((source, to)) };
        let (function, entry) = (fragment.function?, fragment.entries_up_to(to).next()?);
        let target = function + entry.offset + (to - entry.addr);
        let starts_block = entry.addr == to && !entry.is_branch && entry.offset > 0;
        match self.fragment_at(from).filter(|own| own.function == fragment.function && starts_block) {
            Some(own) => Some((function + own.blocks_up_to(from).next()?.offset, target)),
            None => Some((source, target)),
        }
    }
}

fn read_entries(reader: &mut Reader, cursor: &mut Addr, skew: u64) -> Result<Vec<Entry>, Malformed> {
    // The first entries are as far from the start as they were, and the table only says which of them are branches.
    let (start, count, unmoved) = (*cursor, reader.count()?, reader.count()?);
    let (flags, mut value) = (reader.take(unmoved.div_ceil(8) as u64)?, 0u64);
    let entries = (0..count).map(|index| {
        *cursor += reader.uleb()?;
        value = match index < unmoved {
            true => (*cursor + skew - start) << 1 | u64::from(flags[index / 8] >> (index % 8) & 1),
            false => value.wrapping_add_signed(reader.sleb()?),
        };
        if value & 1 == 0 {
            let (_hash, _id) = (reader.u64()?, reader.uleb()?);
        }
        Ok(Entry { addr: *cursor, offset: value >> 1, is_branch: value & 1 == 1 })
    });
    entries.collect()
}

/// The function symbols, each by its name and by how many before it have that name too.
fn numbered<'a>(image: &Image<'a>) -> FxHashMap<(&'a [u8], u32), Symbol<'a>> {
    let mut seen = FxHashMap::<&[u8], u32>::default();
    let functions = image.symbols().into_iter().filter(Symbol::is_function);
    functions
        .map(|symbol| ((symbol.name, *seen.entry(symbol.name).and_modify(|count| *count += 1).or_default()), symbol))
        .collect()
}
