//! The code that maps a lane of the counts file over the counters, before the program starts.
//!
//! It uses raw system calls, leaves no descriptor open and changes nothing else. If it cannot use the file, it says so
//! and the program runs on with private counters. The numbers below are the same on every supported machine.

use hotfold_base::{Addr, Span};
use hotfold_isa::routine::Condition::{Below, Equal, Less, NotBelow, NotEqual};
use hotfold_isa::routine::{Label, Operand, Step, Syscall, Var, Width};
use hotfold_records::counts::{COUNTER_SIZE, Geometry, HEADER_SIZE};

use super::script::Script;
use super::texts::{Text, Texts};

const AT_FDCWD: i64 = -100;
const AT_SECURE: i64 = 23;
const O_RDWR: i64 = 0o2;
const O_CREAT_EXCL: i64 = 0o300;
const O_CLOEXEC: i64 = 0o200_0000;
const PROT_READ_WRITE: i64 = 3;
const MAP_SHARED: i64 = 0x1;
const MAP_FIXED: i64 = 0x10;
const MAP_PRIVATE_ANONYMOUS: i64 = 0x22;
const F_OFD_SETLK: i64 = 37;
const F_WRLCK: i64 = 1;
const RLIMIT_FSIZE: i64 = 1;
const RENAME_NOREPLACE: i64 = 1;
const ENOENT: i64 = -2;
const EAGAIN: i64 = -11;
const EISDIR: i64 = -21;
const EOPNOTSUPP: i64 = -95;

/// Processes beyond this many at once share the first lane.
const MOST_LANES: i64 = 128;
const VARIABLE: &[u8; 15] = b"HOTFOLD_COUNTS=";
const LONGEST_TEXT: i64 = 4096;

/// The parts of the scratch mapping. The path of the counts file comes first.
mod scratch {
    pub const TEXT: i64 = 0x3000;
    pub const STRUCT: i64 = 0x8000;
    pub const FILE: i64 = 0x9000;
    pub const SIZE: i64 = 4 << 20;
}

const SCRATCH: Var = Var::LOCALS[0];
const FD: Var = Var::LOCALS[1];
/// The text that says why the file cannot be used, should the step in hand fail.
const REASON: Var = Var::LOCALS[2];
/// Where [`Writer::append`] writes, and later the offset of the lane.
const CURSOR: Var = Var::LOCALS[3];
const FROM: Var = Var::LOCALS[4];
const LIMIT: Var = Var::LOCALS[5];
const RESULT: Var = Var::RESULT;
const A: Var = Var::ARGS[0];
const B: Var = Var::ARGS[1];
const C: Var = Var::ARGS[2];
const D: Var = Var::ARGS[3];

pub(super) struct Startup<'a> {
    pub geometry: Geometry,
    pub counters: Addr,
    /// A word among the counters that is zero until start-up has run. A file that is both a program and a library starts
    /// twice.
    pub has_run: Addr,
    pub template: Span,
    pub texts: &'a Texts,
    pub texts_addr: Addr,
}

impl Startup<'_> {
    pub fn steps(&self) -> Vec<Step> {
        let mut script = Script::default();
        let (failed, clean_up, done) = (script.label(), script.label(), script.label());
        let mut writer = Writer { startup: self, script, failed };
        writer.begin(done);
        writer.choose_path();
        writer.open();
        writer.check_header();
        writer.take_lane();
        writer.map_lane();
        writer.close();
        writer.script.goto(clean_up);

        writer.script.mark(failed);
        writer.close();
        writer.complain();
        let mut script = writer.script;
        script.mark(clean_up);
        script.system(Syscall::Munmap, &[SCRATCH.into(), scratch::SIZE.into()]);
        script.set(A, self.has_run);
        script.store(1, A, 0);
        script.mark(done);
        script.steps
    }
}

struct Writer<'a> {
    startup: &'a Startup<'a>,
    script: Script,
    failed: Label,
}

