use hotfold_base::{Addr, Malformed};

/// Why an output cannot be trusted. The caller adds the files' names.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it has no claims, so hotfold did not write it; give the original first and the output second")]
    NoClaims,
    #[error("it was made from another file; give the very build that was rewritten")]
    OtherInput,
    #[error("its claims cannot be read: {0}")]
    Claims(#[from] hotfold_records::Error),
    #[error(transparent)]
    Elf(#[from] hotfold_elf::Error),
    #[error("at {at}: {rule}")]
    Broken { at: Addr, rule: Rule },
}

impl From<Malformed> for Error {
    fn from(cause: Malformed) -> Self {
        Self::Elf(cause.into())
    }
}

/// What an output must keep to. Each prints as the way in which it is broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rule {
    #[error("a loaded byte differs from the original's, and no edit claims it")]
    Changed,
    #[error("a byte that no claim covers is not a trap")]
    Unclaimed,
    #[error("a header differs from the original's in more than hotfold changes")]
    Header,
    #[error("the dynamic section differs from the original's in more than hotfold changes")]
    Dynamic,
    #[error("the dynamic symbols differ from the original's in a way that a look-up by name could see")]
    Exports,
    #[error("dladdr does not name a copy as it names the original")]
    Nameless,
    #[error("a claim is empty, or lies outside the new code")]
    Misplaced,
    #[error("a claim is of a kind that cannot be checked here")]
    Unsupported,
    #[error("an instruction is not the one that it claims to be")]
    Instruction,
    #[error("an instruction refers to {found}, and its original to {expected}")]
    Reference { found: Addr, expected: Addr },
    #[error("control goes on to {found}, which does not stand for the original's {expected}")]
    Successor { found: Addr, expected: Addr },
    #[error("control goes on to {0}, which an edit has overwritten")]
    Overwritten(Addr),
    #[error("control runs off the end of a fragment")]
    RunsOff,
    #[error("control goes round a cycle of jumps that the original does not have")]
    NoProgress,
    #[error("a counter does not increment a word among the counters")]
    Counter,
    #[error("a counter changes flags that the original reads at {0}")]
    LiveFlags(Addr),
    #[error("added code changes a register that the original reads at {0}")]
    LiveRegister(Addr),
    #[error("added code comes between an exclusive load and its store")]
    Reservation,
    #[error("a lookup has no table of its own, or its result does not go straight to a jump")]
    Lookup,
    #[error("control goes on in a way that the file has asked the processor to forbid")]
    Guarded,
    #[error("the code has a sequence that some processors get wrong")]
    Erratum,
    #[error("a probe does not pass the target of its call to the recorder")]
    Probe,
    #[error("inlined code depends on a return address, loses track of its frame, or stands for no call")]
    Inlined,
    #[error("a guard does not compare the target of its call or jump with a function")]
    Guard,
    #[error("a generated routine is not left as its kind requires")]
    Routine,
    #[error("an edit is not what its kind requires")]
    Edit,
    #[error("{0} leads into the middle of a redirect")]
    IntoRedirect(&'static str),
    #[error("an unwind entry is missing, changed or of another kind than the original's")]
    UnwindEntry,
    #[error("the index of the unwind entries does not match them")]
    UnwindIndex,
    #[error("the unwind row is not that of the original's {0}")]
    UnwindRow(Addr),
    #[error("exceptions are not handled as they are at the original's {0}")]
    Handler(Addr),
    #[error("a function of the kernel has not moved whole, or its original is not retired")]
    Retired,
    #[error("an entry of one of the kernel's tables does not name the instruction that it named")]
    Entry,
    #[error("a table that the kernel searches is not sorted")]
    Unsorted,
    #[error("the kernel's symbol table does not name the code, or is not where the code looks for it")]
    Kallsyms,
    #[error("a relocation is missing, or does not describe its field")]
    Relocation,
}

pub(crate) fn require(holds: bool, at: Addr, rule: Rule) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Broken { at, rule }) }
}

pub(crate) trait Require<T> {
    /// Takes the lack of a value for a breach of `rule`.
    fn or_break(self, at: Addr, rule: Rule) -> Result<T, Error>;
}

impl<T> Require<T> for Option<T> {
    #[inline]
    fn or_break(self, at: Addr, rule: Rule) -> Result<T, Error> {
        match self {
            Some(value) => Ok(value),
            None => Err(Error::Broken { at, rule }),
        }
    }
}
