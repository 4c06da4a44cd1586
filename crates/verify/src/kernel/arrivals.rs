//! Looks for anything that still leads into a retired function, other than to one of its jumps, or to where an array
//! of the symbol table was.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Encoding, StaticRelocation};
use hotfold_isa::{Flow, Insn, Reference};
use hotfold_records::{Edit, EditKind};
use rayon::prelude::*;

use super::kallsyms::Arrays;
use super::{Kernel, merged};
use crate::file::gaps;
use crate::survey::cut_at;
use crate::{Error, Require, Rule, require};

/// Code may refer to an array by an address this far below it.
const BIAS: u64 = 8;

/// `tables` are checked elsewhere. Returns the spans of the fields that have followed an array.
pub(super) fn check(kernel: &Kernel, tables: &[Span], arrays: &Arrays) -> Result<Vec<Span>, Error> {
    let input = kernel.files.input;
    let starts = kernel.functions.iter().flat_map(|function| [function.start, function.end]);
    let swept: Vec<_> =
        cut_at(&input.code(), starts.collect()).par_iter().map(|&function| sweep(kernel, function, arrays)).collect();
    let mut fields = swept.into_iter().collect::<Result<Vec<_>, _>>()?.concat();

    let tables = merged(tables.to_vec());
    for (index, section) in input.sections.iter().enumerate().filter(|(_, section)| section.is_loaded()) {
        // Pointers to functions never change.
        let is_edited = !section.span().select(kernel.edits, |edit| edit.at).is_empty();
        require(section.is_code() || !is_edited, section.addr, Rule::Edit)?;
        for (at, target) in stored_addresses(kernel, index, &tables) {
            require(!is_gone(kernel, target), at, Rule::Overwritten(target))?;
            if let Some(&(old, new)) = arrays.moves.iter().find(|(old, _)| old.contains(target)) {
                let expected = new.start + (target - old.start);
                require(
                    Encoding::SHORT.read(kernel.files.output.bytes_from(at), at) == Some(expected),
                    at,
                    Rule::Kallsyms,
                )?;
                fields.push(Span::sized(at, 4));
            }
        }
    }
    Ok(fields)
}

/// The fields of the section with this index that lie outside `tables`, each with the address that it holds. Of code,
/// only the absolute ones, as a second opinion on the decoder's.
fn stored_addresses(kernel: &Kernel, index: usize, tables: &[Span]) -> Vec<(Addr, Addr)> {
    let (input, section) = (kernel.files.input, &kernel.files.input.sections[index]);
    if input.keeps_static_relocations() {
        let relocations = input.static_relocations(index).into_iter().filter(|relocation| {
            relocation.encoding().is_some_and(|field| !(section.is_code() && field.is_relative))
                && Span::find(tables, relocation.at, |&table| table).is_none()
        });
        let value = |relocation: StaticRelocation| {
            Some((relocation.at, kernel.old_names.all.get(relocation.symbol as usize)?.addr.offset(relocation.addend)))
        };
        return relocations.filter_map(value).collect();
    }
    let contents = if section.is_code() { &[] } else { input.contents(section) };
    let words = gaps(Span::sized(section.addr, contents.len() as u64), tables);
    let words = words.flat_map(|gap| (gap.start.align_up(8).0..gap.end.0).step_by(8)).map(Addr);
    words.filter_map(|at| Some((at, Encoding::ABSOLUTE.read(&contents[(at - section.addr) as usize..], at)?))).collect()
}

fn is_gone(kernel: &Kernel, addr: Addr) -> bool {
    kernel.overwriter(addr).is_some() && !kernel.is_redirect(addr)
}

