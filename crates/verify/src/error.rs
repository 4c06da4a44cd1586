use hotfold_base::{Addr, Malformed};
use rayon::prelude::*;

/// Why an output cannot be trusted. The caller adds the files' names.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it has no address map, so hotfold did not write it; give the original first and the output second")]
    NoAddressMap,
    #[error("an older hotfold wrote it, with no witness; check it with that release, or optimize the original again")]
    NoWitness,
    #[error("it was made from another file; give the very build that was rewritten")]
    OtherInput,
    #[error("its address map or its witness cannot be read: {0}")]
    AddressMap(#[from] hotfold_records::Error),
    #[error(transparent)]
    Elf(#[from] hotfold_elf::Error),
    #[error(transparent)]
    BootImage(#[from] hotfold_boot::Error),
    #[error("at {at}: {rule}")]
    Broken { at: Addr, rule: Rule },
    /// Never empty. The rest of the output may be sound.
    #[error("at {}: {}", .0[0].at, .0[0].rule)]
    Unproved(Vec<Unproved>),
}

impl Error {
    /// Addresses in the functions of the original that may be to blame.
    pub fn originals(&self) -> Vec<Addr> {
        match self {
            Self::Broken { at, .. } => vec![*at],
            Self::Unproved(all) => all.iter().map(|unproved| unproved.original).collect(),
            _ => Vec::new(),
        }
    }
}

/// A copy or an edit whose proof has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unproved {
    /// An address in the function of the original that it belongs to. Null if there is none.
    pub original: Addr,
    pub at: Addr,
    pub rule: Rule,
}

impl Unproved {
    /// Passes on an error that is about the file as a whole.
    pub(crate) fn new(original: Addr, error: Error) -> Result<Self, Error> {
        if let Error::Broken { at, rule } = error { Ok(Self { original, at, rule }) } else { Err(error) }
    }
}

impl From<Malformed> for Error {
    fn from(cause: Malformed) -> Self {
        Self::Elf(cause.into())
    }
}

/// What an output must keep to. Each prints as the way in which it is broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rule {
    #[error("a loaded byte differs from the original's, and no edit covers it")]
    Changed,
    #[error("a byte that no fragment covers is not a trap")]
    Unmapped,
    #[error("a header differs from the original's in more than hotfold changes")]
    Header,
    #[error("the dynamic section differs from the original's in more than hotfold changes")]
    Dynamic,
    #[error("the dynamic symbols differ from the original's in a way that a look-up by name could see")]
    Exports,
    #[error("dladdr does not name a copy as it names the original")]
    Nameless,
    #[error("a fragment is empty, or lies outside the new code")]
    Misplaced,
    #[error("the code or the table is of a kind that cannot be checked here")]
    Unsupported,
    #[error("the witness does not fit the code")]
    Witness,
    #[error("the bytes are no instruction, or not the original's")]
    Instruction,
    #[error("memory is used otherwise than by the original")]
    Access,
    #[error("control goes on to {0}, which does not stand for where the original goes")]
    Successor(Addr),
    #[error("a computed jump, call or return does not lead where the original's does")]
    Target,
    #[error("the stack, the return address or the vector registers are not as in the original")]
    State,
    #[error("the stack is used while a save is missing, or while a signal may overwrite it")]
    Frame,
    #[error("control goes on to {0}, which an edit has overwritten")]
    Overwritten(Addr),
    #[error("control runs off the end of a fragment")]
    RunsOff,
    #[error("control goes round a cycle of jumps that the original does not have")]
    NoProgress,
    #[error("a flag that the original goes on to read has another value")]
    LiveFlags,
    #[error("a register that the original goes on to read has another value")]
    LiveRegister,
    #[error("added code comes between an exclusive load and its store")]
    Reservation,
    #[error("control goes on in a way that the file has asked the processor to forbid")]
    Guarded,
    #[error("the code has a sequence that some processors get wrong")]
    Erratum,
    #[error("a generated subroutine does not come back with the program as it was")]
    Subroutine,
    #[error("the start-up code is left other than at its end")]
    Startup,
    #[error("pointers to functions have become equal, or less aligned")]
    Pointer,
    #[error("code has left a section whose bounds the program uses")]
    Bounds,
    #[error("a call has two copies, and its callee can tell them apart")]
    CallSite,
    #[error("a redirect overwrites bytes that may be read as data")]
    Data,
    #[error("an edit is not what its kind requires")]
    Edit,
    #[error("{0} leads into the middle of a redirect")]
    IntoRedirect(&'static str),
    #[error("an unwind entry is missing, changed or of another kind than the original's")]
    UnwindEntry,
    #[error("the index of the unwind entries does not match them")]
    UnwindIndex,
    #[error("the program refers to an unwind table that the output leaves out")]
    UnwindTableInUse,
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
    #[error("the headers or the decompressor of the boot image are not the original's")]
    BootCode,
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

/// Checks `items` in parallel, and returns the error of the first that has one.
pub(crate) fn each<T: Sync>(items: &[T], check: impl Fn(&T) -> Result<(), Error> + Sync + Send) -> Result<(), Error> {
    items.par_iter().map(check).reduce(|| Ok(()), Result::and)
}
