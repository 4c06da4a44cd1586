use std::rc::Rc;

use hotfold_base::Span;

use crate::frames::Entries;
use crate::handlers::Handlers;
use crate::rows::{OldRows, Rows};
use crate::{Error, Files, Require, Rule};

/// The unwind data of a fragment and of its function.
pub(super) struct UnwindData<'a> {
    pub old: Rc<Rows>,
    pub new: Rows,
    pub handlers: Option<Handlers<'a>>,
    /// The addresses that are known to have equal rows, if they are as far into these two spans.
    pub equal: [Span; 2],
}

impl<'a> UnwindData<'a> {
    pub fn read(files: &Files<'a>, entries: Entries, known: &mut OldRows) -> Result<Self, Error> {
        let (old, new) = (Rows::read(files.input, entries.old).map(Rc::new), Rows::read(files.output, entries.new));
        let (old, new) = old.zip(new).or_break(entries.new.span.start, Rule::UnwindEntry)?;
        known.keep(old.clone());
        Ok(Self { old, new, handlers: Handlers::new(files, entries)?, equal: Default::default() })
    }
}
