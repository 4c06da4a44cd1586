//! A copy of every function, with counters.

use hotfold_base::{Addr, Malformed};
use hotfold_ir::{Destination, Region};
use hotfold_opt::{COUNTING_PASSES, Callees, Context, Controls, Goal};
use hotfold_program::{Body, Exit, FunctionId, Program};
use hotfold_records::counts::{Counter, Described, Description};
use hotfold_records::{EdgeKind, Shape, Stats};
use rayon::prelude::*;

use crate::emit::{OldFrame, assemble};
use crate::error::Error;
use crate::folding::Folding;
use crate::fragment::Fragment;
use crate::plan::{Kind, Plan};
use crate::reach::Reach;
use crate::redirect::{PlannedEdit, Redirects};
use crate::runtime::Runtime;
use crate::{facts, regions};

/// Counters, and the code with their increments, are at most this many times as large as the original code.
const MOST_GROWTH: u64 = 12;

#[derive(Clone, Debug)]
pub struct Instrumentation {
    /// The file or directory that counts go to, as the machine that runs the program names it.
    pub counts_path: Vec<u8>,
    /// Makes the counts of threads exact, at several times the cost.
    pub atomic: bool,
    /// For [`Description::name_suffixes`].
    pub name_suffixes: Vec<(Addr, String)>,
}

struct Instrumented {
    fragment: Option<Fragment>,
    edits: Vec<PlannedEdit>,
    description: Vec<u8>,
    counters: u32,
    indirect_calls: usize,
}

pub fn instrument(program: &Program, options: &Instrumentation, controls: &Controls) -> Result<Plan, Error> {
    let (facts, callees) = (facts::of(program, &Folding::default(), Default::default()), Callees::default());
    let goal = Goal::Count { atomic: options.atomic, base: program.image.span().start };
    let context = Context { goal, facts: &facts, callees: &callees, controls };
    let movable = program.function_ids().filter(|&id| program.functions[id].pin.is_none());
    let functions: Vec<_> = movable.map(|id| instrument_function(program, &context, id)).collect();
    let functions = functions.into_iter().collect::<Result<Vec<_>, _>>()?;
    let runtime = describe(program, &functions, options);

    let (mut fragments, mut edits, mut counters) = (Vec::with_capacity(functions.len()), Vec::new(), 0);
    for function in functions {
        fragments.extend(function.fragment.map(|fragment| Fragment { first_counter: counters, align: 16, ..fragment }));
        edits.extend(function.edits);
        counters += u64::from(function.counters);
    }
    let mut stats = Stats::default();
    stats.add("counters", counters);
    Ok(Plan::new(program, controls, Kind::Instrumented(runtime.into()), fragments, edits, stats))
}

fn instrument_function(program: &Program, context: &Context, id: FunctionId) -> Result<Instrumented, Malformed> {
    let (body, frame) = (program.body(id), OldFrame::read(program, id)?);
    let reach = Reach::new(program, program.code_size() * MOST_GROWTH);
    let is_copied = Redirects::copyable(program, &body, body.blocks.iter().map(|_| true), reach, true);
    let (shape, redirects) = (program.shape(&body), Redirects::plan(program, &body, &is_copied, reach, true));
    let mut region = region(program, &body, &is_copied, &redirects);
    hotfold_opt::run(&[COUNTING_PASSES], &mut region, context);
    regions::protect_pointers(program, &body, &mut region);

    let counters = region.counters.iter().map(|&counter| in_shape(&body, &shape, counter));
    let counters = counters.collect::<Option<Vec<_>>>().ok_or(Malformed("a counter counts no edge"))?;
    let assembled = (!region.blocks.is_empty()).then(|| assemble(program, &region, frame.as_ref())).transpose()?;
    Ok(Instrumented {
        fragment: assembled.map(|assembled| assembled.fragment),
        edits: redirects.edits(),
        description: Described::encode(&shape, &counters),
        counters: counters.len() as u32,
        indirect_calls: shape.calls.iter().filter(|site| site.callee.is_none()).count(),
    })
}

/// Each entry takes a counter, so the region has only those at which control is known to arrive. Its edges are those of
/// the function's shape.
fn region(program: &Program, body: &Body, is_copied: &[bool], redirects: &Redirects) -> Region {
    let ((mut region, parts), live) =
        (regions::of_blocks(program, body, is_copied), program.liveness().in_body(program, body));
    for (id, parts) in body.block_ids().filter_map(|id| Some((id, parts[id.index()]?))) {
        let old = &body.blocks[id];
        let is_entered = old.is_arrival || redirects.blocks[id.index()].redirect.is_some();
        for part in [parts.first, parts.last] {
            region.blocks[part].is_entry &= is_entered;
            region.blocks[part].live_flags = live[old.insns.start as usize].flags;
        }
        if old.exit == Exit::Stop {
            region.blocks[parts.last].terminator.edges_mut().for_each(|edge| edge.to = Destination::Code(old.span.end));
        }
    }
    regions::describe_lookups(program, body, &mut region);
    region
}

fn in_shape(body: &Body, shape: &Shape, counter: hotfold_ir::Counter) -> Option<Counter> {
    let edge = |addr, kinds: &[EdgeKind]| {
        let edges = shape.edges_from(body.block_at(addr)?.0);
        let index = kinds.iter().find_map(|&kind| edges.clone().find(|&edge| shape.edges[edge].kind == kind))?;
        Some(Counter::Edge(index as u32))
    };
    match counter {
        hotfold_ir::Counter::Entry(addr) => Some(Counter::Arrival(body.block_at(addr)?.0)),
        hotfold_ir::Counter::Taken(addr) => edge(addr, &[EdgeKind::Taken]),
        hotfold_ir::Counter::Next(addr) => edge(addr, &[EdgeKind::FallThrough, EdgeKind::Taken]),
    }
}

fn describe(program: &Program, functions: &[Instrumented], options: &Instrumentation) -> Runtime {
    let pinned = program.functions.iter().filter(|function| function.pin.is_some());
    let names = pinned.map(|function| (function.span.start, function.name));
    let names = names.chain(program.imports.iter().map(|import| (import.stub, import.name)));
    let described =
        functions.iter().map(|function| Described { counters: function.counters, encoded: &function.description });
    let description = Description {
        build_id: &program.image.identity(),
        base: program.image.span().start,
        other_names: names
            .filter_map(|(addr, name)| Some((addr, str::from_utf8(name).ok().filter(|name| !name.is_empty())?)))
            .collect(),
        functions: described.collect(),
        name_suffixes: options.name_suffixes.iter().map(|(addr, suffix)| (*addr, suffix.as_str())).collect(),
    };
    let indirect_calls = functions.iter().map(|function| function.indirect_calls).sum();
    Runtime::new(program.image, &description, indirect_calls, &options.counts_path, options.atomic)
}
