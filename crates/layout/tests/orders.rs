use hotfold_layout::{Call, Edge, Node, order_blocks, order_functions};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn nodes(counts: &[u64]) -> Vec<Node> {
    counts.iter().map(|&count| Node { size: 16, count }).collect()
}

fn edges(list: &[(u32, u32, u64)]) -> Vec<Edge> {
    list.iter().map(|&(from, to, count)| Edge { from, to, count, can_fall_through: true }).collect()
}

fn is_permutation(order: &[u32], length: usize) -> bool {
    let mut sorted = order.to_vec();
    sorted.sort_unstable();
    sorted.into_iter().eq(0..length as u32)
}

#[test]
fn the_likely_side_of_a_diamond_falls_through() {
    let edges = edges(&[(0, 1, 10), (0, 2, 90), (1, 3, 10), (2, 3, 90)]);
    assert_eq!(order_blocks(&nodes(&[100, 10, 90, 100]), &edges), [0, 2, 3, 1]);
}

#[test]
fn cold_blocks_come_last_and_keep_their_fall_throughs() {
    let edges = edges(&[(0, 1, 0), (0, 4, 50), (1, 3, 0), (3, 2, 0), (3, 4, 0), (2, 4, 0)]);
    assert_eq!(order_blocks(&nodes(&[50, 0, 0, 0, 50]), &edges), [0, 4, 1, 3, 2]);
}

#[test]
fn an_indirect_jump_does_not_take_a_fall_through_away() {
    let mut edges = edges(&[(0, 1, 100), (1, 3, 100), (0, 2, 60), (2, 3, 60)]);
    edges[1].can_fall_through = false;
    let order = order_blocks(&nodes(&[160, 100, 60, 160]), &edges);
    assert_eq!(order, [0, 1, 2, 3]);
}

#[test]
fn a_function_too_long_for_one_chain_still_falls_through() {
    let length = 3000;
    let block = |step: u32| step * 7 % length;
    let steps = (0..length - 2).flat_map(|i| [(block(i), block(i + 1), 100), (block(i), block(i + 2), 1)]);
    let list: Vec<_> = steps.chain([(block(length - 2), block(length - 1), 100)]).collect();
    let order = order_blocks(&nodes(&vec![100; length as usize]), &edges(&list));
    assert!(order.into_iter().eq((0..length).map(block)));
}

#[test]
fn callers_sit_next_to_their_callees_and_cold_functions_last() {
    let call = |caller, callee, count| Call { caller, callee, count, offset: 12 };
    let order = order_functions(&nodes(&[0, 10, 900, 10, 900]), &[call(4, 2, 900), call(1, 3, 10)]);
    assert_eq!(order, [4, 2, 1, 3, 0]);
}

fn count() -> impl Strategy<Value = u64> {
    prop_oneof![Just(0), 0..10u64, 0..100_000u64, Just(u64::MAX)]
}

/// Any nodes and edges at all: duplicates, self-loops, rings and hubs.
fn graph() -> impl Strategy<Value = (Vec<Node>, Vec<Edge>)> {
    (1..80u32).prop_flat_map(|length| {
        let node = (prop_oneof![0..200u32, Just(u32::MAX)], count()).prop_map(|(size, count)| Node { size, count });
        let edge = (prop_oneof![Just(length / 2), 0..length], 0..length, count(), prop::bool::weighted(0.8))
            .prop_map(|(from, to, count, can_fall_through)| Edge { from, to, count, can_fall_through });
        (prop::collection::vec(node, length as usize), prop::collection::vec(edge, 0..3 * length as usize))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_block_order_is_a_permutation_that_starts_at_the_entry((nodes, mut edges) in graph()) {
        let order = order_blocks(&nodes, &edges);
        prop_assert!(is_permutation(&order, nodes.len()));
        prop_assert_eq!(order[0], 0);
        edges.reverse();
        prop_assert_eq!(order_blocks(&nodes, &edges), order);
    }

    #[test]
    fn a_function_order_is_a_permutation((nodes, edges) in graph()) {
        let call = |edge: &Edge| Call { caller: edge.from, callee: edge.to, count: edge.count, offset: edge.to * 5 };
        let calls: Vec<_> = edges.iter().map(call).collect();
        prop_assert!(is_permutation(&order_functions(&nodes, &calls), nodes.len()));
    }
}
