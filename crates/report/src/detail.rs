//! One function's blocks, edges and instructions, in the old order and the new. Blocks that never ran are left out.

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_isa::text::Printer;
use serde::Serialize;

use crate::layout::{Link, Placed, PlacedCode, old_span};
use crate::{Subject, names};

/// Small numbers and columns of like ones compress best, so everything is relative, and stored by column.
#[derive(Default, Serialize)]
pub(crate) struct Detail {
    /// For each listed block, the distance from the end of the one before.
    gaps: Vec<u64>,
    sizes: Vec<u64>,
    counts: Vec<u64>,
    /// For each run of new code, how far its block is from that of the run before.
    order: Vec<i64>,
    /// How much larger each run is than its block.
    growth: Vec<i64>,
    /// Before and after. Four numbers for each: its source, from the source before; its target, from its source; whether
    /// it is taken; and its count, or -1 if that is the count of its source.
    links: [Vec<i128>; 2],
    /// Before and after, the lines of each block or run. A run starts with the number of lines that it shares with its
    /// block. A tab in a line is followed by a destination: `b` and an offset in this function, `f` and the rank of
    /// another, or `n` and a name.
    text: Option<[Vec<String>; 2]>,
}

pub(crate) struct Describer<'a> {
    subject: &'a Subject<'a>,
    layout: &'a PlacedCode<'a>,
    printer: Option<Printer>,
}

impl<'a> Describer<'a> {
    pub fn new(subject: &'a Subject, layout: &'a PlacedCode, with_text: bool) -> Self {
        Self { subject, layout, printer: with_text.then(|| Printer::new(subject.output.machine)) }
    }

    pub fn describe(&mut self, placed: &Placed) -> Detail {
        let (shape, counts) = (&placed.counts.shape, &placed.counts.tally.blocks);
        let mut is_listed: Vec<_> = counts.iter().map(|&count| count > 0).collect();
        placed.block_spans.iter().for_each(|run| is_listed[run.block as usize] = true);
        let listed: Vec<_> = (0..counts.len() as u32).filter(|&block| is_listed[block as usize]).collect();
        let position = |block| listed.binary_search(&block).ok().map(|position| position as i64);

        let (mut detail, mut end, mut previous) = (Detail::default(), shape.addr, 0);
        for (span, count) in listed.iter().map(|&block| (old_span(shape, block), counts[block as usize])) {
            detail.gaps.push(span.start - std::mem::replace(&mut end, span.end));
            detail.sizes.push(span.len());
            detail.counts.push(count);
        }
        for (run, position) in placed.block_spans.iter().filter_map(|run| Some((run, position(run.block)?))) {
            detail.order.push(position - std::mem::replace(&mut previous, position));
            detail.growth.push(run.span.len() as i64 - old_span(shape, run.block).len() as i64);
        }
        let encode = |links: Vec<Link>| {
            let (mut numbers, mut previous) = (Vec::new(), 0);
            for link in links {
                let Some((from, to)) = position(link.from).zip(position(link.to)) else { continue };
                numbers.extend(
                    [from - std::mem::replace(&mut previous, from), to - from, link.is_taken.into()].map(i128::from),
                );
                numbers.push(if link.count == counts[link.from as usize] { -1 } else { link.count.into() });
            }
            numbers
        };
        detail.links = [placed.links_before().collect(), placed.links_after()].map(encode);
        detail.text = self.text(placed, &listed);
        detail
    }

    fn text(&mut self, placed: &Placed, listed: &[u32]) -> Option<[Vec<String>; 2]> {
        let (shape, input, output) = (&placed.counts.shape, self.subject.program.image, self.subject.output);
        let function = Span::sized(shape.addr, shape.size.into());
        let old = listed.iter().map(|&block| self.lines(input, old_span(shape, block), function));
        let old: Vec<_> = old.collect::<Option<_>>()?;
        let new = placed.block_spans.iter().map(|run| {
            let (lines, old) = (self.lines(output, run.span, function)?, &old[listed.binary_search(&run.block).ok()?]);
            let shared = lines.iter().zip(old).take_while(|(new, old)| new == old).count();
            Some([&[shared.to_string()], &lines[shared..]].concat().join("\n"))
        });
        Some([old.iter().map(|lines| lines.join("\n")).collect(), new.collect::<Option<_>>()?])
    }

    fn lines(&mut self, image: &Image, span: Span, function: Span) -> Option<Vec<String>> {
        self.printer.as_ref()?;
        let (bytes, mut insns) = (image.read(span).unwrap_or_default(), Vec::new());
        self.subject.program.isa.decode(bytes, span.start, &mut insns);
        let lines = insns.iter().map(|insn| {
            let text = self.printer.as_mut()?.print(insn, &bytes[(insn.addr - span.start) as usize..]);
            Some(insn.destination().map(|to| format!("{text}\t{}", self.label(to, function))).unwrap_or(text))
        });
        lines.collect()
    }

    fn label(&self, destination: Addr, function: Span) -> String {
        let program = self.subject.program;
        let old = self.layout.run_at(destination).map_or(destination, |run| run.original(destination));
        if function.contains(old) {
            return format!("b{}", old - function.start);
        }
        if let Some(rank) = self.layout.ranks.get(&old) {
            return format!("f{rank}");
        }
        let holder =
            || program.function_at(old).map(|id| (program.functions[id].name, program.functions[id].span.start));
        match program.import_at(old).map(|import| (import.name, old)).or_else(holder) {
            Some((symbol, start)) if start == old => format!("n{}", names::readable(symbol, start)),
            Some((symbol, start)) => format!("n{}+{:#x}", names::readable(symbol, start), old - start),
            None => format!("n{old}"),
        }
    }
}
