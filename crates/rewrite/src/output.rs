//! From a plan to the bytes of a file.

use std::collections::BTreeMap;

use hotfold_base::{Addr, OutputAddr, Span};
use hotfold_elf::unwind::{INDEX_SECTION, NewFde, TABLE_SECTION, write_tables};
use hotfold_elf::write::{self, Additions, CopiedFunction, Extension, Growth, ReadOnly};
use hotfold_isa::Role;
use hotfold_program::Program;
use hotfold_records::{AddressMap, BlockCounts, Edit, EditKind, Lag, Stats, StoredWitness, Witness};
use hotfold_restore::Record;
use rayon::prelude::*;

use crate::error::Error;
use crate::placement::Placement;
use crate::plan::{Kind, Plan};
use crate::runtime::{Hooks, Runtime};
use crate::{exports, own_tables, sframe, superseded, veneers};

impl Plan {
    /// The file, and where its new code lags.
    pub fn write(mut self, program: &Program) -> Result<(Vec<u8>, Lag), Error> {
        let image = program.image;
        if image.position_independent && program.frames.has_absolute_pointers() {
            let cause = "its unwind tables hold absolute addresses; build all of its code with -fPIC";
            return Err(hotfold_elf::Error::Unsupported(cause.into()).into());
        }
        let runtime = if let Kind::Instrumented(runtime) = &mut self.kind { Some(&mut **runtime) } else { None };
        let growth = runtime.as_deref().map_or(Growth::default(), Runtime::growth);
        let extension = Extension::plan(image, growth, &superseded::sections(program))?;
        // The routines refer to data that comes after them, so they are assembled twice: first just for their size.
        let routines =
            runtime.as_ref().map(|runtime| runtime.routines(program, extension.counters.start, extension.code));
        let routines = routines.transpose()?.unwrap_or_default();
        veneers::bridge(program, &mut self.fragments, &routines, extension.code)?;
        let first_routine = self.fragments.len();
        self.fragments.extend(routines);
        let mut placement = Placement::new(program.isa, &self.fragments, OutputAddr(extension.code));
        let mut read_only = extension.read_only(image, placement.span.len());
        let mut hooks = Hooks::default();
        if let Some(runtime) = runtime {
            let routines = runtime.routines(program, extension.counters.start, read_only.next_addr())?;
            self.fragments.splice(first_routine.., routines);
            hooks = runtime.install(&placement.spans[first_routine..], &mut read_only);
            (placement.counters, placement.recorder) = (runtime.counters(extension.counters.start), hooks.recorder);
        }

        placement.own_tables = own_tables::add(program, &self.fragments, &placement, &mut read_only)?;

        let patches = self.edits.par_iter().map(|edit| Ok((edit.span.start, placement.edit(program, edit)?)));
        let (tables, (code, copies, patches)) = rayon::join(
            || self.add_tables(program, &placement, &mut read_only),
            || {
                (
                    placement.link(&self.fragments),
                    self.copied_functions(program, &placement),
                    patches.collect::<Vec<_>>(),
                )
            },
        );
        tables?;
        let folded = self.fragments.iter().map(|fragment| &fragment.folded[..]);
        let exported = exports::names(program, self.fragments(&placement).zip(folded));
        let additions = Additions {
            code: code?,
            read_only,
            patches: patches.into_iter().collect::<Result<_, Error>>()?,
            entry: hooks.entry,
            init: hooks.init,
            copies,
            exported,
            routines: hooks.names,
        };
        let mut lag = Lag::default();
        self.fragments.iter().zip(&placement.spans).for_each(|(fragment, span)| lag.append(&fragment.lag, span.start));
        // Memory is at its peak while the file is put together.
        drop(placement);
        drop(self);
        Ok((write::write(image, &extension, additions)?, lag))
    }

