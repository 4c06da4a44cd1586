//! Proves that an output does what its input does, with none of the code that wrote it.
//!
//! The [`proof`] is a bisimulation. Each cut point of the witness stands for a state of the original, and each old
//! address for itself. Wherever control can go in the output, it must have done what the original does and arrive at
//! something that stands for where that would be. Every other byte must be unchanged.
//!
//! Some things cannot be seen from here, and rest on the analysis: which table a switch uses and how long that is, that
//! no computed address leads into the middle of a redirect, and that no callee depends on the value of its return address.

mod arrivals;
mod cut_points;
mod edits;
mod error;
mod exports;
mod file;
mod files;
mod frames;
mod handlers;
mod identical;
mod identity;
mod kernel;
mod liveness;
mod output;
mod proof;
mod reservations;
mod rows;
mod startup;
mod survey;
mod symbolic;

use hotfold_base::Addr;
use hotfold_elf::{Image, Section, Symbol};
use hotfold_records::{AddressMap, Edit, OwnTable, Purpose, StoredMap, StoredWitness, Witness};

use crate::arrivals::Arrivals;
use crate::cut_points::CutPoints;
pub use crate::error::{Error, Rule, Unproved};
use crate::error::{Require, each, require};
use crate::file::OutputSections;
use crate::files::Files;
use crate::frames::Unwinding;
pub use crate::kernel::verify_boot_image;
use crate::liveness::Liveness;
use crate::proof::{Context, Subroutine};
use crate::reservations::Reservations;
use crate::survey::Survey;

/// How much was checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub fragments: usize,
    /// Instructions of the new code that were proved.
    pub instructions: usize,
    pub edits: usize,
}

/// Checks `output` against `input`. Of several faults, the same ones are reported at any thread count.
pub fn verify(input: &Image, output: &Image) -> Result<Report, Error> {
    let section = output.section(AddressMap::SECTION).ok_or(Error::NoAddressMap)?;
    let map = StoredMap::parse(output.contents(section))?;
    let map = map.view();
    if input.machine != output.machine || map.original_id != &*input.identity() {
        return Err(Error::OtherInput);
    }
    let instructions =
        if input.is_kernel() { kernel::verify(input, output, &map)? } else { verify_program(input, output, &map)? };
    Ok(Report { fragments: map.fragments.len(), instructions, edits: map.edits.len() })
}

fn verify_program(input: &Image, output: &Image, map: &AddressMap) -> Result<usize, Error> {
    let witness =
        StoredWitness::parse(output.contents(output.section(Witness::SECTION).ok_or(Error::NoWitness)?), map)?;
    let witness = witness.view();
    let files = Files::new(input, output, None);
    let layout = OutputSections::check(&files, &witness, map)?;
    let unwinding = Unwinding::check(&files, &witness.fragments, layout.code)?;
    let lost = unwinding.lost_entries(input, &layout.holes);
    let survey = survey(files, &unwinding, &map.edits, &lost)?;
    let used = survey.pointed_at.iter().find(|addr| lost.binary_search(addr).is_ok());
    used.map_or(Ok(()), |&at| Err(Error::Broken { at, rule: Rule::UnwindTableInUse }))?;
    identity::check_bounds(input, &witness, &survey.pointed_at)?;

    let subroutines = witness.fragments.iter().filter(|fragment| fragment.purpose == Purpose::Subroutine);
    let context = Context {
        liveness: Some(Liveness::new(files, &survey)),
        reservations: Reservations { files, exclusive_stores: &survey.exclusive_stores },
        subroutines: subroutines
            .map(|it| Subroutine::prove(&files, layout.counters, it.span))
            .collect::<Result<_, _>>()?,
        counters: layout.counters,
        own_tables: output.section(OwnTable::SECTION).map(Section::span).unwrap_or_default(),
        moved_pointers: edits::moved_pointers(&files, &layout, &map.edits, &survey.functions)?,
        ..Context::plain(files, &unwinding, CutPoints::new(&witness, vec![layout.code], &map.edits))
    };
    let instructions = output::prove_all(&context, &witness, &layout, &map.edits)?;
    startup::check_entries(&context).map(|()| instructions)
}

fn survey(files: Files, unwinding: &Unwinding, edits: &[Edit], watched: &[Addr]) -> Result<Survey, Error> {
    // Any other symbol is only a name, such as those with which annobin marks where each function ends.
    let mut symbols: Vec<_> = files.input.symbols().into_iter().filter(Symbol::is_function).collect();
    symbols.extend(files.input.dynamic_symbols());
    symbols.retain(Symbol::is_located);
    let arrivals = Arrivals::new(files, &unwinding.old, edits);
    arrivals.check_tables(&symbols)?;
    Survey::take(&files, &unwinding.old, &symbols, &arrivals, watched)
}
