//! What a kernel must keep to, beyond the proofs of its copies. Its tables are read afresh here, from both files.
//!
//! A moved function's original is overwritten, so the bisimulation rests on two more facts: nothing leads into the old
//! bytes any more, and every table says of a copy what it said of the original.

mod arrivals;
mod boot_image;
mod cfi;
mod checks;
mod entries;
mod kallsyms;
mod orc;
mod read;
mod relocations;
mod sites;
mod tables;

use std::collections::HashMap;

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Section, Symbol};
use hotfold_isa::Role;
use hotfold_records::{AddressMap, Edit, EditKind, Fragment, Run, RunKind};

pub use self::boot_image::verify_boot_image;
pub(crate) use self::checks::verify;
use self::read::{Names, merged, relative};
pub(crate) use self::sites::Sites;
use crate::file::gaps;
use crate::files::FILE_HEADER_SIZE;
use crate::proof::{Context, Prover};
use crate::{Error, Files, Require, Rule, require};

struct Kernel<'a> {
    files: Files<'a>,
    context: &'a Context<'a>,
    old_names: Names<'a>,
    new_names: Names<'a>,
    fragments: &'a [Fragment<'a>],
    /// Those of all fragments, in order.
    runs: Vec<Run>,
    edits: &'a [Edit<'a>],
    /// The redirects and the traps, which are far fewer than the edits.
    overwritten: Vec<(Span, EditKind)>,
    /// The spans of the input's function symbols. Sorted and disjoint.
    functions: Vec<Span>,
    /// The size of the padding or the kCFI preamble that belongs before a function, by that function.
    prefixes: HashMap<Addr, u64>,
}

impl<'a> Kernel<'a> {
    fn new(context: &'a Context<'a>, map: &'a AddressMap<'a>) -> Result<Self, Error> {
        let files = context.files;
        let (old_names, new_names) = (Names::new(files.input), Names::new(files.output));
        let functions = old_names.all.iter().filter(|symbol| symbol.is_function() && symbol.size > 0);
        let prefixes = old_names.prefixes();
        let functions = merged(functions.map(Symbol::span).collect());
        let all: Result<Vec<_>, _> = map.fragments.iter().map(Fragment::runs).collect();
        let (fragments, edits, runs) = (&map.fragments, &map.edits, all?.concat());
        let overwriting = edits.iter().filter(|edit| matches!(edit.kind, EditKind::Redirect | EditKind::Trap));
        let overwritten = overwriting.map(|edit| (edit.span(), edit.kind)).collect();
        Ok(Self { files, context, old_names, new_names, fragments, runs, edits, overwritten, functions, prefixes })
    }

    /// The span and the kind of the edit that has overwritten the instruction at `addr`.
    fn overwriter(&self, addr: Addr) -> Option<(Span, EditKind)> {
        Span::find(&self.overwritten, addr, |edit| edit.0).map(|index| self.overwritten[index])
    }

    fn is_redirect(&self, addr: Addr) -> bool {
        self.overwriter(addr).is_some_and(|(span, kind)| kind == EditKind::Redirect && span.start == addr)
    }

    fn run_holding(&self, addr: Addr) -> Option<&Run> {
        Span::find(&self.runs, addr, |run| run.span).map(|index| &self.runs[index])
    }

