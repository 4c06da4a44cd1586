//! Algorithms on weighted graphs. Nothing here knows what a binary is.
//!
//! Every result is a pure function of its input: ties are broken by index, never by hash order.

mod blocks;
mod chains;
mod flow;
mod functions;
mod greedy;
mod queue;
mod sampled;

pub use blocks::{edge_score, order_blocks};
pub use flow::{Flow, FlowBlock, FlowEdge, infer_flow};
pub use functions::order_functions;
pub use sampled::{Estimate, LikelyEdge, SampledBlock, expected_flow, fit_samples};

/// A block or a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Node {
    /// Size in bytes.
    pub size: u32,
    /// How often it ran.
    pub count: u64,
}

/// A transfer of control between two blocks of one function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edge {
    pub from: u32,
    pub to: u32,
    pub count: u64,
    /// False for the edges of an indirect jump, which stays a jump whatever follows it.
    pub can_fall_through: bool,
}

/// The calls from one site, or from one function, to another function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub caller: u32,
    pub callee: u32,
    pub count: u64,
    /// Distance of the call site from the caller's start, in bytes.
    pub offset: u32,
}
