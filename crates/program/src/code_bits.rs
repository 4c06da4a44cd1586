use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hotfold_base::{Addr, Span};

/// One bit for each byte of code, which any thread may set.
#[derive(Debug)]
pub(crate) struct CodeBits(Vec<(Span, Vec<AtomicU64>)>);

impl CodeBits {
    pub fn new(code: &[Span]) -> Self {
        let bits = |span: Span| (0..span.len().div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        Self(code.iter().map(|&span| (span, bits(span))).collect())
    }

    fn region(&self, addr: Addr) -> Option<&(Span, Vec<AtomicU64>)> {
        Span::find(&self.0, addr, |region| region.0).map(|index| &self.0[index])
    }

    /// Sets the bits of addresses that all lie in one function. Neighbours are set at once.
    pub fn mark(&self, addrs: impl Iterator<Item = Addr>) {
        let mut addrs = addrs.peekable();
        let Some((span, words)) = addrs.peek().and_then(|&first| self.region(first)) else { return };
        let (mut word, mut bits) = (0, 0);
        for offset in addrs.map(|addr| (addr - span.start) as usize) {
            if offset / 64 != word && bits != 0 {
                words[word].fetch_or(std::mem::take(&mut bits), Relaxed);
            }
            (word, bits) = (offset / 64, bits | 1 << (offset % 64));
        }
        words[word].fetch_or(bits, Relaxed);
    }

    pub fn contains(&self, addr: Addr) -> bool {
        self.region(addr).is_some_and(|(span, words)| {
            let offset = addr - span.start;
            words[offset as usize / 64].load(Relaxed) >> (offset % 64) & 1 == 1
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_marked_addresses_are_set_in_either_order() {
        let bits = CodeBits::new(&[Span::sized(Addr(100), 300), Span::sized(Addr(1000), 10)]);
        bits.mark([100, 163, 164, 399].map(Addr).into_iter());
        bits.mark([1009, 1001].map(Addr).into_iter());
        let set: Vec<_> = (0..1100).filter(|&addr| bits.contains(Addr(addr))).collect();
        assert_eq!(set, [100, 163, 164, 399, 1001, 1009]);
    }
}
