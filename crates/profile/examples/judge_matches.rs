//! Judges stale matching without timing anything: `judge_matches PROGRAM FRESH STALE...`
//!
//! Lays out each function for each profile, and measures that layout under the fresh counts.

use std::collections::HashMap;

use hotfold_elf::Image;
use hotfold_layout::{Edge, Node, order_blocks};
use hotfold_profile::{Build, Emphasis, Profile};
use hotfold_program::Program;
use hotfold_records::{EdgeKind, Tallied, Tally, counts};
use rayon::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    let paths: Vec<_> = std::env::args().skip(1).collect();
    let [program, profiles @ ..] = &paths[..] else { return Err("usage: judge_matches PROGRAM FRESH STALE...".into()) };
    let bytes = std::fs::read(program)?;
    let image = Image::parse(&bytes)?;
    let program = Program::analyze(&image)?;
    let mut fresh = None;
    for path in profiles {
        let matched = read(path)?.matched(&program)?;
        println!("{path}\n  {:?}", matched.staleness.shares());
        let functions = matched.settle(&program, &Emphasis::new());
        judge(fresh.get_or_insert_with(|| functions.clone()), &functions);
    }
    Ok(())
}

fn read(path: &str) -> Result<Profile> {
    let bytes = std::fs::read(path)?;
    if bytes.starts_with(counts::MAGIC) {
        return Ok(Profile::from_counts(&bytes)?);
    }
    let input = hotfold_formats::Input::new(&bytes[..])?;
    if input.head().starts_with(Profile::MAGIC) {
        return Ok(Profile::from_native(&input.into_bytes()?)?);
    }
    Ok(Profile { builds: [Build::from_yaml(&hotfold_formats::yaml::read(input)?, None)].into() })
}

fn judge(fresh: &[Tallied], guessed: &[Tallied]) {
    let tallies: HashMap<_, _> = guessed.iter().map(|function| (function.shape.addr, &function.tally)).collect();
    let figures: Vec<_> =
        fresh.par_iter().map(|function| measure(function, tallies.get(&function.shape.addr).copied())).collect();
    let [instructions, missed, in_missed_functions, taken, detours] =
        std::array::from_fn(|index| figures.iter().map(|figures| figures[index] as f64).sum::<f64>());
    let blocks = guessed.iter().flat_map(|function| function.shape.blocks.iter().zip(&function.tally.blocks));
    let copied: u32 = blocks.filter(|(_, count)| **count > 0).map(|(block, _)| block.size).sum();
    let [missed, whole, taken, detours] =
        [missed, in_missed_functions, taken, detours].map(|part| part / instructions * 100.0);
    println!("  {copied} bytes copied; {missed:.2}% runs in old code ({whole:.2}% in functions without a copy)");
    println!("  for 100 instructions: {taken:.3} taken branches, {detours:.3} of them from a copy to old code");
}

/// Executed instructions; those in old code; those in a function without a copy; taken branches; those to old code.
fn measure(Tallied { shape, tally }: &Tallied, guess: Option<&Tally>) -> [u128; 5] {
    let zero = Tally::zero(shape);
    let counts = guess.unwrap_or(&zero);
    let is_copied = |block: u32| counts.blocks[block as usize] > 0;
    let nodes: Vec<_> =
        shape.blocks.iter().zip(&counts.blocks).map(|(block, &count)| Node { size: block.size, count }).collect();
    let edges = shape.edges.iter().zip(&counts.edges).filter(|(edge, _)| is_copied(edge.from) && is_copied(edge.to));
    let edges = edges.map(|(edge, &count)| Edge {
        from: edge.from,
        to: edge.to,
        count,
        can_fall_through: edge.kind != EdgeKind::Table,
    });
    let mut order = order_blocks(&nodes, &edges.collect::<Vec<_>>());
    order.retain(|&block| is_copied(block));
    let next: HashMap<_, _> = order.iter().copied().zip(order.iter().copied().skip(1)).collect();

    let (mut taken, mut detours) = (0, 0);
    for (edge, &count) in shape.edges.iter().zip(&tally.edges) {
        let falls = match is_copied(edge.from) {
            true => edge.kind != EdgeKind::Table && next.get(&edge.from) == Some(&edge.to),
            false => edge.kind == EdgeKind::FallThrough && !is_copied(edge.to),
        };
        taken += u128::from(count) * u128::from(!falls);
        detours += u128::from(count) * u128::from(is_copied(edge.from) && !is_copied(edge.to));
    }
    let blocks = (0..).zip(shape.blocks.iter().zip(&tally.blocks)).filter(|&(index, _)| !is_copied(index));
    let missed = blocks.map(|(_, (block, &count))| u128::from(count) * u128::from(block.instructions)).sum();
    [tally.weight(shape), missed, if guess.is_none() { missed } else { 0 }, taken, detours]
}
