//! The runs that make up a fragment in the address map, and their encoding.

use hotfold_base::{Addr, Extent, Malformed, Offset, Reader, Span, Writer};

/// A run of new code. At its first byte, the machine is in the state that the original has at `of`, but for any work
/// that is deferred.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run<Place = Span> {
    /// Addresses of the output; or an [`Extent`], while its fragment has no address.
    pub span: Place,
    pub kind: RunKind,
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
pub enum RunKind {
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
    /// A side exit: the call at `inlined_at`, made once its callee has reached `of`. It calls code that stands for `of`, or
    /// else calls where the indirect jump or the import stub at `of` would jump. If the callee has a frame, the
    /// return address goes into its slot.
    Call,
    /// Compares the target of the indirect call or jump at `of` with one function, and branches on the result. The side
    /// on which they are equal stands for that function.
    PromotionTest,
    /// Catches up with the original: makes a deferred save or move, or moves the stack pointer, as for the empty slot of
    /// an inlined callee.
    Compensation,
    /// A no-op in place of the call at `of`, which is inlined or promoted. Only 0.1.0 wrote it.
    BreakpointSite,
}

impl RunKind {
    pub(crate) const ALL: [Self; 14] = [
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
        Self::PromotionTest,
        Self::Compensation,
        Self::BreakpointSite,
    ];
}

/// The byte that opens a run. Most runs are a short copy, or a branch that follows on from one, and need no other.
mod tag {
    /// The distance from where the last run left off in the original follows.
    pub const MOVED: u8 = 0x40;
    /// It is a copy, of the size in `REST`. Zero means that the size follows.
    pub const COPY: u8 = 0x80;
    pub const REST: u8 = 0x3f;
    /// For any other run, `REST` holds its kind and an index into `SIZES`.
    pub const KIND: u8 = 0x0f;
    pub const SIZE_SHIFT: u8 = 4;
    pub const SIZES: [u64; 4] = [0, 2, 4, 6];
    /// These are no runs. They say that those which follow are inlined at the call whose distance follows, or are not.
    pub const INLINED: u8 = 0x0f;
    pub const NOT_INLINED: u8 = 0x1f;
    /// Nor is this. The depth of the runs from here on follows, and then any of those two.
    pub const DEPTH: u8 = 0x2f;
}

/// What a byte of encoded runs belongs to. The order of the variants is part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RunField {
    Tag,
    /// A size or a depth.
    Size,
    /// The first byte of a distance, which is nearly random.
    Distance,
    /// Its further bytes, which are mostly small.
    FarDistance,
    InlinedAt,
}

/// Tells the field of each byte from the bytes before it. It accepts any bytes.
pub(crate) struct FieldSequence {
    next: RunField,
    /// What follows the present number.
    then: RunField,
}

impl RunField {
    pub const COUNT: usize = 5;

    pub fn sequence() -> FieldSequence {
        FieldSequence { next: Self::Tag, then: Self::Tag }
    }
}

impl FieldSequence {
    pub fn next_field(&self) -> RunField {
        self.next
    }

    /// Passes `byte`, and returns its field.
    #[inline]
    pub fn step(&mut self, byte: u8) -> RunField {
        use RunField::{Distance, FarDistance, InlinedAt, Size, Tag};
        let (field, last) = (self.next, if byte & tag::MOVED != 0 { Distance } else { Tag });
        let size = if byte & tag::COPY != 0 { byte & tag::REST } else { (byte & tag::REST) >> tag::SIZE_SHIFT };
        (self.next, self.then) = match (field, byte) {
            (Tag, tag::INLINED) => (InlinedAt, Tag),
            (Tag, tag::DEPTH) => (Size, Tag),
            (Tag, _) if size == 0 => (Size, last),
            (Tag, _) => (last, Tag),
            (_, ..0x80) => (self.then, Tag),
            (Distance, _) => (FarDistance, Tag),
            _ => (field, self.then),
        };
        field
    }
}

impl<Place> Run<Place> {
    /// One that is not inlined.
    pub fn new(span: Place, kind: RunKind, of: Addr) -> Self {
        Self { span, kind, of, inlined_at: None, depth: 0 }
    }

    /// A guess at what the run after this one of `length` bytes stands for: a branch mostly keeps its size and its order.
    fn likely_next(&self, length: u64) -> Addr {
        if matches!(self.kind, RunKind::Copy | RunKind::Branch) { self.of + length } else { self.of }
    }
}

impl Run<Extent> {
    /// The address in the original that `offset`, which lies in this run, stands for.
    pub fn original(&self, offset: Offset) -> Addr {
        if self.kind == RunKind::Copy { self.of + (offset - self.span.start) } else { self.of }
    }

