use hotfold_layout::{LikelyEdge, SampledBlock, expected_flow, fit_samples};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Blocks of cost one, of which the first is the entry.
fn blocks(samples: &[u64]) -> Vec<SampledBlock> {
    let block = |(index, &samples)| SampledBlock {
        samples: samples as f32,
        cost: 1.0,
        entry_likelihood: f32::from(index == 0),
        exit_likelihood: 0.0,
    };
    samples.iter().enumerate().map(block).collect()
}

fn edges(list: &[(u32, u32, f32)]) -> Vec<LikelyEdge> {
    list.iter().map(|&(from, to, likelihood)| LikelyEdge { from, to, likelihood, cost: 0.0 }).collect()
}

const DIAMOND: &[(u32, u32, f32)] = &[(0, 1, 0.2), (0, 2, 0.8), (1, 3, 1.0), (2, 3, 1.0)];

#[test]
fn nested_loops_multiply() {
    let edges = edges(&[(0, 1, 1.0), (1, 2, 1.0), (2, 2, 0.75), (2, 3, 0.25), (3, 1, 0.9), (3, 4, 0.1)]);
    let flow = expected_flow(&blocks(&[0; 5]), &edges).blocks;
    assert!(flow.iter().zip([1.0, 10.0, 40.0, 10.0, 1.0]).all(|(flow, exact)| (flow / exact - 1.0).abs() < 1e-4));
}

#[test]
fn blocks_without_samples_share_the_flow_by_likelihood() {
    let flow = fit_samples(&blocks(&[1, 0, 0, 0]), &edges(DIAMOND)).blocks;
    assert!((flow[2] / flow[1] - 4.0).abs() < 0.2 && (flow[3] / flow[0] - 1.0).abs() < 1e-6, "{flow:?}");
}

#[test]
fn samples_overrule_the_likelihood() {
    let flow = fit_samples(&blocks(&[50, 50, 0, 50]), &edges(DIAMOND)).blocks;
    assert!(flow[1] > 5.0 * flow[2] && (30.0..70.0).contains(&flow[0]), "{flow:?}");
}

#[test]
fn a_hot_loop_does_not_heat_the_code_around_it() {
    let edges = edges(&[(0, 1, 1.0), (1, 1, 0.8), (1, 2, 0.2)]);
    let flow = fit_samples(&blocks(&[1, 100_000, 0]), &edges).blocks;
    assert!(flow[1] > 1000.0 * flow[0] && flow[1] > 10_000.0, "{flow:?}");
}

fn graph() -> impl Strategy<Value = (Vec<SampledBlock>, Vec<LikelyEdge>)> {
    (1..40u32).prop_flat_map(|length| {
        let samples = prop::collection::vec(prop_oneof![Just(0), 0..100u64, Just(u64::MAX)], length as usize);
        let list = prop::collection::vec((0..length, 0..length, 0.0..=1.0f32), 0..3 * length as usize);
        (samples, list).prop_map(|(samples, list)| (blocks(&samples), edges(&list)))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn flow_is_finite_and_conserved_on_any_graph((blocks, edges) in graph()) {
        let flow = fit_samples(&blocks, &edges);
        for (index, &count) in (0..).zip(&flow.blocks) {
            let along_edges: f64 = edges.iter().zip(&flow.edges).filter(|(edge, _)| edge.to == index).map(|e| e.1).sum();
            let inflow = along_edges + if index == 0 { flow.invocations } else { 0.0 };
            prop_assert!(count.is_finite() && (inflow - count).abs() <= 1e-4 * count, "{inflow} into {count}");
        }
    }
}
