//! The code that maps the counts file, and the ways by which the loader enters the output.
//!
//! That code has no original, and makes system calls. What is checked is that control stays inside it up to its one exit.

use hotfold_base::Addr;
use hotfold_elf::abi;
use hotfold_isa::Flow;
use hotfold_records::WitnessedFragment;

use crate::proof::{Context, Prover};
use crate::{Error, Require, Rule, require};

pub(crate) fn check(context: &Context, fragment: &WitnessedFragment) -> Result<(), Error> {
    let (files, at) = (context.files, fragment.span.start);
    let points = fragment.cut_points().map_err(hotfold_records::Error::from)?;
    let origin =
        points.first().filter(|first| points.len() == 1 && first.offset == 0).or_break(at, Rule::Witness)?.addr;
    let mut insns = Vec::new();
    files.isa.decode_each(files.output.read(fragment.span).or_break(at, Rule::Misplaced)?, at, &mut insns);
    let (exit, body) = insns.split_last().or_break(at, Rule::Misplaced)?;
    for insn in body {
        let stays_inside = match insn.flow {
            Flow::Next => true,
            Flow::Jump | Flow::Branch => insns.binary_search_by_key(&insn.target, |insn| insn.addr).is_ok(),
            _ => false,
        };
        require(stays_inside, insn.addr, Rule::Startup)?;
    }
    if origin == Addr(0) {
        return require(exit.flow == Flow::Return, exit.addr, Rule::Startup);
    }
    require(exit.flow == Flow::Jump, exit.addr, Rule::Startup)?;
    require(!fragment.span.contains(exit.target), exit.addr, Rule::NoProgress)?;
    Prover::new(context).edge(exit.addr, exit.target, origin)
}

/// The entry point and `DT_INIT` must stand for the old ones. Start-up code that only returns stands for none.
pub(crate) fn check_entries(context: &Context) -> Result<(), Error> {
    let [old, new] = [context.files.input, context.files.output]
        .map(|image| [image.entry, image.dynamic.address(abi::DT_INIT).unwrap_or_default()]);
    old.into_iter().zip(new).try_for_each(|(old, new)| Prover::new(context).edge(new, new, old))
}
