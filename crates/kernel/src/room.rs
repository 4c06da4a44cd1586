//! Free addresses. New code must lie within the text, which alone the kernel maps, unwinds and patches as its own.

use hotfold_base::{Addr, Span};
use hotfold_program::Program;

use crate::symbols::{RESERVED, Symbols};

/// A run of equal bytes this long is the linker's padding. Any shorter one may be there for a purpose.
const SMALLEST_GAP: usize = 16 << 10;
/// Left at each end of a gap: the traps after a function stop speculation, and its markers keep their addresses.
const MARGIN: i64 = 64;

/// In the order in which they are used.
#[derive(Clone, Default)]
pub(crate) struct Room(pub Vec<Span>);

impl Room {
    /// What the build has reserved, and then the gaps from the lowest up. No gap reaches into `barred`.
    pub fn find(program: &Program, symbols: &Symbols, text: Span, barred: Span) -> Self {
        let within_margins = |span: Span| Span::new(span.start.offset(MARGIN), span.end.offset(-MARGIN));
        let reserved = symbols.between(RESERVED[0], RESERVED[1]).filter(|&span| text.covers(span));
        let mut end = text.start;
        let runs = program.image.read(text).unwrap_or_default().chunk_by(u8::eq).filter_map(|run| {
            end += run.len() as u64;
            (run.len() >= SMALLEST_GAP).then(|| Span::new(end.offset(-(run.len() as i64)), end))
        });
        let gaps = runs
            .flat_map(|run| outside(run, barred))
            .filter(|&run| reserved.is_none_or(|reserved| !reserved.overlaps(run)));

        let ranges = symbols.marked_ranges(text);
        let is_unused = |&gap: &Span| {
            let named = symbols.all.iter().filter(|symbol| symbol.is_located()).map(|symbol| symbol.span());
            !named.chain(ranges.iter().copied()).any(|span| span.overlaps(gap))
                && program.xrefs_in(gap).iter().all(|xref| xref.kind.is_guess())
        };
        Self(reserved.into_iter().chain(gaps).map(within_margins).filter(is_unused).collect())
    }

    pub fn size(&self) -> u64 {
        self.0.iter().map(|free| free.len()).sum()
    }

    /// The first place for `size` bytes that has `lead` more before it.
    pub fn take(&mut self, lead: u64, size: u64, align: u64) -> Option<Span> {
        self.0.iter_mut().find_map(|free| {
            let start: Addr = (free.start + lead).align_up(align);
            let span = Some(Span::sized(start, size)).filter(|&span| free.covers(span))?;
            free.start = span.end;
            Some(span)
        })
    }
}

/// The parts of `gap` below and above `barred` that are still large enough.
fn outside(gap: Span, barred: Span) -> impl Iterator<Item = Span> {
    let parts = [Span::new(gap.start, gap.end.min(barred.start)), Span::new(gap.start.max(barred.end), gap.end)];
    parts.into_iter().filter(|part| part.len() >= SMALLEST_GAP as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_takes_the_first_gap_that_holds_it_and_its_prefix() {
        let mut room = Room(vec![Span::sized(Addr(0x1000), 0x30), Span::sized(Addr(0x2000), 0x100)]);
        assert_eq!(room.take(16, 0x30, 16), Some(Span::sized(Addr(0x2010), 0x30)));
        assert_eq!(room.take(1, 0x20, 16), Some(Span::sized(Addr(0x1010), 0x20)));
        assert_eq!(room.size(), 0xc0);
        assert_eq!(room.take(0, 0xc1, 1), None);
    }
}
