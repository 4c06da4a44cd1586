//! A function as a few sets of tokens, for comparing it with many others quickly.

use hotfold_base::Addr;
use hotfold_records::Shape;

use super::graph::{Token, block_token, overlap, set, shared, token};
use super::names;

/// How many blocks an anchor and a callee are worth.
const ANCHOR_WEIGHT: f32 = 3.0;
const CALLEE_WEIGHT: f32 = 2.0;
/// Added to the combined weight of two functions, since likeness between tiny functions proves little.
const DOUBT: f32 = 1.5;

pub(super) struct Summary {
    pub hash: u64,
    size: u32,
    pub anchors: Vec<Token>,
    pub blocks: Vec<Token>,
    pub words: Vec<Token>,
    /// Without duplicates, and as addresses of the function's own build.
    pub callees: Vec<Addr>,
}

impl Summary {
    pub fn new(shape: &Shape) -> Self {
        let looks = shape
            .blocks
            .iter()
            .flat_map(|block| [block_token(block), token([block.strict_hash.into(), block.instructions.into()])]);
        let mut callees: Vec<_> = shape.calls.iter().filter_map(|site| site.callee).collect();
        callees.sort_unstable();
        callees.dedup();
        Self {
            hash: shape.hash,
            size: shape.size,
            anchors: set(shape.anchors.iter().map(|anchor| anchor.hash)),
            blocks: if shape.hash == 0 { Vec::new() } else { set(looks) },
            words: names::words(shape.name.as_bytes()),
            callees,
        }
    }

    /// From 0 to 1, for an old function and a new one, each with the tokens of the callees that both builds have.
    pub fn likeness(&self, callees: &[Token], new: &Self, new_callees: &[Token]) -> f32 {
        if self.hash == 0 {
            // Another tool's profile tells only the size, and some of the callees.
            let sizes = self.size.min(new.size) as f32 / self.size.max(new.size).max(1) as f32;
            return (shared(callees, new_callees) as f32 + sizes) / (callees.len() as f32 + 1.0 + DOUBT);
        }
        let sets = [
            (ANCHOR_WEIGHT, &self.anchors[..], &new.anchors[..]),
            (CALLEE_WEIGHT, callees, new_callees),
            (1.0, &self.blocks, &new.blocks),
        ];
        let (mut common, mut all) = (0.0, DOUBT);
        for (weight, old, new) in sets {
            common += weight * shared(old, new) as f32;
            all += weight * (old.len() + new.len()) as f32 / 2.0;
        }
        common / all
    }

    /// None unless both have a name.
    pub fn name_likeness(&self, other: &Self) -> Option<f32> {
        overlap(&self.words, &other.words).filter(|_| !self.words.is_empty() && !other.words.is_empty())
    }
}
