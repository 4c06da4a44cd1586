//! Looks for ways by which the original could arrive in the middle of a redirect, or read one as data.

use hotfold_base::{Addr, Directory, Span};
use hotfold_elf::unwind::{Frames, Lsda};
use hotfold_elf::{RelocationKind, Symbol};
use hotfold_isa::{Flow, Insn, Reference};
use hotfold_records::{Edit, EditKind};

use crate::{Error, Files, Rule, each, require};

pub(crate) struct Arrivals<'a> {
    files: Files<'a>,
    frames: &'a Frames<'a>,
    edits: &'a [Edit<'a>],
    redirects: Vec<Span>,
    directory: Directory,
}

impl<'a> Arrivals<'a> {
    pub fn new(files: Files<'a>, frames: &'a Frames<'a>, edits: &'a [Edit<'a>]) -> Self {
        let redirects: Vec<_> = edits.iter().filter(|edit| edit.kind == EditKind::Redirect).map(Edit::span).collect();
        Self { files, frames, edits, directory: Directory::new(&redirects, |redirect| redirect.start), redirects }
    }

    fn redirect_at(&self, addr: Addr) -> Option<Span> {
        let last = self.directory.last_up_to(&self.redirects, addr, |redirect| redirect.start)?;
        Some(self.redirects[last]).filter(|redirect| redirect.contains(addr))
    }

    fn is_a_middle(&self, addr: Addr) -> bool {
        self.redirect_at(addr)
            .is_some_and(|redirect| addr - redirect.start >= self.files.isa.conventions().instruction_align)
    }

    /// Checks all that names an address other than in code.
    pub fn check_tables(&self, symbols: &[Symbol]) -> Result<(), Error> {
        let avoid = |addr, what| require(!self.is_a_middle(addr), addr, Rule::IntoRedirect(what));
        each(symbols, |symbol| avoid(symbol.addr, "a symbol"))?;
        each(&self.files.input.relocations()?, |relocation| match relocation.kind {
            RelocationKind::Relative | RelocationKind::Resolver => avoid(Addr(relocation.addend), "a relocation"),
            _ => Ok(()),
        })?;
        each(&self.frames.fdes, |fde| {
            let sites =
                Lsda::parse(self.files.input, fde).ok().flatten().map(|lsda| lsda.call_sites).unwrap_or_default();
            sites.iter().filter_map(|site| site.landing_pad).try_for_each(|pad| avoid(pad, "a landing pad"))
        })
    }

    /// Checks the instructions of `function`, up to the first bytes that are none: what follows may be data.
    pub fn check_function(&self, function: Span, is_described: bool, insns: &[Insn]) -> Result<(), Error> {
        let is_code = |addr| self.frames.covering(addr).is_some();
        let edits = function.select(self.edits, |edit| edit.at);
        // Most branches stay in their function, and most functions have no redirect. One before it may reach in, though.
        let intact =
            if edits.is_empty() && self.redirect_at(function.start).is_none() { function } else { Span::default() };
        for edit in edits {
            // Only where an unwind entry says that it is all code is a sweep sure to find each instruction.
            let is_an_instruction = || insns.binary_search_by_key(&edit.at, |insn| insn.addr).is_ok();
            require(edit.kind != EditKind::Retarget || is_an_instruction() || !is_code(edit.at), edit.at, Rule::Edit)?;
            // A function's type hash has the form of instructions that run on into it.
            let is_a_prefix = || !is_described && insns.iter().all(|insn| insn.flow == Flow::Next);
            require(edit.kind != EditKind::Redirect || !is_a_prefix(), edit.at, Rule::Data)?;
        }
        for insn in insns.iter().take_while(|insn| insn.flow != Flow::Invalid) {
            if insn.reference == Reference::Access && self.redirect_at(insn.target).is_some() {
                require(!is_code(insn.addr), insn.target, Rule::Data)?;
            }
            if insn.destination().is_some_and(|target| !intact.contains(target) && self.is_a_middle(target)) {
                let is_overwritten = Span::find(self.edits, insn.addr, Edit::span).is_some();
                // Text after a function decodes as branches too, but those seldom lead to an instruction.
                let is_data = !is_code(insn.addr) && !self.starts_a_covered_insn(insn.target);
                require(is_overwritten || is_data, insn.target, Rule::IntoRedirect("a branch of the old code"))?;
            }
        }
        Ok(())
    }

    /// Whether one of the instructions that a redirect overwrote starts at `addr`.
    fn starts_a_covered_insn(&self, addr: Addr) -> bool {
        let first = self.redirect_at(addr).map(|redirect| redirect.start);
        let starts = std::iter::successors(first, |&at| Some(self.files.old_insn(at)?.end()));
        starts.take_while(|&at| at <= addr).any(|at| at == addr)
    }
}
