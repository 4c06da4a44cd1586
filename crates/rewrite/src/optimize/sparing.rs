//! Which functions are left alone when a plan would take more branches than the original.
//!
//! A call through a pointer or from another file passes a jump at the old entry, which a short function cannot make up
//! for. A long one that barely loses still gains from its place among the copies, so the worst go first.

use hotfold_base::Addr;

use super::figures::Figures;

pub(crate) const NAME: &str = "spare-unprofitable";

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

/// How many branches a plan adds as a whole, with the copies that lose.
pub(super) struct Deficit {
    pub branches: u128,
    pub losses: Vec<Loss>,
}

impl Deficit {
    /// The callees of a spared function now pass a jump too, so more is spared than the deficit. The margin doubles with
    /// each retry, since a plan that runs out of those moves nothing.
    pub fn functions_to_spare(mut self, retries: usize) -> Vec<Addr> {
        self.losses.sort_by(|a, b| b.per_instruction().total_cmp(&a.per_instruction()));
        let (wanted, mut spared, mut regained) = (self.branches << (retries + 1), Vec::new(), 0);
        for loss in self.losses {
            if regained >= wanted {
                break;
            }
            regained += loss.branches;
            spared.extend(loss.functions);
        }
        spared
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_functions_are_spared_before_one_that_barely_loses() {
        let loss = |addr, branches, instructions| Loss { functions: vec![Addr(addr)], branches, instructions };
        let losses = || vec![loss(1, 90, 100_000), loss(2, 30, 300), loss(3, 20, 40)];
        let spared = |branches, retries| Deficit { branches, losses: losses() }.functions_to_spare(retries);
        assert_eq!(spared(10, 0), [Addr(3)]);
        assert_eq!(spared(20, 0), [Addr(3), Addr(2)]);
        assert_eq!(spared(100, 0), [Addr(3), Addr(2), Addr(1)]);
        assert_eq!(spared(10, 2), [Addr(3), Addr(2), Addr(1)]);
    }
}
