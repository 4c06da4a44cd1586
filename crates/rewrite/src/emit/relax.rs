//! Chooses the shortest form of each jump and branch that reaches.
//!
//! Every item starts in its shortest form, and a round grows those that fall short. Forms never shrink, so the rounds
//! end; a chain of jumps that each push the next out of reach could make them many, so they are also limited.

use hotfold_isa::{Code, Form};
use hotfold_program::Program;

use super::items::{Item, Items, Place, Test};
use super::steps::append_step;

/// After this many rounds, everything takes its longest form.
const PATIENT_ROUNDS: usize = 24;

pub(super) struct Layout {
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
    fn new(program: &Program, item: usize, kind: &Item) -> Option<Self> {
        let jumps = program.isa.conventions().jumps;
        match kind {
            Item::Jump(jump) => Some(Self { item, to: jump.to, forms: jumps, detour: None }),
            Item::Branch { test: Test { bytes, .. }, to, .. } => {
                let (forms, skip) =
                    (program.isa.branch_forms(bytes), if program.isa.can_invert(bytes) { 0 } else { jumps[0].size });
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

impl Layout {
    pub fn relax(program: &Program, items: &Items) -> Self {
        let list = &items.list;
        let choices: Vec<_> =
            list.iter().enumerate().filter_map(|(index, item)| Choices::new(program, index, item)).collect();
        // Where other pieces will lie is not known, so a form that leaves the piece must reach as far as any jump does.
        let anywhere = program.isa.conventions().jumps.last().map_or(0, |form| *form.reach.end() - i64::from(u8::MAX));
        let mut layout = Self { offsets: vec![0; list.len() + 1], forms: vec![0; list.len()] };
        let mut sizes = fixed_sizes(program, list);
        for round in 0.. {
            let mut grew = round == 0;
            for choice in &choices {
                let distance = match choice.to {
                    Place::Item(to) if round < PATIENT_ROUNDS => {
                        i64::from(layout.offsets[to]) - i64::from(layout.offsets[choice.item])
                    }
                    _ => anywhere,
                };
                let (old, new) = (usize::from(layout.forms[choice.item]), choice.shortest(distance));
                grew |= new > old;
                (layout.forms[choice.item], sizes[choice.item]) = (old.max(new) as u8, choice.size(old.max(new)));
            }
            if !grew {
                break;
            }
            for (index, item) in list.iter().enumerate() {
                let end = layout.offsets[index] + sizes[index];
                layout.offsets[index + 1] =
                    if let Item::Pad { align, .. } = *item { end.next_multiple_of(align.into()) } else { end };
            }
        }
        layout
    }

    pub fn offset(&self, item: usize) -> u32 {
        self.offsets[item]
    }

    pub fn form(&self, item: usize) -> usize {
        self.forms[item].into()
    }
}

fn fixed_sizes(program: &Program, items: &[Item]) -> Vec<u32> {
    let mut scratch = Code::default();
    let size = |item: &Item| match item {
        Item::Step { step, at } => {
            let start = scratch.offset();
            append_step(program, step, *at, &mut scratch, |_, _, _| {});
            scratch.offset() - start
        }
        Item::Pad { least, .. } => (*least).into(),
        Item::Jump(_) | Item::Branch { .. } => 0,
    };
    items.iter().map(size).collect()
}