    fn fragments(&self, placement: &Placement) -> impl Iterator<Item = hotfold_records::Fragment<'_>> {
        self.fragments.iter().zip(&placement.spans).map(|(fragment, &span)| fragment.mapped(span))
    }

    fn add_tables(&self, program: &Program, placement: &Placement, read_only: &mut ReadOnly) -> Result<(), Error> {
        let (mut exception_tables, mut fdes, origin) = (Vec::new(), Vec::new(), read_only.next_addr());
        for (unwind, &span) in self
            .fragments
            .iter()
            .zip(&placement.spans)
            .filter_map(|(fragment, span)| Some((fragment.unwind.as_ref()?, span)))
        {
            let lsda = unwind.lsda.as_ref().map(|lsda| lsda.append(&mut exception_tables, origin)).transpose()?;
            fdes.push(NewFde { span: span.in_file(), cie: unwind.cie, lsda, instructions: &unwind.instructions });
        }
        read_only.add(".hotfold.except_table", exception_tables);
        let tables = write_tables(&program.frames, &fdes, read_only.next_addr())?;
        read_only.add(TABLE_SECTION, tables.eh_frame);
        read_only.add(INDEX_SECTION, tables.eh_frame_hdr);

        let fragments = self.fragments(placement);
        let original = |span| program.image.read(span).unwrap_or_default();
        let edits =
            self.edits.iter().map(|edit| Edit { at: edit.span.start, kind: edit.kind, original: original(edit.span) });
        let map = AddressMap {
            original_id: &program.image.identity(),
            fragments: fragments.collect(),
            edits: edits.collect(),
        };
        let sframe = sframe::extended(program.image, &program.frames, &fdes, read_only.next_addr());
        read_only.add(sframe::SECTION, sframe.unwrap_or_default());
        read_only.add(AddressMap::SECTION, map.encode());
        let placed = self.fragments.iter().zip(&placement.spans);
        let witness = Witness { fragments: placed.map(|(fragment, &span)| fragment.witnessed(span)).collect() };
        read_only.add(Witness::SECTION, StoredWitness::encode(&witness, &map));
        read_only.add(Record::SECTION, Record::of(program.image, &program.frames).encode());
        read_only.add(BlockCounts::SECTION, self.block_counts().to_vec());
        read_only.add(Stats::SECTION, self.stats.encode());
        Ok(())
    }

    fn copied_functions(&self, program: &Program, placement: &Placement) -> Vec<CopiedFunction> {
        // In the order of the old code, the look-ups stay in the cache.
        let mut fragments: Vec<_> = self.fragments.iter().zip(&placement.spans).collect();
        fragments.sort_by_key(|(fragment, _)| fragment.function);
        let mut copies = BTreeMap::new();
        for (fragment, &span) in fragments {
            let Some(id) = program.function_starting_at(fragment.function) else { continue };
            let original = program.functions[id].span;
            let copy = copies.entry(id).or_insert_with(|| CopiedFunction {
                original,
                main: None,
                others: Vec::new(),
                folded: fragment.folded.clone(),
                redirected: self.has_entry_jump(program, original.start),
            });
            let first = fragment.mapped(span).cursor().next();
            let opens = first
                .is_some_and(|first| first.is_ok_and(|first| first.of == original.start && first.inlined_at.is_none()));
            match opens || placement.copy_of(original.start) == Some(span.start) {
                true => copy.main = Some(span.in_file()),
                false => copy.others.push(span.in_file()),
            }
        }
        copies.into_values().collect()
    }

    fn has_entry_jump(&self, program: &Program, entry: Addr) -> bool {
        const MOST_MARKER_BYTES: u64 = 32;
        let edits = Span::sized(entry, MOST_MARKER_BYTES + 1).select(&self.edits, |edit| edit.span.start);
        let only_markers_before =
            |at| program.decode(Span::new(entry, at)).iter().all(|insn| matches!(insn.role, Role::Marker | Role::Nop));
        edits.first().is_some_and(|edit| edit.kind == EditKind::Redirect && only_markers_before(edit.span.start))
    }
}