    /// Encodes the runs of a fragment of `function`. They must follow one another without a gap.
    pub fn encode_all(runs: &[Self], function: Addr) -> Vec<u8> {
        let (mut out, mut expected, mut inlined_at) = (Vec::with_capacity(runs.len() * 2), function, None);
        let mut depth = 0;
        for run in runs {
            if std::mem::replace(&mut depth, run.depth) != run.depth {
                out.push(tag::DEPTH);
                out.uleb(depth.into());
            }
            if std::mem::replace(&mut inlined_at, run.inlined_at) != run.inlined_at {
                out.push(if inlined_at.is_some() { tag::INLINED } else { tag::NOT_INLINED });
                inlined_at.into_iter().for_each(|call| out.sleb(call.relative_to(function)));
            }
            let length = run.span.len();
            let (kind, size) = match run.kind {
                RunKind::Copy => (tag::COPY, if length <= tag::REST.into() { length as u8 } else { 0 }),
                kind => (
                    kind as u8,
                    (tag::SIZES.iter().position(|&size| size == length).unwrap_or(0) as u8) << tag::SIZE_SHIFT,
                ),
            };
            let moved = if run.of == expected { 0 } else { tag::MOVED };
            out.push(kind | size | moved);
            if size == 0 {
                out.uleb(length);
            }
            if moved != 0 {
                out.sleb(run.of.relative_to(expected));
            }
            expected = run.likely_next(length);
        }
        out
    }
}

impl Run {
    /// The address in the original that `addr`, which lies in this run, stands for.
    pub fn original(&self, addr: Addr) -> Addr {
        if self.kind == RunKind::Copy { self.of + (addr - self.span.start) } else { self.of }
    }

    /// The run as a backtrace must see it: a side exit is the call itself, and its callee has a frame.
    pub fn in_backtraces(self) -> Self {
        match self.inlined_at.filter(|_| self.kind == RunKind::Call) {
            Some(call) => Self::new(self.span, self.kind, call),
            None => self,
        }
    }
}

/// Contiguous new code with one unwind entry. Traps fill the gaps between fragments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragment<'a> {
    pub span: Span,
    /// The start of the original function; null for generated routines.
    pub function: Addr,
    /// From [`Run::encode_all`]. Left encoded, since a large program has millions.
    pub encoded_runs: &'a [u8],
}

impl<'a> Fragment<'a> {
    /// Its runs in address order. They cover it exactly.
    pub fn runs(&self) -> Result<Vec<Run>, Malformed> {
        let (mut cursor, mut runs) = (self.cursor(), Vec::with_capacity(self.encoded_runs.len() / 2));
        for run in &mut cursor {
            runs.push(run?);
        }
        if cursor.addr == self.span.end { Ok(runs) } else { Err(Malformed("the runs of a fragment do not cover it")) }
    }

    pub fn cursor(&self) -> RunCursor<'a> {
        let function = self.function;
        RunCursor {
            reader: Reader::new(self.encoded_runs),
            function,
            addr: self.span.start,
            expected: function,
            inlined_at: None,
            depth: 0,
        }
    }
}

/// Decodes the runs of a fragment one at a time. A clone is a place to come back to.
#[derive(Clone)]
pub struct RunCursor<'a> {
    reader: Reader<'a>,
    function: Addr,
    addr: Addr,
    expected: Addr,
    inlined_at: Option<Addr>,
    depth: u32,
}

impl RunCursor<'_> {
    /// Where the next run starts.
    pub fn addr(&self) -> Addr {
        self.addr
    }

    #[inline]
    fn read(&mut self, mut tag: u8) -> Result<Run, Malformed> {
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
                *RunKind::ALL.get(usize::from(tag & tag::KIND)).ok_or(Malformed("a run has no known kind"))?,
                tag::SIZES[usize::from((tag & tag::REST) >> tag::SIZE_SHIFT)],
            ),
            _ => (RunKind::Copy, (tag & tag::REST).into()),
        };
        let span = Span::sized(*addr, if size == 0 { reader.uleb()? } else { size });
        let of = expected.offset(if tag & tag::MOVED != 0 { reader.sleb()? } else { 0 });
        let run = Run { span, kind, of, inlined_at: *inlined_at, depth: *depth };
        (*addr, *expected) = (span.end, run.likely_next(span.len()));
        Ok(run)
    }
}

impl Iterator for RunCursor<'_> {
    type Item = Result<Run, Malformed>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let tag = self.reader.u8().ok()?;
        Some(self.read(tag))
    }
}
