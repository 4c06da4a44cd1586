//! The order of a kernel's checks.

use hotfold_elf::Image;
use hotfold_records::{AddressMap, CutPoint, Edit, Fragment, Purpose, Run, Witness, WitnessedFragment};

use super::{Kernel, Sites, arrivals, cfi, kallsyms, orc, relocations, tables};
use crate::cut_points::CutPoints;
use crate::output::prove_all;
use crate::proof::Context;
use crate::{Error, Files, OutputSections, Unwinding};

/// Returns how many instructions it proved.
///
/// The checks of the tables go by the address map, so that has to be proved too: each of its runs starts at a cut point.
pub(crate) fn verify(input: &Image, output: &Image, map: &AddressMap) -> Result<usize, Error> {
    let sites = Sites::read(input, output)?;
    let (files, layout) = (Files::new(input, output, Some(&sites)), OutputSections::default());
    let cut_points: Vec<_> = map.fragments.iter().map(encoded_cut_points).collect::<Result<_, _>>()?;
    let fragments =
        map.fragments.iter().zip(&cut_points).map(|(&Fragment { span, function, .. }, encoded_cut_points)| {
            WitnessedFragment { span, purpose: Purpose::Copy, function, encoded_cut_points }
        });
    let witness = Witness { fragments: fragments.collect() };
    let unwinding = Unwinding::check(&files, &witness.fragments, layout.code)?;
    let code = map.fragments.iter().map(|fragment| fragment.span).collect();
    let context = Context::plain(files, &unwinding, CutPoints::new(&witness, code, &map.edits));
    let instructions = prove_all(&context, &witness, &layout, &map.edits)?;
    check(&context, map).map(|()| instructions)
}

fn encoded_cut_points(fragment: &Fragment) -> Result<Vec<u8>, hotfold_records::Error> {
    let point = |run: &Run| CutPoint::plain((run.span.start - fragment.span.start) as u32, run.of);
    Ok(CutPoint::encode_all(&Vec::from_iter(fragment.runs()?.iter().map(point)), fragment.function))
}

fn check(context: &Context, map: &AddressMap) -> Result<(), Error> {
    let kernel = Kernel::new(context, map)?;
    kernel.check_copies()?;
    let symbol_tables = kallsyms::check(&kernel)?;
    let mut rewritten = tables::check(&kernel)?;
    rewritten.extend(cfi::check(&kernel)?);
    rewritten.extend(orc::check(&kernel)?);
    rewritten.extend(symbol_tables.old_spans());
    let fields = arrivals::check(&kernel, &rewritten, &symbol_tables)?;
    relocations::check(&kernel)?;

    let mut added: Vec<_> = kernel.fragments.iter().map(|fragment| kernel.with_prefix(fragment)).collect();
    added.extend(symbol_tables.spilled());
    kernel.check_room(&mut added)?;
    let edits = map.edits.iter().map(Edit::span);
    kernel.check_other_bytes([rewritten, fields, added, edits.collect()].concat())
}
