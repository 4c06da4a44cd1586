//! From a plan to the bytes of a file.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::{NewFde, write_tables};
use hotfold_elf::write::{self, Additions, CopiedFunction, Extension, Growth, ReadOnly};
use hotfold_isa::Role;
use hotfold_program::Program;
use hotfold_records::{BlockCounts, Claims, Edit, EditKind, Fragment, Stats};
use hotfold_restore::Record;
use rayon::prelude::*;

use crate::instrument::{Hooks, Runtime};
use crate::placement::Placement;
use crate::{Error, Plan, exports, own_tables, reach, sframe};

impl Plan {
    pub fn write(mut self, program: &Program) -> Result<Vec<u8>, Error> {
        let image = program.image;
        if image.position_independent && program.frames.has_absolute_pointers() {
            let cause = "its unwind tables hold absolute addresses; build all of its code with -fPIC";
            return Err(hotfold_elf::Error::Unsupported(cause.into()).into());
        }
        let runtime = self.runtime.take();
        let extension = Extension::plan(image, runtime.as_ref().map_or(Growth::default(), Runtime::growth))?;
        // The routines refer to data that comes after them, so they are assembled twice: first just for their size.
        let routines =
            runtime.as_ref().map(|runtime| runtime.routines(program, extension.counters.start, extension.code));
        let routines = routines.transpose()?.unwrap_or_default();
        reach::bridge(program, &mut self.pieces, &routines, extension.code)?;
        let first_routine = self.pieces.len();
        self.pieces.extend(routines);
        let mut placement = Placement::new(program.isa, &self.pieces, extension.code);
        let mut read_only = extension.read_only(image, placement.span.len());
        let mut hooks = Hooks::default();
        if let Some(runtime) = runtime {
            let routines = runtime.routines(program, extension.counters.start, read_only.next_addr())?;
            self.pieces.splice(first_routine.., routines);
            hooks = runtime.install(&placement.spans[first_routine..], &mut read_only);
            (placement.counters, placement.recorder) = (extension.counters.start, hooks.recorder);
        }

        placement.own_tables = own_tables::add(program, &self.pieces, &placement, &mut read_only)?;

        let patches = self.edits.par_iter().map(|edit| Ok((edit.span.start, placement.edit(program, edit)?)));
        let (tables, (code, copies, patches)) = rayon::join(
            || self.add_tables(program, &placement, &mut read_only),
            || (placement.link(&self.pieces), self.copied_functions(program, &placement), patches.collect::<Vec<_>>()),
        );
        tables?;
        let sharers = self.pieces.iter().map(|piece| &piece.sharers[..]);
        let exported = exports::names(program, self.fragments(&placement).zip(sharers));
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
        // Memory is at its peak while the file is put together.
        drop(placement);
        drop(self);
        Ok(write::write(image, &extension, additions)?)
    }

    fn fragments(&self, placement: &Placement) -> impl Iterator<Item = Fragment<'_>> {
        let placed = self.pieces.iter().zip(&placement.spans);
        placed.map(|(piece, &span)| Fragment { span, function: piece.function, encoded_claims: &piece.claims })
    }

    fn add_tables(&self, program: &Program, placement: &Placement, read_only: &mut ReadOnly) -> Result<(), Error> {
        let (mut exception_tables, mut fdes, origin) = (Vec::new(), Vec::new(), read_only.next_addr());
        for (unwind, &span) in
            self.pieces.iter().zip(&placement.spans).filter_map(|(piece, span)| Some((piece.unwind.as_ref()?, span)))
        {
            let lsda = unwind.lsda.as_ref().map(|lsda| lsda.append(&mut exception_tables, origin)).transpose()?;
            fdes.push(NewFde { span, cie: unwind.cie, lsda, instructions: &unwind.instructions });
        }
        read_only.add(".hotfold.except_table", exception_tables);
        let tables = write_tables(&program.frames, &fdes, read_only.next_addr())?;
        read_only.add(".eh_frame", tables.eh_frame);
        read_only.add(".eh_frame_hdr", tables.eh_frame_hdr);

        let fragments = self.fragments(placement);
        let original = |span| program.image.read(span).unwrap_or_default();
        let edits =
            self.edits.iter().map(|edit| Edit { at: edit.span.start, kind: edit.kind, original: original(edit.span) });
        let claims =
            Claims { original_id: &program.image.identity(), fragments: fragments.collect(), edits: edits.collect() };
        let sframe = sframe::extended(program.image, &claims.fragments, read_only.next_addr());
        read_only.add(sframe::SECTION, sframe.unwrap_or_default());
        read_only.add(Claims::SECTION, claims.encode());
        read_only.add(Record::SECTION, Record::of(program.image, &program.frames).encode());
        read_only.add(BlockCounts::SECTION, self.block_counts.clone());
        read_only.add(Stats::SECTION, self.stats.encode());
        Ok(())
    }

    fn copied_functions(&self, program: &Program, placement: &Placement) -> Vec<CopiedFunction> {
        // In the order of the old code, the look-ups stay in the cache.
        let mut pieces: Vec<_> = self.pieces.iter().zip(&placement.spans).collect();
        pieces.sort_by_key(|(piece, _)| piece.function);
        let mut copies = BTreeMap::new();
        for (piece, &span) in pieces {
            let Some(id) = program.function_starting_at(piece.function) else { continue };
            let original = program.functions[id].span;
            let copy = copies.entry(id).or_insert_with(|| CopiedFunction {
                original,
                main: None,
                others: Vec::new(),
                sharers: piece.sharers.clone(),
                redirected: self.has_entry_jump(program, original.start),
            });
            let first = Fragment { span, function: piece.function, encoded_claims: &piece.claims }.cursor().next();
            let opens = first
                .is_some_and(|first| first.is_ok_and(|first| first.of == original.start && first.inlined_at.is_none()));
            match opens || placement.copy_of(original.start) == Some(span.start) {
                true => copy.main = Some(span),
                false => copy.others.push(span),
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
