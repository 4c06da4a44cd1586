use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotfold_base::{Addr, Span};
use hotfold_isa::Insn;

/// One bit for each byte of code: whether an instruction of a known function starts there.
#[derive(Debug)]
pub(crate) struct InsnStarts(Vec<(Span, Vec<AtomicU64>)>);

impl InsnStarts {
    pub fn new(code: &[Span]) -> Self {
        let bits = |span: Span| (0..span.len().div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        Self(code.iter().map(|&span| (span, bits(span))).collect())
    }

    fn region(&self, addr: Addr) -> Option<&(Span, Vec<AtomicU64>)> {
        Span::find(&self.0, addr, |region| region.0).map(|index| &self.0[index])
    }

    /// Marks the instructions of one function.
    pub fn mark(&self, insns: &[Insn]) {
        let Some((span, words)) = insns.first().and_then(|first| self.region(first.addr)) else { return };
        let word = |insn: &Insn| (insn.addr - span.start) as usize / 64;
        for run in insns.chunk_by(|left, right| word(left) == word(right)) {
            let bits = run.iter().fold(0, |bits, insn| bits | 1 << ((insn.addr - span.start) % 64));
            words[word(&run[0])].fetch_or(bits, Relaxed);
        }
    }

    pub fn contains(&self, addr: Addr) -> bool {
        self.region(addr).is_some_and(|(span, words)| {
            let offset = addr - span.start;
            words[offset as usize / 64].load(Relaxed) >> (offset % 64) & 1 == 1
        })
    }
}
