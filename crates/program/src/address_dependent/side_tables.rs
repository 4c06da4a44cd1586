//! Tables beside the code that name its instructions. A copy's instructions would be in none of them.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Section, abi};
use rayon::prelude::*;

use crate::{Pin, Program, Xref, XrefKind};

/// Sections that name a function's start and count from there, so that any address in them matters.
const MAPS: [(&str, Pin); 3] =
    [(".llvm_stackmaps", Pin::StackMap), (".llvm_faultmaps", Pin::StackMap), ("xray_instr_map", Pin::SideTable)];

/// Code that its runtime finds metadata for by address: .NET's ahead-of-time code.
const MANAGED_CODE: [&str; 2] = ["__managedcode", "__unbox"];

/// The sections that compilers and linkers fill. A program that has another one has its own use for it.
const ORDINARY: [&str; 9] =
    [".data", ".rodata", ".ldata", ".lrodata", ".tdata", ".got", ".eh_frame", ".gcc_except_table", ".sframe"];

pub(super) fn find(program: &Program) -> Vec<(Span, Pin)> {
    let image = program.image;
    let stored = || program.xrefs.par_iter().filter(|xref| matches!(xref.kind, XrefKind::Pointer | XrefKind::Word));
    let mut found: Vec<_> = stored().filter_map(|xref| restartable_sequence(program, xref)).flatten_iter().collect();
    for (map, pin) in MAPS.iter().filter_map(|&(name, pin)| Some((image.section(name)?, pin))) {
        let absolute = stored().filter(|xref| map.span().contains(xref.source)).map(|xref| xref.target);
        found.par_extend(absolute.chain(dense_self_relative(program, map)).map(|target| (Span::sized(target, 1), pin)));
    }
    found.extend(MANAGED_CODE.iter().filter_map(|name| Some((image.section(name)?.span(), Pin::StackMap))));
    // The absolute addresses in such sections are xrefs, and are judged with the labels.
    for section in image.sections.iter().filter(|section| is_custom_data(section)) {
        let inner = dense_self_relative(program, section).into_iter().filter(|&to| program.is_inner_instruction(to));
        found.extend(inner.map(|target| (Span::sized(target, 1), Pin::SideTable)));
    }
    found
}

fn is_custom_data(section: &Section) -> bool {
    let is_ordinary = ORDINARY.iter().any(|name| section.name.starts_with(name.as_bytes()));
    section.is_loaded() && section.kind == abi::SHT_PROGBITS && !section.is_code() && !is_ordinary
}

/// The instructions that the 32-bit words of `section` lead to, if each is read as a distance from itself.
pub(super) fn self_relative(program: &Program, section: &Section) -> impl Iterator<Item = Addr> {
    let (words, start) = (program.image.contents(section).as_chunks().0, section.addr);
    let targets =
        words.iter().zip(0..).map(move |(&word, index)| (start + index * 4).offset(i32::from_le_bytes(word).into()));
    targets.filter(|&target| program.starts.contains(target))
}

/// The same, unless they are so few that chance explains them, as it does in an embedded image or archive.
fn dense_self_relative(program: &Program, section: &Section) -> Vec<Addr> {
    const LARGEST_ENTRY: u64 = 64;
    let targets: Vec<_> = self_relative(program, section).collect();
    if targets.len() as u64 * LARGEST_ENTRY >= section.size { targets } else { Vec::new() }
}

/// If `start` is the first address in a `struct rseq_cs`, in whatever section: the sequence and its abort handler.
fn restartable_sequence(program: &Program, start: &Xref) -> Option<[(Span, Pin); 2]> {
    const ALIGN: u64 = 32;
    const KNOWN_FLAGS: u64 = 7;
    const LONGEST: u64 = 4096;
    let (image, descriptor) = (program.image, start.source.offset(-8));
    if !descriptor.0.is_multiple_of(ALIGN) || !program.starts.contains(start.target) {
        return None;
    }
    let (version, flags) = (image.integer(descriptor, 4)?, image.integer(descriptor + 4, 4)?);
    let length = image.integer(descriptor + 16, 8).filter(|length| (1..=LONGEST).contains(length))?;
    let abort = program.pointer_at(descriptor + 24)?;
    let sequence = Span::sized(start.target, length);
    // A table with a function, a number and another function in each entry looks much the same.
    let fits = version == 0
        && flags <= KNOWN_FLAGS
        && program.function_at(sequence.start) == program.function_at(sequence.end.offset(-1))
        && program.relocation_at(descriptor).or(program.relocation_at(descriptor + 16)).is_none()
        && program.is_code(abort)
        && program.function_starting_at(abort).is_none();
    fits.then_some([sequence, Span::sized(abort, 1)].map(|span| (span, Pin::RestartableSequence)))
}
