//! hotfold's commands, as a library.
//!
//! hotfold takes a finished Linux program and a profile of that same program, and writes it again with the code that
//! really runs packed together, in the order in which it runs. Each command is a struct of options with a `run` method.

mod convert;
mod files;
mod inspect;
mod instrument;
mod mirror;
mod optimize;
mod pending;
mod pipeline;
mod profiles;
mod progress;
mod record;
mod tune;
mod verify;

pub use convert::{Convert, Converted, Format};
pub use hotfold_records::Stats;
pub use inspect::inspect;
pub use instrument::Instrument;
pub use optimize::{Layout, Optimize};
pub use pipeline::{Keep, Outcome};
pub use profiles::Profiles;
pub use progress::{Progress, Silent};
pub use record::{Record, Subject};
pub use tune::Tune;
pub use verify::verify;
