//! The generated routines and veneers, and the ways by which the loader enters the file.
//!
//! A routine has no original to be compared with. What is checked is that control stays inside it up to its one exit.

use hotfold_base::Addr;
use hotfold_elf::abi;
use hotfold_isa::Flow;
use hotfold_records::{Claim, ClaimKind};

use crate::positions::Position;
use crate::{Error, Positions, Require, Rule, require};

pub(crate) fn check(positions: &Positions, claim: &Claim) -> Result<(), Error> {
    let (files, at) = (positions.files, claim.span.start);
    if claim.kind == ClaimKind::Jump {
        return veneer(positions, claim);
    }
    let is_routine = matches!(claim.kind, ClaimKind::Startup | ClaimKind::Recorder);
    require(is_routine && claim.inlined_at.is_none(), at, Rule::Unsupported)?;
    let mut insns = Vec::new();
    files.isa.decode(files.output.read(claim.span).or_break(at, Rule::Misplaced)?, at, &mut insns);
    let (exit, body) = insns.split_last().or_break(at, Rule::Misplaced)?;
    for insn in body {
        let stays_inside = match insn.flow {
            Flow::Next => true,
            Flow::Jump | Flow::Branch => insns.binary_search_by_key(&insn.target, |insn| insn.addr).is_ok(),
            _ => false,
        };
        require(stays_inside, insn.addr, Rule::Routine)?;
    }
    if claim.of == Addr(0) {
        return require(exit.flow == Flow::Return, exit.addr, Rule::Routine);
    }
    require(claim.kind == ClaimKind::Startup && exit.flow == Flow::Jump, exit.addr, Rule::Routine)?;
    require(!claim.span.contains(exit.target), exit.addr, Rule::NoProgress)?;
    positions.require_successor(exit.addr, exit.target, claim.of)
}

/// Like a linker's, a veneer belongs to no function and has no unwind entry.
fn veneer(positions: &Positions, claim: &Claim) -> Result<(), Error> {
    let at = claim.span.start;
    let jump =
        positions.files.new_jump(at).filter(|jump| jump.end == claim.span.end).or_break(at, Rule::Instruction)?;
    positions.require_jump(at, &jump, claim.of)?;
    positions.require_progress(at, jump.target, Position::at(claim.of))
}

/// The entry point and `DT_INIT` must stand for the old ones. Start-up code that only returns stands for none.
pub(crate) fn check_entries(positions: &Positions) -> Result<(), Error> {
    let [old, new] = [positions.files.input, positions.files.output]
        .map(|image| [image.entry, image.dynamic.address(abi::DT_INIT).unwrap_or_default()]);
    old.into_iter().zip(new).try_for_each(|(old, new)| positions.require_successor(new, new, old))
}
