//! Assembles a region into a fragment: its code, its unwind data, its part of the address map and of the witness.
//!
//! All four follow from the origins of the region's instructions and blocks, whichever passes made those.

mod errata;
mod instructions;
mod items;
mod lag;
mod old_frame;
mod relax;
mod unwind;

use hotfold_base::{Addr, Extent, Malformed, Offset};
use hotfold_ir::{DeferredId, Instruction, Origin, Region};
use hotfold_isa::{Code, Isa, Target};
use hotfold_program::Program;
use hotfold_records::{CutPoint, Purpose, Run, RunKind};

pub(crate) use self::errata::safe_start;
use self::items::{Item, Items, Jump, Place, Test};
pub(crate) use self::old_frame::OldFrame;
use self::relax::Relaxed;
use self::unwind::FrameWriter;
pub(crate) use self::unwind::routine_unwind;
use crate::fragment::Fragment;

const CACHE_LINE: u32 = 64;

pub(crate) struct Assembled {
    pub fragment: Fragment,
    /// How often its direct jumps and branches are taken.
    pub taken: u128,
    /// How often the jumps alone are.
    pub jumps: u128,
    /// The no-ops before each block that is aligned, in order.
    pub padding: Vec<Extent>,
}

/// `frame` is that of the region's function. The region must have a block.
pub(crate) fn assemble(program: &Program, region: &Region, frame: Option<&OldFrame>) -> Result<Assembled, Malformed> {
    let (first, runs) = assemble_as_is(program, region, frame)?;
    let Fragment { code, align, .. } = &first.fragment;
    let hazards = program.isa.hazards(&code.bytes);
    // Its alignment may yet be raised.
    if hazards.is_empty() && safe_start(program.isa, &code.bytes, Addr(0), CACHE_LINE.max(*align)).is_some() {
        return Ok(first);
    }
    Ok(assemble_as_is(program, &errata::spaced(region, &runs, &hazards), frame)?.0)
}

fn assemble_as_is(
    program: &Program,
    region: &Region,
    frame: Option<&OldFrame>,
) -> Result<(Assembled, Vec<Run<Extent>>), Malformed> {
    let (isa, function) = (program.isa, region.function.start);
    let items = Items::new(program, region, frame);
    let relaxed = Relaxed::new(isa, &items.list);
    let frame = frame.map(|frame| FrameWriter::new(program, frame, &items.landing_pads)).transpose()?;
    let mut emitter = Emitter {
        isa,
        region,
        relaxed: &relaxed,
        code: Code::default(),
        runs: Vec::new(),
        deferred: Vec::new(),
        frame,
    };
    emitter.code.bytes.reserve_exact(relaxed.offset(items.list.len()).0 as usize);
    items.list.iter().enumerate().for_each(|(index, item)| emitter.item(index, item));

    let Emitter { mut code, runs, deferred, frame, .. } = emitter;
    code.fixups.shrink_to_fit();
    let fragment = Fragment {
        purpose: Purpose::Copy,
        function,
        code,
        align: region.blocks.iter().map(|block| block.align.into()).max().unwrap_or(1),
        entries: items.entries.iter().map(|&(addr, item)| (addr, relaxed.offset(item))).collect(),
        runs: Run::encode_all(&runs, function),
        cut_points: CutPoint::encode_all(&cut_points(region, &items.cut_points, &relaxed), function),
        unwind: frame.map(|frame| frame.finish(|pad| relaxed.offset(items.landing_pads[&pad]))).transpose()?,
        lag: lag::of(region, (&runs, &deferred), items.starts.iter().map(|&item| relaxed.offset(item))),
        ..Fragment::default()
    };
    let pads = items.list.iter().enumerate().filter(|(_, item)| matches!(item, Item::Pad { align: 2.., .. }));
    let padding = pads.map(|(index, _)| Extent::new(relaxed.offset(index), relaxed.offset(index + 1))).collect();
    Ok((Assembled { fragment, taken: items.taken, jumps: items.jumps, padding }, runs))
}

/// Those of `starts` that have any bytes before the next. The original gets from one of the others to the next without
/// doing anything that shows.
fn cut_points(region: &Region, starts: &[(Origin, usize)], relaxed: &Relaxed) -> Vec<CutPoint> {
    let point = |&(Origin { addr, frame }, item): &(Origin, usize)| CutPoint {
        offset: relaxed.offset(item).0,
        addr,
        inlined_at: frame.inlined_at,
        depth: frame.depth,
        deferred: frame.deferred.map(|id| region.deferred[id].clone().into()),
    };
    let mut points: Vec<_> = starts.iter().rev().map(point).collect();
    points.dedup_by_key(|point| point.offset);
    points.reverse();
    points
}

