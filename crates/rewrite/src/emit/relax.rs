//! Chooses the shortest form of each jump and branch that reaches.
//!
//! Every item starts in its shortest form, and a round grows those that fall short. Forms never shrink, so the rounds
//! end; a chain of jumps that each push the next out of reach could make them many, so they are also limited.

use hotfold_base::Offset;
use hotfold_isa::{Code, Form, Isa};

use super::instructions;
use super::items::{Item, Place, Test};

/// After this many rounds, everything takes its longest form.
const PATIENT_ROUNDS: usize = 24;

pub(super) struct Relaxed {
    /// Of each item, and then of the end.
    offsets: Vec<u32>,
    /// For a branch, the index one past its forms means a detour over a jump.
    forms: Vec<u8>,
}

/// The choices for one jump or branch.
struct Choices {
    item: usize,
    to: Place,
    forms: &'static [Form],
    /// The size of the detour; `None` for a jump, whose last form always reaches.
    detour: Option<u8>,
}

impl Choices {
    fn new(isa: &dyn Isa, item: usize, kind: &Item) -> Option<Self> {
        let jumps = isa.conventions().jumps;
        match kind {
            Item::Jump(jump) => Some(Self { item, to: jump.to, forms: jumps, detour: None }),
            Item::Branch { test: Test { bytes, .. }, to, .. } => {
                let (forms, skip) = (isa.branch_forms(bytes), if isa.can_invert(bytes) { 0 } else { jumps[0].size });
                Some(Self { item, to: to.to, forms, detour: Some(forms[0].size + skip + jumps[jumps.len() - 1].size) })
            }
            _ => None,
        }
    }

    fn shortest(&self, distance: i64) -> usize {
        let fitting = self.forms.iter().position(|form| form.reach.contains(&distance));
        fitting.unwrap_or(self.forms.len() - usize::from(self.detour.is_none()))
    }

    fn size(&self, form: usize) -> u32 {
        self.forms.get(form).map(|form| form.size).or(self.detour).unwrap_or(0).into()
    }
}

impl Relaxed {
    pub fn new(isa: &dyn Isa, list: &[Item]) -> Self {
        let choices: Vec<_> =
            list.iter().enumerate().filter_map(|(index, item)| Choices::new(isa, index, item)).collect();
        // Where other fragments will lie is not known, so a form that leaves the fragment must reach as far as any jump does.
        let anywhere = isa.conventions().jumps.last().map_or(0, |form| *form.reach.end() - i64::from(u8::MAX));
        let mut relaxed = Self { offsets: vec![0; list.len() + 1], forms: vec![0; list.len()] };
        let mut sizes = fixed_sizes(isa, list);
        for round in 0.. {
            let mut grew = round == 0;
            for choice in &choices {
                let distance = match choice.to {
                    Place::Item(to) if round < PATIENT_ROUNDS => {
                        i64::from(relaxed.offsets[to]) - i64::from(relaxed.offsets[choice.item])
                    }
                    _ => anywhere,
                };
                let (old, new) = (usize::from(relaxed.forms[choice.item]), choice.shortest(distance));
                grew |= new > old;
                (relaxed.forms[choice.item], sizes[choice.item]) = (old.max(new) as u8, choice.size(old.max(new)));
            }
            if !grew {
                break;
            }
            for (index, item) in list.iter().enumerate() {
                let end = relaxed.offsets[index] + sizes[index];
                relaxed.offsets[index + 1] =
                    if let Item::Pad { align, .. } = *item { end.next_multiple_of(align.into()) } else { end };
            }
        }
        relaxed
    }

    pub fn offset(&self, item: usize) -> Offset {
        Offset(self.offsets[item])
    }

    pub fn form(&self, item: usize) -> usize {
        self.forms[item].into()
    }
}

fn fixed_sizes(isa: &dyn Isa, items: &[Item]) -> Vec<u32> {
    let mut scratch = Code::default();
    let size = |item: &Item| match item {
        Item::Instructions(list) => {
            let start = scratch.offset();
            list.iter().for_each(|instruction| _ = instructions::append(isa, instruction, &mut scratch));
            scratch.offset() - start
        }
        Item::Pad { least, .. } => (*least).into(),
        Item::Jump(_) | Item::Branch { .. } => 0,
    };
    items.iter().map(size).collect()
}
