//! How a witness is stored: as its difference from the address map, which is nearly nothing.
//!
//! A cut point lies at the start of a run, and mostly has that run's origin. So the index of the run is stored in place of
//! its offset, and the run's origin is taken off its own. This is only compression: the verifier gets the witness back as
//! it was made, and trusts it no more for that.

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};
use rayon::prelude::*;

use crate::{AddressMap, CutPoint, Error, Fragment, Run, Witness, WitnessedFragment, columns, read_preamble};

const MAGIC: &[u8; 8] = b"HFWITDIF";
const VERSION: u32 = 1;

/// A witness that has been read from its section, and owns its bytes.
#[derive(Clone, Debug)]
pub struct StoredWitness(Vec<(WitnessedFragment<'static>, Vec<u8>)>);

impl StoredWitness {
    pub fn encode(witness: &Witness, map: &AddressMap) -> Vec<u8> {
        let differences = witness.fragments.par_iter().enumerate();
        let differences: Vec<_> =
            differences.map(|(index, fragment)| difference(fragment, map.fragments.get(index)?)).collect();
        // An empty span marks a fragment that is stored as a difference.
        let mut end = Addr(0);
        let fragments = witness.fragments.iter().zip(&differences).map(|(&fragment, difference)| match difference {
            Some(encoded_cut_points) => {
                WitnessedFragment { span: Span::sized(end, 0), function: Addr(0), encoded_cut_points, ..fragment }
            }
            None => {
                end = fragment.span.end;
                fragment
            }
        });
        let mut out = MAGIC.to_vec();
        out.u32(VERSION);
        columns::write(&mut out, &[Witness { fragments: fragments.collect() }.encode()]);
        out
    }

    pub fn parse(bytes: &[u8], map: &AddressMap) -> Result<Self, Error> {
        let mut reader = Reader::new(bytes);
        read_preamble(&mut reader, MAGIC, VERSION)?;
        let columns = columns::read(&mut reader, 1)?;
        let stored = Witness::parse(&columns[0])?;
        let fragments = stored.fragments.par_iter().enumerate().map(|(index, stored)| {
            let (span, function, encoded) = match map.fragments.get(index).filter(|_| stored.span.is_empty()) {
                Some(mapped) => (mapped.span, mapped.function, sum(stored, mapped)?),
                None => (stored.span, stored.function, stored.encoded_cut_points.to_vec()),
            };
            Ok((WitnessedFragment { span, purpose: stored.purpose, function, encoded_cut_points: &[] }, encoded))
        });
        // Collected in two steps, so that the error is the same at any thread count.
        Ok(Self(fragments.collect::<Vec<_>>().into_iter().collect::<Result<_, Malformed>>()?))
    }

    pub fn view(&self) -> Witness<'_> {
        let fragments =
            self.0.iter().map(|(fragment, encoded_cut_points)| WitnessedFragment { encoded_cut_points, ..*fragment });
        Witness { fragments: fragments.collect() }
    }
}

/// None unless every cut point of `fragment` starts a run of `mapped`.
fn difference(fragment: &WitnessedFragment, mapped: &Fragment) -> Option<Vec<u8>> {
    ((fragment.span, fragment.function) == (mapped.span, mapped.function)).then_some(())?;
    let (mut points, mut runs) = (fragment.cut_points().ok()?, mapped.cursor().map_while(Result::ok).zip(0..));
    for point in &mut points {
        let (run, index) = runs.find(|(run, _)| run.span.start == mapped.span.start + point.offset.into())?;
        (index <= point.offset).then_some(())?;
        (point.offset, point.addr) = (index, Addr(point.addr - run.of) + index.into());
        toggle_frame(point, &run);
    }
    Some(CutPoint::encode_all(&points, Addr(0)))
}

/// The inverse of [`difference`].
fn sum(difference: &WitnessedFragment, mapped: &Fragment) -> Result<Vec<u8>, Malformed> {
    const NO_RUN: Malformed = Malformed("a cut point names a run that is not there");
    let mut points = WitnessedFragment { span: mapped.span, ..*difference }.cut_points()?;
    let mut runs = mapped.cursor().map_while(Result::ok).zip(0..);
    for point in &mut points {
        let (run, index) = runs.find(|&(_, index)| index == point.offset).ok_or(NO_RUN)?;
        point.offset = (run.span.start - mapped.span.start).try_into().map_err(|_| NO_RUN)?;
        point.addr = run.of + (point.addr - Addr(index.into()));
        toggle_frame(point, &run);
    }
    points.is_sorted_by_key(|point| point.offset).then(|| CutPoint::encode_all(&points, mapped.function)).ok_or(NO_RUN)
}

/// Exchanges the run's frame state with the default one, and is its own inverse.
fn toggle_frame(point: &mut CutPoint, run: &Run) {
    point.depth ^= run.depth;
    if point.inlined_at == run.inlined_at {
        point.inlined_at = None;
    } else if point.inlined_at.is_none() {
        point.inlined_at = run.inlined_at;
    }
}

#[cfg(test)]
mod tests {
    use hotfold_base::{Extent, Offset};

    use super::*;
    use crate::{Purpose, RunKind};

    #[test]
    fn a_witness_comes_back_whether_or_not_it_follows_the_runs() {
        let (function, span) = (Addr(0x4000), Span::sized(Addr(0x9000), 40));
        let run = |index: u32| Run {
            inlined_at: (index == 2).then_some(function + 9),
            depth: index / 2 * 8,
            ..Run::new(Extent::new(Offset(index * 10), Offset(index * 10 + 10)), RunKind::Copy, function + 50)
        };
        let encoded_runs = &Run::encode_all(&[0, 1, 2, 3].map(run), function);
        let map = AddressMap { fragments: vec![Fragment { span, function, encoded_runs }], ..AddressMap::default() };
        // Cut points at the start, and then at each distance; with and without an address of their own.
        for (gap, has_address) in (1..32).flat_map(|gap| [(gap, false), (gap, true)]) {
            let bytes = [0, gap << 2 | u8::from(has_address), 0x70];
            let encoded_cut_points = &bytes[..2 + usize::from(has_address)];
            let fragment = WitnessedFragment { span, purpose: Purpose::Veneers, function, encoded_cut_points };
            assert_eq!(difference(&fragment, &map.fragments[0]).is_some(), gap % 10 == 0);
            let witness = Witness { fragments: vec![fragment] };
            assert_eq!(StoredWitness::parse(&StoredWitness::encode(&witness, &map), &map).unwrap().view(), witness);
        }
    }
}
