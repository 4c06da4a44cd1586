//! Puts the blocks of a region in a row, and decides which jumps that order needs.
//!
//! ```text
//! original           in the order A, C, B
//! A:  je   C         A:  jne  B      inverted, so that it falls into C
//! B:  ...            C:  ret
//! C:  ret            B:  ...
//!                        jmp  C      B no longer falls into C
//! ```
//!
//! Each block and each stub is a cut point of the witness, unless it has deferred work and only one way in: the verifier
//! then finds its state by itself. No landing pad lies at offset zero.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeMap;

use hotfold_base::Addr;
use hotfold_ir::{Block, BlockId, Condition, Destination, Edge, Instruction, Origin, Region, Terminator};
use hotfold_isa::{Encoded, Insn, Isa, Role};
use hotfold_program::Program;
use hotfold_records::RunKind;
use rustc_hash::{FxHashMap, FxHashSet};

use super::old_frame::OldFrame;

/// Something whose size is fixed, or that relaxation chooses.
pub(super) enum Item<'r> {
    Instructions(Cow<'r, [Instruction]>),
    /// No-ops up to a multiple of `align`, and at least `least` bytes of them.
    Pad {
        align: u8,
        least: u8,
        origin: Origin,
    },
    Jump(Jump),
    /// `other` is the origin of the side that falls through.
    Branch {
        test: Test<'r>,
        inverted: bool,
        to: Jump,
        other: Origin,
    },
}

/// What a branch tests.
#[derive(Clone, Copy)]
pub(super) struct Test<'r> {
    /// Of a branch with the same condition.
    pub bytes: &'r [u8],
    pub kind: RunKind,
    pub origin: Origin,
}

#[derive(Clone, Copy)]
pub(super) struct Jump {
    pub to: Place,
    pub origin: Origin,
    /// The original's branch that it is a side of.
    pub branch: Option<Addr>,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Item(usize),
    Code(Addr),
}

impl Item<'_> {
    /// Whether it may take no bytes.
    fn is_padding(&self) -> bool {
        matches!(self, Self::Pad { least: 0, .. })
    }

    /// The branch that this is a side of. Its unwind row holds on the way to another function.
    pub fn branch(&self) -> Option<Addr> {
        if let Self::Jump(jump) | Self::Branch { to: jump, .. } = self { jump.branch } else { None }
    }
}

#[derive(Default)]
pub(super) struct Items<'r> {
    pub list: Vec<Item<'r>>,
    /// The index of the first item of each block.
    pub starts: Vec<usize>,
    /// The origins of blocks and stubs, each with the index of its first item.
    pub cut_points: Vec<(Origin, usize)>,
    /// Old addresses, each with the index of the item where control enters for it.
    pub entries: Vec<(Addr, usize)>,
    pub landing_pads: BTreeMap<Addr, usize>,
    pub taken: u128,
    pub jumps: u128,
}

impl<'r> Items<'r> {
    pub fn new(program: &Program, region: &'r Region, frame: Option<&OldFrame>) -> Self {
        let mut items = Self { list: Vec::with_capacity(region.blocks.len() * 2), ..Self::default() };
        items.landing_pads.extend(frame.into_iter().flat_map(|frame| frame.landing_pads(region)).map(|pad| (pad, 0)));
        // In an exception table, a landing pad at offset zero means that there is none.
        let empty = region.blocks.iter().take_while(|block| block.instructions.is_empty()).count();
        if region.blocks.iter().take(1 + empty).any(|block| items.landing_pads.contains_key(&block.origin.addr)) {
            let least = program.isa.conventions().instruction_align as u8;
            items.list.push(Item::Pad { align: 1, least, origin: region.blocks[0].origin });
        }

        let mut ways_in = vec![0u8; if region.deferred.is_empty() { 0 } else { region.blocks.len() }];
        for to in region.blocks.iter().flat_map(|block| block.terminator.edges()).filter_map(Edge::block) {
            ways_in.get_mut(to.index()).into_iter().for_each(|ways| *ways = ways.saturating_add(1));
        }
        // A function may be inlined and then called, and the verifier cannot tell by itself which call is made.
        let inlined = region.blocks.iter().map(|block| block.origin).filter(|it| it.frame.inlined_at.is_some());
        let inlined: LazyCell<FxHashSet<_>, _> = LazyCell::new(|| inlined.map(|origin| origin.addr).collect());
        let calls_again = |block: &Block| {
            block
                .instructions
                .iter()
                .filter_map(Instruction::insn)
                .filter_map(Insn::destination)
                .any(|to| inlined.contains(&to))
        };
        for (id, block) in region.block_ids().zip(&region.blocks) {
            let is_cut = block.origin.frame.deferred.is_none() || ways_in[id.index()] != 1 || calls_again(block);
            items.start(program.isa, block, is_cut);
            items.add(program.isa, block, BlockId(id.0 + 1));
        }
        // So far, a `Place::Item` has held the index of a block.
        for item in &mut items.list {
            if let Item::Jump(jump) | Item::Branch { to: jump, .. } = item
                && let Place::Item(index) = &mut jump.to
            {
                *index = items.starts[*index];
            }
        }
        items.settle_landing_pads(program);
        items
    }

