//! The short cut that most code takes: the same instruction in the same state does the same.

use hotfold_base::{Addr, Span};
use hotfold_isa::effects::{Control, Effects, Op};
use hotfold_isa::{Flow, Insn, Role};

use super::Prover;
use crate::cut_points::Origin;
use crate::handlers::Handlers;
use crate::{Error, Rule, require};

impl Prover<'_> {
    /// Proves the code from `new` on against the original from `old` on, when both have the same state.
    pub(super) fn lockstep(&mut self, new: Addr, old: Addr) -> Result<(), Error> {
        let (edges, returns, calls) = (self.edges.len(), self.returns.len(), self.calls.len());
        let in_step = self.skip_in_step(new, old).and_then(|()| self.check_edges_beyond(edges));
        // The short cut forgets what it has passed, such as that two registers are equal. It may also take code that
        // catches up for the original's next instruction, or a call for an earlier one that is inlined.
        in_step.or_else(|failure| {
            self.edges.truncate(edges);
            self.calls.truncate(calls);
            self.unwind.iter_mut().filter_map(|unwind| unwind.handlers.as_mut()).for_each(Handlers::forget_pads);
            self.returns.drain(returns..).for_each(|(address, _)| _ = self.return_addresses.remove(&address));
            self.segment(new, &Origin::at(old), false).map_err(|_| failure)
        })
    }

    fn skip_in_step(&mut self, mut new: Addr, mut old: Addr) -> Result<(), Error> {
        let (files, end, mut has_advanced) = (self.context.files, self.next_cut_point(new + 1), false);
        while let Some(insn) = files.old_insn(old) {
            if let Some(sites) = files.kernel
                && sites.are_toggles(old, new)
            {
                let (target, next) = sites.toggle(files.isa, [files.input, files.output], &insn, new)?;
                self.edges.extend([(new, target, insn.target), (new, next, insn.end())]);
                return Ok(());
            }
            if insn.flow == Flow::Branch && self.branches_alike(old, new, end) {
                self.instructions += 1;
                return Ok(());
            }
            let copy = Span::sized(new, insn.len.into());
            // Code that catches up on a prologue may look the same, and have rows of its own.
            if copy.end > end || !self.is_copy(&insn, new) || self.check_same_row(old, new).is_err() {
                break;
            }
            self.instructions += 1;
            match insn.flow {
                Flow::Return | Flow::IndirectJump => return self.check_handler(insn.span(), copy),
                Flow::Call | Flow::IndirectCall => {
                    let callees = insn.destination().zip(files.new_insn(new));
                    self.edges.extend(callees.map(|(callee, call)| (new, call.target, callee)));
                    return self.pair_calls(insn.span(), copy);
                }
                _ if insn.role == Role::Nop => {}
                _ => self.check_handler(insn.span(), copy)?,
            }
            has_advanced |= !matches!(insn.role, Role::Nop | Role::Marker);
            (new, old) = (copy.end, insn.end());
            if new == end {
                require(new < self.span.end, copy.start, Rule::RunsOff)?;
                self.stutters.extend((!has_advanced).then_some((self.start, new)));
                return self.check_edge(copy.start, new, old);
            }
        }
        self.segment(new, &Origin::at(old), has_advanced)
    }

    /// Whether the instruction at `new` is the branch at `old`, perhaps inverted, and each of its sides leads straight to
    /// what stands for the original's. It must last until `end`, which is the next cut point.
    fn branches_alike(&mut self, old: Addr, new: Addr, end: Addr) -> bool {
        let (files, [original, copy]) = (self.context.files, &mut self.scratch);
        let is_alike = files.lift_old(old, original)
            && files.isa.lift(files.output.bytes_from(new), new, copy)
            && original.ops == copy.ops
            && !copy.ops.iter().any(|op| matches!(op, Op::Load { .. } | Op::Store { .. } | Op::Perform(_)))
            && new + copy.len.into() == end;
        // The condition, and where control goes if that holds and if not.
        let sides = |effects: &Effects, at: Addr| {
            let Control::Branch { condition, negated, target } = effects.control else { return None };
            let next = at + effects.len.into();
            Some((condition, if negated { [next, target] } else { [target, next] }))
        };
        let Some(((test, expected), (own_test, found))) = sides(original, old).zip(sides(copy, new)) else {
            return false;
        };
        let stands_for = |(found, expected)| self.origin_at(new, found).is_ok_and(|it| it == Origin::at(expected));
        is_alike
            && test == own_test
            && end < self.span.end
            && found.into_iter().zip(expected).all(stands_for)
            && self.check_same_row(old, new).is_ok()
    }

    /// Whether the instruction at `new` is `old` again. A direct call may have another target.
    fn is_copy(&mut self, old: &Insn, new: Addr) -> bool {
        let files = self.context.files;
        !matches!(old.flow, Flow::Jump | Flow::Branch | Flow::Invalid)
            && files
                .target_of_like(old, files.output, new, &mut self.scratch)
                .is_some_and(|target| old.flow == Flow::Call || target == old.target)
    }
}
