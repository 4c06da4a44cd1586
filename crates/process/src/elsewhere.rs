//! On other systems than Linux, no command can be watched or shown other files.

use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use crate::signals::{StopSignals, run_to_its_end};
use crate::terms::{Account, Polled, StandIn, Way};

fn needs_linux<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "that needs Linux on x86-64 or AArch64"))
}

pub(crate) fn try_out(_way: Way, _stand_ins: &[StandIn]) -> io::Result<()> {
    needs_linux()
}

pub(crate) fn install(_way: Way, _stand_ins: Arc<[StandIn]>, _command: &mut Command) {}

/// It runs the command, and takes no samples.
pub fn run_polled(command: Command, _period: Duration, signals: &StopSignals) -> io::Result<Polled> {
    Ok(Polled { status: run_to_its_end(command, signals)?, ..Polled::default() })
}

pub struct Keeper;

impl Keeper {
    pub fn new() -> io::Result<Self> {
        needs_linux()
    }

    pub fn install(&self, _command: &mut Command) {}

    pub fn account(self) -> io::Result<Account> {
        needs_linux()
    }
}
