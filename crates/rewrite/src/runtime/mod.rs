//! What an instrumented program has besides its counters: generated routines, and the data that they read.

mod lane;
mod path;
mod recorder;
mod script;
mod startup;
mod texts;
mod writer;

use hotfold_base::{Addr, Extent, Malformed, Offset, OutputAddr, OutputSpan, Span};
use hotfold_elf::write::{Growth, ReadOnly};
use hotfold_elf::{Image, Libc, abi};
use hotfold_isa::routine::{Linkage, Routine};
use hotfold_isa::{Code, CounterStyle, Target};
use hotfold_program::Program;
use hotfold_records::counts::{self, Description, Geometry};
use hotfold_records::{CutPoint, Purpose, Run, RunKind};
use rustc_hash::FxHashMap;

use self::path::Arguments;
use self::recorder::CallTable;
use self::texts::Texts;
use self::writer::Startup;
use crate::emit::routine_unwind;
use crate::fragment::Fragment;

pub(crate) struct Runtime {
    geometry: Geometry,
    template: Vec<u8>,
    hot: Vec<u32>,
    texts: Texts,
    calls: CallTable,
    /// The old entry point, if the file can be run.
    entry: Option<Addr>,
    /// Whether the file can be loaded as a library, and its old `DT_INIT`.
    init: Option<Option<Addr>>,
    is_linked_with_glibc: bool,
}

/// Where the counters are.
#[derive(Default)]
pub(crate) struct Counters {
    start: Addr,
    geometry: Geometry,
    /// By the index of each hot counter, its position among those.
    hot: FxHashMap<u64, u64>,
}

impl Counters {
    /// Of its first shard.
    pub fn address(&self, index: u64) -> OutputAddr {
        let hot = self.hot.get(&index).map(|&position| self.geometry.hot_offset(position, 0));
        OutputAddr(self.start + hot.unwrap_or(index * counts::COUNTER_SIZE))
    }

    /// It follows the lane, and so stays private to each process.
    pub fn salt(&self) -> OutputAddr {
        OutputAddr(self.start + self.geometry.lane_size())
    }
}

const _: () = assert!(counts::ROW_SIZE == CounterStyle::SHARD_STRIDE);

/// Where the routines are.
#[derive(Default)]
pub(crate) struct Hooks {
    pub recorder: OutputAddr,
    pub entry: Option<Addr>,
    pub init: Option<Addr>,
    pub names: Vec<(&'static str, Span)>,
}

impl Runtime {
    pub fn new(
        image: &Image,
        description: &Description,
        indirect_calls: usize,
        shards: u64,
        counts_path: &[u8],
        atomic: bool,
    ) -> Self {
        let calls = CallTable::new(indirect_calls, image.span(), atomic);
        // Start-up notes the owner of a lane in the key of one more slot.
        let (geometry, template) = description.template(calls.slots() + 1, shards);
        Self {
            geometry,
            template,
            hot: description.hot.clone(),
            texts: Texts::new(counts_path, description.build_id),
            calls,
            entry: image.is_program().then_some(image.entry),
            init: image.is_library().then(|| image.dynamic.address(abi::DT_INIT)),
            is_linked_with_glibc: image.libc() == Some(Libc::Glibc),
        }
    }

    pub fn growth(&self) -> Growth {
        let salt = if self.geometry.shards > 1 { counts::ROW_SIZE } else { 0 };
        Growth { counter_bytes: self.geometry.lane_size() + salt, needs_init: self.init.is_some() }
    }

    pub fn counters(&self, start: Addr) -> Counters {
        Counters { start, geometry: self.geometry, hot: self.hot.iter().map(|&index| index.into()).zip(0..).collect() }
    }

    /// The recorder, then the start-up code for each way in which the file can start. Their sizes do not depend on
    /// the addresses. `data` is where [`install`](Self::install) will put the data.
    pub fn routines(&self, program: &Program, counters: Addr, data: Addr) -> Result<Vec<Fragment>, Malformed> {
        let slots = counters + self.geometry.slots_offset();
        let startup = Startup {
            geometry: self.geometry,
            counters,
            owner: slots + self.calls.slots() * counts::SLOT_SIZE,
            template: Span::sized(data, self.template.len() as u64),
            texts: &self.texts,
            texts_addr: (data + self.template.len() as u64).align_up(ReadOnly::ALIGN),
        };
        let recorder = Routine { linkage: Linkage::Recorder, steps: self.calls.recorder(slots) };
        let mut fragments = vec![fragment(program, &recorder, RunKind::Recorder, Addr(0))?];
        let of_init = if self.is_linked_with_glibc { Arguments::InRegisters } else { Arguments::Unknown };
        let starts = [self.entry.map(|then| (Some(then), Arguments::OnStack)), self.init.map(|then| (then, of_init))];
        for (then, arguments) in starts.into_iter().flatten() {
            let routine =
                Routine { linkage: Linkage::Startup(then.map(Target::Code)), steps: startup.steps(arguments) };
            fragments.push(fragment(program, &routine, RunKind::Startup, then.unwrap_or_default())?);
        }
        Ok(fragments)
    }

    /// `spans` are those of the routines.
    pub fn install(&mut self, spans: &[OutputSpan], read_only: &mut ReadOnly) -> Hooks {
        read_only.add(counts::SECTION, std::mem::take(&mut self.template));
        read_only.add(".hotfold.texts", self.texts.bytes());
        let (entry, init) = (self.entry.map(|_| spans[1]), self.init.and(spans.last().copied()));
        let names = [("__hotfold_record_call", Some(spans[0])), ("__hotfold_start", entry), ("__hotfold_init", init)];
        Hooks {
            recorder: spans[0].start,
            entry: entry.map(|span| span.start.0),
            init: init.map(|span| span.start.0),
            names: names.into_iter().filter_map(|(name, span)| Some((name, span?.in_file()))).collect(),
        }
    }
}

fn fragment(program: &Program, routine: &Routine, kind: RunKind, of: Addr) -> Result<Fragment, Malformed> {
    let mut code = Code::default();
    program.isa.routine(routine, &mut code);
    let run = Run::new(Extent::new(Offset(0), Offset(code.offset())), kind, of);
    let unwind = Some(routine_unwind(program, &code, kind == RunKind::Startup)?);
    let purpose = if kind == RunKind::Startup { Purpose::Startup } else { Purpose::Subroutine };
    let start = (purpose == Purpose::Startup).then_some(CutPoint::plain(0, of));
    let (runs, cut_points) = (Run::encode_all(&[run], Addr(0)), CutPoint::encode_all(start.as_slice(), Addr(0)));
    Ok(Fragment { purpose, code, align: 16, runs, cut_points, unwind, ..Fragment::default() })
}
