//! The kernel's own symbols: a moved function's names go to its copy, every other name stays, and both ways of
//! searching still work.

use std::collections::{HashMap, HashSet};

use hotfold_base::{Addr, Reader, Span};
use hotfold_elf::Image;

use super::{Kernel, Names, merged};
use crate::file::gaps;
use crate::{Error, Require, Rule, require};

/// The arrays of both files.
#[derive(Default)]
pub(super) struct Arrays {
    /// Where each was, and where it is.
    pub moves: Vec<(Span, Span)>,
    count: Span,
}

impl Arrays {
    /// With the padding between them.
    pub fn old_spans(&self) -> Vec<Span> {
        let padded = |old: Span| {
            let mut starts = self.moves.iter().map(|(next, _)| next.start);
            Span::new(old.start, starts.find(|&next| next.relative_to(old.end).cast_unsigned() < 8).unwrap_or(old.end))
        };
        self.moves.iter().map(|&(old, _)| padded(old)).chain([self.count]).collect()
    }

    /// The parts of the arrays that lie outside their old space.
    pub fn spilled(&self) -> Vec<Span> {
        let own = merged(self.old_spans());
        self.moves.iter().flat_map(|&(_, new)| gaps(new, &own)).collect()
    }
}

struct Table {
    /// Each name opens with the letter of its type.
    symbols: Vec<(Addr, Vec<u8>)>,
    arrays: Vec<Span>,
}

pub(super) fn check(kernel: &Kernel) -> Result<Arrays, Error> {
    let Some(at) = kernel.old_names.addr("kallsyms_num_syms") else { return Ok(Arrays::default()) };
    let old = read(kernel.files.input, &kernel.old_names).or_break(at, Rule::Unsupported)?;
    let new = read(kernel.files.output, &kernel.new_names).or_break(at, Rule::Kallsyms)?;
    let stays = |name: &str| kernel.old_names.addr(name) == kernel.new_names.addr(name);
    let fixed = ["kallsyms_num_syms", "kallsyms_relative_base"];
    require(fixed.into_iter().all(stays) && old.arrays.len() == new.arrays.len(), at, Rule::Kallsyms)?;

    let copies: HashMap<_, _> = kernel.fragments.iter().map(|copy| (copy.function, copy.span.start)).collect();
    let functions = kernel.old_names.all.iter().filter(|symbol| symbol.is_function());
    let functions: HashSet<_> = functions.map(|symbol| (symbol.addr, symbol.name)).collect();
    let mut added: HashSet<_> = new.symbols.iter().map(|(addr, name)| (*addr, &name[..])).collect();
    let all = added.clone();
    for (addr, name) in &old.symbols {
        let copy = copies.get(addr).filter(|_| functions.contains(&(*addr, &name[1..])));
        let expected = (*copy.unwrap_or(addr), &name[..]);
        require(all.contains(&expected), *addr, Rule::Kallsyms)?;
        added.remove(&expected);
    }
    // A new name must not split a function, nor be printed in the place of a copy's.
    for (addr, _) in new.symbols.iter().filter(|(addr, name)| added.contains(&(*addr, &name[..]))) {
        let is_outside = kernel.function_holding(*addr).is_none() && kernel.fragment_holding(*addr).is_none();
        require(copies.contains_key(addr) || is_outside, *addr, Rule::Kallsyms)?;
    }
    Ok(Arrays { moves: old.arrays.into_iter().zip(new.arrays).collect(), count: Span::sized(at, 4) })
}

/// None unless its arrays agree with one another, and are in order.
fn read(image: &Image, names: &Names) -> Option<Table> {
    let start = |name| names.addr(&format!("kallsyms_{name}"));
    let word = |array: Addr, index: u64, size: u8| image.integer(array + index * u64::from(size), size);
    let count = word(start("num_syms")?, 0, 4)?;
    let base = match start("relative_base") {
        Some(at) => Some(Addr(word(at, 0, 8)?)),
        None => None,
    };
    let (offsets, markers, text) = (start("offsets")?, start("markers")?, start("names")?);
    let token = |index| {
        let offset = word(start("token_index")?, index, 2)?;
        Reader::new(image.bytes_from(start("token_table")? + offset)).c_string().ok()
    };
    let tokens: Vec<_> = (0..256).map(token).collect::<Option<_>>()?;

    let (mut reader, mut raw) = (Reader::new(image.bytes_from(text)), Vec::new());
    for index in 0..count {
        if index % 256 == 0 && word(markers, index / 256, 4)? != reader.position() as u64 {
            return None;
        }
        let name: Vec<_> = reader.blob().ok()?.iter().flat_map(|&byte| tokens[usize::from(byte)]).copied().collect();
        raw.push((word(offsets, index, 4)? as i32, Some(name).filter(|name| !name.is_empty())?));
    }
    // If any offset is negative, the others are those of per-CPU variables.
    let has_negatives = raw.iter().any(|(offset, _)| *offset < 0);
    let addr = |offset: i32, index: u64| match (base, offset) {
        (None, _) => (offsets + 4 * index).offset(offset.into()),
        (Some(_), 0..) if has_negatives => Addr(offset as u64),
        (Some(base), 0..) => base + offset as u64,
        (Some(base), _) => base.offset(-1 - i64::from(offset)),
    };
    let symbols: Vec<_> = raw.into_iter().zip(0..).map(|((offset, name), index)| (addr(offset, index), name)).collect();
    let mut arrays = vec![
        Span::sized(text, reader.position() as u64),
        Span::sized(offsets, 4 * count),
        Span::sized(markers, 4 * count.div_ceil(256)),
        Span::sized(start("token_table")?, tokens.iter().map(|token| token.len() as u64 + 1).sum()),
        Span::sized(start("token_index")?, 2 * 256),
    ];
    if let Some(by_name) = start("seqs_of_names").map(|start| Span::sized(start, 3 * count)) {
        let indices = image
            .read(by_name)?
            .as_chunks()
            .0
            .iter()
            .map(|&[high, middle, low]| u32::from_be_bytes([0, high, middle, low]));
        let sorted: Vec<_> =
            indices.clone().map(|index| Some(&symbols.get(index as usize)?.1[1..])).collect::<Option<_>>()?;
        arrays.push((sorted.is_sorted() && indices.collect::<HashSet<_>>().len() == symbols.len()).then_some(by_name)?);
    }
    symbols.is_sorted_by_key(|symbol| symbol.0).then_some(Table { symbols, arrays })
}
