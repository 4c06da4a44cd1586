use hotfold_layout::{FlowBlock, FlowEdge, infer_flow};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn blocks(counts: &[Option<u64>]) -> Vec<FlowBlock> {
    counts.iter().enumerate().map(|(i, &count)| FlowBlock { count, is_entry: i == 0, is_exit: false }).collect()
}

fn unknown(edges: &[(u32, u32, f32)]) -> Vec<FlowEdge> {
    edges.iter().map(|&(from, to, likelihood)| FlowEdge { from, to, count: None, likelihood }).collect()
}

const DIAMOND: &[(u32, u32, f32)] = &[(0, 1, 0.1), (0, 2, 0.9), (1, 3, 1.0), (2, 3, 1.0)];

#[test]
fn a_missing_count_follows_from_the_others() {
    let flow = infer_flow(&blocks(&[Some(100), None, Some(30), None]), &unknown(DIAMOND));
    assert_eq!((flow.blocks, flow.edges), (vec![100, 70, 30, 100], vec![70, 30, 70, 30]));
}

#[test]
fn flow_takes_the_likely_way_through_unknown_blocks() {
    let flow = infer_flow(&blocks(&[Some(100), None, None, Some(100)]), &unknown(DIAMOND));
    assert_eq!(flow.blocks, [100, 0, 100, 100]);
}

#[test]
fn one_wrong_count_gives_way_to_the_rest() {
    let flow = infer_flow(&blocks(&[Some(100), Some(60), Some(40), Some(7)]), &unknown(DIAMOND));
    assert_eq!(flow.blocks, [100, 60, 40, 100]);
}

#[test]
fn a_loop_that_ran_was_entered() {
    let edges = unknown(&[(0, 1, 1.0), (1, 1, 0.9), (1, 2, 0.1)]);
    assert_eq!(infer_flow(&blocks(&[None, Some(500), None]), &edges).blocks, [1, 501, 1]);
}

fn graph() -> impl Strategy<Value = (Vec<FlowBlock>, Vec<FlowEdge>)> {
    let count = || prop::option::of(prop_oneof![Just(0), 0..1000u64, Just(1 << 50)]);
    (1..40u32).prop_flat_map(move |length| {
        let block = (count(), prop::bool::weighted(0.1), prop::bool::weighted(0.1))
            .prop_map(|(count, is_entry, is_exit)| FlowBlock { count, is_entry, is_exit });
        let edge = (0..length, 0..length, count(), 0.0..=1.0f32).prop_map(|(from, to, count, likelihood)| FlowEdge {
            from,
            to,
            count,
            likelihood,
        });
        (prop::collection::vec(block, length as usize), prop::collection::vec(edge, 0..2 * length as usize))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn flow_is_conserved((blocks, edges) in graph()) {
        let flow = infer_flow(&blocks, &edges);
        for ((index, block), &count) in (0..).zip(&blocks).zip(&flow.blocks) {
            let sum = |end: fn(&FlowEdge) -> u32| -> u64 {
                edges.iter().zip(&flow.edges).filter(|(edge, _)| end(edge) == index).map(|(_, count)| count).sum()
            };
            let is_exit = block.is_exit || edges.iter().all(|edge| edge.from != index);
            for (sum, is_open) in [(sum(|edge| edge.to), block.is_entry), (sum(|edge| edge.from), is_exit)] {
                prop_assert!(sum == count || is_open && sum < count);
            }
        }
    }

    #[test]
    fn a_consistent_flow_is_left_alone((mut blocks, mut edges) in graph()) {
        blocks.iter_mut().for_each(|block| block.is_exit = true);
        let first = infer_flow(&blocks, &edges);
        blocks.iter_mut().zip(&first.blocks).for_each(|(block, &count)| block.count = Some(count));
        edges.iter_mut().zip(&first.edges).for_each(|(edge, &count)| edge.count = Some(count));
        prop_assert_eq!(infer_flow(&blocks, &edges), first);
    }

    #[test]
    fn the_largest_counts_do_not_overflow((mut blocks, edges) in graph()) {
        blocks.iter_mut().for_each(|block| *block = FlowBlock { count: Some(u64::MAX), is_entry: true, is_exit: true });
        prop_assert!(infer_flow(&blocks, &edges).blocks.iter().all(|&count| count == u64::MAX));
    }
}
