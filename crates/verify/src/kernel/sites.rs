//! How a proof must see the instructions that the kernel patches: none is idle, and each keeps its target.

use std::collections::{HashMap, HashSet};

use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_isa::{Flow, Insn, Isa, Reference, Role};

use super::entries::{Table, Use};
use super::read::{Names, merged};
use crate::{Error, Require, Rule};

const LONG_JUMP: u8 = 5;

#[derive(Default)]
pub(crate) struct Sites {
    /// The targets of the static keys, in the input and in the output.
    toggles: [HashMap<Addr, Addr>; 2],
    aimed: HashSet<Addr>,
    sealed: HashSet<Addr>,
    replaced: Vec<Span>,
}

impl Sites {
    pub fn read(input: &Image, output: &Image) -> Result<Self, Error> {
        let mut sites = Self::default();
        for table in Table::all(input, &Names::new(input))? {
            let spans = table.entries(input).into_iter().map(|entry| entry.site);
            match table.usage {
                Use::Aims | Use::Traces => sites.aimed.extend(spans.map(|site| site.start)),
                Use::Seals => sites.sealed.extend(spans.map(|site| site.start)),
                Use::Replaces | Use::Checks => sites.replaced.extend(spans.filter(|site| !site.is_empty())),
                Use::Toggles => {
                    sites.toggles = [input, output].map(|image| {
                        table
                            .entries(image)
                            .iter()
                            .filter_map(|entry| Some((entry.site.start, entry.target?)))
                            .collect()
                    })
                }
                Use::Finds | Use::Recovers | Use::Names => {}
            }
        }
        Ok(Self { replaced: merged(sites.replaced), ..sites })
    }

    pub fn is_sealed(&self, addr: Addr) -> bool {
        self.sealed.contains(&addr)
    }

    /// `insn` is one of the input.
    pub fn revise(&self, insn: &mut Insn) {
        // The jump after an old marker leads to the copy of that marker.
        insn.role = if insn.role == Role::Marker { Role::Nop } else { Role::Plain };
        let region = Span::find(&self.replaced, insn.addr, |&region| region).map(|index| self.replaced[index]);
        let is_aimed = self.aimed.contains(&insn.addr);
        if let Some(&target) = self.toggles[0].get(&insn.addr) {
            (insn.flow, insn.target) = (Flow::Branch, target);
        } else if insn.destination().is_some() && (is_aimed || region.is_some() && insn.flow != Flow::Call) {
            let stays_inside = region.is_some_and(|region| region.start <= insn.target && insn.target <= region.end);
            insn.reference = if stays_inside { Reference::None } else { Reference::Address };
            insn.flow = match insn.flow {
                _ if !stays_inside && insn.len < LONG_JUMP => Flow::Invalid,
                Flow::Jump => Flow::IndirectJump,
                _ => Flow::Next,
            };
        }
        if region.is_some() && matches!(insn.flow, Flow::IndirectJump | Flow::Return | Flow::Trap) {
            insn.flow = Flow::Next;
        }
    }

    pub fn are_toggles(&self, old: Addr, new: Addr) -> bool {
        self.toggles[0].contains_key(&old) && self.toggles[1].contains_key(&new)
    }

    /// Where the copy at `new` of the static key `old` leads when it is on, and when it is off. It must be in the same state.
    pub fn toggle(
        &self,
        isa: &dyn Isa,
        [input, output]: [&Image; 2],
        old: &Insn,
        new: Addr,
    ) -> Result<(Addr, Addr), Error> {
        let both =
            isa.decode_one(input.bytes_from(old.addr), old.addr).zip(isa.decode_one(output.bytes_from(new), new));
        let is_alike = |(old, copy): &(Insn, Insn)| {
            (old.flow, old.role) == (copy.flow, copy.role) && [old.len, LONG_JUMP].contains(&copy.len)
        };
        let next = both.filter(is_alike).map(|(_, copy)| copy.end());
        self.toggles[1].get(&new).copied().zip(next).or_break(new, Rule::Instruction)
    }
}
