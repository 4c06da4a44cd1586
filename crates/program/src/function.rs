use hotfold_base::{Span, id};

use crate::Switches;

id!(pub FunctionId indexes Function<'a>);

/// A contiguous range of code with at most one unwind entry. A `.cold` fragment is a function of its own: since a copy
/// and its original are interchangeable, jumps between fragments need nothing special.
#[derive(Clone, Debug, Default)]
pub struct Function<'a> {
    pub span: Span,
    /// Mangled. Empty if it has no symbol.
    pub name: &'a [u8],
    /// Its index among the FDEs.
    pub fde: Option<u32>,
    pub pin: Option<Pin>,
    /// It has a computed jump that is not understood, so control may arrive at any of its instructions.
    pub opaque: bool,
    /// It or one of its fragments has a label, so a jump through a pointer need not be a tail call.
    pub has_labels: bool,
    /// How many bytes after it are filler that nothing reaches or reads.
    pub spare_bytes: u32,
    pub switches: Switches,
    pub(crate) traits: Traits,
}

/// What one pass over a function's instructions shows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traits {
    pub never_returns: bool,
    pub has_indirect_jump: bool,
    /// It jumps to an address that it did not compute: a tail call, or a computed goto.
    pub has_pointer_jump: bool,
    /// A flag or a veneer register may be live at its start, after one of its calls, or at the target of a jump.
    pub has_marked_join: bool,
    pub jumps_to_own_import: bool,
    pub reads_return_address: bool,
    /// Its last instruction lets control run on into the bytes after it.
    pub runs_off_its_end: bool,
}

impl Function<'_> {
    /// Pins it, unless it has a reason already.
    pub fn pin(&mut self, reason: Pin) {
        self.pin.get_or_insert(reason);
    }
}

/// Why a function is left exactly as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pin {
    Undecodable,
    OverlappingInstructions,
    OverlappingFunctions,
    DataInCode,
    InnerAddress,
    CallsItsOwnMiddle,
    SignalFrame,
    UnwindData,
    ExceptionTable,
    TextRelocation,
    Go,
    Ghc,
    Ocaml,
    V8,
    StackMap,
    SideTable,
    RestartableSequence,
    MarkedRange,
    ReturnAddress,
    Gprof,
    Skipped,
    Unproved,
    InitCode,
    PatchSite,
    AddressTaken,
    NamedByPointer,
    TooSmall,
    ReadsKallsyms,
}

impl Pin {
    /// The key under which statistics count it. These never change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Undecodable => "undecodable",
            Self::OverlappingInstructions => "overlapping-instructions",
            Self::OverlappingFunctions => "overlapping-functions",
            Self::DataInCode => "data-in-code",
            Self::InnerAddress => "inner-address",
            Self::CallsItsOwnMiddle => "calls-its-own-middle",
            Self::SignalFrame => "signal-frame",
            Self::UnwindData => "unwind-data",
            Self::ExceptionTable => "exception-table",
            Self::TextRelocation => "text-relocation",
            Self::Go => "go",
            Self::Ghc => "ghc",
            Self::Ocaml => "ocaml",
            Self::V8 => "v8",
            Self::StackMap => "stack-map",
            Self::SideTable => "side-table",
            Self::RestartableSequence => "restartable-sequence",
            Self::MarkedRange => "marked-range",
            Self::ReturnAddress => "return-address",
            Self::Gprof => "gprof",
            Self::Skipped => "skipped",
            Self::Unproved => "unproved",
            Self::InitCode => "init-code",
            Self::PatchSite => "patch-site",
            Self::AddressTaken => "address-taken",
            Self::NamedByPointer => "named-by-pointer",
            Self::TooSmall => "too-small",
            Self::ReadsKallsyms => "reads-kallsyms",
        }
    }

    /// One sentence about a function that is pinned for this reason.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Undecodable => "It holds bytes that are no instruction that hotfold knows.",
            Self::OverlappingInstructions => "A jump leads into the middle of one of its instructions.",
            Self::OverlappingFunctions => "It shares bytes with another function.",
            Self::DataInCode => "Some of its bytes are read as data.",
            Self::InnerAddress => "An address inside it is used other than to jump there.",
            Self::CallsItsOwnMiddle => "It calls into its own middle.",
            Self::SignalFrame => "Signal handlers return through it.",
            Self::UnwindData => "Its unwind rules cannot be written for another address.",
            Self::ExceptionTable => "Its exception table is in a form that hotfold does not read.",
            Self::TextRelocation => "The dynamic loader patches it.",
            Self::Go => "Go's runtime looks up its addresses.",
            Self::Ghc => "Haskell's runtime reads tables beside its code.",
            Self::Ocaml => "OCaml's runtime looks up its return addresses.",
            Self::V8 => "V8 finds and copies it by its address.",
            Self::StackMap => "A stack map lists its addresses.",
            Self::SideTable => "A table in another section lists its addresses.",
            Self::RestartableSequence => "The kernel restarts it by its address.",
            Self::MarkedRange => "Symbols mark a range in it, which the program may compare addresses with.",
            Self::ReturnAddress => "A function that it calls looks at the return address.",
            Self::Gprof => "Its program was linked with -pg, and gprof counts only calls from the old code.",
            Self::Skipped => "It was named by --skip or --keep.",
            Self::Unproved => "The verifier could not prove even a plain copy of it.",
            Self::InitCode => "It lies outside the text that the kernel keeps after booting.",
            Self::PatchSite => "The kernel patches it in a way that depends on where its instructions are.",
            Self::AddressTaken => "It may be assembly that the kernel copies or recognises by its address.",
            Self::NamedByPointer => "The kernel looks up its name from a pointer to it.",
            Self::TooSmall => "It has no room for the jumps that would lead to its copy.",
            Self::ReadsKallsyms => "It refers to the kernel's symbol table, which moves.",
        }
    }

    /// The language whose runtime owns code that is pinned for this reason.
    pub fn language(self) -> Option<&'static str> {
        match self {
            Self::Go => Some("Go"),
            Self::Ghc => Some("Haskell"),
            Self::Ocaml => Some("OCaml"),
            Self::V8 => Some("V8"),
            _ => None,
        }
    }
}
