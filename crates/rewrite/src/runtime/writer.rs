//! What the parts of the start-up code share: its variables, its scratch memory and its way of failing.
//!
//! The numbers of the kernel's interface are the same on every supported machine.

use hotfold_base::{Addr, Span};
use hotfold_isa::routine::Condition::{Below, Equal};
use hotfold_isa::routine::{Label, Operand, Step, Syscall, Var, Width};
use hotfold_records::counts::Geometry;

use super::script::Script;
use super::texts::{Text, Texts};

pub(super) const AT_FDCWD: i64 = -100;
pub(super) const O_CLOEXEC: i64 = 0o200_0000;
pub(super) const PROT_READ_WRITE: i64 = 3;
const EBADF: i64 = -9;
const RLIMIT_FSIZE: i64 = 1;
pub(super) const LONGEST_TEXT: i64 = 4096;

/// The parts of the scratch mapping. The path of the counts file comes first.
pub(super) mod scratch {
    pub const TEXT: i64 = 0x3000;
    pub const STRUCT: i64 = 0x8000;
    /// The address of the environment's vector, or zero.
    pub const ENVIRONMENT: i64 = 0x8100;
    pub const FILE: i64 = 0x9000;
    pub const SIZE: i64 = 4 << 20;
}

pub(super) const SCRATCH: Var = Var::LOCALS[0];
pub(super) const FD: Var = Var::LOCALS[1];
/// The text that says why the file cannot be used, should the step in hand fail.
pub(super) const REASON: Var = Var::LOCALS[2];
/// Where [`Writer::append`] writes, and later the offset of the lane.
pub(super) const CURSOR: Var = Var::LOCALS[3];
pub(super) const FROM: Var = Var::LOCALS[4];
pub(super) const LIMIT: Var = Var::LOCALS[5];
pub(super) const RESULT: Var = Var::RESULT;
pub(super) const A: Var = Var::ARGS[0];
pub(super) const B: Var = Var::ARGS[1];
pub(super) const C: Var = Var::ARGS[2];
pub(super) const D: Var = Var::ARGS[3];

pub(super) struct Startup<'a> {
    pub geometry: Geometry,
    pub counters: Addr,
    /// A word among the counters that is zero until start-up has run, and then holds the id of its process. A file that is
    /// both a program and a library starts twice.
    pub owner: Addr,
    pub template: Span,
    pub texts: &'a Texts,
    pub texts_addr: Addr,
}

pub(super) struct Writer<'a> {
    pub startup: &'a Startup<'a>,
    pub script: Script,
    pub failed: Label,
}

impl Writer<'_> {
    pub fn text(&self, text: Text) -> Operand {
        (self.startup.texts_addr + self.startup.texts.offset(text)).into()
    }

    pub fn fail_with(&mut self, reason: Text) {
        self.script.set(REASON, self.text(reason));
    }

    pub fn close(&mut self) {
        self.script.system(Syscall::Close, &[FD.into()]);
        self.script.set(FD, EBADF);
    }

    /// Appends a text at the cursor, and leaves the cursor on its closing zero.
    pub fn append(&mut self, text: Operand) {
        let script = &mut self.script;
        script.set(A, text);
        script.set_sum(B, A, LONGEST_TEXT);
        let (next, end) = (script.here(), script.label());
        script.steps.push(Step::Load(C, Width::Byte, A, 0));
        script.goto_if(C, Equal, 0, end);
        script.steps.push(Step::Store(C.into(), Width::Byte, CURSOR, 0));
        script.add(A, 1);
        script.add(CURSOR, 1);
        script.goto_if(A, Below, B, next);
        script.mark(end);
        script.store(0, CURSOR, 0);
    }

    /// Fails unless the lane at the cursor is within the process's limit: the kernel would kill it for trying.
    pub fn check_size_limit(&mut self) {
        self.fail_with(Text::NoRoom);
        let script = &mut self.script;
        script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        script.store(-1, FROM, 0);
        script.system(Syscall::Prlimit, &[0.into(), RLIMIT_FSIZE.into(), 0.into(), FROM.into()]);
        script.load(A, FROM, 0);
        script.set_sum(B, CURSOR, self.startup.geometry.lane_size() as i64);
        script.goto_if(A, Below, B, self.failed);
    }
}
