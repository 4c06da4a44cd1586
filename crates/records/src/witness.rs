//! Where the verifier may cut the new code into paths that it proves one by one.
//!
//! The witness is only a hint: a wrong one makes the proof fail, and never makes it pass. Only the verifier reads it.

use std::sync::Arc;

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};
use hotfold_isa::{Deferred, Reg, Source};

use crate::{Error, read_preamble};

const MAGIC: &[u8; 8] = b"HFWITNES";
const VERSION: u32 = 2;

/// At `offset` into its fragment, the machine has the state that the original has at `addr`, but for this frame state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CutPoint {
    pub offset: u32,
    pub addr: Addr,
    /// A call that the original has made, and the new code has not.
    pub inlined_at: Option<Addr>,
    /// How many bytes that callee has on the stack, with an empty slot for its return address. Zero if there is no slot.
    pub depth: u32,
    /// What else the original has done, and the new code has not.
    pub deferred: Option<Arc<Deferred>>,
}

/// What a fragment of new code is. The order of the variants is part of the format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// It stands for code of one function, and unwinds as that does.
    #[default]
    Copy,
    /// Far jumps, which have no unwind entry.
    Veneers,
    /// Copies call it, and it comes back with no effect on the program.
    Subroutine,
    /// Runs once, before the code at its cut point. If that address is null, it returns instead.
    Startup,
}

/// One fragment of new code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WitnessedFragment<'a> {
    pub span: Span,
    pub purpose: Purpose,
    /// The start of the original function of a copy, and else null.
    pub function: Addr,
    /// From [`CutPoint::encode_all`]. Left encoded, since a large program has millions.
    pub encoded_cut_points: &'a [u8],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Witness<'a> {
    /// Ascending and disjoint.
    pub fragments: Vec<WitnessedFragment<'a>>,
}

/// The low bits of the number that opens a cut point say which of its fields follow.
const HAS_DISTANCE: u64 = 1;
const HAS_FRAME: u64 = 2;
const FIELD_BITS: u32 = 2;

/// The low bits of a frame field say which parts follow it.
const IS_INLINED: u32 = 1;
const HAS_DEFERRED: u32 = 2;

impl CutPoint {
    /// One at which the machine has just the original's state.
    pub fn plain(offset: u32, addr: Addr) -> Self {
        Self { offset, addr, inlined_at: None, depth: 0, deferred: None }
    }

    /// The offsets must ascend.
    pub fn encode_all(points: &[Self], function: Addr) -> Vec<u8> {
        let (mut out, start) = (Vec::with_capacity(points.len() * 2), Self::plain(0, function));
        let mut last = &start;
        for point in points {
            // A block that keeps its size and its successor needs no address.
            let gap = u64::from(point.offset - last.offset);
            let distance = point.addr.relative_to(last.addr + gap);
            let has_frame =
                (point.inlined_at, point.depth, &point.deferred) != (last.inlined_at, last.depth, &last.deferred);
            out.uleb(
                gap << FIELD_BITS
                    | if distance == 0 { 0 } else { HAS_DISTANCE }
                    | if has_frame { HAS_FRAME } else { 0 },
            );
            if distance != 0 {
                out.sleb(distance);
            }
            if has_frame {
                let parts =
                    point.inlined_at.map_or(0, |_| IS_INLINED) | point.deferred.as_ref().map_or(0, |_| HAS_DEFERRED);
                out.uleb(u64::from(point.depth) << FIELD_BITS | u64::from(parts));
                point.inlined_at.into_iter().for_each(|call| out.sleb(call.relative_to(function)));
                point.deferred.iter().for_each(|deferred| write_deferred(&mut out, deferred));
            }
            last = point;
        }
        out
    }
}

fn write_deferred(out: &mut Vec<u8>, deferred: &Deferred) {
    out.sleb(deferred.stack.into());
    out.list(&deferred.saves, |out, &(slot, reg)| {
        out.sleb(slot.into());
        out.push(reg.0);
    });
    out.list(&deferred.moves, |out, &(to, source)| {
        let (kind, operand) = match source {
            Source::Register(from) => (0, from.0.into()),
            Source::LowHalf(from) => (1, from.0.into()),
            Source::Constant(number) => (2, number),
            Source::Stack(offset) => (3, offset.into()),
        };
        out.push(to.0 << FIELD_BITS | kind);
        out.sleb(operand);
    });
}

fn read_deferred(reader: &mut Reader) -> Result<Deferred, Malformed> {
    const RANGE: Malformed = Malformed("a cut point names a register or a slot that cannot exist");
    let reg = |number: i64| u8::try_from(number).ok().filter(|&it| u32::from(it) < u32::BITS).map(Reg).ok_or(RANGE);
    let offset = |number: i64| i32::try_from(number).map_err(|_| RANGE);
    let stack = offset(reader.sleb()?)?;
    let saves = reader.list(|reader| Ok((offset(reader.sleb()?)?, reg(reader.u8()?.into())?)))?;
    let moves = reader.list(|reader| {
        let (packed, operand) = (reader.u8()?, reader.sleb()?);
        let source = match packed & 3 {
            0 => Source::Register(reg(operand)?),
            1 => Source::LowHalf(reg(operand)?),
            2 => Source::Constant(operand),
            _ => Source::Stack(offset(operand)?),
        };
        Ok((reg((packed >> FIELD_BITS).into())?, source))
    })?;
    Ok(Deferred { stack, saves: saves.into(), moves: moves.into() })
}