/// Checks the input's instructions in `function`, up to the first bytes that are none.
fn sweep(kernel: &Kernel, function: Span, arrays: &Arrays) -> Result<Vec<Span>, Error> {
    let (files, mut fields) = (kernel.files, Vec::new());
    let section = files.input.section_at(function.start);
    let is_code = kernel.function_holding(function.start).is_some()
        || section.is_some_and(|section| section.name.starts_with(b".altinstr"));
    // Data between functions decodes as instructions too, but those seldom lead to an instruction.
    let avoid = |at, target| {
        require(!is_gone(kernel, target) || !is_code && !is_instruction(kernel, target), at, Rule::Overwritten(target))
    };
    let (insns, edits, mut led) = (decode(kernel, function), function.select(kernel.edits, |edit| edit.at), 0);
    for old in insns.iter().take_while(|insn| insn.flow != Flow::Invalid) {
        operands(old).try_for_each(|target| avoid(old.addr, target))?;
        if old.destination().is_some() && kernel.overwriter(old.addr).is_none() {
            avoid(old.addr, files.new_insn(old.addr).or_break(old.addr, Rule::Changed)?.target)?;
            let field = Span::new(old.end().offset(-4), old.end());
            let is_own = |edit: &&Edit| edit.span() == field && edit.kind == EditKind::TableEntry { base: field.end };
            led += old.span().select(edits, |edit| edit.at).iter().filter(is_own).count();
        }
        if is_code {
            fields.extend(follows_array(kernel, old, arrays)?);
        }
    }
    // Any other edit of this kind would change an operand that is no target.
    let retargeted = edits.iter().filter(|edit| !matches!(edit.kind, EditKind::Redirect | EditKind::Trap)).count();
    require(led == retargeted, function.start, Rule::Edit).map(|()| fields)
}

fn decode(kernel: &Kernel, span: Span) -> Vec<Insn> {
    let mut insns = Vec::new();
    kernel.files.isa.decode_each(kernel.files.input.read(span).unwrap_or_default(), span.start, &mut insns);
    insns
}

fn is_instruction(kernel: &Kernel, addr: Addr) -> bool {
    kernel.function_holding(addr).is_some_and(|function| decode(kernel, function).iter().any(|insn| insn.addr == addr))
}

/// The addresses that `insn` uses as values.
fn operands(insn: &Insn) -> impl Iterator<Item = Addr> + use<> {
    (insn.reference != Reference::None)
        .then_some(insn.target)
        .into_iter()
        .chain((insn.immediate != 0).then_some(Addr(insn.immediate)))
}

/// If `old` refers to an array, requires that only the field of that address has changed, by as much as the array has
/// moved. Returns that field.
fn follows_array(kernel: &Kernel, old: &Insn, arrays: &Arrays) -> Result<Option<Span>, Error> {
    let near = |target: Addr| {
        let distance = |(array, _): &&(Span, Span)| target.relative_to(array.start).unsigned_abs();
        let nearest = arrays.moves.iter().min_by_key(distance).filter(|array| distance(array) <= BIAS);
        nearest.map(|&(array, new)| (target, array.start, new.start))
    };
    let Some((target, from, to)) = operands(old).find_map(near) else { return Ok(None) };
    let [old_opcode, new_opcode] =
        [kernel.files.input, kernel.files.output].map(|image| kernel.files.isa.opcode(image.bytes_from(old.addr)));
    let new = kernel.files.new_insn(old.addr).filter(|new| (new.len, new_opcode) == (old.len, old_opcode));
    let expected = to.offset(target.relative_to(from));
    // An address below an array may be that of another variable.
    if target < from && (new == Some(*old) || kernel.overwriter(old.addr).is_some()) {
        return Ok(None);
    }
    require(new.is_some_and(|new| operands(&new).any(|found| found == expected)), old.addr, Rule::Kallsyms)?;
    let is_relative = old.reference != Reference::Displacement && old.target == target;
    let value = if is_relative { target - old.end() } else { target.0 } as u32;
    let bytes = kernel.files.input.read(old.span()).unwrap_or_default();
    let offset =
        bytes.array_windows().position(|field| *field == value.to_le_bytes()).or_break(old.addr, Rule::Kallsyms)?;
    Ok(Some(Span::sized(old.addr + offset as u64, 4)))
}
