//! The code between an exclusive load and its store, where any added access to memory may make the store fail for ever.

use hotfold_isa::Role;

use crate::Body;

impl Body<'_> {
    /// For each block, whether a path from its start reaches an exclusive store before any exclusive load.
    pub fn starts_reserved(&self) -> Vec<bool> {
        let mut reserved = vec![false; self.blocks.len()];
        if !self.insns.iter().any(|insn| insn.role == Role::Commits) {
            return reserved;
        }
        let first_role = |id| {
            let mut roles = self.insns_of(id).iter().map(|insn| insn.role);
            roles.find(|role| matches!(role, Role::Reserves | Role::Commits))
        };
        let mut predecessors = vec![Vec::new(); self.blocks.len()];
        for id in self.block_ids().filter(|&id| first_role(id).is_none()) {
            self.successors(id).for_each(|to| predecessors[to.index()].push(id));
        }
        let mut pending: Vec<_> = self.block_ids().filter(|&id| first_role(id) == Some(Role::Commits)).collect();
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut reserved[id.index()], true) {
                pending.extend(&predecessors[id.index()]);
            }
        }
        reserved
    }
}
