//! Times the algorithms on synthetic graphs of two sizes: `cargo bench -p hotfold-layout`.

use std::hint::black_box;
use std::time::Instant;

use hotfold_base::Random;
use hotfold_layout::{Call, Edge, FlowBlock, FlowEdge, Node, infer_flow, order_blocks, order_functions};

fn nodes(random: &mut Random, length: usize, max_size: usize) -> Vec<Node> {
    (0..length).map(|_| Node { size: 2 + random.below(max_size) as u32, count: 100 }).collect()
}

/// Mostly short branches, as compilers make them, around one switch that reaches a twentieth of the blocks.
fn function(random: &mut Random, blocks: usize) -> (Vec<Node>, Vec<Edge>) {
    let mut edges = Vec::new();
    for from in 0..blocks - 1 {
        let mut edge = |from: usize, to: usize, count: usize, can_fall_through| {
            edges.push(Edge { from: from as u32, to: to as u32, count: count as u64, can_fall_through });
        };
        edge(from, from + 1, random.below(1000), true);
        if random.one_in(2) {
            edge(from, (from + random.below(12)).saturating_sub(3).min(blocks - 1), random.below(1000), true);
        }
        if random.one_in(20) {
            edge(1, from, random.below(1000), false);
            edge(from, 1, random.below(1000), true);
        }
    }
    (nodes(random, blocks, 40), edges)
}

/// Five calls per function, of which one goes to a few functions that everything calls.
fn call_graph(random: &mut Random, functions: usize) -> (Vec<Node>, Vec<Call>) {
    let call = |index: usize| {
        let callee =
            if index.is_multiple_of(5) { random.below(20) } else { (index / 5 + random.below(200)) % functions };
        Call { caller: index as u32 / 5, callee: callee as u32, count: 1 << random.below(16), offset: 8 }
    };
    let calls = (0..5 * functions).map(call).collect();
    (nodes(random, functions, 800), calls)
}

/// A graph in which half the edges have counts, and those do not add up.
fn half_known(random: &mut Random, blocks: usize, edges: &[Edge]) -> (Vec<FlowBlock>, Vec<FlowEdge>) {
    let edge = |&Edge { from, to, count, .. }| FlowEdge {
        from,
        to,
        count: random.one_in(2).then_some(count),
        likelihood: 0.5,
    };
    let block = |index| FlowBlock { count: None, is_entry: index == 0, is_exit: index % 50 == 49 };
    ((0..blocks).map(block).collect(), edges.iter().map(edge).collect())
}

fn time<T>(what: &str, work: impl FnOnce() -> T) {
    let start = Instant::now();
    black_box(work());
    println!("{:>9.1?}  {what}", start.elapsed());
}

fn main() {
    let random = &mut Random::new(1);
    let small: Vec<_> = (0..20_000).map(|_| function(random, 20)).collect();
    time("order 20000 functions of 20 blocks", || small.iter().map(|(n, e)| order_blocks(n, e)).collect::<Vec<_>>());
    for size in [20_000, 200_000] {
        let (nodes, edges) = function(random, size);
        time(&format!("order {size} blocks"), || order_blocks(&nodes, &edges));
        let (blocks, edges) = half_known(random, size, &edges);
        time(&format!("infer the flow of {size} blocks"), || infer_flow(&blocks, &edges));
        let (nodes, calls) = call_graph(random, size);
        time(&format!("order {size} functions"), || order_functions(&nodes, &calls));
    }
}
