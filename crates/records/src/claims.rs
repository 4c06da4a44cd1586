//! What each new or changed byte of an output claims to be.
//!
//! The verifier checks the claims, and they are also the table from new addresses to old.

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};
use rustc_hash::FxHashMap;

use crate::{Error, read_preamble};

const MAGIC: &[u8; 8] = b"HFCLAIMS";
const VERSION: u32 = 2;

/// A run of new code. At its first byte, the machine is in the state that the original has at `of`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub span: Span,
    pub kind: ClaimKind,
    pub of: Addr,
    /// The original call that this code replaces, if it belongs to an inlined callee. The state is then the one at `of`
    /// in all but that no return address has been stored, so the code has the unwind row and the handler of the call.
    pub inlined_at: Option<Addr>,
    /// How many bytes the inlined callee has on the stack. Unless that is zero, they include an empty slot for its return
    /// address, and the unwind row of the call is extended by the callee's.
    pub depth: u32,
}

/// The order of the variants is part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClaimKind {
    /// The instructions from `of` on, each at its original length, so that offsets carry over. Only fields that hold
    /// a relative address differ. None is a direct jump or branch.
    Copy,
    /// The one instruction at `of`, in another encoding or as a sequence with the same effect.
    Rewritten,
    /// The conditional branch at `of`, in any of its forms, and perhaps with the opposite condition.
    Branch,
    /// A jump to code that stands for `of`. If the original has a jump at `of`, this is its copy.
    Jump,
    /// No-ops.
    Padding,
    /// Increments a counter, and changes nothing else that is live.
    Counter,
    /// Passes the target of the indirect call at `of` to the recorder.
    TargetProbe,
    /// The routine that tallies indirect calls. `of` is null.
    Recorder,
    /// Maps the counts file, restores every register and goes on to `of`; or returns, if `of` is null.
    Startup,
    /// The lookup in a switch table that starts at `of`, made in an [`OwnTable`](crate::OwnTable) instead.
    Lookup,
    /// The call at `inlined_at`, put off until its callee has come as far as `of`. It calls code that stands for `of`, or
    /// else calls where the indirect jump or the import stub at `of` would jump. If the callee has a frame, the
    /// return address goes into its slot.
    Call,
    /// Compares the target of the indirect call or jump at `of` with one function, and branches on the result. The side
    /// on which they are equal stands for that function.
    Guard,
    /// Pushes the empty slot of an inlined callee that has no frame yet, or takes it off if that is all there is.
    Slot,
    /// A no-op in place of the call at `of`, which is inlined or guarded. A debugger can stop there for the call's line.
    Landmark,
}

impl ClaimKind {
    const ALL: [Self; 14] = [
        Self::Copy,
        Self::Rewritten,
        Self::Branch,
        Self::Jump,
        Self::Padding,
        Self::Counter,
        Self::TargetProbe,
        Self::Recorder,
        Self::Startup,
        Self::Lookup,
        Self::Call,
        Self::Guard,
        Self::Slot,
        Self::Landmark,
    ];
}

/// The byte that opens a claim. Most claims are a short copy, or a branch that follows on from one, and need no other.
mod tag {
    /// The distance from where the last claim left off in the original follows.
    pub const MOVED: u8 = 0x40;
    /// It is a copy, of the size in `REST`. Zero means that the size follows.
    pub const COPY: u8 = 0x80;
    pub const REST: u8 = 0x3f;
    /// For any other claim, `REST` holds its kind and an index into `SIZES`.
    pub const KIND: u8 = 0x0f;
    pub const SIZE_SHIFT: u8 = 4;
    pub const SIZES: [u64; 4] = [0, 2, 4, 6];
    /// These are no claims. They say that those which follow are inlined at the call whose distance follows, or are not.
    pub const INLINED: u8 = 0x0f;
    pub const NOT_INLINED: u8 = 0x1f;
    /// Nor is this. The depth of the claims from here on follows, and then any of those two.
    pub const DEPTH: u8 = 0x2f;
}

impl Claim {
    /// One that is not inlined.
    pub fn new(span: Span, kind: ClaimKind, of: Addr) -> Self {
        Self { span, kind, of, inlined_at: None, depth: 0 }
    }

    /// The address in the original that `addr`, which lies in this claim, stands for.
    pub fn original(&self, addr: Addr) -> Addr {
        if self.kind == ClaimKind::Copy { self.of + (addr - self.span.start) } else { self.of }
    }

    /// A guess at what the next claim stands for: a branch mostly keeps its size and its order.
    fn likely_next(&self) -> Addr {
        if self.kind == ClaimKind::Branch { self.of + self.span.len() } else { self.original(self.span.end) }
    }

    /// The claim as a backtrace must see it: a call that was put off is the call itself, and its callee has a frame.
    pub fn in_backtraces(self) -> Self {
        match self.inlined_at.filter(|_| self.kind == ClaimKind::Call) {
            Some(call) => Self::new(self.span, self.kind, call),
            None => self,
        }
    }