struct Emitter<'a> {
    isa: &'a dyn Isa,
    region: &'a Region,
    relaxed: &'a Relaxed,
    code: Code,
    runs: Vec<Run<Extent>>,
    /// For each run, what is deferred all along it.
    deferred: Vec<Option<DeferredId>>,
    frame: Option<FrameWriter<'a>>,
}

impl Emitter<'_> {
    fn item(&mut self, index: usize, item: &Item) {
        let (first_run, form) = (self.runs.len(), self.relaxed.form(index));
        match *item {
            Item::Instructions(ref list) => self.instructions(list),
            Item::Pad { origin, .. } => {
                self.isa.pad(self.relaxed.offset(index + 1).0 - self.code.offset(), &mut self.code);
                self.close_run(RunKind::Padding, origin);
            }
            Item::Jump(jump) => self.jump(form, jump),
            Item::Branch { test, inverted, to, other } => self.branch(test, inverted, form, to, other, index),
        }
        if let Some(frame) = &mut self.frame {
            let branch = item.branch();
            for (run, deferred) in self.runs.iter().zip(&self.deferred).skip(first_run) {
                frame.describe(run, deferred.map(|id| &self.region.deferred[id]), branch, &self.code.stack_depths);
            }
        }
        self.code.stack_depths.clear();
    }

    /// Copies that follow one another in the original too make one run.
    fn instructions(&mut self, list: &[Instruction]) {
        let first_run = self.runs.len();
        for instruction in list {
            let (kind, Origin { addr, frame }) =
                (instructions::append(self.isa, instruction, &mut self.code), instruction.origin);
            let continues = |last: &&mut Run<Extent>| {
                (kind, last.kind, last.inlined_at, last.depth > 0)
                    == (RunKind::Copy, kind, frame.inlined_at, frame.depth > 0)
                    && last.original(last.span.end) == addr
                    && self.deferred.last() == Some(&frame.deferred)
            };
            match self.runs[first_run..].last_mut().filter(continues) {
                Some(last) => last.span.end = Offset(self.code.offset()),
                None => self.close_run(kind, instruction.origin),
            }
        }
    }

    /// Makes a run of the bytes since the last run's end, if there are any.
    fn close_run(&mut self, kind: RunKind, Origin { addr, frame }: Origin) {
        let span = Extent::new(self.runs.last().map_or(Offset(0), |last| last.span.end), Offset(self.code.offset()));
        let run = Run { span, kind, of: addr, inlined_at: frame.inlined_at, depth: frame.depth };
        if !span.is_empty() {
            self.runs.push(run);
            self.deferred.push(frame.deferred);
        }
    }

    /// The branch after a comparison joins the run of that comparison.
    fn close_test(&mut self, test: Test) {
        match self.runs.last_mut().filter(|_| test.kind == RunKind::PromotionTest) {
            Some(comparison) => comparison.span.end = Offset(self.code.offset()),
            None => self.close_run(test.kind, test.origin),
        }
    }

    fn target(&self, place: Place) -> Target {
        match place {
            Place::Item(index) => Target::Local(self.relaxed.offset(index).0),
            Place::Code(addr) => Target::Code(addr),
        }
    }

    fn jump(&mut self, form: usize, jump: Jump) {
        self.isa.jump(form, self.target(jump.to), &mut self.code);
        self.close_run(RunKind::Jump, jump.origin);
    }

    /// `other` is the origin of the side that falls through.
    fn branch(&mut self, test: Test, inverted: bool, form: usize, to: Jump, other: Origin, index: usize) {
        let (bytes, jumps) = (test.bytes, self.isa.conventions().jumps);
        if form < self.isa.branch_forms(bytes).len() {
            self.isa.branch(bytes, form, inverted, self.target(to.to), &mut self.code);
            return self.close_test(test);
        }
        // No form reaches, so a jump does the distance.
        let Offset(end) = self.relaxed.offset(index + 1);
        if self.isa.can_invert(bytes) {
            self.isa.branch(bytes, 0, !inverted, Target::Local(end), &mut self.code);
            self.close_test(test);
        } else {
            let long_jump = end - u32::from(jumps[jumps.len() - 1].size);
            self.isa.branch(bytes, 0, false, Target::Local(long_jump), &mut self.code);
            self.close_test(test);
            self.jump(0, Jump { to: Place::Item(index + 1), origin: other, ..to });
        }
        self.jump(jumps.len() - 1, to);
    }
}
