//! A *bundle* is a directory with the tuned files of one application. This crate writes it and installs it.
//!
//! ```text
//! manifest.json       each file's path, share of the time, and hashes
//! root/PATH           the tuned file, at its original's absolute path
//! originals/SHA256    an exact copy of each original
//! profiles/SHA256     the profile that the original was tuned for
//! debug/PATH.debug    separate debug information, where the original had some
//! stamps              a cache that spares hashing the files which have not been touched
//! ```
//!
//! Files are recognised by content alone. Nothing here understands machine code, and nothing prints.

mod attributes;
mod bundle;
mod draft;
mod fingerprint;
mod image;
mod install;
mod links;
mod manifest;
mod outcome;
mod sidecars;
mod stamps;
mod target;
mod tree;
mod wheel;

pub use bundle::{Bundle, State};
pub use draft::{Draft, NewFile};
pub use fingerprint::Fingerprint;
pub use manifest::{Entry, Untuned};
pub use outcome::{Action, Installed, Placed};
pub use sidecars::backup_of;
pub use target::{Archive, Directory};
