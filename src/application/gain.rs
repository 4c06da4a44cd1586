//! Whether an optimized file is worth shipping, to judge by its own figures.

use hotfold_records::Stats;

/// A file that saves less than this share of its taken branches is not worth its added size.
const SMALLEST_SAVING: f64 = 0.02;
/// What a taken branch is worth, at the least. The C library saves a few of those, and adds a jump to every call.
const INSTRUCTIONS_PER_BRANCH: f64 = 2.0;

/// Hot code of more cache lines than this misses the caches. If such code is packed already, as by BOLT, other work than
/// the training's runs partly in the copies and partly in the old code, and touches more lines than before. Rust's
/// compiler saves a sixth of its taken branches, and is 4% slower for it.
const LARGE_FOOTPRINT: f64 = 8192.0;
const SMALLEST_SHRINKING: f64 = 0.05;
const SMALLEST_SAVING_IF_PACKED: f64 = 0.2;

/// Each figure is of the original and of the output.
#[derive(Clone, Copy)]
pub(super) struct Figures {
    pub taken_branches: [f64; 2],
    instructions: [f64; 2],
    cache_lines: [f64; 2],
}

impl Figures {
    pub fn of(stats: &Stats) -> Self {
        let sides = |key| ["before", "after"].map(|side| stats.get(&format!("{key}.{side}")).unwrap_or(0.0));
        Self {
            taken_branches: sides("taken_branches"),
            instructions: sides("instructions"),
            cache_lines: sides("cache_lines"),
        }
    }

    pub fn reason_to_leave_out(self) -> Option<&'static str> {
        let Self { taken_branches: [before, after], instructions, cache_lines: lines } = self;
        let is_packed = lines[0] > LARGE_FOOTPRINT && lines[1] > lines[0] * (1.0 - SMALLEST_SHRINKING);
        if is_packed && before - after < before * SMALLEST_SAVING_IF_PACKED {
            return Some("it would not gain: it is laid out well already");
        }
        let saved = before - after + (instructions[0] - instructions[1]) / INSTRUCTIONS_PER_BRANCH;
        (after > before || saved <= before * SMALLEST_SAVING).then_some("it would not gain")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Branches and instructions are in millions.
    #[test]
    fn the_figures_of_typical_files_are_told_apart() {
        for (name, gains, taken_branches, instructions, cache_lines) in [
            ("git", true, [184.2, 74.8], [2278.5, 2262.6], [3423.0, 2560.0]),
            ("CPython with PGO", true, [73.3, 50.7], [1636.0, 1644.2], [15594.0, 15360.0]),
            ("Rust's LLVM, after BOLT", false, [89.6, 74.4], [1810.4, 1814.0], [88222.0, 90075.0]),
            ("the C library", false, [13.4, 12.6], [183.4, 189.2], [1500.0, 1400.0]),
            ("a file that never ran", false, [0.0; 2], [0.0; 2], [0.0; 2]),
        ] {
            assert_eq!(
                Figures { taken_branches, instructions, cache_lines }.reason_to_leave_out().is_none(),
                gains,
                "{name}"
            );
        }
    }
}
