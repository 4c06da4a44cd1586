//! What the caller knows about a program, and its bytes do not show.

use hotfold_base::Span;
use hotfold_elf::Symbol;
use hotfold_isa::Insn;

use crate::Xref;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The functions that overlap any of these are pinned at the user's request.
    pub skipped: Vec<Span>,
}

/// Changes consecutive decoded instructions to what they mean once the program has patched them.
pub type Revise = Box<dyn Fn(&mut [Insn]) + Send + Sync>;

/// What a program that describes its own code, as a kernel does, says in place of the guesses of the analysis.
pub struct Constraints<'a> {
    /// A symbol for each function. No others are searched for.
    pub functions: Vec<Symbol<'a>>,
    /// All those that no instruction makes.
    pub xrefs: Vec<Xref>,
    pub revise: Revise,
    /// A function moves with all of its instructions, so even filler needs a block.
    pub moves_whole: bool,
    /// No mere number is as large as the program's addresses.
    pub constants_are_addresses: bool,
}
