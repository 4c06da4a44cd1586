//! What the page shows before any function is opened.

use std::collections::BTreeMap;

use hotfold_base::{Addr, Span, hex};
use hotfold_program::{Function, Pin};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

use crate::footprint::{Footprint, SHARES};
use crate::layout::{Placed, PlacedCode, taken};
use crate::{Subject, names};

const LINE_SIZE: u64 = 64;
const PAGE_SIZE: u64 = 4096;
/// The old code gets between half this many cells of the map and this many.
const MAP_CELLS: u64 = 4096;
/// Of the pinned functions that have no counts, the table lists this many, the most often called first.
const MOST_IDLE_PINS: usize = 5000;

#[derive(Serialize)]
pub(crate) struct Overview {
    facts: Value,
    /// The first ones are those of the layout, in its order.
    functions: Vec<Row>,
}

/// A function's name, its symbol if that is different, its address, its pin, and the figures that `table.js` names.
#[derive(Serialize)]
struct Row(String, String, String, &'static str, [u128; 6]);

#[derive(Default, Serialize)]
struct PinTotal {
    why: &'static str,
    functions: u64,
    bytes: u64,
    weight: f64,
    calls: f64,
}

type Calls = FxHashMap<Addr, u128>;

pub(crate) fn describe(subject: &Subject, layout: &PlacedCode) -> Overview {
    let (image, calls) = (subject.program.image, calls_received(subject));
    let (before, after) = rayon::join(|| Footprint::before(layout), || Footprint::after(layout));
    let working_set =
        |size| json!({ "size": size, "before": before.working_set(size), "after": after.working_set(size) });
    let functions = &subject.program.functions;
    let old_code =
        functions.first().zip(functions.last()).map(|(first, last)| Span::new(first.span.start, last.span.end));
    let old_code = old_code.unwrap_or_default();
    let cell = old_code.len().div_ceil(MAP_CELLS).next_power_of_two().max(4);
    let facts = json!({
        "name": subject.name,
        "machine": image.machine.to_string(),
        "buildId": image.build_id().map(hex),
        "version": env!("CARGO_PKG_VERSION"),
        "fileSizes": [image.bytes.len(), subject.output.bytes.len()],
        "stats": subject.stats.0.iter().cloned().collect::<BTreeMap<_, _>>(),
        "ran": layout.functions.len(),
        "weight": layout.functions.iter().map(|placed| placed.weight).sum::<u128>() as f64,
        "shares": SHARES,
        "lines": working_set(LINE_SIZE),
        "pages": working_set(PAGE_SIZE),
        "map": {
            "cell": cell,
            "before": before.map(old_code, cell),
            "left": after.map(old_code, cell),
            "copied": after.map(layout.new_code, cell),
        },
        "pins": pins(subject, layout, &calls),
    });
    Overview { facts, functions: rows(subject, layout, &calls) }
}

fn calls_received(subject: &Subject) -> Calls {
    let mut received = Calls::default();
    for (&(_, callee), &count) in subject.profile.iter().flat_map(|function| &function.tally.calls) {
        *received.entry(callee).or_default() += u128::from(count);
    }
    received
}

fn pins(subject: &Subject, layout: &PlacedCode, calls: &Calls) -> BTreeMap<&'static str, PinTotal> {
    let mut totals = BTreeMap::<_, PinTotal>::new();
    for (pin, span) in subject.program.functions.iter().filter_map(|function| Some((function.pin?, function.span))) {
        let total = totals.entry(pin.name()).or_default();
        total.why = pin.explanation();
        total.functions += 1;
        total.bytes += span.len();
        total.weight += layout.ranks.get(&span.start).map_or(0, |&rank| layout.functions[rank].weight) as f64;
        total.calls += calls.get(&span.start).copied().unwrap_or(0) as f64;
    }
    totals
}

fn rows(subject: &Subject, layout: &PlacedCode, calls: &Calls) -> Vec<Row> {
    let program = subject.program;
    let row = |symbol: &[u8], addr: Addr, pin: Option<Pin>, figures| {
        let (name, symbol) = (names::readable(symbol, addr), String::from_utf8_lossy(symbol));
        let symbol = if symbol == name { String::new() } else { symbol.into() };
        Row(name, symbol, addr.to_string(), pin.map_or("", Pin::name), figures)
    };
    let hot_row = |placed: &Placed| {
        let (shape, copied) = (&placed.counts.shape, placed.block_spans.iter().map(|run| run.span.len()).sum::<u64>());
        let pin = program.function_at(shape.addr).and_then(|id| program.functions[id].pin);
        let (before, after) = (taken(placed.links_before()) as u128, taken(placed.links_after()) as u128);
        let figures = [placed.weight, entries(placed).into(), shape.size.into(), copied.into(), before, after];
        row(shape.name.as_bytes(), shape.addr, pin, figures)
    };
    let calls_to = |function: &Function| calls.get(&function.span.start).copied().unwrap_or(0);
    let is_idle_pin = |function: &&Function| function.pin.is_some() && !layout.ranks.contains_key(&function.span.start);
    let mut idle: Vec<_> = program.functions.iter().filter(is_idle_pin).collect();
    idle.sort_by_key(|function| std::cmp::Reverse(calls_to(function)));
    let idle = idle.into_par_iter().take(MOST_IDLE_PINS).map(|function| {
        let figures = [0, calls_to(function), function.span.len().into(), 0, 0, 0];
        row(function.name, function.span.start, function.pin, figures)
    });
    layout.functions.par_iter().map(hot_row).chain(idle).collect()
}

/// The count of the first block, less what loops back to it.
fn entries(placed: &Placed) -> u64 {
    let loops = placed.links_before().filter(|link| link.to == 0);
    loops.fold(placed.counts.tally.blocks[0], |entries, link| entries.saturating_sub(link.count))
}
