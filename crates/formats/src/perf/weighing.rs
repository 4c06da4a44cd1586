//! Tallies the samples of each event by their periods, and keeps the events that best measure time.
//!
//! A recording yields branch stacks or plain samples, never both. The two kinds are later scaled to equal weight, so a
//! few stray samples beside thousands of stacks would pass for half of the program's time.

use std::collections::BTreeMap;

use super::abi::FIRST_CONTEXT_MARKER;
use super::attr::{Class, Stack};
use super::event::Sample;
use crate::fitness::Fitness;
use crate::recording::{Location, Tallies};
use crate::tally::Scale;
use crate::{DropReason, Dropped};

/// Minutes of cycles or nanoseconds. It keeps a damaged period from overflowing a sum.
const MAX_PERIOD: u64 = 1 << 40;
/// Branch stacks are used unless there are more than this many plain samples for each, as on a virtual machine that
/// fills hardly any.
const MAX_SAMPLES_PER_STACK: u64 = 10;

#[derive(Default)]
struct Weights {
    tallies: Tallies,
    scale: Scale,
}

#[derive(Default)]
struct OfEvent {
    /// Every sample, as an address and its callers.
    plain: Weights,
    /// The samples that list taken branches, as those.
    stacks: Weights,
}

#[derive(Default)]
pub(super) struct Weighing {
    by_class: BTreeMap<Class, OfEvent>,
}

impl Weighing {
    pub fn add(&mut self, sample: &Sample, locate: impl Fn(u64) -> Location) {
        let (class, weight) = (sample.class, sample.period.clamp(1, MAX_PERIOD));
        let OfEvent { plain, stacks } = self.by_class.entry(class).or_default();
        plain.scale.add(1, weight);
        plain.tallies.add_sample(locate(sample.ip), weight);
        if class.fitness == Fitness::Poor {
            return;
        }
        tally_callers(&mut plain.tallies, sample, weight, &locate);
        if class.stack == Stack::AllBranches && sample.branches.iter().any(|branch| branch.was_taken()) {
            stacks.scale.add(1, weight);
            tally_branches(&mut stacks.tallies, sample, weight, &locate);
        }
    }

    pub fn finish(self, warnings: &mut Vec<String>) -> (Tallies, Dropped) {
        let best = |kind: fn(&OfEvent) -> &Weights| {
            let counts = self.by_class.iter().map(|(class, event)| (class.fitness, kind(event).scale.samples));
            let fitness = counts.clone().filter(|&(_, count)| count > 0).map(|(fitness, _)| fitness).max();
            (fitness, counts.filter(|&(other, _)| Some(other) == fitness).map(|(_, count)| count).sum::<u64>())
        };
        let ((plain_fitness, plain_count), (stack_fitness, stack_count)) = (best(|e| &e.plain), best(|e| &e.stacks));
        let uses_stacks = stack_count > 0 && stack_count.saturating_mul(MAX_SAMPLES_PER_STACK) >= plain_count;
        if plain_fitness == Some(Fitness::Poor) {
            warnings.push("its event does not measure time; record `cycles` or `cpu-clock` for a better layout".into());
        }
        let (mut tallies, mut dropped) = (Tallies::default(), Dropped::default());
        for (class, OfEvent { plain, stacks }) in self.by_class {
            let all = plain.scale.samples;
            let (used, fitness) = if uses_stacks { (stacks, stack_fitness) } else { (plain, plain_fitness) };
            if Some(class.fitness) != fitness || uses_stacks && class.stack != Stack::AllBranches {
                dropped.add(DropReason::OtherEvent, all);
                continue;
            }
            dropped.add(DropReason::EmptyBranchStack, all - used.scale.samples);
            tallies.add_rescaled(used.tallies, used.scale);
        }
        (tallies, dropped)
    }
}

/// Each branch was taken, and straight-line code ran from its target to the next branch, or to the interrupt.
fn tally_branches(tallies: &mut Tallies, sample: &Sample, weight: u64, locate: impl Fn(u64) -> Location) {
    tallies.note_sample(locate(sample.ip), weight);
    let mut run_end = locate(sample.ip).filter(|_| sample.class.ip_ends_stack);
    for branch in sample.branches.iter().filter(|branch| branch.was_taken()) {
        let (from, to) = (locate(branch.from), locate(branch.to));
        tallies.add_branch(from, to, weight);
        tallies.add_run(to, run_end, weight);
        run_end = from;
    }
}

fn tally_callers(tallies: &mut Tallies, sample: &Sample, weight: u64, locate: impl Fn(u64) -> Location) {
    if sample.class.stack == Stack::Callers {
        sample.branches.iter().for_each(|call| tallies.add_frame(locate(call.from), locate(call.to), weight));
    }
    // Each context starts with an interrupted instruction, and goes on with return addresses.
    for context in sample.call_chain.split(|&address| address >= FIRST_CONTEXT_MARKER) {
        let mut callee = context.first().and_then(|&address| locate(address));
        for site in context.iter().skip(1).map(|address| locate(address.wrapping_sub(1))) {
            tallies.add_frame(site, callee, weight);
            callee = site;
        }
    }
}
