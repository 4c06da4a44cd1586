//! The order of the fragments.

use hotfold_base::Addr;
use hotfold_ir::Region;
use hotfold_isa::Flow;
use hotfold_layout::{Call, Node, order_functions};
use hotfold_opt::Controls;
use hotfold_records::Tallied;
use rustc_hash::FxHashMap;

use crate::fragment::Fragment;

pub(crate) const NAME: &str = "order-functions";

/// A fragment, with what decides its place.
pub(crate) struct Weighed {
    fragment: Fragment,
    /// How often its first block runs.
    entries: u64,
    /// The old address that each call or jump out of it is bound for, its count, and about where it is.
    calls: Vec<(Addr, u64, u32)>,
}

impl Weighed {
    pub fn new(fragment: Fragment, region: &Region, Tallied { shape, tally }: &Tallied) -> Self {
        let (mut calls, mut offset) = (Vec::new(), 0);
        for block in &region.blocks {
            offset += block.size();
            calls.extend(block.direct_exits().map(|(to, count)| (to, count, offset)));
            for insn in block.copied().filter(|insn| matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump)) {
                let seen = tally.callees((insn.addr - shape.addr) as u32);
                calls.extend(seen.map(|(to, count)| (to, count.min(block.count), offset)));
            }
        }
        calls.retain(|call| call.1 > 0);
        Self { fragment, entries: region.blocks[0].count, calls }
    }
}

pub(crate) fn order(mut fragments: Vec<Weighed>, controls: &Controls) -> Vec<Fragment> {
    if !controls.is_enabled(NAME) {
        return fragments.into_iter().map(|weighed| weighed.fragment).collect();
    }
    let mut fragment_of: FxHashMap<_, _> =
        fragments.iter().flat_map(|fragment| &fragment.calls).map(|call| (call.0, None)).collect();
    for (weighed, index) in fragments.iter().zip(0..) {
        for (addr, _) in &weighed.fragment.entries {
            fragment_of.get_mut(addr).into_iter().for_each(|fragment| *fragment = Some(index));
        }
    }
    let nodes: Vec<_> =
        fragments.iter().map(|weighed| Node { size: weighed.fragment.code.offset(), count: weighed.entries }).collect();
    let mut calls = Vec::new();
    for (weighed, caller) in fragments.iter().zip(0..) {
        let known = weighed
            .calls
            .iter()
            .filter_map(|&(to, count, offset)| Some(Call { caller, callee: fragment_of[&to]?, count, offset }));
        calls.extend(known);
    }
    order_functions(&nodes, &calls)
        .into_iter()
        .map(|index| std::mem::take(&mut fragments[index as usize].fragment))
        .collect()
}
