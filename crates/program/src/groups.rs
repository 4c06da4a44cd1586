//! Fragments that a compiler split from one function, told by control flow: names are only hints, and may be gone.

use hotfold_elf::unwind::Cfa;
use rayon::prelude::*;

use crate::{FunctionId, Program, Xref, XrefKind};

/// For each function, the first function of its group.
pub(crate) struct Groups(Vec<u32>);

impl Groups {
    pub fn find(program: &Program) -> Self {
        let mut groups = Self((0..program.functions.len() as u32).collect());
        let ties: Vec<_> = program.xrefs.par_iter().filter_map(|xref| tie(program, xref)).collect();
        for (from, to) in ties {
            let (from, to) = (groups.root(from.0), groups.root(to.0));
            groups.0[from.max(to) as usize] = from.min(to);
        }
        // A parent has a lower index than its child, so it is final by the time the child is visited.
        for index in 0..groups.0.len() {
            groups.0[index] = groups.0[groups.0[index] as usize];
        }
        groups
    }

    fn root(&mut self, mut index: u32) -> u32 {
        while self.0[index as usize] != index {
            self.0[index as usize] = self.0[self.0[index as usize] as usize];
            index = self.0[index as usize];
        }
        index
    }

    pub fn of(&self, function: FunctionId) -> usize {
        self.0[function.index()] as usize
    }
}

/// The two functions that `xref` shows to be parts of one.
fn tie(program: &Program, &Xref { target, source, kind }: &Xref) -> Option<(FunctionId, FunctionId)> {
    let source = match kind {
        XrefKind::Jump | XrefKind::LandingPad => source,
        XrefKind::Case { .. } | XrefKind::Label { .. } => program.table_owner(source).unwrap_or(source),
        _ => return None,
    };
    let (from, to) = (program.function_at(source)?, program.function_at(target)?);
    (from != to && (target != program.functions[to].span.start || is_fragment(program, to))).then_some((from, to))
}

/// Whether a function is plainly not one that can be called.
pub(crate) fn is_fragment(program: &Program, id: FunctionId) -> bool {
    let (function, conventions) = (&program.functions[id], program.isa.conventions());
    let on_entry = Cfa::Register { register: conventions.dwarf_stack_pointer, offset: conventions.entry_frame_size };
    let first_row = program.fde(function).and_then(|fde| program.frames.first_row(fde).ok());
    first_row.is_some_and(|row| row.cfa != on_entry) || function.name.windows(5).any(|part| part == b".cold")
}
