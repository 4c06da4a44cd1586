//! Passes the targets of indirect calls, and of jumps through pointers to other functions, to the recorder.
//!
//! ```text
//! call rax                      =>        shl  [pace], 1
//!                                         je   2f
//!                                     1:  call rax
//!                                         ...
//!                                     2:  (record rax)
//!                                         jne  1b
//!                                         or   [pace], 8         ; the next 60 calls pass by
//!                                         jmp  1b
//! ```
//!
//! The recorder takes forty instructions, so it asks for a pause once it has seen a target often. With atomic counters
//! it sees every call.

use hotfold_base::Span;
use hotfold_ir::{Block, BlockId, Condition, Counted, Counter, Edge, Instruction, Op, Region, Terminator};
use hotfold_isa::{CounterAction, CounterStyle, Encoded, Flow, Synthetic};

use crate::context::Context;

pub(super) fn run(region: &mut Region, context: &Context) {
    // The recorder changes the flags.
    if context.facts.flags_cross_pointers {
        return;
    }
    // A promoted call is recorded before its first test, and so not where a test has failed.
    let (count, mut is_after_a_test) = (region.blocks.len(), vec![false; region.blocks.len()]);
    for block in region.blocks.iter() {
        if let Terminator::Branch { condition: Condition::Equal, next, .. } = block.terminator {
            next.block().into_iter().for_each(|id| is_after_a_test[id.index()] = true);
        }
    }
    let (mut order, mut rare) = (Vec::with_capacity(count), Vec::new());
    for id in region.block_ids() {
        let mut rests = Vec::new();
        // From the last to the first, so that no instruction is moved twice.
        for index in (usize::from(is_after_a_test[id.index()])..region.blocks[id].instructions.len()).rev() {
            let instruction = &region.blocks[id].instructions[index];
            let Some((record, pace)) = recording(region, instruction, context) else { continue };
            if pace.style.atomic {
                region.blocks[id].instructions.insert(index, record);
            } else {
                let [rest, record, pause] = split(region, (id, index), record, pace);
                rests.push(rest);
                rare.extend([record, pause]);
            }
        }
        order.extend([id].into_iter().chain(rests.into_iter().rev()));
    }
    if region.blocks.len() > count {
        order.append(&mut rare);
        region.reorder(&order);
    }
}

/// What records the target that `instruction` goes to or tests, and the counter that paces it.
fn recording(region: &Region, instruction: &Instruction, context: &Context) -> Option<(Instruction, Counter)> {
    let transfer: &Encoded = match &instruction.op {
        Op::Copy(copy) if copy.insn.flow == Flow::IndirectCall => copy,
        Op::Copy(copy) if copy.insn.flow == Flow::IndirectJump && !instruction.is_fixed => copy,
        Op::Synthetic(Synthetic::CallInstead(jump)) => jump,
        Op::Synthetic(Synthetic::Compare(comparison)) => &comparison.transfer,
        _ => return None,
    };
    let pace = *Span::sized(transfer.insn.addr, 1).select(&region.counters, |counter| counter.at).first()?;
    let Counted::Targets { site } = pace.of else { return None };
    let record = Synthetic::RecordTarget { transfer: (*transfer).into(), site };
    (context.allows(pace.at) && context.isa().can_build(&record))
        .then(|| (Instruction::synthetic(record, instruction.origin), pace))
}

/// Ends the block with a tick before the instruction at `index`. Returns the rest of it, and the two new blocks.
fn split(region: &mut Region, (id, index): (BlockId, usize), record: Instruction, pace: Counter) -> [BlockId; 3] {
    let (origin, count) = (record.origin, region.blocks[id].count);
    let samples = count / u64::from(CounterStyle::PAUSE);
    let [rest, recording, pause] = [0, 1, 2].map(|later| BlockId::new(region.blocks.len() + later));
    let on_pace = |action| {
        let style = CounterStyle { action, ..pace.style };
        Instruction::synthetic(Synthetic::Count { index: pace.index, style }, origin)
    };
    let branch = |rare, others| Terminator::Branch {
        condition: Condition::Equal,
        taken: Edge::to_block(rare, samples),
        next: Edge::to_block(rest, others),
    };

    let block = &mut region.blocks[id];
    let instructions = block.instructions.split_off(index);
    block.instructions.push(on_pace(CounterAction::Tick));
    let terminator = std::mem::replace(&mut block.terminator, branch(recording, count - samples));
    let end = std::mem::replace(&mut block.end, origin);
    region.add(Block { count, end, ..Block::new(origin, instructions, terminator) });
    region.add(Block { count: samples, ..Block::new(origin, vec![record], branch(pause, 0)) });
    let back = Terminator::Jump(Edge::to_block(rest, samples));
    region.add(Block { count: samples, ..Block::new(origin, vec![on_pace(CounterAction::Pause)], back) });
    [rest, recording, pause]
}
