//! Languages whose collectors and unwinders find a frame's layout by its return address.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Section, Symbol, abi};
use rayon::prelude::*;

use super::side_tables::self_relative;
use crate::{Pin, Program, XrefKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Runtime {
    /// Its code has no unwind entries, unlike the C and C++ that is linked with it.
    Undescribed(Pin),
    Ocaml,
}

enum Evidence {
    Section(&'static str),
    /// The start of a symbol's name, defined or not.
    Symbol(&'static str),
    /// A string that the runtime cannot do without.
    Text(&'static str),
}

/// A program that merely holds one of these strings loses only the functions that have no unwind entry.
const EVIDENCE: [(Evidence, Runtime); 8] = [
    (Evidence::Section(".go.buildinfo"), Runtime::Undescribed(Pin::Go)),
    (Evidence::Section(".note.go.buildid"), Runtime::Undescribed(Pin::Go)),
    (Evidence::Section(".gopclntab"), Runtime::Undescribed(Pin::Go)),
    (Evidence::Symbol("stg_"), Runtime::Undescribed(Pin::Ghc)),
    (Evidence::Text("GHCRTS"), Runtime::Undescribed(Pin::Ghc)),
    (Evidence::Text("InterpreterEntryTrampoline"), Runtime::Undescribed(Pin::V8)),
    (Evidence::Symbol("caml_call_gc"), Runtime::Ocaml),
    (Evidence::Text("OCAMLRUNPARAM"), Runtime::Ocaml),
];

impl Runtime {
    /// One file may hold several.
    pub fn find(image: &Image, dynamic_symbols: &[Symbol]) -> Vec<Self> {
        let strings = || image.sections.iter().filter(|section| section.name.starts_with(b".rodata"));
        let is_present = |evidence: &Evidence| match *evidence {
            Evidence::Section(name) => image.section(name).is_some(),
            Evidence::Symbol(start) => dynamic_symbols.iter().any(|symbol| symbol.name.starts_with(start.as_bytes())),
            Evidence::Text(text) => {
                strings().any(|section| memchr::memmem::find(image.contents(section), text.as_bytes()).is_some())
            }
        };
        let mut found: Vec<_> = EVIDENCE.par_iter().filter(|entry| is_present(&entry.0)).map(|entry| entry.1).collect();
        found.dedup();
        found
    }

    /// The reason to pin all code that has no unwind entry, if this runtime is one.
    pub fn undescribed(self) -> Option<Pin> {
        if let Self::Undescribed(pin) = self { Some(pin) } else { None }
    }

    pub(super) fn code(self, program: &Program) -> Vec<(Span, Pin)> {
        match self {
            Self::Undescribed(pin) => {
                let functions = program.functions.iter().filter(|function| function.fde.is_none());
                functions.map(|function| (function.span, pin)).collect()
            }
            Self::Ocaml => ocaml_code(program).into_iter().map(|span| (span, Pin::Ocaml)).collect(),
        }
    }
}

/// The frame tables are in `.data`, and name return addresses outright or, from OCaml 5.1 on, by their distance.
fn ocaml_code(program: &Program) -> Vec<Span> {
    let Some(data) = program.image.section(".data").filter(|data| data.kind == abi::SHT_PROGBITS) else {
        return Vec::new();
    };
    let is_stored = |kind| matches!(kind, XrefKind::Pointer | XrefKind::Word);
    let stored = program.xrefs.iter().filter(|xref| is_stored(xref.kind) && data.span().contains(xref.source));
    let targets = stored.map(|xref| xref.target).chain(self_relative(program, data));
    let returns = targets.filter(|&target| program.is_inner_instruction(target)).map(|target| Span::sized(target, 1));
    returns.chain(ocaml_modules(program, data)).collect()
}

/// The runtime lists where each module's code begins and ends, to tell a stack overflow in it from a crash. That list
/// also covers the leaf functions, which no frame table names.
fn ocaml_modules(program: &Program, data: &Section) -> Vec<Span> {
    const FEWEST_MODULES: usize = 3;
    let module = |at: Addr| {
        let span = Span::new(program.pointer_at(at)?, program.pointer_at(at + 8)?);
        let last = program.function_at(span.end.offset(-1))?;
        let is_whole = program.functions[last].span.end == span.end && program.is_code(span.start);
        (is_whole && span.start <= span.end).then_some(span)
    };
    let (mut at, mut modules) = (data.addr.align_up(8), Vec::new());
    while at < data.span().end {
        let run: Vec<_> = (0..).map_while(|index| module(at + index * 16)).collect();
        // In a table of function pointers, every seeming end is the start of a function.
        let has_an_end = run.iter().any(|span| program.function_starting_at(span.end).is_none());
        at += (run.len() as u64 * 16).max(8);
        if run.len() >= FEWEST_MODULES && has_an_end {
            modules.extend(run);
        }
    }
    modules
}
