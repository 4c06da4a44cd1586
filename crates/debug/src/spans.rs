//! Sets of addresses, as ascending spans that do not touch.

use hotfold_base::{Addr, Span};
use smallvec::SmallVec;

pub(crate) type Spans = SmallVec<[Span; 2]>;

/// Makes a set of spans in any order.
pub(crate) fn merged(mut spans: Spans) -> Spans {
    spans.sort_unstable();
    spans.dedup_by(|later, earlier| {
        let joins = later.start <= earlier.end;
        earlier.end = if joins { later.end.max(earlier.end) } else { earlier.end };
        joins
    });
    spans
}

/// Those of the ascending and disjoint `items` that overlap `span`.
pub(crate) fn overlapping<T>(items: &[T], span: Span, span_of: impl Fn(&T) -> Span) -> &[T] {
    let rest = &items[items.partition_point(|item| span_of(item).end <= span.start)..];
    &rest[..rest.partition_point(|item| span_of(item).start < span.end)]
}

pub(crate) fn common(a: Span, b: Span) -> Span {
    Span::new(a.start.max(b.start), a.end.min(b.end))
}

pub(crate) fn intersection(a: &[Span], b: &[Span]) -> Spans {
    a.iter().flat_map(|&a| overlapping(b, a, |&b| b).iter().map(move |&b| common(a, b))).collect()
}

pub(crate) fn difference(all: &[Span], taken: &[Span]) -> Spans {
    let mut rest = Spans::new();
    for &span in all {
        let mut start = span.start;
        for hole in overlapping(taken, span, |&hole| hole) {
            rest.extend((start < hole.start).then(|| Span::new(start, hole.start)));
            start = hole.end;
        }
        rest.extend((start < span.end).then(|| Span::new(start, span.end)));
    }
    rest
}

pub(crate) fn holds(spans: &[Span], addr: Addr) -> bool {
    Span::find(spans, addr, |&span| span).is_some()
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;

    use super::*;

    #[test]
    fn sets_combine_as_their_bytes_do() {
        let mut random = Random::new(5);
        let mut span = || Span::sized(Addr(random.below(40) as u64), 1 + random.below(6) as u64);
        for _ in 0..200 {
            let [a, b] = [(); 2].map(|()| merged((0..4).map(|_| span()).collect()));
            for addr in (0..50).map(Addr) {
                assert_eq!(holds(&intersection(&a, &b), addr), holds(&a, addr) && holds(&b, addr));
                assert_eq!(holds(&difference(&a, &b), addr), holds(&a, addr) && !holds(&b, addr));
            }
        }
    }
}
