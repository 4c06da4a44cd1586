//! The parts that rest on Linux's namespaces, ptrace and `/proc`.
//!
//! Some run between `fork` and `exec`, and allocate there. glibc and musl both leave their allocator usable in the
//! child of a program with threads, and that code takes no other lock.

mod filter;
mod forked;
mod keeper;
mod mounts;
mod poll;
mod proc;
mod ptrace;
mod redirect;
mod stand_ins;
mod tracer;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

pub use keeper::Keeper;
pub use poll::run_polled;

use crate::terms::{StandIn, Way};

/// Makes the calling process see the stand-ins from its next `exec` on.
fn enter(way: Way, stand_ins: &[StandIn]) -> io::Result<()> {
    match way {
        Way::Mounts => mounts::enter(stand_ins),
        Way::Tracing => tracer::enter(stand_ins),
    }
}

pub(crate) fn try_out(way: Way, stand_ins: &[StandIn]) -> io::Result<()> {
    forked::in_a_child(|| enter(way, stand_ins))
}

pub(crate) fn install(way: Way, stand_ins: Arc<[StandIn]>, command: &mut Command) {
    // SAFETY: see the head of this module.
    unsafe { command.pre_exec(move || enter(way, &stand_ins)) };
}
