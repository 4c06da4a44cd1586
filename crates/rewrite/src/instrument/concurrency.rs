//! Whether several processors may run a file's code in one lane of counters at once: in threads, or in forked processes.
//!
//! A sharded counter takes six instructions in place of one, and a shared one that two processors fight over takes
//! fifteen times as long. Either is correct, so a wrong guess here costs only speed.

use hotfold_base::Addr;
use hotfold_elf::RelocationKind;
use hotfold_isa::{Flow, Insn, Reference};
use hotfold_program::Program;
use hotfold_records::Tallied;
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spawn {
    Thread,
    Fork,
}

const FORKS: [&str; 3] = ["fork", "forkpty", "_Fork"];
/// The beginnings of names.
const THREAD_STARTERS: [&str; 11] = [
    "pthread_create",
    "thrd_create",
    "_ZNSt6thread15_M_start_thread",
    "_ZN7QThread5start",
    "GOMP_parallel",
    "__kmpc_fork_call",
    "apr_thread_create",
    "g_thread_new",
    "g_thread_pool_new",
    "uv_thread_create",
    "uv_queue_work",
];

/// The functions that start a thread or a process, by their address, their stub or their slot.
pub(super) struct Spawners(FxHashMap<Addr, Spawn>);

impl Spawners {
    pub fn of(program: &Program) -> Self {
        let functions = program.functions.iter().map(|function| (function.span.start, function.name));
        let stubs = program.imports.iter().map(|import| (import.stub, import.name));
        let slots = program.relocations.iter().filter_map(|relocation| match relocation.kind {
            RelocationKind::Slot(index) => Some((relocation.at, program.image.dynamic_symbol_name(index)?)),
            _ => None,
        });
        Self(functions.chain(stubs).chain(slots).filter_map(|(addr, name)| Some((addr, spawn(name)?))).collect())
    }

    /// What `insn` starts, if it is a call or a tail call.
    pub fn at(&self, insn: &Insn) -> Option<Spawn> {
        let names_its_target = matches!(insn.flow, Flow::Call | Flow::Jump)
            || matches!(insn.flow, Flow::IndirectCall | Flow::IndirectJump) && insn.reference == Reference::Access;
        names_its_target.then(|| self.0.get(&insn.target).copied()).flatten()
    }

    /// `spawned` says whether `profile` shows a call to any of them.
    pub fn suggest_concurrency(&self, program: &Program, profile: &[Tallied], spawned: bool) -> bool {
        let image = program.image;
        let is_nameless = program.imports.iter().all(|import| import.name.is_empty())
            && program.functions.iter().all(|function| function.name.is_empty());
        // Samples, and counts that were zeroed after start-up, do not show what started the threads.
        let saw_the_start = profile.iter().any(|it| it.shape.addr == image.entry && it.tally.blocks[0] > 0);
        image.is_library() || is_nameless || !self.0.is_empty() && (spawned || !saw_the_start)
    }
}

fn spawn(name: &[u8]) -> Option<Spawn> {
    let forks = FORKS.iter().any(|fork| fork.as_bytes() == name).then_some(Spawn::Fork);
    forks.or_else(|| THREAD_STARTERS.iter().any(|start| name.starts_with(start.as_bytes())).then_some(Spawn::Thread))
}

/// Whether the program may have a thread cancelled at any instruction.
pub(super) fn cancels_asynchronously(program: &Program) -> bool {
    let imported = program.image.dynamic_symbols().into_iter().map(|symbol| symbol.name);
    imported
        .chain(program.functions.iter().map(|function| function.name))
        .any(|name| name.ends_with(b"pthread_setcanceltype"))
}
