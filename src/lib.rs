//! hotfold's commands, as a library.
//!
//! hotfold takes a finished Linux program and a profile of that same program, and writes it again with the code that
//! really runs packed together, in the order in which it runs. Each command is a struct of options with a `run` method,
//! which tells a [`Progress`] what it is doing and prints nothing itself.
//!
//! ```no_run
//! use hotfold::{Silent, Tune};
//!
//! let command = vec!["{}".into(), "typical-input".into()];
//! Tune { inputs: vec!["app".into()], output: "app.fast".into(), command, ..Tune::default() }.run(&Silent)?;
//! println!("coverage: {}", hotfold::inspect("app.fast".as_ref())?["coverage"]);
//! # anyhow::Ok(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Tune whatever a command runs | [`Tune::bundle`], or [`OptimizeApplication`] from recordings |
//! | Use the [`Bundle`] that those write | [`Run`], [`Apply`], [`Revert`], [`CompareBundle`], [`ReportBundle`] |
//! | Make a bundle count, or optimize it for newer profiles | [`RenewBundle`] |
//! | Tune named files in one step | [`Tune`] |
//! | Get a profile | [`Instrument`] and [`LiveCounts`], or [`Record`] |
//! | Merge profiles, or write them for another tool | [`Convert`] |
//! | Optimize | [`Optimize`], or [`OptimizeBootImage`] for a kernel that is to be booted |
//! | See what was gained | [`Compare`], [`Report`], [`inspect()`] |
//! | Check an output | [`verify()`] |
//!
//! An error's message names the file, the cause and the way out; print it with `{:#}`.

mod analyzed;
mod application;
mod attributes;
mod boot_image;
mod cautions;
mod compare;
mod convert;
mod debug;
mod developer;
mod files;
mod inspect;
mod instrument;
mod keep;
mod live;
mod mirror;
mod optimize;
mod original;
mod payloads;
mod pending;
mod pipeline;
mod placeholders;
mod profiles;
mod progress;
mod record;
mod report;
pub mod shims;
mod stand_ins;
mod stored_hashes;
mod survey;
mod translate;
mod tune;
mod verify;

pub use application::{Apply, OptimizeApplication, RenewBundle, Revert, Run};
pub use compare::{Compare, CompareBundle, Comparison, Measure, SpeedUp, Verdict};
pub use convert::{Convert, Converted, Format};
pub use hotfold_bundle::{Action, Bundle, Entry, Fingerprint, Installed, Placed, State, Untuned};
pub use hotfold_records::Stats;
pub use hotfold_sampler::{End as RecordingEnd, Outcome as Recorded, Source as SampleSource};
pub use hotfold_verify::Report as Verified;
pub use inspect::{inspect, inspect_blocks};
pub use instrument::Instrument;
pub use keep::Keep;
pub use live::{Held, LiveCounts};
pub use optimize::{Layout, Optimize, OptimizeBootImage};
pub use pipeline::Outcome;
pub use profiles::Profiles;
pub use progress::{Progress, Silent};
pub use record::{Record, Subject};
pub use regex::bytes::Regex;
pub use report::{Report, ReportBundle, Reported};
pub use survey::printable;
pub use translate::{Translated, translate};
pub use tune::{Tune, Tuned};
pub use verify::verify;
