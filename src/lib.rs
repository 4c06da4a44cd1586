//! hotfold's commands, as a library.
//!
//! hotfold takes a finished Linux program and a profile of that same program, and writes it again with the code that
//! really runs packed together, in the order in which it runs. Each command is a struct of options with a `run` method.

mod cautions;
mod compare;
mod convert;
mod files;
mod inspect;
mod instrument;
mod keep;
mod live;
mod mirror;
mod optimize;
mod pending;
mod pipeline;
mod placeholders;
mod profiles;
mod progress;
mod record;
pub mod shims;
mod tune;
mod verify;

pub use compare::{Compare, Comparison, Measure, SpeedUp, Verdict};
pub use convert::{Convert, Converted, Format};
pub use hotfold_records::Stats;
pub use inspect::inspect;
pub use instrument::Instrument;
pub use keep::Keep;
pub use live::{Held, LiveCounts};
pub use optimize::{Layout, Optimize};
pub use pipeline::Outcome;
pub use profiles::Profiles;
pub use progress::{Progress, Silent};
pub use record::{Record, Subject};
pub use tune::{Tune, Tuned};
pub use verify::verify;
