//! Which functions are left alone when a plan would take more branches than the original.
//!
//! A call through a pointer or from another file passes a jump at the old entry, which a short function cannot make up
//! for. A long one that barely loses still gains from its place among the copies, so the worst go first.

use hotfold_base::Addr;

use super::figures::Figures;

pub(crate) const NAME: &str = "spare-unprofitable";

/// The callees of a spared function now pass a jump too, so more is spared than the plan seems to lose.
const MARGIN: u128 = 2;

/// What a copy costs, if the jumps into it outweigh the branches that it saves.
pub(super) struct Loss {
    /// The function, and those folded into it.
    functions: Vec<Addr>,
    branches: u128,
    instructions: u128,
}

impl Loss {
    pub fn of(figures: &Figures, functions: impl Iterator<Item = Addr>) -> Option<Self> {
        let branches = figures.added_branches().filter(|_| !figures.redirects.is_empty())?;
        Some(Self { functions: functions.collect(), branches, instructions: figures.instructions })
    }

    fn per_instruction(&self) -> f64 {
        self.branches as f64 / self.instructions.max(1) as f64
    }
}

/// The functions to leave alone in a plan that adds this many `branches`.
pub(super) fn choose(mut losses: Vec<Loss>, branches: u128) -> Vec<Addr> {
    losses.sort_by(|a, b| b.per_instruction().total_cmp(&a.per_instruction()));
    let (mut spared, mut regained) = (Vec::new(), 0);
    for loss in losses {
        if regained >= branches * MARGIN {
            break;
        }
        regained += loss.branches;
        spared.extend(loss.functions);
    }
    spared
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_functions_are_spared_before_one_that_barely_loses() {
        let loss = |addr, branches, instructions| Loss { functions: vec![Addr(addr)], branches, instructions };
        let losses = || vec![loss(1, 90, 100_000), loss(2, 30, 300), loss(3, 20, 40)];
        assert_eq!(choose(losses(), 10), [Addr(3)]);
        assert_eq!(choose(losses(), 20), [Addr(3), Addr(2)]);
        assert_eq!(choose(losses(), 100), [Addr(3), Addr(2), Addr(1)]);
    }
}
