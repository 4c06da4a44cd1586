//! Safe forms of the few system calls that hotfold needs, beyond the standard library, to live with other processes.
#![allow(unsafe_code)]

mod job;
mod lock;
mod signals;

pub use job::{Ended, Job};
pub use lock::try_lock_byte;
pub use signals::{StopSignals, stop};
