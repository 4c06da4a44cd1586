//! From a plan to the bytes of a `vmlinux`.

use hotfold_elf::write::{Replacement, Unloaded, write_in_place};
use hotfold_program::Program;
use hotfold_records::{AddressMap, BlockCounts, Stats};
use hotfold_rewrite::Plan;

use crate::cfi::Preambles;
use crate::layout::MovedCode;
use crate::loaded::Loaded;
use crate::relocations::NewSymbols;
use crate::{Error, Kernel, kallsyms, orc, retire};

/// The tables that may not fit.
pub(crate) struct GrownTables {
    preambles: Preambles,
    orc: Option<Vec<orc::Row>>,
    kallsyms: Option<kallsyms::Rebuilt>,
}

impl Kernel<'_> {
    /// `plan` must come from this kernel's [`optimize`](Self::optimize) or [`scramble`](Self::scramble).
    pub fn write(&self, program: &Program, plan: &Plan) -> Result<Vec<u8>, Error> {
        let (layout, mut out) = (self.place(program, plan)?, Loaded::new(self.image));
        for function in &layout.moved {
            let (start, prefix) = (function.fragment.span.start, self.symbols.prefix(function.old.start));
            out.copy(prefix, start.offset(-(prefix.len() as i64)));
            out.put(start, &function.bytes);
        }
        let edits = retire::write(self, program, &layout, &mut out)?;
        self.tables.iter().try_for_each(|table| table.write(&layout, &mut out))?;
        let grown = self.grown_tables(program, &layout)?;
        grown.preambles.write(&mut out);
        if let Some((orc, rows)) = self.orc.as_ref().zip(grown.orc) {
            orc.write(&rows, &mut out);
        }
        if let Some((kallsyms, rebuilt)) = self.kallsyms.as_ref().zip(grown.kallsyms.as_ref()) {
            kallsyms.write(rebuilt, program, &mut out)?;
        }

        let symbols = NewSymbols::new(self, &layout, grown.kallsyms.as_ref().map_or(&[], |rebuilt| &rebuilt.arrays));
        let relocations =
            (0..self.image.sections.len()).map(|section| symbols.relocations(self, &layout, &out, section));
        let map = AddressMap { original_id: &self.image.identity(), fragments: layout.fragments(), edits };
        // A kernel has no room to load these.
        let records = [
            (AddressMap::SECTION, map.encode()),
            (BlockCounts::SECTION, plan.block_counts().to_vec()),
            (Stats::SECTION, plan.stats.encode()),
        ];
        let added =
            records.into_iter().filter(|record| !record.1.is_empty()).map(|(name, bytes)| Unloaded::new(name, bytes));
        let (relocations, added) = (relocations.collect(), added.collect());
        Ok(write_in_place(self.image, Replacement { loaded: out.bytes, symbols: symbols.all(), relocations, added })?)
    }

    pub(crate) fn grown_tables(&self, program: &Program, layout: &MovedCode) -> Result<GrownTables, Error> {
        let (orc, kallsyms) = rayon::join(
            || self.orc.as_ref().map(|orc| orc.rebuild(self, program, layout)).transpose(),
            || self.kallsyms.as_ref().map(|kallsyms| kallsyms.rebuild(self.image, &self.symbols, layout)).transpose(),
        );
        Ok(GrownTables { preambles: Preambles::assign(self, layout)?, orc: orc?, kallsyms: kallsyms? })
    }
}
