//! Where the moved functions are, and where each of their instructions has gone.

use hotfold_base::{Addr, OutputAddr, OutputSpan, Span};
use hotfold_program::Program;
use hotfold_records::{Fragment, Run, RunKind};
use hotfold_rewrite::{Placed, Plan};

use crate::Error;
use crate::room::Room;
use crate::symbols::Symbols;

/// As the compiler aligns them.
const FUNCTION_ALIGN: u64 = 16;
/// Copies further apart than this lie in different gaps.
const WIDEST_PADDING: u64 = 128;

pub(crate) struct Moved<'p> {
    pub old: Span,
    pub fragment: Fragment<'p>,
    pub bytes: Vec<u8>,
    pub runs: Vec<Run>,
}

pub(crate) struct MovedCode<'p> {
    /// Sorted by their old address.
    pub moved: Vec<Moved<'p>>,
    /// What the copies have left.
    pub room: Room,
    placed: Placed<'p>,
    /// The old bytes that have a copy, and where that starts. Sorted.
    copied: Vec<(Span, Addr)>,
}

impl<'p> MovedCode<'p> {
    pub fn new(program: &Program, symbols: &Symbols, mut room: Room, plan: &'p Plan) -> Result<Self, Error> {
        let allot = |function, size, align: u64| {
            let span = room.take(symbols.prefix(function).len(), size, align.max(FUNCTION_ALIGN))?;
            Some(OutputSpan::sized(OutputAddr(span.start), size))
        };
        let placed = plan.place(program, allot).ok_or(Error::NoRoom)?;
        let moved = placed.link()?.into_iter().map(|(fragment, bytes)| {
            let id = program.function_starting_at(fragment.function).ok_or(Error::NoCopy(fragment.function))?;
            let runs = fragment.runs().map_err(hotfold_elf::Error::from)?;
            Ok(Moved { old: program.functions[id].span, fragment, bytes, runs })
        });
        let mut moved = moved.collect::<Result<Vec<_>, Error>>()?;
        moved.sort_by_key(|function| function.old);

        let copied = moved.iter().flat_map(|function| &function.runs).filter_map(|run| match run.kind {
            RunKind::Copy => Some((Span::sized(run.of, run.span.len()), run.span.start)),
            RunKind::Branch => Some((Span::sized(run.of, 1), run.span.start)),
            _ => None,
        });
        let mut copied: Vec<_> = copied.collect();
        copied.sort_unstable();
        Ok(Self { moved, room, placed, copied })
    }

    /// The moved function that `addr` was in.
    pub fn function_at(&self, addr: Addr) -> Option<&Moved<'p>> {
        Span::find(&self.moved, addr, |function| function.old).map(|index| &self.moved[index])
    }

    /// Where the byte at `addr` is now. Of a branch only the first has a place, and of a direct jump none.
    pub fn byte(&self, addr: Addr) -> Result<Addr, Error> {
        let copy = Span::find(&self.copied, addr, |run| run.0).map(|index| self.copied[index]);
        self.or_unmoved(addr, copy.map(|(old, new)| new + (addr - old.start)))
    }

    /// Where control goes now that went to the block at `addr`.
    pub fn block(&self, addr: Addr) -> Result<Addr, Error> {
        self.or_unmoved(addr, self.placed.copy_of(addr).map(|copy| copy.0))
    }

    fn or_unmoved(&self, addr: Addr, copy: Option<Addr>) -> Result<Addr, Error> {
        copy.or_else(|| self.function_at(addr).is_none().then_some(addr)).ok_or(Error::NoCopy(addr))
    }

    /// In the order of their addresses.
    pub fn fragments(&self) -> Vec<Fragment<'p>> {
        let mut fragments: Vec<_> = self.moved.iter().map(|function| function.fragment).collect();
        fragments.sort_by_key(|fragment| fragment.span);
        fragments
    }

    /// Where the new code ends in each gap.
    pub fn ends(&self) -> Vec<Addr> {
        let fragments = self.fragments();
        let runs = fragments.chunk_by(|lower, higher| higher.span.start - lower.span.end <= WIDEST_PADDING);
        runs.filter_map(|run| Some(run.last()?.span.end)).collect()
    }
}