impl Writer<'_> {
    fn text(&self, text: Text) -> Operand {
        (self.startup.texts_addr + self.startup.texts.offset(text)).into()
    }

    fn fail_with(&mut self, reason: Text) {
        self.script.set(REASON, self.text(reason));
    }

    fn close(&mut self) {
        self.script.system(Syscall::Close, &[FD.into()]);
        self.script.set(FD, -1);
    }

    fn begin(&mut self, done: Label) {
        let script = &mut self.script;
        script.set(A, self.startup.has_run);
        script.load(A, A, 0);
        script.goto_if(A, NotEqual, 0, done);
        script.system(
            Syscall::Mmap,
            &[0, scratch::SIZE, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0].map(Operand::from),
        );
        script.goto_if(RESULT, Less, 0, done);
        script.set(SCRATCH, RESULT);
    }

    /// Appends a text at the cursor, and leaves the cursor on its closing zero.
    fn append(&mut self, text: Operand) {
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

    /// Reads a file into the scratch mapping, from `FROM` up to `LIMIT`. That is nothing if it cannot be read.
    fn read_file(&mut self, path: Text) {
        self.script.system(Syscall::OpenAt, &[AT_FDCWD.into(), self.text(path), O_CLOEXEC.into()]);
        let script = &mut self.script;
        script.set(FD, RESULT);
        script.set_sum(FROM, SCRATCH, scratch::FILE);
        script.set(LIMIT, FROM);
        let (more, end) = (script.here(), script.label());
        script.set_sum(C, SCRATCH, scratch::SIZE - LONGEST_TEXT);
        script.subtract(C, LIMIT);
        script.system(Syscall::Read, &[FD.into(), LIMIT.into(), C.into()]);
        script.goto_if(RESULT, Less, 1, end);
        script.add(LIMIT, RESULT);
        script.goto(more);
        script.mark(end);
        self.close();
    }

    /// A library's initializer is not handed the environment on every system, so it comes from `/proc`. A set-uid
    /// program must not write where its caller says.
    fn choose_path(&mut self) {
        let (default, chosen) = (self.script.label(), self.script.label());
        self.read_file(Text::Auxv);
        let next_pair = self.script.here();
        self.script.goto_if(FROM, NotBelow, LIMIT, default);
        self.script.load(A, FROM, 0);
        self.script.load(B, FROM, 8);
        self.script.add(FROM, 16);
        self.script.goto_if(A, NotEqual, AT_SECURE, next_pair);
        self.script.goto_if(B, NotEqual, 0, default);

        self.read_file(Text::Environ);
        let (fallback, script) = (self.text(Text::DefaultPath), &mut self.script);
        let (next_variable, skip) = (script.here(), script.label());
        script.goto_if(FROM, NotBelow, LIMIT, default);
        for (offset, word) in [(0, VARIABLE.first_chunk()), (VARIABLE.len() as u8 - 8, VARIABLE.last_chunk())] {
            script.load(A, FROM, offset);
            script.goto_if(A, NotEqual, word.copied().map_or(0, i64::from_le_bytes), skip);
        }
        script.add(FROM, VARIABLE.len() as i64);
        script.steps.push(Step::Load(A, Width::Byte, FROM, 0));
        script.goto_if(A, NotEqual, 0, chosen);
        script.mark(skip);
        script.steps.push(Step::Load(A, Width::Byte, FROM, 0));
        script.add(FROM, 1);
        script.goto_if(A, NotEqual, 0, skip);
        script.goto(next_variable);

        script.mark(default);
        script.set(FROM, fallback);
        script.mark(chosen);
        script.set(CURSOR, SCRATCH);
        self.append(FROM.into());
    }

    fn try_to_open(&mut self) {
        self.script.system(Syscall::OpenAt, &[AT_FDCWD.into(), SCRATCH.into(), (O_RDWR | O_CLOEXEC).into()]);
        self.script.set(FD, RESULT);
    }

    fn open(&mut self) {
        let (is_a_file, exists) = (self.script.label(), self.script.label());
        self.try_to_open();
        self.script.goto_if(FD, NotEqual, EISDIR, is_a_file);
        self.append(self.text(Text::NameInDirectory));
        self.try_to_open();
        self.script.mark(is_a_file);
        self.script.set(CURSOR, self.startup.geometry.first_lane() as i64);
        self.check_size_limit();
        self.script.goto_if(FD, NotEqual, ENOENT, exists);
        self.create();
        self.try_to_open();
        self.script.mark(exists);
        self.fail_with(Text::CannotOpen);
        self.script.goto_if(FD, Less, 0, self.failed);
    }

    /// Fails unless the lane at the cursor is within the process's limit: the kernel would kill it for trying.
    fn check_size_limit(&mut self) {
        self.fail_with(Text::NoRoom);
        let script = &mut self.script;
        script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        script.store(-1, FROM, 0);
        script.system(Syscall::Prlimit, &[0.into(), RLIMIT_FSIZE.into(), 0.into(), FROM.into()]);
        script.load(A, FROM, 0);
        script.set_sum(B, CURSOR, self.startup.geometry.lane_size() as i64);
        script.goto_if(A, Below, B, self.failed);
    }

    /// Writes the template under another name and then links it, so that no process ever sees half of it.
    fn create(&mut self) {
        self.name_a_temporary();
        self.fail_with(Text::CannotOpen);
        let (failed, incomplete, linked) = (self.failed, self.script.label(), self.script.label());
        self.script.system(
            Syscall::OpenAt,
            &[AT_FDCWD.into(), CURSOR.into(), (O_RDWR | O_CREAT_EXCL | O_CLOEXEC).into(), 0o666.into()],
        );
        self.script.set(FD, RESULT);
        self.script.goto_if(FD, Less, 0, failed);
        self.write_template(incomplete);
        let paths = |flags: i64| [AT_FDCWD.into(), CURSOR.into(), AT_FDCWD.into(), SCRATCH.into(), flags.into()];
        self.script.system(Syscall::LinkAt, &paths(0));
        self.script.goto_if(RESULT, Equal, 0, linked);
        self.script.system(Syscall::RenameAt2, &paths(RENAME_NOREPLACE));
        self.script.mark(linked);
        self.script.mark(incomplete);
        self.close();
        self.script.system(Syscall::UnlinkAt, &[AT_FDCWD.into(), CURSOR.into(), 0.into()]);
        self.script.goto_if(LIMIT, NotEqual, 0, failed);
    }

    /// Leaves the cursor on the path, with a suffix made from the time and the process id.
    fn name_a_temporary(&mut self) {
        self.script.set_sum(CURSOR, SCRATCH, scratch::TEXT);
        self.append(SCRATCH.into());
        let script = &mut self.script;
        script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        script.system(Syscall::ClockGetTime, &[0.into(), FROM.into()]);
        script.system(Syscall::GetPid, &[]);
        script.steps.push(Step::ShiftLeft(RESULT, 32));
        script.load(A, FROM, 8);
        script.add(RESULT, A);
        // One letter for each nibble: first the low ones, then the high ones.
        for offset in [0, 8] {
            script.set(A, RESULT);
            script.steps.extend([Step::And(A, 0x0f0f_0f0f_0f0f_0f0f.into()), Step::ShiftRight(RESULT, 4)]);
            script.add(A, i64::from_le_bytes([b'a'; 8]));
            script.store(A, CURSOR, offset);
        }
        script.store(0, CURSOR, 16);
        script.set_sum(CURSOR, SCRATCH, scratch::TEXT);
    }

    /// Leaves in `LIMIT` how many bytes it did not write.
    fn write_template(&mut self, incomplete: Label) {
        self.fail_with(Text::NoRoom);
        let script = &mut self.script;
        script.set(FROM, self.startup.template.start);
        script.set(LIMIT, self.startup.template.len() as i64);
        let more = script.here();
        script.system(Syscall::Write, &[FD.into(), FROM.into(), LIMIT.into()]);
        script.goto_if(RESULT, Less, 1, incomplete);
        script.add(FROM, RESULT);
        script.subtract(LIMIT, RESULT);
        script.goto_if(LIMIT, NotEqual, 0, more);
    }

    /// An empty file, as `mktemp` makes one, gets the template.
    fn check_header(&mut self) {
        let (has_header, checked) = (self.script.label(), self.script.label());
        self.script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        self.script.system(Syscall::Pread, &[FD.into(), FROM.into(), (HEADER_SIZE as i64).into(), 0.into()]);
        self.script.goto_if(RESULT, NotEqual, 0, has_header);
        self.write_template(self.failed);
        self.script.goto(checked);
        self.script.mark(has_header);
        self.fail_with(Text::OtherBuild);
        let script = &mut self.script;
        script.set(C, self.startup.template.start);
        for offset in (0..HEADER_SIZE as u8).step_by(8) {
            script.load(A, FROM, offset);
            script.load(B, C, offset);
            script.goto_if(A, NotEqual, B, self.failed);
        }
        script.mark(checked);
    }

    /// Leaves the lane's offset in the cursor. The lock lasts as long as the mapping, and no longer.
    fn take_lane(&mut self) {
        let (first, size) = (self.startup.geometry.first_lane() as i64, self.startup.geometry.lane_size() as i64);
        let script = &mut self.script;
        script.set(CURSOR, first);
        script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        let (next, taken) = (script.here(), script.label());
        for (offset, field) in [(0, F_WRLCK.into()), (8, CURSOR.into()), (16, 1.into()), (24, Operand::Number(0))] {
            script.store(field, FROM, offset);
        }
        script.system(Syscall::Fcntl, &[FD.into(), F_OFD_SETLK.into(), FROM.into()]);
        script.goto_if(RESULT, NotEqual, EAGAIN, taken);
        script.add(CURSOR, size);
        script.goto_if(CURSOR, Below, first + MOST_LANES * size, next);
        script.set(CURSOR, first);
        script.mark(taken);
        self.check_size_limit();
        self.allocate_lane(size);
    }

    /// On a full disk, a store to a page without a block would crash the program.
    fn allocate_lane(&mut self, size: i64) {
        const BLOCK: i64 = 4096;
        let (script, failed) = (&mut self.script, self.failed);
        let allocated = script.label();
        script.system(Syscall::Fallocate, &[FD.into(), 0.into(), CURSOR.into(), size.into()]);
        script.goto_if(RESULT, Equal, 0, allocated);
        script.goto_if(RESULT, NotEqual, EOPNOTSUPP, failed);
        // The last byte of a block is the top of a count, and so is zero already.
        script.store(0, FROM, 0);
        script.set(LIMIT, BLOCK - 1);
        let next = script.here();
        script.set_sum(D, CURSOR, LIMIT);
        script.system(Syscall::Pwrite, &[FD.into(), FROM.into(), 1.into(), D.into()]);
        script.goto_if(RESULT, NotEqual, 1, failed);
        script.add(LIMIT, BLOCK);
        script.goto_if(LIMIT, Below, size, next);
        script.mark(allocated);
    }

    /// Code may have run already, such as resolvers of indirect functions: its counts are carried over.
    fn map_lane(&mut self) {
        self.fail_with(Text::CannotMap);
        let (geometry, counters, script) = (self.startup.geometry, self.startup.counters, &mut self.script);
        let size = Operand::Number(geometry.lane_size() as i64);
        let mapping =
            |at: Operand, flags: i64| [at, size, PROT_READ_WRITE.into(), flags.into(), FD.into(), CURSOR.into()];
        script.system(Syscall::Mmap, &mapping(0.into(), MAP_SHARED));
        script.goto_if(RESULT, Less, 0, self.failed);
        script.set(FROM, counters);
        script.set_sum(LIMIT, FROM, (geometry.counters * COUNTER_SIZE) as i64);
        script.set(D, RESULT);
        script.subtract(D, FROM);
        let (next, untouched) = (script.here(), script.label());
        script.load(A, FROM, 0);
        script.goto_if(A, Equal, 0, untouched);
        script.set_sum(B, FROM, D);
        script.load(C, B, 0);
        script.add(C, A);
        script.store(C, B, 0);
        script.mark(untouched);
        script.add(FROM, COUNTER_SIZE as i64);
        script.goto_if(FROM, Below, LIMIT, next);
        script.system(Syscall::Munmap, &[RESULT.into(), size]);
        script.system(Syscall::Mmap, &mapping(counters.into(), MAP_SHARED | MAP_FIXED));
        script.goto_if(RESULT, Less, 0, self.failed);
    }

    fn complain(&mut self) {
        self.script.set_sum(CURSOR, SCRATCH, scratch::TEXT);
        for text in [self.text(Text::Complaint), SCRATCH.into(), REASON.into()] {
            self.append(text);
        }
        self.script.set_sum(FROM, SCRATCH, scratch::TEXT);
        self.script.subtract(CURSOR, FROM);
        self.script.system(Syscall::Write, &[2.into(), FROM.into(), CURSOR.into()]);
    }
}
