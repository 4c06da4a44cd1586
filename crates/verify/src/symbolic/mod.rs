//! Runs instructions on symbolic values. Knows nothing of files, or of what is to be proved.

mod state;
mod term;

pub(crate) use self::state::{Access, Call, Memory, Outcome, State};
pub(crate) use self::term::{Node, Term, Terms};
