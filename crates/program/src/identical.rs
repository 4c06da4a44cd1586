//! Functions that differ in nothing but their address, as the instances of a template often do.
//!
//! Bytes cannot be compared, since each relative field differs. So functions are compared with those fields taken out, and
//! then by what the fields lead to:
//!
//! ```text
//! f: call g; ret        f and f2 are identical if g and g2 are one function,
//! f2: call g2; ret      or are identical themselves
//! ```
//!
//! Callees are followed only to a fixed depth, so some identical functions are missed. A function that is pinned, has labels
//! or has a probe is identical to none.

use hotfold_base::Addr;
use hotfold_isa::{Code, Flow, Insn, Role, Target};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use crate::{Exit, FunctionId, Program};

/// Through how many levels of calls two callees are followed to see whether they are identical too.
const DEEPEST: usize = 4;

/// A function's code without its own address, and without the functions that it calls or jumps to.
#[derive(PartialEq, Eq, Hash)]
struct Likeness<'a> {
    bytes: Vec<u8>,
    targets: Vec<Target>,
    /// Where each block starts, and whether it is certain.
    blocks: Vec<(u32, bool)>,
    unwind: (usize, &'a [u8]),
}

/// A function, and the other functions that it names, in order.
type Member = (FunctionId, Vec<Addr>);

impl<'a> Program<'a> {
    /// The sets of two or more identical functions among `functions`, which are sorted. So is each set, and the list of them.
    pub fn identical_functions(&self, functions: impl IntoIterator<Item = FunctionId>) -> Vec<Vec<FunctionId>> {
        let mut sets: Vec<_> =
            self.outwardly_alike(functions).into_par_iter().flat_map_iter(|set| self.split(set, DEEPEST)).collect();
        sets.sort_unstable();
        sets
    }

    /// Sorts out most functions without decoding them.
    fn outwardly_alike(&self, functions: impl IntoIterator<Item = FunctionId>) -> Vec<Vec<FunctionId>> {
        sets_by(functions.into_iter().filter_map(|id| {
            let function = &self.functions[id];
            let is_plain = function.pin.is_none() && !function.opaque && !function.has_labels;
            let fde = self.fde(function).filter(|fde| fde.span == function.span && fde.lsda().is_none())?;
            (is_plain && self.may_fold(function.span)).then_some(((function.span.len(), fde.instructions), id))
        }))
    }

    fn split(&self, functions: Vec<FunctionId>, depth: usize) -> Vec<Vec<FunctionId>> {
        let described = functions.into_iter().filter_map(|id| self.likeness(id));
        sets_by(described).into_iter().flat_map(|members| self.split_by_callees(&members, depth)).collect()
    }

    fn split_by_callees(&self, members: &[Member], depth: usize) -> Vec<Vec<FunctionId>> {
        let disputed =
            (0..members[0].1.len()).filter(|&at| members.iter().any(|other| other.1[at] != members[0].1[at]));
        let callees = disputed.filter(|_| depth > 0).flat_map(|at| members.iter().map(move |member| member.1[at]));
        let mut callees: Vec<_> = callees.filter_map(|callee| self.function_starting_at(callee)).collect();
        callees.sort_unstable();
        callees.dedup();
        let start = |id: FunctionId| self.functions[id].span.start;
        let mut models = FxHashMap::default();
        for identical in self.outwardly_alike(callees).into_iter().flat_map(|set| self.split(set, depth - 1)) {
            models.extend(identical.iter().map(|&id| (start(id), start(identical[0]))));
        }
        let model = |callee| *models.get(callee).unwrap_or(callee);
        sets_by(members.iter().map(|(id, callees)| (callees.iter().map(model).collect::<Vec<_>>(), *id)))
    }

    /// Whether `insns` end with a call that may come back. Two identical functions can have different neighbours.
    fn may_run_on(&self, insns: &[Insn], depth: usize) -> bool {
        let Some(call) = insns.iter().rfind(|insn| insn.role != Role::Nop).filter(|last| last.is_call()) else {
            return false;
        };
        let runs_on = |id: FunctionId| depth == 0 || self.may_run_on(&self.decode(self.functions[id].span), depth - 1);
        call.destination().is_none_or(|callee| {
            !self.no_return.contains(&callee) || self.function_starting_at(callee).is_some_and(runs_on)
        })
    }

    fn likeness(&self, id: FunctionId) -> Option<(Likeness<'a>, Member)> {
        let (body, fde) = (self.body(id), self.fde(&self.functions[id])?);
        let runs_off_its_end =
            body.blocks.last().is_none_or(|last| last.falls_to().is_some()) || self.may_run_on(&body.insns, DEEPEST);
        let has_patch_site = body.insns[..body.markers(crate::BlockId(0))].iter().any(|insn| insn.role == Role::Nop);
        let has_switch = body.block_ids().any(|id| body.blocks[id].exit == Exit::Indirect && !body.is_tail_call(id));
        let is_told_apart = body.insns.iter().any(|insn| self.is_told_apart(insn));
        if runs_off_its_end || has_patch_site || has_switch || is_told_apart {
            return None;
        }
        let mut code = Code::default();
        for insn in &body.insns {
            match insn.flow {
                Flow::Jump => self.isa.jump(0, Target::Code(insn.target), &mut code),
                Flow::Branch => self.isa.branch(body.bytes_of(insn), 0, false, Target::Code(insn.target), &mut code),
                _ => self.isa.copy(insn, body.bytes_of(insn), &mut code),
            }
            code.put(&[insn.len]);
        }
        let (offset, mut callees) = (|addr| (addr - body.span.start) as u32, Vec::new());
        let targets = code.fixups.iter().map(|fixup| match fixup.target {
            Target::Code(addr) if body.span.contains(addr) => Target::Local(offset(addr)),
            Target::Code(addr) => {
                callees.push(addr);
                Target::Code(Addr(0))
            }
            other => other,
        });
        let targets = targets.collect();
        let blocks = body.blocks.iter().map(|block| (offset(block.span.start), block.is_certain)).collect();
        Some((
            Likeness { bytes: code.bytes, targets, blocks, unwind: (fde.cie.index(), fde.instructions) },
            (id, callees),
        ))
    }
}

/// The sets of two or more values that have the same key. Each keeps its order.
fn sets_by<K: Eq + std::hash::Hash, V>(pairs: impl Iterator<Item = (K, V)>) -> Vec<Vec<V>> {
    let mut sets = FxHashMap::<K, Vec<V>>::default();
    pairs.for_each(|(key, value)| sets.entry(key).or_default().push(value));
    sets.into_values().filter(|set| set.len() > 1).collect()
}
