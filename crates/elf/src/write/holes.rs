//! The parts of the old segments that an output leaves out, since it has a larger table in their place.
//!
//! ```text
//! input    LOAD  .rodata .eh_frame_hdr .eh_frame .gcc_except_table
//! output   LOAD  .rodata
//!          LOAD                                  .gcc_except_table
//! ```
//!
//! No address changes. All that follows a hole moves down in the file by whole pages, so that it can still be mapped.

use hotfold_base::Span;

use crate::{Image, Section, Segment, abi};

#[derive(Debug, Default)]
pub(super) struct Holes(Vec<Hole>);

#[derive(Debug)]
struct Hole {
    span: Span,
    /// In the input's file.
    offset: u64,
    /// By how much the file shrinks.
    saved: u64,
    /// Whether the rest of its segment holds only what unwinders and loaders read, and so need not be executable.
    ends_code: bool,
}

impl Holes {
    /// Where leaving out the sections with the indices `unused` saves a page or more.
    pub fn find(image: &Image, unused: &[usize]) -> Self {
        let page = image.loads().iter().map(|load| load.align).fold(0x1000, u64::max);
        let mut sections: Vec<_> = image.sections.iter().enumerate().collect();
        sections.retain(|(_, section)| section.is_loaded() && (section.has_bytes() || !section.has(abi::SHF_TLS)));
        sections.sort_by_key(|(_, section)| section.span());
        let is_unused = |(index, _): &(usize, &Section)| unused.contains(index);

        let mut holes = Vec::new();
        // The new segments are placed by the last one, which therefore stays whole.
        let loads = &image.loads()[..image.loads().len() - 1];
        for load in loads.iter().filter(|load| !load.is_writable() && load.file_size == load.memory_size) {
            let inside = load.span().select(&sections, |(_, section)| section.addr);
            let mut groups = inside.chunk_by(|a, b| is_unused(a) == is_unused(b)).peekable();
            while let Some(group) = groups.next() {
                let span = Span::new(group[0].1.addr, groups.peek().map_or(load.span().end, |next| next[0].1.addr));
                let mut rest = inside.iter().map(|entry| entry.1).filter(|section| section.addr >= span.end);
                let ends_code = rest
                    .all(|it| it.kind == abi::SHT_NOTE || [&b".gcc_except_table"[..], b".sframe"].contains(&it.name));
                let hole = Hole {
                    span,
                    offset: load.offset + (span.start - load.addr),
                    saved: span.len() / page * page,
                    ends_code,
                };
                let is_whole = group.iter().all(|(_, section)| span.covers(section.span()));
                if is_unused(&group[0]) && is_whole && hole.saved > 0 && hole.is_only_in(image, load) {
                    holes.push(hole);
                }
            }
        }
        holes.sort_by_key(|hole| hole.offset);
        Self(holes)
    }

    /// Whether `section` of the input lies in a hole.
    pub fn hold(&self, section: &Section) -> bool {
        section.is_loaded() && section.size > 0 && self.0.iter().any(|hole| hole.span.covers(section.span()))
    }

    /// The offset in the output of what the input has at `offset`, outside the holes.
    pub fn offset(&self, offset: u64) -> u64 {
        offset - self.0.iter().filter(|hole| hole.end() <= offset).map(|hole| hole.saved).sum::<u64>()
    }

    /// What remains of a loadable segment.
    pub fn pieces(&self, load: &Segment) -> Vec<Segment> {
        let holes: Vec<_> = self.0.iter().map(|hole| hole.span).filter(|&span| load.span().covers(span)).collect();
        if holes.is_empty() {
            return vec![Segment { offset: self.offset(load.offset), ..*load }];
        }
        let starts = [load.addr].into_iter().chain(holes.iter().map(|hole| hole.end));
        let ends = holes.iter().map(|hole| hole.start).chain([load.span().end]);
        let pieces = starts.zip(ends).filter(|(start, end)| start < end).map(|(addr, end)| Segment {
            offset: self.offset(load.offset + (addr - load.addr)),
            flags: match self.0.iter().any(|hole| hole.span.end == addr && hole.ends_code) {
                true => abi::ProgramFlags(load.flags.0 & !abi::PF_X.0),
                false => load.flags,
            },
            addr,
            physical: load.physical + (addr - load.addr),
            file_size: end - addr,
            memory_size: end - addr,
            ..*load
        });
        pieces.collect()
    }

    /// The ranges of the input's first `size` bytes that remain, each with its offset in the output.
    pub fn kept_bytes(&self, size: u64) -> impl Iterator<Item = (std::ops::Range<usize>, usize)> {
        let starts = [0].into_iter().chain(self.0.iter().map(Hole::end));
        let ends = self.0.iter().map(|hole| hole.offset).chain([size]);
        starts.zip(ends).map(|(start, end)| (start as usize..end as usize, self.offset(start) as usize))
    }
}

impl Hole {
    fn end(&self) -> u64 {
        self.offset + self.span.len()
    }

    /// Whether no segment but `load` and that of the unwind index has any of these bytes.
    fn is_only_in(&self, image: &Image, load: &Segment) -> bool {
        let others = image.segments.iter().filter(|other| *other != load && other.kind != abi::PT_GNU_EH_FRAME);
        let mut ranges = others.map(|other| (other.offset, other.offset.saturating_add(other.file_size)));
        ranges.all(|(start, end)| end <= self.offset || self.end() <= start)
    }
}
