//! Linux's tables, as constraints on a plan and as edits after it. Knows nothing of profile formats.
//!
//! The kernel patches its own text and looks up its own addresses, in tables that have no room to grow. So a function
//! is not copied in part, as a program's is. It moves whole, into the padding of the text, and its original is
//! *retired*: filled with traps, but for a jump where a pointer may still lead. Each entry of a table then follows its
//! instruction, and each function keeps one tracing site, which every call passes through.
//!
//! Two tables need more entries all the same. The unwinder's ([`orc`]) has enough that say nothing. The symbol table
//! ([`kallsyms`]) puts what no longer fits in the padding too.
//!
//! ```text
//! Image -> Kernel -> Program (`sites`, `references`, `pins`) -> Plan (`choose`) -> `layout` -> bytes (`output`)
//! ```

mod analysis;
mod cfi;
mod choose;
mod error;
mod kallsyms;
mod kernel;
mod layout;
mod loaded;
mod orc;
mod output;
mod pins;
mod references;
mod relocations;
mod retire;
mod room;
mod sites;
mod symbols;
mod tables;

pub use error::Error;
pub use kernel::Kernel;
