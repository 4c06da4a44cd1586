//! Checks that an output does what its input does, with none of the code that wrote it.
//!
//! The check is a bisimulation. Every claim stands for a position in the original, and every old address for itself.
//! Wherever control can go next in the output, it must arrive at something that stands for where it would go in the
//! original. Every other byte must be unchanged.
//!
//! Some things cannot be seen from here, and rest on the analysis: which table a switch uses and how long that is, and
//! that no computed address leads into the middle of a redirect.

mod arrivals;
mod claims;
mod edits;
mod error;
mod exports;
mod file;
mod flags;
mod frames;
mod handlers;
mod kernel;
mod lookups;
mod positions;
mod registers;
mod reservations;
mod routines;
mod rows;
mod twins;

use hotfold_base::{Addr, Span};
use hotfold_elf::{Guards, Image};
use hotfold_isa::check::{Check, Far, Loaded};
use hotfold_isa::{Effect, Flow, Insn, Isa};
use hotfold_records::Claims;
use rayon::prelude::*;

pub use error::{Error, Rule};
use error::{Require, require};
use file::Layout;
use frames::Unwinding;
use positions::Positions;

/// How much was checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub fragments: usize,
    /// Instructions of the original that were compared with a copy.
    pub instructions: usize,
    pub edits: usize,
}

/// Checks `output` against `input`. Of several faults, the same one is reported at any thread count.
pub fn verify(input: &Image, output: &Image) -> Result<Report, Error> {
    let section = output.section(Claims::SECTION).ok_or(Error::NoClaims)?;
    let claims = Claims::parse(output.contents(section))?;
    if input.machine != output.machine || claims.original_id != &*input.identity() {
        return Err(Error::OtherInput);
    }
    let sites = input.is_kernel().then(|| kernel::Sites::read(input, output)).transpose()?;
    let files = Files::new(input, output, sites.as_ref())?;
    let layout = if input.is_kernel() { Layout::default() } else { Layout::check(&files, &claims)? };
    let unwinding = Unwinding::check(&files, &claims.fragments, layout.code)?;
    let positions = Positions::new(files, &claims, &layout, &unwinding.old)?;

    let instructions = sum(&claims.fragments, |fragment| claims::check(&positions, &unwinding, &layout, fragment))?;
    each(&claims.edits, |edit| edits::check(&positions, &layout, edit))?;
    if input.is_kernel() {
        kernel::check(&positions, &claims)?;
    } else {
        routines::check_entries(&positions)?;
        arrivals::check(&files, &unwinding.old, &claims.edits)?;
    }
    Ok(Report { fragments: claims.fragments.len(), instructions, edits: claims.edits.len() })
}

/// The two files, and how to read their code.
#[derive(Clone, Copy)]
struct Files<'a> {
    input: &'a Image<'a>,
    output: &'a Image<'a>,
    isa: &'static dyn Isa,
    check: &'static dyn Check,
    guards: Guards,
    kernel: Option<&'a kernel::Sites>,
}

/// An unconditional jump of the output, to an address that its bytes give.
struct Jump {
    end: Addr,
    target: Addr,
    far: Option<Far>,
}

impl<'a> Files<'a> {
    fn new(input: &'a Image<'a>, output: &'a Image<'a>, kernel: Option<&'a kernel::Sites>) -> Result<Self, Error> {
        let backend = hotfold_isa::for_machine(input.machine).zip(hotfold_isa::check::for_machine(input.machine));
        let (isa, check) = backend.or_break(input.entry, Rule::Unsupported)?;
        Ok(Self { input, output, isa, check, guards: input.guards(), kernel })
    }

    /// The input from `addr` to the end of its segment.
    fn old_code(&self, addr: Addr) -> Loaded<'a> {
        Loaded { addr, bytes: self.input.bytes_from(addr) }
    }

    fn old_insn(&self, addr: Addr) -> Option<Insn> {
        // A jump to a weak function that is absent leads to the ELF header.
        let is_header = self.kernel.is_none() && addr < self.input.span().start + file::FILE_HEADER_SIZE;
        let mut insn = self.check.first(self.old_code(addr)).filter(|_| !is_header);
        self.revise(insn.as_mut_slice());
        insn
    }

    /// Makes instructions of the input what they are once a kernel has patched them.
    fn revise(&self, insns: &mut [Insn]) {
        self.kernel.iter().for_each(|sites| insns.iter_mut().for_each(|insn| sites.revise(insn)));
    }

    fn old_effect(&self, insn: &Insn) -> Effect {
        self.isa.effect(insn, self.input.read(insn.span()).unwrap_or_default())
    }

    /// If all of `code` is the operation of the original's `insn`, what it has for the target.
    fn target_of_like(&self, insn: &Insn, code: Loaded) -> Option<Addr> {
        match insn.flow {
            Flow::Invalid => None,
            Flow::Jump => {
                let jump = self.check.first(code).filter(|jump| usize::from(jump.len) == code.bytes.len())?;
                (jump.flow == Flow::Jump).then_some(jump.target)
            }
            Flow::Branch => Some(self.check.branch(self.old_code(insn.addr), code).filter(|it| !it.inverted)?.target),
            _ => self.check.copy(insn, self.input.read(insn.span())?, code),
        }
    }

    fn new_code(&self, addr: Addr) -> Loaded<'a> {
        Loaded { addr, bytes: self.output.bytes_from(addr) }
    }

    fn new_insn(&self, addr: Addr) -> Option<Insn> {
        self.check.first(self.new_code(addr))
    }

    fn new_jump(&self, addr: Addr) -> Option<Jump> {
        if let Some(far) = self.check.far(self.new_code(addr)) {
            return Some(Jump { end: far.end, target: far.target, far: Some(far) });
        }
        let jump = self.new_insn(addr).filter(|insn| insn.flow == Flow::Jump)?;
        Some(Jump { end: jump.end(), target: jump.target, far: None })
    }

    fn require_traps(&self, span: Span) -> Result<(), Error> {
        let trap = self.isa.conventions().trap;
        let bytes = self.output.read(span).or_break(span.start, Rule::Unclaimed)?;
        let mut starts = bytes.chunks(trap.len()).zip((0..).step_by(trap.len()));
        starts.try_for_each(|(bytes, offset)| require(bytes == trap, span.start + offset, Rule::Unclaimed))
    }
}

/// Checks `items` in parallel. Returns the sum of the results, or the error of the first item that has one.
fn sum<T: Sync>(items: &[T], check: impl Fn(&T) -> Result<usize, Error> + Sync + Send) -> Result<usize, Error> {
    items.par_iter().map(check).reduce(|| Ok(0), |earlier, later| Ok(earlier? + later?))
}

fn each<T: Sync>(items: &[T], check: impl Fn(&T) -> Result<(), Error> + Sync + Send) -> Result<(), Error> {
    sum(items, |item| check(item).map(|()| 0)).map(drop)
}
