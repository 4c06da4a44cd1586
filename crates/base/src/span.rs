use std::fmt;

use crate::Addr;

/// A place in one address space. Each space has a type, so that places of two cannot be compared or mixed in a span.
pub trait Place: Copy + Ord {
    fn number(self) -> u64;
    fn from_number(number: u64) -> Self;
}

impl Place for Addr {
    #[inline]
    fn number(self) -> u64 {
        self.0
    }

    #[inline]
    fn from_number(number: u64) -> Self {
        Self(number)
    }
}

/// The places from `start` up to, and not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span<P = Addr> {
    pub start: P,
    pub end: P,
}

impl<P: Place> Span<P> {
    #[inline]
    pub fn new(start: P, end: P) -> Self {
        Self { start, end }
    }

    #[inline]
    pub fn sized(start: P, size: u64) -> Self {
        Self { start, end: P::from_number(start.number().saturating_add(size)) }
    }

    #[inline]
    pub fn len(self) -> u64 {
        self.end.number().saturating_sub(self.start.number())
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    #[inline]
    pub fn contains(self, addr: P) -> bool {
        self.start <= addr && addr < self.end
    }

    #[inline]
    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The items whose address lies in this span. `items` must be sorted by `addr`.
    pub fn select<T>(self, items: &[T], addr: impl Fn(&T) -> P) -> &[T] {
        let rest = &items[items.partition_point(|item| addr(item) < self.start)..];
        &rest[..rest.partition_point(|item| addr(item) < self.end)]
    }

    /// The index of the item whose span holds `addr`. The spans of `items` must be sorted and disjoint.
    pub fn find<T>(items: &[T], addr: P, span: impl Fn(&T) -> Self) -> Option<usize> {
        let index = items.partition_point(|item| span(item).start <= addr).checked_sub(1)?;
        span(&items[index]).contains(addr).then_some(index)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.start, self.end)
    }
}
