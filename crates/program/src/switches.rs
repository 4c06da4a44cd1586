//! What is known of a function's switch tables. [`tables`](crate::tables) finds that out.

use hotfold_base::{Addr, Span};
use hotfold_isa::Extend;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub format: Format,
    /// What each entry leads to.
    pub targets: Vec<Addr>,
    /// How many of the entries are proven to belong to it.
    pub proven: usize,
    /// Whether its entries go nowhere but into its jumps.
    pub is_private: bool,
    /// How many jumps use it.
    pub jumps: usize,
}

/// Where a table is, and how to read it: `base + (entry << shift)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub addr: Addr,
    pub entry: Extend,
    pub shift: u8,
    /// `None` if the entries are whole addresses.
    pub base: Option<Addr>,
}

impl Table {
    pub fn span(&self) -> Span {
        Span::new(self.format.addr, self.format.entry_addr(self.targets.len()))
    }
}

impl Format {
    pub fn entry_addr(&self, index: usize) -> Addr {
        self.addr + index as u64 * u64::from(self.entry.size)
    }
}

/// The tables of one function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Switches {
    /// Sorted by address.
    pub tables: Vec<Table>,
    /// Each jump with the index of a table that it uses. Sorted.
    pub(crate) uses: Vec<(Addr, usize)>,
}

impl Switches {
    pub(crate) fn used_by(&self, jump: Addr) -> impl Iterator<Item = usize> {
        Span::sized(jump, 1).select(&self.uses, |entry| entry.0).iter().map(|entry| entry.1)
    }
}

/// A load from a switch table, and the jump in the same block that goes by it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub load: Addr,
    pub jump: Addr,
    pub table: Addr,
    /// For every index that the range check allows.
    pub targets: Vec<Addr>,
}
