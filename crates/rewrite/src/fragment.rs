use hotfold_base::{Addr, Offset, OutputSpan};
use hotfold_elf::unwind::{CieId, EncodedLsda};
use hotfold_isa::Code;
use hotfold_records::{Lag, Purpose, WitnessedFragment};

/// Contiguous new code that lacks only its address.
#[derive(Debug, Default)]
pub(crate) struct Fragment {
    pub purpose: Purpose,
    /// The start of the function that it copies; null for generated code.
    pub function: Addr,
    /// The starts of the identical functions that are folded into that one, and have no copy of their own.
    pub folded: Vec<Addr>,
    pub code: Code,
    pub align: u32,
    /// The old addresses for which control comes here, each with its offset.
    pub entries: Vec<(Addr, Offset)>,
    /// Encoded: its part of the address map, and its part of the witness.
    pub runs: Vec<u8>,
    pub cut_points: Vec<u8>,
    pub unwind: Option<Unwind>,
    pub lag: Lag<Offset>,
    /// What is added to the indices of its counters.
    pub first_counter: u64,
}

#[derive(Debug)]
pub(crate) struct Unwind {
    pub cie: CieId,
    pub instructions: Vec<u8>,
    pub lsda: Option<EncodedLsda>,
}

impl Fragment {
    /// Its entry in the address map, once it lies at `span`.
    pub fn mapped(&self, span: OutputSpan) -> hotfold_records::Fragment<'_> {
        hotfold_records::Fragment { span: span.in_file(), function: self.function, encoded_runs: &self.runs }
    }

    pub fn witnessed(&self, span: OutputSpan) -> WitnessedFragment<'_> {
        WitnessedFragment {
            span: span.in_file(),
            purpose: self.purpose,
            function: self.function,
            encoded_cut_points: &self.cut_points,
        }
    }
}