    fn start(&mut self, isa: &dyn Isa, block: &Block, is_cut: bool) {
        // An entry whose instructions are all deferred must still be a cut point of its own, with nothing deferred.
        let is_on_an_entry = self.entries.last().is_some_and(|entry| self.list[entry.1..].iter().all(Item::is_padding));
        if is_cut && is_on_an_entry && block.origin.frame.deferred.is_some() {
            let least = isa.conventions().instruction_align as u8;
            self.list.push(Item::Pad { align: 1, least, origin: block.origin });
        }
        self.list.extend((block.align > 1).then_some(Item::Pad { align: block.align, least: 0, origin: block.origin }));
        self.starts.push(self.list.len());
        self.cut_points.extend(is_cut.then_some((block.origin, self.list.len())));
        self.entries.extend(block.is_entry.then_some((block.origin.addr, self.list.len())));
    }

    /// `following` is the block that comes after `block`.
    fn add(&mut self, isa: &dyn Isa, block: &'r Block, following: BlockId) {
        self.list
            .extend((!block.instructions.is_empty()).then(|| Item::Instructions(block.instructions.as_slice().into())));

        let falls = |edge: Edge| edge.block() == Some(following);
        let side = |edge: Edge, addr, branch| {
            let to = match edge.to {
                Destination::Block(id) => Place::Item(id.index()),
                Destination::Code(addr) => Place::Code(addr),
            };
            (edge, Jump { to, origin: Origin { addr, ..block.end }, branch })
        };
        let (edge, jump) = match block.terminator {
            Terminator::Leave | Terminator::Switch(_) => return,
            Terminator::Jump(edge) => side(edge, block.end.addr, None),
            Terminator::Branch { condition: Condition::Of(ref branch), taken, next } => {
                let (test, insn) =
                    (Test { bytes: branch.bytes(), kind: RunKind::Branch, origin: block.end }, branch.insn);
                // If neither side comes next, the branch takes the likelier one and saves it the jump.
                let prefers_inverted = !falls(next) && (falls(taken) || next.count > taken.count);
                let sides = [side(taken, insn.target, Some(insn.addr)), side(next, insn.end(), Some(insn.addr))];
                self.add_branch(test, prefers_inverted && isa.can_invert(test.bytes), sides)
            }
            Terminator::Branch { condition: Condition::Equal, taken, next } => {
                let test = Test { bytes: isa.branch_if_equal(), kind: RunKind::PromotionTest, origin: block.end };
                self.add_branch(test, falls(taken), [taken, next].map(|edge| side(edge, block.end.addr, None)))
            }
        };
        if !falls(edge) {
            self.list.push(Item::Jump(jump));
            self.taken += u128::from(edge.count);
            self.jumps += u128::from(edge.count);
        }
    }

    /// Takes the taken side and then the other, and returns the one that the branch does not lead to.
    fn add_branch(&mut self, test: Test<'r>, inverted: bool, sides: [(Edge, Jump); 2]) -> (Edge, Jump) {
        let ((edge, to), other) = (sides[usize::from(inverted)], sides[usize::from(!inverted)]);
        self.list.push(Item::Branch { test, inverted, to, other: other.1.origin });
        self.taken += u128::from(edge.count);
        other
    }

    /// A landing pad outside the fragment gets a stub inside it: one personality routine ignores the table's base for pads.
    fn settle_landing_pads(&mut self, program: &Program) {
        if self.landing_pads.is_empty() {
            return;
        }
        let entries: FxHashMap<_, _> = self.entries.iter().copied().collect();
        for (&pad, item) in &mut self.landing_pads {
            *item = entries.get(&pad).copied().unwrap_or(self.list.len());
            if !entries.contains_key(&pad) {
                self.cut_points.push((Origin::at(pad), *item));
                let marker = program.instruction_at(pad).filter(|insn| insn.role == Role::Marker);
                let copy = marker.map(|marker| Instruction::copy(Encoded::new(marker, program.image.bytes_from(pad))));
                self.list.extend(copy.map(|copy| Item::Instructions(vec![copy].into())));
                let rest = marker.map_or(pad, |marker| marker.end());
                self.list.push(Item::Jump(Jump { to: Place::Code(rest), origin: Origin::at(rest), branch: None }));
            }
        }
    }
}
