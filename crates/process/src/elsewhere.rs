//! On other systems than Linux, programs can be rewritten but not trained.

use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use crate::StopSignals;
use crate::terms::{Account, Polled, StandIn, Way};

fn needs_linux<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "that needs Linux on x86-64 or AArch64"))
}

pub(crate) fn try_out(_way: Way, _stand_ins: &[StandIn]) -> io::Result<()> {
    needs_linux()
}

pub(crate) fn install(_way: Way, _stand_ins: Arc<[StandIn]>, _command: &mut Command) {}

pub fn run_polled(_command: Command, _period: Duration, _signals: &StopSignals) -> io::Result<Polled> {
    needs_linux()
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