    fn fragment_holding(&self, addr: Addr) -> Option<&Fragment<'a>> {
        Span::find(self.fragments, addr, |fragment| fragment.span).map(|index| &self.fragments[index])
    }

    fn function_holding(&self, addr: Addr) -> Option<Span> {
        Span::find(&self.functions, addr, |&span| span).map(|index| self.functions[index])
    }

    fn prefix(&self, function: Addr) -> Span {
        Span::new(function.offset(-(self.prefixes.get(&function).copied().unwrap_or(0) as i64)), function)
    }

    fn with_prefix(&self, fragment: &Fragment) -> Span {
        Span::new(fragment.span.start.offset(-(self.prefix(fragment.function).len() as i64)), fragment.span.end)
    }

    /// The old bytes that are copied as they are, each run with its new address. Sorted.
    fn copied(&self) -> Vec<(Span, Addr)> {
        let copies = self.runs.iter().filter(|run| run.kind == RunKind::Copy);
        let mut copied: Vec<_> = copies.map(|run| (Span::sized(run.of, run.span.len()), run.span.start)).collect();
        copied.sort_unstable();
        copied
    }

    /// An entry of a table names one place, so no instruction may be able to run in two.
    fn check_copies(&self) -> Result<(), Error> {
        let mut originals = Vec::new();
        for run in &self.runs {
            let own =
                self.fragment_holding(run.span.start).and_then(|fragment| self.function_holding(fragment.function));
            let original = match run.kind {
                RunKind::Jump | RunKind::Padding if run.inlined_at.is_none() => continue,
                RunKind::Copy if run.inlined_at.is_none() => Span::sized(run.of, run.span.len()),
                RunKind::Branch if run.inlined_at.is_none() => Span::sized(run.of, 1),
                _ => return Err(Error::Broken { at: run.span.start, rule: Rule::Unsupported }),
            };
            require(own.is_some_and(|own| own.covers(original)), run.span.start, Rule::Retired)?;
            originals.push(original);
        }
        originals.sort_unstable();
        originals
            .array_windows()
            .try_for_each(|[lower, higher]| require(!lower.overlaps(*higher), higher.start, Rule::Retired))?;
        self.fragments.iter().try_for_each(|fragment| self.check_function(fragment))
    }

    /// The copy opens as its original did, and of that only a marker is left.
    fn check_function(&self, fragment: &Fragment) -> Result<(), Error> {
        let (Files { input, output, isa, .. }, start) = (self.files, fragment.span.start);
        let old = self.function_holding(fragment.function).or_break(start, Rule::Retired)?;
        Prover::new(self.context).edge(start, start, old.start)?;
        let marker = isa.decode_one(input.bytes_from(old.start), old.start).filter(|first| first.role == Role::Marker);
        let opening = Span::new(self.prefix(old.start).start, marker.map_or(old.start, |marker| marker.end()));
        let copy = Span::sized(self.with_prefix(fragment).start, opening.len());
        require(input.read(opening) == output.read(copy), start, Rule::Retired)?;

        let keeps_marker = !self.files.kernel.is_some_and(|sites| sites.is_sealed(old.start));
        let mut at = if keeps_marker { opening.end } else { old.start };
        require(self.is_redirect(at), at, Rule::Retired)?;
        while at < old.end {
            at = self.overwriter(at).or_break(at, Rule::Retired)?.0.end;
        }
        require(at == old.end, at, Rule::Retired)
    }

    /// What is added must take the place of padding in the text, where no symbol is.
    fn check_room(&self, added: &mut [Span]) -> Result<(), Error> {
        added.sort_unstable();
        let text = self.old_names.span("_stext", "_etext");
        let named = self.old_names.all.iter().filter(|symbol| symbol.is_located());
        let taken = merged(named.map(|symbol| Span::sized(symbol.addr, symbol.size.max(1))).collect());
        let mut free_from = text.start;
        for &span in &*added {
            let is_padding = self.files.input.read(span).is_some_and(|old| old.iter().all(|&byte| byte == old[0]));
            let next = taken.get(taken.partition_point(|symbol| symbol.end <= span.start));
            let is_free = Span::new(free_from, text.end).covers(span) && next.is_none_or(|next| !next.overlaps(span));
            require(is_padding && is_free, span.start, Rule::Misplaced)?;
            free_from = span.end;
        }
        Ok(())
    }

    /// Nothing may move, and nothing differ outside `changed`.
    fn check_other_bytes(&self, mut changed: Vec<Span>) -> Result<(), Error> {
        let Files { input, output, .. } = self.files;
        let loaded = |image: &'a Image| {
            image
                .sections
                .iter()
                .filter(|section| section.is_loaded())
                .map(|&Section { addr, offset, size, flags, .. }| (addr, offset, size, flags))
        };
        let is_alike =
            (input.entry, &input.segments) == (output.entry, &output.segments) && loaded(input).eq(loaded(output));
        require(is_alike, input.span().start, Rule::Header)?;

        changed.extend(input.build_id_span());
        // Per-CPU data has no address of its own, so the bytes are compared by their offsets in the file.
        let in_file =
            changed.iter().filter_map(|span| Some(Span::sized(Addr(input.file_offset(span.start)?), span.len())));
        let (old, new) = (input.loaded_bytes(), output.loaded_bytes());
        for gap in gaps(Span::new(Addr(FILE_HEADER_SIZE), Addr(old.len() as u64)), &merged(in_file.collect())) {
            let range = gap.start.0 as usize..gap.end.0 as usize;
            if old[range.clone()] != new[range.clone()] {
                let offset = range.take_while(|&offset| old[offset] == new[offset]).count() as u64 + gap.start.0;
                let load = input.segments.iter().find(|load| offset.wrapping_sub(load.offset) < load.file_size);
                let at = load.map_or(Addr(offset), |load| load.addr + (offset - load.offset));
                return Err(Error::Broken { at, rule: Rule::Changed });
            }
        }
        Ok(())
    }
}
