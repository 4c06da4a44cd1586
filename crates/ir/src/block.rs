use hotfold_base::{Addr, id};
use hotfold_isa::{Encoded, Flags, Insn};

use crate::{Instruction, Origin};

id!(pub BlockId indexes Block);

/// Straight-line code. A call does not end it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub origin: Origin,
    /// Whether control that is bound for the origin from other code comes here. An address has at most one entry in the
    /// whole program, and its frame state is the default.
    pub is_entry: bool,
    /// How often it runs.
    pub count: u64,
    /// Its start is padded to this boundary, a power of two.
    pub align: u8,
    /// The flags that may be live at its start.
    pub live_flags: Flags,
    pub instructions: Vec<Instruction>,
    pub terminator: Terminator,
    /// The origin of the terminator: the original's jump or branch, or else where the instructions end.
    pub end: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Terminator {
    /// The last instruction returns, or jumps through a pointer to another function.
    Leave,
    /// The last instruction jumps to a computed address of this function. The edges are only the likely ones, and
    /// control gets there by way of their entries.
    Switch(Vec<Edge>),
    /// Takes no instruction if the destination comes next.
    Jump(Edge),
    Branch {
        condition: Condition,
        taken: Edge,
        next: Edge,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// That of this branch of the original.
    Of(Encoded),
    /// The block's last instruction, a comparison, found its operands equal.
    Equal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub to: Destination,
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    Block(BlockId),
    /// The entry for this address, wherever that is; the old code if there is none.
    Code(Addr),
}

impl Edge {
    pub fn to_block(id: BlockId, count: u64) -> Self {
        Self { to: Destination::Block(id), count }
    }

    pub fn to_code(addr: Addr, count: u64) -> Self {
        Self { to: Destination::Code(addr), count }
    }

    pub fn block(self) -> Option<BlockId> {
        if let Destination::Block(id) = self.to { Some(id) } else { None }
    }
}

impl Terminator {
    /// The edges that a pass may redirect: the one that falls through, and then the one that is taken.
    pub fn edges(&self) -> impl Iterator<Item = Edge> + use<> {
        let edges = match *self {
            Self::Leave | Self::Switch(_) => [None, None],
            Self::Jump(edge) => [Some(edge), None],
            Self::Branch { taken, next, .. } => [Some(next), Some(taken)],
        };
        edges.into_iter().flatten()
    }

    pub fn edges_mut(&mut self) -> impl Iterator<Item = &mut Edge> {
        let edges = match self {
            Self::Leave | Self::Switch(_) => [None, None],
            Self::Jump(edge) => [Some(edge), None],
            Self::Branch { taken, next, .. } => [Some(next), Some(taken)],
        };
        edges.into_iter().flatten()
    }

    pub fn cases(&self) -> &[Edge] {
        if let Self::Switch(cases) = self { cases } else { &[] }
    }

    /// Leads the edges that go to `old` to `new`.
    pub fn redirect(&mut self, old: Destination, new: Destination) {
        self.edges_mut().filter(|edge| edge.to == old).for_each(|edge| edge.to = new);
    }
}

impl Block {
    /// A block that is no entry, and whose instructions leave the origin as it is.
    pub fn new(origin: Origin, instructions: Vec<Instruction>, terminator: Terminator) -> Self {
        let live_flags = Flags::ALL;
        Self { origin, is_entry: false, count: 0, align: 1, live_flags, instructions, terminator, end: origin }
    }

    /// The instructions of the original that it holds copies of.
    pub fn copied(&self) -> impl DoubleEndedIterator<Item = &Insn> {
        self.instructions.iter().filter_map(Instruction::insn)
    }

    /// About how many bytes it takes, but for a jump at its end.
    pub fn size(&self) -> u32 {
        const BRANCH: u32 = 2;
        let branch = if let Terminator::Branch { .. } = self.terminator { BRANCH } else { 0 };
        self.instructions.iter().map(Instruction::size).sum::<u32>() + branch
    }

    /// Changes its count, and those of its edges in proportion.
    pub fn scale_to(&mut self, count: u64) {
        let old = std::mem::replace(&mut self.count, count).max(1);
        let scaled = |part: u64| u128::from(part) * u128::from(count) / u128::from(old);
        self.terminator.edges_mut().for_each(|edge| edge.count = scaled(edge.count).try_into().unwrap_or(u64::MAX));
    }

    /// The addresses that its direct calls and its edges out of the region are bound for, with their counts.
    pub fn direct_exits(&self) -> impl Iterator<Item = (Addr, u64)> {
        let calls = self.instructions.iter().filter_map(Instruction::callee).map(|callee| (callee, self.count));
        calls.chain(self.terminator.edges().filter_map(|edge| match edge.to {
            Destination::Code(addr) => Some((addr, edge.count)),
            Destination::Block(_) => None,
        }))
    }
}
