//! The address map: what each new or changed byte of an output stands for in the original.
//!
//! Debug information, profiles and backtraces are translated through it. Its section and its magic number keep the word
//! that the first release stored.

use hotfold_base::{Addr, Span};

use crate::Fragment;

/// A change to the old bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edit<'a> {
    pub at: Addr,
    pub kind: EditKind,
    /// What the input holds there, and so the length of the edit.
    pub original: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EditKind {
    /// A jump to code that stands for `at`: an entry jump or an on-ramp.
    Redirect,
    /// A 32-bit entry of a switch table, counted from `base`, that now leads to code which stands for its old target.
    TableEntry { base: Addr },
    /// A 64-bit code address, in data or in a relocation, that now leads to code which stands for its old value.
    Label,
    /// Traps, over code that nothing should reach any more.
    Trap,
    /// A direct jump, branch or call that now leads to code which stands for its old target.
    Retarget,
}

impl Edit<'_> {
    pub fn span(&self) -> Span {
        Span::sized(self.at, self.original.len() as u64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressMap<'a> {
    /// The build id of the input, or the hash that stands in for one.
    pub original_id: &'a [u8],
    /// Ascending and disjoint, as are the edits.
    pub fragments: Vec<Fragment<'a>>,
    pub edits: Vec<Edit<'a>>,
}

impl AddressMap<'_> {
    pub const SECTION: &'static str = ".hotfold.claims";
}
