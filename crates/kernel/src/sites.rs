//! What the instructions that the kernel patches mean.
//!
//! Their bytes mislead: a return is a jump to a thunk, and a branch may be a no-op. Each is revised to what it will be at
//! run time, in a form that is copied at its own length and keeps its target, since the kernel checks the bytes that it
//! is about to replace.
//!
//! | In the file | Listed as | Revised to |
//! |---|---|---|
//! | `jmp __x86_return_thunk` | A return site | A return |
//! | `call __x86_indirect_thunk_rax` | A retpoline site | An indirect call |
//! | `nop5` or `jmp target` | A static key | A branch to the key's target |
//! | A jump, return or trap | Part of an alternative, or of a check of kCFI | An instruction that goes on |

use hotfold_base::{Addr, Span};
use hotfold_isa::{Flow, Insn, Reference, Role};

use crate::tables::{Kind, Table};

/// The sizes of a jump that reaches only its surroundings, and of one that reaches all of the kernel.
const SHORT_JUMP: u8 = 2;
pub(crate) const LONG_JUMP: u8 = 5;

#[derive(Clone, Copy)]
enum Patch {
    Return,
    /// Its target is chosen at run time.
    Indirect,
    /// A call that is mostly a no-op.
    Tracing,
    /// A no-op or a jump to this address, as a static key has it.
    Toggle(Addr),
}

pub(crate) struct Sites {
    /// Sorted.
    patches: Vec<(Addr, Patch)>,
    /// The runs of instructions that are replaced as one. Sorted and disjoint.
    regions: Vec<Span>,
}

impl Sites {
    pub fn new(tables: &[Table]) -> Self {
        let (mut patches, mut regions) = (Vec::new(), Vec::new());
        for (kind, entry) in tables.iter().flat_map(|table| table.entries.iter().map(|entry| (table.kind, entry))) {
            let mut add = |patch| patches.push((entry.site.start, patch));
            match kind {
                Kind::Returns => add(Patch::Return),
                Kind::Retpolines | Kind::StaticCalls => add(Patch::Indirect),
                Kind::Tracing => add(Patch::Tracing),
                Kind::StaticKeys => entry.target.map(Patch::Toggle).into_iter().for_each(add),
                Kind::Alternatives | Kind::Paravirt | Kind::Checks if !entry.site.is_empty() => {
                    regions.push(entry.site)
                }
                _ => {}
            }
        }
        patches.sort_by_key(|patch| patch.0);
        regions.sort_unstable();
        regions.dedup_by(|later, earlier| {
            let overlaps = earlier.overlaps(*later);
            earlier.end = if overlaps { earlier.end.max(later.end) } else { earlier.end };
            overlaps
        });
        Self { patches, regions }
    }

    pub fn revise(&self, insns: &mut [Insn]) {
        let Some(span) = insns.first().zip(insns.last()).map(|(first, last)| Span::new(first.addr, last.end())) else {
            return;
        };
        for &(site, patch) in span.select(&self.patches, |patch| patch.0) {
            if let Ok(index) = insns.binary_search_by_key(&site, |insn| insn.addr) {
                patch.apply(&mut insns[index]);
            }
        }
        for &region in span.select(&self.regions, |region| region.start) {
            let first = insns.partition_point(|insn| insn.addr < region.start);
            let inside = insns[first..].iter_mut().take_while(|insn| insn.addr < region.end);
            inside.for_each(|insn| straighten(insn, region));
        }
        // Any no-op or marker may be there to be patched, and none stays behind.
        insns.iter_mut().for_each(|insn| insn.role = Role::Plain);
    }
}

impl Patch {
    fn apply(self, insn: &mut Insn) {
        match (self, insn.flow) {
            (Self::Toggle(target), _) => {
                let is_either = insn.role == Role::Nop || insn.flow == Flow::Jump && insn.target == target;
                let is_known = is_either && [SHORT_JUMP, LONG_JUMP].contains(&insn.len);
                (insn.flow, insn.target) = (if is_known { Flow::Branch } else { Flow::Invalid }, target);
            }
            (Self::Return, Flow::Jump) => keep_target(insn, Flow::Return),
            (Self::Indirect, Flow::Jump) => keep_target(insn, Flow::IndirectJump),
            (Self::Indirect, Flow::Call) => keep_target(insn, Flow::IndirectCall),
            (_, Flow::Jump | Flow::Branch | Flow::Call) => keep_target(insn, Flow::Next),
            _ => {}
        }
    }
}

/// Any instruction of a region may turn into another that goes on, so none of them ends a block.
fn straighten(insn: &mut Insn, region: Span) {
    match insn.flow {
        Flow::Jump | Flow::Branch if (region.start..=region.end).contains(&insn.target) => insn.flow = Flow::Next,
        Flow::Jump | Flow::Branch => keep_target(insn, Flow::Next),
        Flow::Return | Flow::IndirectJump | Flow::Trap => insn.flow = Flow::Next,
        Flow::Next | Flow::Call | Flow::IndirectCall | Flow::Invalid => {}
    }
}

/// Makes a direct jump or call an instruction that merely refers to its target. A short one could not, from elsewhere.
fn keep_target(insn: &mut Insn, flow: Flow) {
    (insn.flow, insn.reference) = (if insn.len >= LONG_JUMP { flow } else { Flow::Invalid }, Reference::Address);
}

#[cfg(test)]
mod tests {
    use hotfold_base::Machine;

    use super::*;

    const SITE: Addr = Addr(0x1000);
    const NOP: &[u8] = b"\x0f\x1f\x44\0\0";
    const JUMP: &[u8] = b"\xe9\x10\0\0\0";

    fn revised(bytes: &[u8], patch: Option<Patch>, region: Option<Span>) -> Insn {
        let mut insns = [hotfold_isa::for_machine(Machine::X86_64).decode_one(bytes, SITE).unwrap()];
        Sites { patches: Vec::from_iter(patch.map(|patch| (SITE, patch))), regions: Vec::from_iter(region) }
            .revise(&mut insns);
        insns[0]
    }

    #[test]
    fn a_static_key_is_a_branch_in_either_state() {
        let toggle = Some(Patch::Toggle(SITE + 0x15));
        for key in [NOP, JUMP].map(|bytes| revised(bytes, toggle, None)) {
            assert_eq!((key.flow, key.target, key.role), (Flow::Branch, SITE + 0x15, Role::Plain));
        }
        assert_eq!(revised(JUMP, Some(Patch::Toggle(SITE + 0x40)), None).flow, Flow::Invalid);
    }

    #[test]
    fn a_jump_to_the_return_thunk_is_a_return_unless_it_is_short() {
        assert_eq!(revised(JUMP, Some(Patch::Return), None).flow, Flow::Return);
        assert_eq!(revised(b"\xeb\x10", Some(Patch::Return), None).flow, Flow::Invalid);
    }

    #[test]
    fn nothing_in_an_alternative_ends_a_block() {
        assert_eq!(revised(JUMP, None, None).flow, Flow::Jump);
        assert_eq!(revised(JUMP, None, Some(Span::sized(SITE, 5))).flow, Flow::Next);
    }
}
