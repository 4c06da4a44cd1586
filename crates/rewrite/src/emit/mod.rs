//! Assembles nodes of a draft, in a given order, into a piece of code with its claims and its unwind data.

mod items;
mod relax;
mod steps;
mod unwind;

use hotfold_base::{Addr, Malformed, Span};
use hotfold_elf::unwind::{CieId, EncodedLsda};
use hotfold_isa::{Code, Insn, Isa, Target};
use hotfold_program::Program;
use hotfold_records::{Claim, ClaimKind};

use self::items::{Item, Items, Jump, Place, Test};
use self::relax::Layout;
use self::steps::append_step;
use self::unwind::FrameWriter;
pub(crate) use self::unwind::{OldFrame, routine_unwind};
use crate::draft::{Draft, NodeId};
use crate::{errata, exits};

const CACHE_LINE: u32 = 64;

/// Contiguous code that lacks only its address.
#[derive(Debug, Default)]
pub(crate) struct Piece {
    /// The start of the function that it copies; null for a generated routine.
    pub function: Addr,
    /// The starts of the functions that are just like that one, and have no copy of their own.
    pub sharers: Vec<Addr>,
    pub code: Code,
    pub align: u32,
    /// The old addresses for which control comes here, each with its offset.
    pub entries: Vec<(Addr, u32)>,
    /// The same, for control that cannot reach the code which stands for an address.
    pub veneers: Vec<(Addr, u32)>,
    pub claims: Vec<u8>,
    pub unwind: Option<Unwind>,
    /// The index of its function's first counter.
    pub first_counter: u64,
    /// How often its direct jumps and branches are taken.
    pub taken: u128,
    /// How often the jumps alone are.
    pub jumps: u128,
}

#[derive(Debug)]
pub(crate) struct Unwind {
    pub cie: CieId,
    pub instructions: Vec<u8>,
    pub lsda: Option<EncodedLsda>,
}

pub(crate) fn assemble(
    program: &Program,
    draft: &Draft,
    frame: Option<&OldFrame>,
    order: &[NodeId],
) -> Result<Piece, Malformed> {
    let changed = exits::move_aside(program, draft, order);
    let (draft, order) = changed.as_ref().map_or((draft, order), |(draft, order)| (draft, order));
    let piece = assemble_as_is(program, draft, frame, order)?;
    // Its alignment may yet be raised.
    match errata::safe_start(program.isa, &piece.code.bytes, Addr(0), piece.align.max(CACHE_LINE)) {
        Some(_) => Ok(piece),
        None => assemble_as_is(program, &errata::spaced(draft), frame, order),
    }
}

fn assemble_as_is(
    program: &Program,
    draft: &Draft,
    frame: Option<&OldFrame>,
    order: &[NodeId],
) -> Result<Piece, Malformed> {
    let items = Items::new(program, draft, frame, order);
    let layout = Layout::relax(program, &items);
    let frame = frame.map(|frame| FrameWriter::new(program, frame)).transpose()?;
    let mut emitter =
        Emitter { program, isa: program.isa, layout: &layout, code: Code::default(), claims: Vec::new(), frame };
    emitter.code.bytes.reserve_exact(layout.offset(items.list.len()) as usize);
    items
        .list
        .iter()
        .enumerate()
        .for_each(|(index, item)| emitter.item(index, item, items.inlining.get(index).copied().unwrap_or_default()));

    let Emitter { mut code, claims, frame, .. } = emitter;
    code.fixups.shrink_to_fit();
    let pad_offset = |pad| layout.offset(items.landing_pads[&pad]);
    Ok(Piece {
        function: draft.body.span.start,
        sharers: Vec::new(),
        code,
        align: order.iter().map(|&node| draft.nodes[node].align.into()).max().unwrap_or(1),
        entries: items.entries.iter().map(|&(addr, item)| (addr, layout.offset(item))).collect(),
        veneers: Vec::new(),
        claims: Claim::encode_all(&claims, draft.body.span.start),
        unwind: frame.map(|frame| frame.finish(pad_offset)).transpose()?,
        first_counter: 0,
        taken: items.taken,
        jumps: items.jumps,
    })
}

