//! A function's flow graph, in terms that mean the same in two builds.

use hotfold_base::Addr;
use hotfold_records::{BlockShape, CallKind, EdgeKind, Shape};
use xxhash_rust::xxh3::xxh3_64;

/// A hash that stands for a callee, an anchor, a block or a word of a name.
pub(super) type Token = u32;

pub(super) fn token<const N: usize>(parts: [u64; N]) -> Token {
    xxh3_64(parts.map(u64::to_le_bytes).as_flattened()) as Token
}

/// Stands for whatever starts at this address of the new build.
pub(super) fn callee_token(addr: Addr) -> Token {
    token([addr.0])
}

/// The share of two sorted sets that is common to both; none if both are empty.
pub(super) fn overlap(a: &[Token], b: &[Token]) -> Option<f32> {
    let shared = shared(a, b);
    (a.len() + b.len() > 0).then(|| shared as f32 / (a.len() + b.len() - shared) as f32)
}

pub(super) fn shared(a: &[Token], b: &[Token]) -> usize {
    let (fewer, more) = if a.len() < b.len() { (a, b) } else { (b, a) };
    fewer.iter().filter(|token| more.binary_search(token).is_ok()).count()
}

pub(super) fn set(tokens: impl IntoIterator<Item = Token>) -> Vec<Token> {
    let mut tokens: Vec<_> = tokens.into_iter().collect();
    tokens.sort_unstable();
    tokens.dedup();
    tokens
}

/// The operations of a block and the condition of its branch, alike for a branch and its inverse.
pub(super) fn block_token(block: &BlockShape) -> Token {
    token([block.features.into(), u64::from(block.condition >> 1), block.test.into()])
}

/// A lone jump may lead to another; a loop of them must end.
const MAX_FORWARDS: usize = 4;

pub(super) struct Graph<'a> {
    pub shape: &'a Shape,
    pub nodes: Vec<Node>,
}

#[derive(Clone, Default)]
pub(super) struct Node {
    /// The block's anchors and its known callees, as a set.
    pub marks: Vec<Token>,
    pub calls: u32,
    /// Whether the block ends with a conditional jump out of the function.
    pub branches_out: bool,
    /// The index of the block's first edge.
    pub first_edge: usize,
    /// Where each of its edges leads. Lone jumps come and go with the compiler's layout, so these look through them.
    pub successors: Vec<u32>,
    pub predecessors: Vec<u32>,
    pub is_lone_jump: bool,
}

impl<'a> Graph<'a> {
    /// `in_new_build` maps a callee's address to its address in the new build.
    pub fn new(shape: &'a Shape, in_new_build: impl Fn(Addr) -> Option<Addr>) -> Self {
        let mut nodes = vec![Node::default(); shape.blocks.len()];
        for site in &shape.calls {
            let node = &mut nodes[site.block as usize];
            node.calls += 1;
            node.branches_out |= site.kind == CallKind::Branch;
            node.marks.extend(site.callee.and_then(&in_new_build).map(callee_token));
        }
        shape.anchors.iter().for_each(|anchor| nodes[anchor.block as usize].marks.push(anchor.hash));
        for ((node, block), index) in nodes.iter_mut().zip(&shape.blocks).zip(0..) {
            let edges = shape.edges_from(index);
            node.marks = set(std::mem::take(&mut node.marks));
            node.first_edge = edges.start;
            let jumps = matches!(&shape.edges[edges], [only] if only.kind == EdgeKind::Taken);
            node.is_lone_jump = jumps && block.instructions == 1 && node.calls == 0 && !block.is_entry;
        }
        for edge in &shape.edges {
            let mut to = edge.to;
            for _ in 0..MAX_FORWARDS {
                to =
                    if nodes[to as usize].is_lone_jump { shape.edges[nodes[to as usize].first_edge].to } else { break };
            }
            nodes[edge.from as usize].successors.push(to);
            if !nodes[edge.from as usize].is_lone_jump {
                nodes[to as usize].predecessors.push(edge.from);
            }
        }
        Self { shape, nodes }
    }

    pub fn node(&self, block: u32) -> &Node {
        &self.nodes[block as usize]
    }

    pub fn block(&self, block: u32) -> &BlockShape {
        &self.shape.blocks[block as usize]
    }

    pub fn blocks(&self) -> std::ops::Range<u32> {
        0..self.nodes.len() as u32
    }

    /// Whether the blocks lack hashes, as those of another tool's profile do.
    pub fn is_opaque(&self) -> bool {
        self.shape.hash == 0
    }

    /// What must hold for control to take the edge with this position among its block's; zero if nothing must.
    pub fn condition(&self, block: u32, position: usize) -> u8 {
        let (condition, edge) = (self.block(block).condition, self.node(block).first_edge + position);
        condition ^ u8::from(condition != 0 && self.shape.edges[edge].kind == EdgeKind::FallThrough)
    }
}
