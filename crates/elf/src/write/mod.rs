//! Writes an image again with new segments, so that it looks as if a linker had written it.
//!
//! ```text
//! headers | old segments | writable (counters) | code | read-only | unloaded sections | section headers
//! ```
//!
//! The old segments keep their addresses, and lose only their [`holes`]. Addresses come first, since the new bytes depend on them: [`Extension`]
//! places the writable data and the code, [`ReadOnly`] places each table as it is added, and [`write`] joins them.

mod assemble;
mod dynamic_symbols;
mod extension;
mod headroom;
mod holes;
mod in_place;
mod interpreter;
mod output;
mod sections;
mod symbols;
mod trailer;
mod unloaded;

use hotfold_base::{Addr, Span};

use crate::Named;

pub use assemble::write;
pub use dynamic_symbols::{SYMBOL_TABLES, before_growth};
pub use extension::{Extension, Growth, ReadOnly};
pub use headroom::MOVABLE_TABLES;
pub use in_place::{Replacement, write_in_place};
pub use sections::{CODE_SECTION, COUNTERS_SECTION, REPLACED_PREFIX};
pub use symbols::Strings;
pub use trailer::Trailer;
pub use unloaded::{
    Symbols, Unloaded, add_unloaded, debug_file, object_file, symbol_sections, symbols_for, symbols_in,
};

/// What an output holds that its input did not.
pub struct Additions<'a> {
    /// To be loaded at [`Extension::code`].
    pub code: Vec<u8>,
    pub read_only: ReadOnly<'a>,
    /// New contents for loaded bytes of the input.
    pub patches: Vec<(Addr, Vec<u8>)>,
    pub entry: Option<Addr>,
    /// A new `DT_INIT`. [`Growth::needs_init`] must have asked for it.
    pub init: Option<Addr>,
    /// Sorted by the original's address.
    pub copies: Vec<CopiedFunction>,
    /// The parts of the code that `dladdr` is to name, ascending.
    pub exported: Vec<Named>,
    /// Generated code, by name.
    pub routines: Vec<(&'static str, Span)>,
}

/// Where the symbols of a function go.
pub struct CopiedFunction {
    pub original: Span,
    /// The copy of its entry, which takes its name.
    pub main: Option<Span>,
    /// Copies of other parts of it.
    pub others: Vec<Span>,
    /// The starts of the functions that are folded into this one.
    pub folded: Vec<Addr>,
    /// Whether the old entry now jumps to the copy.
    pub redirected: bool,
}
