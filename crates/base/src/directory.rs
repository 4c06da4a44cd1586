use std::ops::Range;

use crate::{Addr, Span};

/// A list of up to this many items is searched as fast without a directory.
const SHORT: usize = 64;

/// Narrows the search for an address in a long, sorted list down to a few items, so that it takes about constant time.
#[derive(Clone, Debug, Default)]
pub struct Directory {
    origin: Addr,
    /// Each drawer is for two to the power of this many addresses.
    shift: u32,
    /// For each drawer, and one more, how many items lie before it.
    firsts: Vec<u32>,
}

impl Directory {
    pub fn new<T>(items: &[T], addr: impl Fn(&T) -> Addr) -> Self {
        let [first, .., last] = items else { return Self::default() };
        if items.len() <= SHORT {
            return Self::default();
        }
        let origin = addr(first);
        let shift = ((addr(last) - origin) / items.len() as u64).max(1).ilog2() + 1;
        let mut firsts = Vec::new();
        for (item, index) in items.iter().zip(0..) {
            firsts.resize(((addr(item) - origin) >> shift) as usize + 1, index);
        }
        firsts.push(items.len() as u32);
        Self { origin, shift, firsts }
    }

    /// The index of the last item that lies at or before `wanted`, in the list that the directory was made for.
    #[inline]
    pub fn last_up_to<T>(&self, items: &[T], wanted: Addr, addr: impl Fn(&T) -> Addr) -> Option<usize> {
        let near = self.drawer(wanted).unwrap_or(0..items.len());
        (near.start + items[near].partition_point(|item| addr(item) <= wanted)).checked_sub(1)
    }

    /// As [`Span::select`].
    pub fn select<'i, T>(&self, items: &'i [T], span: Span, addr: impl Fn(&T) -> Addr) -> &'i [T] {
        let start = self.drawer(span.start).map_or(0, |drawer| drawer.start);
        let end = self.drawer(span.end).map_or(items.len(), |drawer| drawer.end);
        span.select(&items[start..end.max(start)], addr)
    }

    #[inline]
    fn drawer(&self, addr: Addr) -> Option<Range<usize>> {
        let &[start, end] = self.firsts.get(((addr - self.origin) >> self.shift) as usize..)?.first_chunk()?;
        Some(start as usize..end as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Random;

    #[test]
    fn it_finds_what_a_plain_search_finds() {
        let mut random = Random::new(5);
        for (length, spread) in [(0, 9), (1, 9), (60, 500), (300, 40), (300, 5000)] {
            let mut items: Vec<_> = (0..length).map(|_| Addr(100 + random.below(spread) as u64)).collect();
            items.sort();
            let directory = Directory::new(&items, |&addr| addr);
            for wanted in (0..spread as u64 + 300).map(Addr) {
                let expected = items.iter().rposition(|&addr| addr <= wanted);
                assert_eq!(directory.last_up_to(&items, wanted, |&addr| addr), expected);
                let span = Span::sized(wanted, random.below(200) as u64);
                assert_eq!(directory.select(&items, span, |&addr| addr), span.select(&items, |&addr| addr));
            }
        }
    }
}
