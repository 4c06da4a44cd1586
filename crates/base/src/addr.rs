use std::fmt;
use std::ops::{Add, AddAssign, Sub};

/// A link-time virtual address in an ELF file. Where new code is assembled and placed, it is one of the input, as opposed
/// to an [`Offset`](crate::Offset) or an [`OutputAddr`](crate::OutputAddr).
///
/// Arithmetic wraps, as the processor's does: addresses come from untrusted files and must not panic.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addr(pub u64);

impl Addr {
    #[inline]
    pub fn offset(self, distance: i64) -> Self {
        Self(self.0.wrapping_add_signed(distance))
    }

    /// The signed distance that leads from `origin` to here.
    #[inline]
    pub fn relative_to(self, origin: Self) -> i64 {
        self.0.wrapping_sub(origin.0) as i64
    }

    /// Rounds up to a multiple of `alignment`. Zero means no alignment, as in ELF.
    #[inline]
    pub fn align_up(self, alignment: u64) -> Self {
        Self(self.0.checked_next_multiple_of(alignment.max(1)).unwrap_or(u64::MAX))
    }
}

impl Add<u64> for Addr {
    type Output = Self;
    #[inline]
    fn add(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl AddAssign<u64> for Addr {
    #[inline]
    fn add_assign(&mut self, bytes: u64) {
        *self = *self + bytes;
    }
}

impl Sub for Addr {
    type Output = u64;
    #[inline]
    fn sub(self, lower: Self) -> u64 {
        self.0.wrapping_sub(lower.0)
    }
}

impl fmt::Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The addresses from `start` up to, and not including, `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub start: Addr,
    pub end: Addr,
}

impl Span {
    #[inline]
    pub fn new(start: Addr, end: Addr) -> Self {
        Self { start, end }
    }

    #[inline]
    pub fn sized(start: Addr, size: u64) -> Self {
        Self { start, end: Addr(start.0.saturating_add(size)) }
    }

    #[inline]
    pub fn len(self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    #[inline]
    pub fn contains(self, addr: Addr) -> bool {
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
    pub fn select<T>(self, items: &[T], addr: impl Fn(&T) -> Addr) -> &[T] {
        let rest = &items[items.partition_point(|item| addr(item) < self.start)..];
        &rest[..rest.partition_point(|item| addr(item) < self.end)]
    }

    /// The index of the item whose span holds `addr`. The spans of `items` must be sorted and disjoint.
    pub fn find<T>(items: &[T], addr: Addr, span: impl Fn(&T) -> Self) -> Option<usize> {
        let index = items.partition_point(|item| span(item).start <= addr).checked_sub(1)?;
        span(&items[index]).contains(addr).then_some(index)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.start, self.end)
    }
}
