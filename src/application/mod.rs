//! Whole applications: find the files that matter, tune them into a bundle, and put that to use.
//!
//! ```text
//! samples -> shares (`survey`) -> candidates (`choice`) -> profiles (`tune`, `optimize`) -> bundle (`assembly`)
//! ```

mod assembly;
mod choice;
mod gain;
mod install;
mod optimize;
mod renew;
mod run;
mod tune;

pub use install::{Apply, Revert};
pub use optimize::OptimizeApplication;
pub use renew::RenewBundle;
pub use run::Run;