    /// Encodes the claims of a fragment of `function`. They must follow one another without a gap.
    pub fn encode_all(claims: &[Self], function: Addr) -> Vec<u8> {
        let (mut out, mut expected, mut inlined_at) = (Vec::with_capacity(claims.len() * 2), function, None);
        let mut depth = 0;
        for claim in claims {
            if std::mem::replace(&mut depth, claim.depth) != claim.depth {
                out.push(tag::DEPTH);
                out.uleb(depth.into());
            }
            if std::mem::replace(&mut inlined_at, claim.inlined_at) != claim.inlined_at {
                out.push(if inlined_at.is_some() { tag::INLINED } else { tag::NOT_INLINED });
                inlined_at.into_iter().for_each(|call| out.sleb(call.relative_to(function)));
            }
            let length = claim.span.len();
            let (kind, size) = match claim.kind {
                ClaimKind::Copy => (tag::COPY, if length <= tag::REST.into() { length as u8 } else { 0 }),
                kind => (
                    kind as u8,
                    (tag::SIZES.iter().position(|&size| size == length).unwrap_or(0) as u8) << tag::SIZE_SHIFT,
                ),
            };
            let moved = if claim.of == expected { 0 } else { tag::MOVED };
            out.push(kind | size | moved);
            if size == 0 {
                out.uleb(length);
            }
            if moved != 0 {
                out.sleb(claim.of.relative_to(expected));
            }
            expected = claim.likely_next();
        }
        out
    }
}

/// Contiguous new code with one unwind entry. Traps fill the gaps between fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment<'a> {
    pub span: Span,
    /// The start of the original function; null for generated routines.
    pub function: Addr,
    /// From [`Claim::encode_all`]. Left encoded, since a large program has millions.
    pub encoded_claims: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// Its claims in address order. They cover it exactly.
    pub fn claims(&self) -> Result<Vec<Claim>, Malformed> {
        let (mut cursor, mut claims) = (self.cursor(), Vec::with_capacity(self.encoded_claims.len() / 2));
        for claim in &mut cursor {
            claims.push(claim?);
        }
        if cursor.addr == self.span.end {
            Ok(claims)
        } else {
            Err(Malformed("the claims of a fragment do not cover it"))
        }
    }

    pub fn cursor(&self) -> ClaimCursor<'a> {
        let function = self.function;
        ClaimCursor {
            reader: Reader::new(self.encoded_claims),
            function,
            addr: self.span.start,
            expected: function,
            inlined_at: None,
            depth: 0,
        }
    }
}

/// Decodes the claims of a fragment one at a time. A clone is a place to come back to.
#[derive(Clone)]
pub struct ClaimCursor<'a> {
    reader: Reader<'a>,
    function: Addr,
    addr: Addr,
    expected: Addr,
    inlined_at: Option<Addr>,
    depth: u32,
}

impl ClaimCursor<'_> {
    /// Where the next claim starts.
    pub fn addr(&self) -> Addr {
        self.addr
    }

    #[inline]
    fn read(&mut self, mut tag: u8) -> Result<Claim, Malformed> {
        let Self { reader, function, addr, expected, inlined_at, depth } = self;
        if tag == tag::DEPTH {
            (*depth, tag) = (reader.uleb32()?, reader.u8()?);
        }
        if matches!(tag, tag::INLINED | tag::NOT_INLINED) {
            *inlined_at = if tag == tag::INLINED { Some(function.offset(reader.sleb()?)) } else { None };
            tag = reader.u8()?;
        }
        let (kind, size) = match tag & tag::COPY {
            0 => (
                *ClaimKind::ALL.get(usize::from(tag & tag::KIND)).ok_or(Malformed("a claim has no known kind"))?,
                tag::SIZES[usize::from((tag & tag::REST) >> tag::SIZE_SHIFT)],
            ),
            _ => (ClaimKind::Copy, (tag & tag::REST).into()),
        };
        let span = Span::sized(*addr, if size == 0 { reader.uleb()? } else { size });
        let of = expected.offset(if tag & tag::MOVED != 0 { reader.sleb()? } else { 0 });
        let claim = Claim { span, kind, of, inlined_at: *inlined_at, depth: *depth };
        (*addr, *expected) = (span.end, claim.likely_next());
        Ok(claim)
    }
}

impl Iterator for ClaimCursor<'_> {
    type Item = Result<Claim, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let tag = self.reader.u8().ok()?;
        Some(self.read(tag))
    }
}

/// A change to the old bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edit<'a> {
    pub at: Addr,
    pub kind: EditKind,
    /// What the input holds there, and so the length of the edit.
    pub original: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EditKind {
    /// A jump to code that stands for `at`: an entry jump or an on-ramp.
    Redirect,
    /// A 32-bit entry of a switch table, counted from `base`, that now leads to code which stands for its old target.
    TableEntry { base: Addr },
    /// A 64-bit code address, in data or in a relocation, that now leads to code which stands for its old value.
    Label,
    /// Traps, over code that nothing should reach any more.
    Trap,
    /// A direct jump, branch or call that now leads to code which stands for its old target.
    Retarget,
}

