use hotfold_base::Addr;
use hotfold_elf::Image;
use hotfold_program::Program;
use hotfold_records::{Stats, Tallied};

/// A program, its profile, and what hotfold makes of them.
pub struct Subject<'a> {
    /// What the page calls the program.
    pub name: &'a str,
    pub program: &'a Program<'a>,
    /// With the shapes that `program` gives.
    pub profile: &'a [Tallied],
    pub output: &'a Image<'a>,
    pub stats: &'a Stats,
    /// The start of each function that uses the copy of an identical one, and the start of that one.
    pub folded: &'a [(Addr, Addr)],
}
