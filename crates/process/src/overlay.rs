//! Lets one command, and all that it starts, find other files at some paths. Nobody else sees a change.
//!
//! The first choice is a private mount namespace, which costs nothing while the command runs. Containers and some
//! distributions forbid that, so the second is to trace the command and redirect its system calls.

use std::io;
use std::process::Command;
use std::sync::Arc;

use crate::system;
use crate::terms::{StandIn, Way};

#[derive(Clone, Debug)]
pub struct Overlay {
    stand_ins: Arc<[StandIn]>,
    way: Way,
}

impl Overlay {
    /// Tries each way in a short-lived child. The error gives the cause for both.
    pub fn new(stand_ins: Vec<StandIn>) -> io::Result<Self> {
        let way = match system::try_out(Way::Mounts, &stand_ins) {
            Ok(()) => Way::Mounts,
            Err(_) if stand_ins.is_empty() => Way::Mounts,
            Err(mounts) => system::try_out(Way::Tracing, &stand_ins).map(|()| Way::Tracing).map_err(|tracing| {
                io::Error::other(format!("a mount namespace is refused ({mounts}), and so is ptrace ({tracing})"))
            })?,
        };
        Ok(Self { stand_ins: stand_ins.into(), way })
    }

    pub fn way(&self) -> Way {
        self.way
    }

    /// The command may be spawned, or replace a process that has a single thread.
    pub fn install(&self, command: &mut Command) {
        if !self.stand_ins.is_empty() {
            system::install(self.way, Arc::clone(&self.stand_ins), command);
        }
    }
}