impl Edit<'_> {
    pub fn span(&self) -> Span {
        Span::sized(self.at, self.original.len() as u64)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claims<'a> {
    /// The build id of the input, or the hash that stands in for one.
    pub original_id: &'a [u8],
    /// Ascending and disjoint, as are the edits.
    pub fragments: Vec<Fragment<'a>>,
    pub edits: Vec<Edit<'a>>,
}

impl<'a> Claims<'a> {
    pub const SECTION: &'static str = ".hotfold.claims";

    pub fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.u32(VERSION);
        out.blob(self.original_id);
        let mut end = Addr(0);
        out.list(&self.fragments, |out, fragment| {
            out.uleb(fragment.span.start - std::mem::replace(&mut end, fragment.span.end));
            out.uleb(fragment.span.len());
            out.uleb(fragment.function.0);
            out.blob(fragment.encoded_claims);
        });
        // Prologues repeat, and so do the slots of virtual tables.
        let (mut end, mut known) = (Addr(0), FxHashMap::default());
        out.list(&self.edits, |out, edit| {
            out.uleb(edit.at - std::mem::replace(&mut end, edit.span().end));
            let kind = match edit.kind {
                EditKind::Redirect => 0,
                EditKind::Label => 1,
                EditKind::Trap => 2,
                EditKind::TableEntry { .. } => 3,
                EditKind::Retarget => 4,
            };
            let repeated = known.get(edit.original).copied();
            out.uleb(repeated.unwrap_or(0) << 3 | kind);
            if repeated.is_none() {
                known.insert(edit.original, known.len() as u64 + 1);
                out.blob(edit.original);
            }
            if let EditKind::TableEntry { base } = edit.kind {
                out.sleb(base.relative_to(edit.at));
            }
        });
        out
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(bytes);
        if read_preamble(&mut reader, MAGIC, VERSION)? < VERSION {
            return Err(Malformed("the claims have a version that no release wrote").into());
        }
        let original_id = reader.blob()?;
        let mut end = Addr(0);
        let fragments = reader.list(|reader| {
            let span = Span::sized(Span::sized(end, reader.uleb()?).end, reader.uleb()?);
            end = span.end;
            Ok(Fragment { span, function: Addr(reader.uleb()?), encoded_claims: reader.blob()? })
        })?;
        let (mut end, mut known) = (Addr(0), Vec::new());
        let edits = reader.list(|reader| {
            let (at, packed) = (Span::sized(end, reader.uleb()?).end, reader.uleb()?);
            let original = match ((packed >> 3) as usize).checked_sub(1) {
                Some(index) => *known.get(index).ok_or(Malformed("an edit repeats one that is not there"))?,
                None => reader.blob().inspect(|&bytes| known.push(bytes))?,
            };
            end = Span::sized(at, original.len() as u64).end;
            let kind = match packed & 7 {
                0 => EditKind::Redirect,
                1 => EditKind::Label,
                2 => EditKind::Trap,
                3 => EditKind::TableEntry { base: at.offset(reader.sleb()?) },
                4 => EditKind::Retarget,
                _ => return Err(Malformed("an edit has no known kind")),
            };
            Ok(Edit { at, kind, original })
        })?;
        Ok(Self { original_id, fragments, edits })
    }
}

#[cfg(test)]
mod tests {
    use hotfold_base::Random;

    use super::*;

    #[test]
    fn claims_round_trip() {
        let (mut random, function, start) = (Random::new(7), Addr(0x4000), Addr(0x9_0000));
        let mut end = start;
        let claims = ClaimKind::ALL.repeat(20).into_iter().map(|kind| {
            let longest = if random.one_in(2) { 7 } else { 300 };
            let span = Span::sized(end, 1 + random.below(longest) as u64);
            end = span.end;
            let inlined_at = random.one_in(4).then(|| function + random.below(500) as u64);
            let depth = inlined_at.map_or(0, |_| random.below(3) as u32 * 104);
            Claim { span, kind, of: Addr(random.below(0x8000) as u64), inlined_at, depth }
        });
        let claims: Vec<_> = claims.collect();
        let encoded_claims = &Claim::encode_all(&claims, function);
        let kinds = [
            EditKind::Redirect,
            EditKind::TableEntry { base: Addr(8) },
            EditKind::Label,
            EditKind::Trap,
            EditKind::Retarget,
        ];
        let edits =
            kinds.into_iter().zip(1..).map(|(kind, index)| Edit { at: Addr(index * 16), kind, original: b"abcd" });
        let fragments = vec![Fragment { span: Span::new(start, end), function, encoded_claims }];
        let record = Claims { original_id: b"id", fragments, edits: edits.collect() };

        assert_eq!(Claims::parse(&record.encode()), Ok(record.clone()));
        assert_eq!(record.fragments[0].claims(), Ok(claims));
    }

    #[test]
    fn a_later_version_is_named() {
        let mut bytes = Claims::default().encode();
        bytes[8] += 1;
        assert_eq!(Claims::parse(&bytes), Err(Error::TooNew { found: VERSION + 1, known: VERSION }));
    }
}