impl WitnessedFragment<'_> {
    /// Their offsets ascend, and lie inside the fragment.
    pub fn cut_points(&self) -> Result<Vec<CutPoint>, Malformed> {
        const MISPLACED: Malformed = Malformed("a cut point lies outside its fragment, or on another");
        let (mut reader, mut points) = (Reader::new(self.encoded_cut_points), Vec::new());
        let mut point = CutPoint::plain(0, self.function);
        while !reader.is_empty() {
            let first = reader.uleb()?;
            let gap = first >> FIELD_BITS;
            let offset = Some(u64::from(point.offset) + gap)
                .filter(|&it| it < self.span.len() && (gap > 0 || points.is_empty()));
            point.offset = offset.and_then(|offset| offset.try_into().ok()).ok_or(MISPLACED)?;
            point.addr = (point.addr + gap).offset(if first & HAS_DISTANCE == 0 { 0 } else { reader.sleb()? });
            if first & HAS_FRAME != 0 {
                let frame = reader.uleb32()?;
                point.inlined_at =
                    if frame & IS_INLINED == 0 { None } else { Some(self.function.offset(reader.sleb()?)) };
                point.deferred =
                    if frame & HAS_DEFERRED == 0 { None } else { Some(read_deferred(&mut reader)?.into()) };
                point.depth = frame >> FIELD_BITS;
            }
            points.push(point.clone());
        }
        Ok(points)
    }
}

impl<'a> Witness<'a> {
    pub const SECTION: &'static str = ".hotfold.witness";

    pub fn encode(&self) -> Vec<u8> {
        let (mut out, mut end) = (MAGIC.to_vec(), Addr(0));
        out.u32(VERSION);
        out.list(&self.fragments, |out, fragment| {
            out.uleb(fragment.span.start - std::mem::replace(&mut end, fragment.span.end));
            out.uleb(fragment.span.len() << 2 | fragment.purpose as u64);
            out.uleb(fragment.function.0);
            out.blob(fragment.encoded_cut_points);
        });
        out
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        const PURPOSES: [Purpose; 4] = [Purpose::Copy, Purpose::Veneers, Purpose::Subroutine, Purpose::Startup];
        let (mut reader, mut end) = (Reader::new(bytes), Addr(0));
        read_preamble(&mut reader, MAGIC, VERSION)?;
        let fragments = reader.list(|reader| {
            let (start, packed) = (Span::sized(end, reader.uleb()?).end, reader.uleb()?);
            let (span, purpose) = (Span::sized(start, packed >> 2), PURPOSES[packed as usize & 3]);
            end = span.end;
            Ok(WitnessedFragment { span, purpose, function: Addr(reader.uleb()?), encoded_cut_points: reader.blob()? })
        })?;
        Ok(Self { fragments })
    }
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;

    use super::*;

    #[test]
    fn a_witness_round_trips() {
        let (mut random, function, mut offset) = (Random::new(3), Addr(0x4000), 0);
        let points = std::iter::repeat_with(|| {
            offset += 1 + random.below(200) as u32;
            let inlined_at = random.one_in(3).then(|| function + random.below(500) as u64);
            let addr = if random.one_in(2) { function + offset.into() } else { Addr(random.below(0x8000) as u64) };
            let sources = [Source::Register(Reg(7)), Source::LowHalf(Reg(30)), Source::Constant(-5), Source::Stack(16)];
            let deferred = random.one_in(4).then(|| Deferred {
                stack: random.below(400) as i32 - 200,
                saves: (0..random.below(3)).map(|index| (index as i32 * 8 - 8, Reg(3))).collect(),
                moves: (28..).map(Reg).zip(sources).skip(random.below(5)).collect(),
            });
            let depth = inlined_at.map_or(0, |_| random.below(3) as u32 * 104);
            CutPoint { offset, addr, inlined_at, depth, deferred: deferred.map(Arc::new) }
        });
        let points: Vec<_> = points.take(300).collect();
        let (span, encoded_cut_points) =
            (Span::sized(Addr(0x9_0000), 0x1_0000), &CutPoint::encode_all(&points, function));
        let fragment = WitnessedFragment { span, purpose: Purpose::Veneers, function, encoded_cut_points };
        let witness = Witness { fragments: vec![fragment] };

        assert_eq!(Witness::parse(&witness.encode()), Ok(witness));
        assert_eq!(fragment.cut_points(), Ok(points));
        assert!(WitnessedFragment { span: Span::sized(span.start, 100), ..fragment }.cut_points().is_err());
    }
}
