//! BOLT's YAML profile: counts on the blocks of each function, as BOLT divides and numbers them.

mod read;
mod write;

pub use read::read;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Document {
    pub binary_name: String,
    /// In hexadecimal, or empty.
    pub build_id: String,
    /// The blocks hold samples, in `events`, and not branch counts.
    pub has_samples: bool,
    /// Blocks are numbered in depth-first order, and not by address.
    pub dfs_order: bool,
    pub functions: Vec<Function>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Function {
    /// Spelled as in .fdata.
    pub name: String,
    /// What calls refer to it by.
    pub id: u64,
    pub hash: u64,
    pub executions: u64,
    /// How many blocks it has. Those without counts are not listed.
    pub block_count: u64,
    pub blocks: Vec<Block>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub id: u64,
    pub instructions: u64,
    /// The low 16 bits are those of its offset in the function.
    pub hash: u64,
    /// Usually set on entry blocks only.
    pub executions: u64,
    pub events: u64,
    pub calls: Vec<Call>,
    /// The target of a conditional branch comes before the fall-through.
    pub successors: Vec<Successor>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Call {
    /// From the start of the block.
    pub offset: u64,
    /// A function's id, or 0 if unknown.
    pub callee: u64,
    pub count: u64,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Successor {
    pub block: u64,
    pub count: u64,
}
