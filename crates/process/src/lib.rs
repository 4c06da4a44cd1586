//! Safe forms of the system calls that hotfold needs, beyond the standard library, to live with other processes.
#![allow(unsafe_code)]

mod job;
mod lock;
mod overlay;
mod replay;
mod signals;
#[cfg_attr(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")), path = "linux/mod.rs")]
#[cfg_attr(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))), path = "elsewhere.rs")]
mod system;
mod terms;

pub use job::{Ended, Job};
pub use lock::try_lock_byte;
pub use overlay::Overlay;
pub use replay::Replay;
pub use signals::{StopSignals, run_to_its_end, stop};
pub use system::{Keeper, run_polled};
pub use terms::{Account, Code, Polled, StandIn, Way};
