//! The passes, in the order in which they run.

mod align_blocks;
mod bypass_stubs;
mod count_branches;
mod discount_inlined;
mod duplicate_returns;
mod duplicate_tails;
mod inline_calls;
mod order_blocks;
mod outline_exits;
mod promote_calls;
mod record_targets;
mod relocate_tables;
mod sink_code;

use hotfold_ir::Region;

use crate::context::Context;
use crate::controls::Controls;

pub struct Pass {
    pub name: &'static str,
    pub(crate) run: fn(&mut Region, &Context),
    /// Whether the output would lack its purpose without it. It then also runs on a region that must stay plain.
    is_required: bool,
}

const fn pass(name: &'static str, run: fn(&mut Region, &Context)) -> Pass {
    Pass { name, run, is_required: false }
}

/// The passes that change which functions a region calls. The layout of other regions depends on that.
pub const CALL_PASSES: &[Pass] = &[
    pass("promote-calls", promote_calls::run),
    pass("inline-calls", inline_calls::run),
    pass("bypass-stubs", bypass_stubs::run),
];

/// The passes that follow [`CALL_PASSES`].
pub const LAYOUT_PASSES: &[Pass] = &[
    pass("relocate-tables", relocate_tables::run),
    pass("discount-inlined", discount_inlined::run),
    pass("sink-code", sink_code::run),
    pass("order-blocks", order_blocks::run),
    pass("align-blocks", align_blocks::run),
    pass("duplicate-tails", duplicate_tails::run),
    pass("outline-exits", outline_exits::run),
];

/// The passes that put in the counters of [`Region::counters`], once calls are inlined.
pub const COUNTING_PASSES: &[Pass] = &[
    Pass { is_required: true, ..pass("count-branches", count_branches::run) },
    pass("record-targets", record_targets::run),
];

/// Those of [`LAYOUT_PASSES`] that may follow [`COUNTING_PASSES`]. A counter changes registers that are dead in the
/// original, so no pass here may keep a value in another register, or for longer. Nor may one drop an entry.
pub const COUNTED_LAYOUT_PASSES: &[Pass] = &[
    pass("relocate-tables", relocate_tables::run),
    pass("order-blocks", order_blocks::run),
    pass("align-blocks", align_blocks::run),
    pass("duplicate-tails", duplicate_tails::run),
    pass("outline-exits", outline_exits::run),
];

/// Those of [`LAYOUT_PASSES`] that code without counts needs too.
pub const TABLE_PASSES: &[Pass] = &[pass("relocate-tables", relocate_tables::run)];

/// The passes that make up for some of the jumps that counters add, if there is no profile at all.
pub const UNPROFILED_PASSES: &[Pass] =
    &[pass("bypass-stubs", bypass_stubs::run), pass("duplicate-returns", duplicate_returns::run)];

/// Runs lists of passes on `region`.
pub fn run(lists: &[&[Pass]], region: &mut Region, context: &Context) {
    let (controls, function) = (context.controls, region.function.start);
    let dump = |name, region: &Region| {
        controls.dump(name, function, || hotfold_ir::text::print(context.facts.machine, region))
    };
    if region.blocks.is_empty() {
        return;
    }
    dump(Controls::INPUT, region);
    for pass in lists.iter().copied().flatten() {
        if pass.is_required || controls.is_enabled(pass.name) && !controls.plain.contains(&function) {
            (pass.run)(region, context);
        }
        dump(pass.name, region);
    }
}
