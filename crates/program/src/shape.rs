//! A function's flow graph in the form that profiles store.

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Insn, Role};
use hotfold_records::{BlockShape, CallKind, CallSite, Edge, EdgeKind, Shape};

use crate::{BlockId, Body, MentionKind, Program, Table};

/// An interpreter jumps through one table from every case. Listing those edges would take quadratic space.
fn has_edges(table: &Table) -> bool {
    table.jumps <= 4
}

impl Program<'_> {
    /// The blocks of the shape are those of `body`, index for index.
    pub fn shape(&self, body: &Body) -> Shape {
        let name = String::from_utf8_lossy(self.functions[body.id].name).into_owned();
        let mut shape = Shape { addr: body.span.start, name, size: body.span.len() as u32, ..Shape::default() };
        shape.blocks.reserve_exact(body.blocks.len());
        for id in body.block_ids() {
            let (block, hash) = self.block_shape(body, id);
            shape.hash = mix(shape.hash, hash);
            shape.blocks.push(block);

            let mut add = |to: BlockId, kind| shape.edges.push(Edge { from: id.0, to: to.0, kind });
            body.next(id).into_iter().for_each(|to| add(to, EdgeKind::FallThrough));
            body.taken(id).into_iter().for_each(|to| add(to, EdgeKind::Taken));
            let tables = body.tables_of(id).filter(|table| has_edges(table));
            let mut cases: Vec<_> = tables.flat_map(|table| body.cases(table)).collect();
            cases.sort_unstable();
            cases.dedup();
            cases.into_iter().for_each(|to| add(to, EdgeKind::Table));

            shape.calls.extend(body.insns_of(id).iter().filter_map(|insn| call_site(body, id, insn)));
        }
        shape
    }

    fn block_shape(&self, body: &Body, id: BlockId) -> (BlockShape, u64) {
        let (block, insns) = (&body.blocks[id], body.insns_of(id));
        let (mut strict, mut operations) = (0, [0u64; 4]);
        // No-ops and jumps come and go with the layout, and say nothing about the block.
        for insn in insns.iter().filter(|insn| insn.role != Role::Nop && insn.flow != Flow::Jump) {
            strict = mix(strict, self.isa.fingerprint(insn, body.bytes_of(insn)));
            operations[usize::from(insn.opcode >> 6 & 3)] |= 1 << (insn.opcode & 63);
        }
        let shape = BlockShape {
            offset: (block.span.start - body.span.start) as u32,
            size: block.span.len() as u32,
            last_size: body.last_insn(id).len,
            instructions: insns.len() as u32,
            strict_hash: (strict >> 48) as u16,
            loose_hash: (operations.into_iter().fold(0, mix) >> 48) as u16,
            is_entry: block.is_arrival && self.is_entry(body, block.span.start),
        };
        (shape, strict)
    }

    fn is_entry(&self, body: &Body, addr: Addr) -> bool {
        let is_an_edge = |entry: Addr| {
            let tables = &body.switches.tables;
            Span::find(tables, entry, Table::span).is_some_and(|index| has_edges(&tables[index]))
        };
        addr == body.span.start
            || body.mentions_in(Span::sized(addr, 1)).iter().any(|mention| match mention.kind {
                MentionKind::Case { .. } | MentionKind::Label { .. } => !is_an_edge(mention.source),
                kind => kind.is_arrival(),
            })
    }
}

fn call_site(body: &Body, block: BlockId, insn: &Insn) -> Option<CallSite> {
    let kind = match insn.flow {
        Flow::Call | Flow::IndirectCall => CallKind::Call,
        Flow::Jump if !body.span.contains(insn.target) => CallKind::Jump,
        Flow::Branch if !body.span.contains(insn.target) => CallKind::Branch,
        Flow::IndirectJump if body.tables_of(block).next().is_none() => CallKind::Jump,
        _ => return None,
    };
    Some(CallSite { block: block.0, offset: (insn.addr - body.span.start) as u32, kind, callee: insn.destination() })
}

/// Profiles store the results, so this must never change.
fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
