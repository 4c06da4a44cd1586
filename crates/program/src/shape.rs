//! A function's flow graph in the form that profiles store.

use hotfold_base::{Addr, Span};
use hotfold_elf::RelocationKind;
use hotfold_isa::{Flow, Insn, Reference, Role};
use hotfold_records::{Anchor, BlockShape, CallKind, CallSite, Edge, EdgeKind, Shape};

use crate::{BlockId, Body, Program, Table, XrefKind};

/// A string is known by this many bytes at most. Fewer than the least are as likely to be a number.
const LONGEST_TEXT: usize = 256;
const SHORTEST_TEXT: usize = 2;

/// An interpreter jumps through one table from every case. Listing those edges would take quadratic space.
fn has_edges(table: &Table) -> bool {
    table.jumps <= 4
}

impl Program<'_> {
    /// The blocks of the shape are those of `body`, index for index.
    pub fn shape(&self, body: &Body) -> Shape {
        Shape { anchors: self.anchors(body), ..self.shape_from(body, |id| self.block_shape(body, id)) }
    }

    /// The same, and quicker if `known` was made from the same bytes and has the same blocks.
    pub fn shape_like(&self, body: &Body, known: &Shape) -> Shape {
        let span = |block: &BlockShape| Span::sized(known.addr + block.offset.into(), block.size.into());
        if !known.blocks.iter().map(span).eq(body.blocks.iter().map(|block| block.span)) {
            return self.shape(body);
        }
        let block = |id: BlockId| (BlockShape { is_entry: self.is_entry(body, id), ..known.blocks[id.index()] }, 0);
        Shape { hash: known.hash, anchors: known.anchors.clone(), ..self.shape_from(body, block) }
    }

    /// Without its anchors. `block_shape` gives a block's hash too.
    fn shape_from(&self, body: &Body, block_shape: impl Fn(BlockId) -> (BlockShape, u64)) -> Shape {
        let name = String::from_utf8_lossy(self.functions[body.id].name).into_owned();
        let mut shape = Shape { addr: body.span.start, name, size: body.span.len() as u32, ..Shape::default() };
        shape.blocks.reserve_exact(body.blocks.len());
        shape.edges.reserve_exact(body.block_ids().map(|id| body.successors(id).count()).sum());
        for id in body.block_ids() {
            let (block, hash) = block_shape(id);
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

    fn anchors(&self, body: &Body) -> Vec<Anchor> {
        let hashes = |id: BlockId| body.insns_of(id).iter().filter_map(|insn| self.anchor(insn));
        let anchors = |id: BlockId| hashes(id).map(move |hash| Anchor { block: id.0, hash: (hash >> 32) as u32 });
        body.block_ids().flat_map(anchors).collect()
    }

    fn block_shape(&self, body: &Body, id: BlockId) -> (BlockShape, u64) {
        let (block, insns) = (&body.blocks[id], body.insns_of(id));
        let (mut strict, mut features, mut latest, mut condition) = (0, 0, 0, 0);
        // No-ops and jumps come and go with the layout, and say nothing about the block.
        for insn in insns.iter().filter(|insn| insn.role != Role::Nop && insn.flow != Flow::Jump) {
            strict = mix(strict, self.isa.fingerprint(insn, body.bytes_of(insn)));
            match self.isa.loose_hash(insn, body.bytes_of(insn)) {
                Some(hash) if insn.flow == Flow::Branch => condition = hash as u8,
                Some(hash) => {
                    latest = mix(0, hash);
                    features |= 1 << (latest >> 59);
                }
                None => {}
            }
        }
        let shape = BlockShape {
            offset: (block.span.start - body.span.start) as u32,
            size: block.span.len() as u32,
            last_size: body.last_insn(id).len,
            instructions: insns.len() as u32,
            strict_hash: (strict >> 48) as u16,
            features,
            condition,
            test: if condition == 0 { 0 } else { latest as u8 },
            is_entry: self.is_entry(body, id),
        };
        (shape, strict)
    }

    /// Imports that are called through a stub need no anchor: a profile knows the names of callees.
    fn anchor(&self, insn: &Insn) -> Option<u64> {
        let is_address = !self.image.position_independent && self.image.span().contains(Addr(insn.immediate));
        match insn.reference {
            Reference::Address => self.text_hash(insn.target),
            _ if is_address => self.text_hash(Addr(insn.immediate)),
            _ if insn.immediate != 0 => Some(mix(0, insn.immediate)),
            Reference::Access => match self.relocation_at(insn.target)?.kind {
                RelocationKind::Slot(index) => Some(hash_bytes(self.image.dynamic_symbol_name(index)?)),
                _ => None,
            },
            _ => None,
        }
    }

    /// Of a path only the last part counts, since each build may have a directory of its own.
    fn text_hash(&self, addr: Addr) -> Option<u64> {
        let bytes = self.image.bytes_from(addr);
        let is_text = |byte: &&u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        let text = &bytes[..bytes.iter().take(LONGEST_TEXT).take_while(is_text).count()];
        let is_whole = text.len() == LONGEST_TEXT || text.len() >= SHORTEST_TEXT && bytes.get(text.len()) == Some(&0);
        let last_part =
            text.rsplit(|&byte| byte == b'/').next().filter(|part| !part.is_empty() && !text.contains(&b' '));
        (is_whole && !self.is_code(addr)).then(|| hash_bytes(last_part.unwrap_or(text)))
    }

    fn is_entry(&self, body: &Body, id: BlockId) -> bool {
        let addr = body.blocks[id].span.start;
        let is_an_edge = |entry: Addr| {
            let tables = &body.switches.tables;
            Span::find(tables, entry, Table::span).is_some_and(|index| has_edges(&tables[index]))
        };
        addr == body.span.start
            || body.blocks[id].is_arrival
                && body.xrefs_in(Span::sized(addr, 1)).iter().any(|xref| match xref.kind {
                    XrefKind::Case { .. } | XrefKind::Label { .. } => !is_an_edge(xref.source),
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

fn hash_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |hash, &byte| mix(hash, byte.into()))
}

/// Profiles store the results, so this must never change.
fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}