pub(crate) fn bytes_of<'a>(program: &Program<'a>, insn: &Insn) -> &'a [u8] {
    &program.image.bytes_from(insn.addr)[..insn.len.into()]
}

struct Emitter<'a> {
    program: &'a Program<'a>,
    isa: &'a dyn Isa,
    layout: &'a Layout,
    code: Code,
    /// Their spans are offsets into the piece.
    claims: Vec<Claim>,
    frame: Option<FrameWriter<'a>>,
}

impl Emitter<'_> {
    fn item(&mut self, index: usize, item: &Item, inlining: (Option<Addr>, u32)) {
        let (first_claim, form) = (self.claims.len(), self.layout.form(index));
        match *item {
            Item::Step { ref step, at } => {
                let claims = &mut self.claims;
                append_step(self.program, step, at, &mut self.code, |kind, of, end| {
                    match claims[first_claim..].last_mut() {
                        Some(last) if last.kind == ClaimKind::Copy && kind == ClaimKind::Copy => {
                            last.span.end = Addr(end.into())
                        }
                        _ => push_claim(claims, kind, of, end),
                    }
                });
            }
            Item::Pad { at, .. } => {
                self.isa.pad(self.layout.offset(index + 1) - self.code.offset(), &mut self.code);
                self.claim(ClaimKind::Padding, at);
            }
            Item::Jump(jump) => self.jump(form, jump),
            Item::Branch { test, inverted, to, other } => self.branch(test, inverted, form, to, other, index),
        }
        self.claims[first_claim..].iter_mut().for_each(|claim| (claim.inlined_at, claim.depth) = inlining);
        if let Some(frame) = &mut self.frame {
            let branch = item.branch();
            self.claims[first_claim..].iter().for_each(|claim| frame.describe(claim, branch, &self.code.stack_depths));
        }
        self.code.stack_depths.clear();
    }

    fn claim(&mut self, kind: ClaimKind, of: Addr) {
        push_claim(&mut self.claims, kind, of, self.code.offset());
    }

    /// A guard's branch joins the claim of its comparison, so that nothing can come between them.
    fn claim_test(&mut self, test: Test) {
        match self.claims.last_mut().filter(|_| test.kind == ClaimKind::Guard) {
            Some(comparison) => comparison.span.end = Addr(self.code.offset().into()),
            None => self.claim(test.kind, test.of),
        }
    }

    fn target(&self, place: Place) -> Target {
        match place {
            Place::Item(index) => Target::Local(self.layout.offset(index)),
            Place::Code(addr) => Target::Code(addr),
        }
    }

    fn jump(&mut self, form: usize, jump: Jump) {
        self.isa.jump(form, self.target(jump.to), &mut self.code);
        self.claim(ClaimKind::Jump, jump.of);
    }

    /// `other` is the old address of the side that falls through.
    fn branch(&mut self, test: Test, inverted: bool, form: usize, to: Jump, other: Addr, index: usize) {
        let (bytes, jumps) = (test.bytes, self.isa.conventions().jumps);
        if form < self.isa.branch_forms(bytes).len() {
            self.isa.branch(bytes, form, inverted, self.target(to.to), &mut self.code);
            return self.claim_test(test);
        }
        // No form reaches, so a jump does the distance.
        let end = self.layout.offset(index + 1);
        if self.isa.can_invert(bytes) {
            self.isa.branch(bytes, 0, !inverted, Target::Local(end), &mut self.code);
            self.claim_test(test);
        } else {
            let long_jump = end - u32::from(jumps[jumps.len() - 1].size);
            self.isa.branch(bytes, 0, false, Target::Local(long_jump), &mut self.code);
            self.claim_test(test);
            self.jump(0, Jump { to: Place::Item(index + 1), of: other, ..to });
        }
        self.jump(jumps.len() - 1, to);
    }
}

/// Claims the bytes from the last claim's end up to `end`, if there are any.
fn push_claim(claims: &mut Vec<Claim>, kind: ClaimKind, of: Addr, end: u32) {
    let span = Span::new(claims.last().map_or(Addr(0), |last| last.span.end), Addr(end.into()));
    claims.extend((!span.is_empty()).then_some(Claim::new(span, kind, of)));
}
