//! Which functions move, when there is no room for all.

use hotfold_base::Random;
use hotfold_program::{FunctionId, Pin, Program, XrefKind};
use hotfold_records::Tallied;
use hotfold_rewrite::{Accuracy, Controls, Plan, whole};

use crate::{Error, Kernel};

impl Kernel<'_> {
    /// Moves the functions that ran, or those of them with the most executed instructions for their size.
    pub fn optimize(
        &self,
        program: &Program,
        profile: &[Tallied],
        accuracy: Accuracy,
        controls: &Controls,
    ) -> Result<Plan, Error> {
        let ran = profile.iter().filter_map(|Tallied { shape, tally }| {
            let density = tally.weight(shape) as f64 / f64::from(shape.size.max(1));
            Some((program.function_starting_at(shape.addr)?, density)).filter(|_| density > 0.0)
        });
        let mut ran: Vec<_> = ran.filter(|&(id, _)| can_move(program, id)).collect();
        ran.sort_by(|left, right| right.1.total_cmp(&left.1));
        self.fit(program, &Vec::from_iter(ran.iter().map(|function| function.0)), |chosen| {
            let mut chosen = chosen.to_vec();
            chosen.sort_unstable();
            whole::optimize(program, profile, accuracy, &chosen, controls)
        })
    }

    /// Moves as many functions as fit, drawn at random.
    pub fn scramble(&self, program: &Program, seed: u64, controls: &Controls) -> Result<Plan, Error> {
        let all = (0..program.functions.len()).map(FunctionId::new);
        let mut movable: Vec<_> = all.filter(|&id| can_move(program, id)).collect();
        Random::new(seed).shuffle(&mut movable);
        self.fit(program, &movable, |chosen| whole::scramble(program, chosen, seed, controls))
    }

    /// The plan for as many of `wanted` as fit, from the first on. What they take of the padding and of the tables is
    /// known only once they are laid out, so each try that fails drops an eighth of them.
    fn fit(
        &self,
        program: &Program,
        wanted: &[FunctionId],
        plan_for: impl Fn(&[FunctionId]) -> Result<Plan, hotfold_rewrite::Error>,
    ) -> Result<Plan, Error> {
        let sizes = wanted.iter().scan(0, |total, &id| {
            *total += program.functions[id].span.len();
            Some(*total)
        });
        let mut count = sizes.take_while(|&total| total <= self.room.size()).count();
        loop {
            if count == 0 && !wanted.is_empty() {
                return Err(if self.barred.is_some() { Error::NoIsolatedRoom } else { Error::NoRoom });
            }
            let mut plan = plan_for(&wanted[..count])?;
            match self.place(program, &plan).and_then(|layout| self.grown_tables(program, &layout)) {
                Err(Error::NoRoom) if count > 0 => count -= count.div_ceil(8),
                Err(error) => return Err(error),
                Ok(_) => {
                    plan.stats.add("functions.without_room", wanted.len() - count);
                    plan.stats.add("bytes.room", self.room.size());
                    return Ok(plan);
                }
            }
        }
    }
}

/// A function that the user wants left alone keeps its jumps, and so whatever those lead to must stay too.
fn can_move(program: &Program, id: FunctionId) -> bool {
    let function = &program.functions[id];
    let is_skipped =
        |source| program.function_at(source).is_some_and(|id| program.functions[id].pin == Some(Pin::Skipped));
    let mut jumps = program.xrefs_in(function.span).iter().filter(|xref| xref.kind == XrefKind::Jump);
    function.pin.is_none() && !jumps.any(|jump| is_skipped(jump.source))
}
