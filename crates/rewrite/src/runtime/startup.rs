//! The code that maps a lane of the counts file over the counters, before the program starts.
//!
//! It uses raw system calls that the default filters of systemd and Docker allow, leaves no descriptor open and changes
//! nothing else. If it cannot use the file, it says why and the program runs on with private counters.

use hotfold_isa::routine::Condition::{Equal, Less, NotEqual};
use hotfold_isa::routine::{Label, Operand, Step, Syscall};

use super::path::Arguments;
use super::script::Script;
use super::texts::Text;
use super::writer::{
    A, AT_FDCWD, B, C, CURSOR, FD, FROM, LIMIT, O_CLOEXEC, PROT_READ_WRITE, REASON, RESULT, SCRATCH, Startup, Writer,
    scratch,
};

const O_RDWR: i64 = 0o2;
const O_CREAT_EXCL: i64 = 0o300;
const MAP_PRIVATE_ANONYMOUS: i64 = 0x22;
const RENAME_NOREPLACE: i64 = 1;
const EPERM: i64 = -1;
const ENOENT: i64 = -2;
const EACCES: i64 = -13;
const EISDIR: i64 = -21;
const ENOSPC: i64 = -28;
const EROFS: i64 = -30;
const EDQUOT: i64 = -122;

impl Startup<'_> {
    pub fn steps(&self, arguments: Arguments) -> Vec<Step> {
        let mut script = Script::default();
        let (failed, clean_up, done) = (script.label(), script.label(), script.label());
        let mut writer = Writer { startup: self, script, failed };
        writer.find_environment(arguments);
        writer.begin(done);
        writer.choose_path();
        writer.open();
        writer.check_header();
        writer.take_lane();
        writer.map_lane();
        writer.note_owner();
        writer.close();
        writer.script.goto(clean_up);

        writer.script.mark(failed);
        writer.explain_failure_to_open();
        writer.close();
        writer.note_owner();
        writer.complain();
        let mut script = writer.script;
        script.mark(clean_up);
        script.system(Syscall::Munmap, &[SCRATCH.into(), scratch::SIZE.into()]);
        script.mark(done);
        script.steps
    }
}

impl Writer<'_> {
    fn begin(&mut self, done: Label) {
        let script = &mut self.script;
        script.set(A, self.startup.owner);
        script.load(A, A, 0);
        script.goto_if(A, NotEqual, 0, done);
        script.system(
            Syscall::Mmap,
            &[0, scratch::SIZE, PROT_READ_WRITE, MAP_PRIVATE_ANONYMOUS, -1, 0].map(Operand::from),
        );
        script.goto_if(RESULT, Less, 0, done);
        script.set(SCRATCH, RESULT);
        script.set_sum(A, SCRATCH, scratch::ENVIRONMENT);
        script.store(FROM, A, 0);
    }

    fn note_owner(&mut self) {
        self.script.system(Syscall::GetPid, &[]);
        self.script.set(A, self.startup.owner);
        self.script.store(RESULT, A, 0);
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

    /// Btrfs finds a new block each time that it writes a page, so on a full disk a store to a counter would crash the
    /// program. Only an empty file can be told not to.
    fn forbid_copy_on_write(&mut self) {
        const BTRFS_SUPER_MAGIC: i64 = 0x9123_683e;
        const FS_IOC_SETFLAGS: i64 = 0x4008_6602;
        const FS_NOCOW_FL: i64 = 0x80_0000;
        let script = &mut self.script;
        let done = script.label();
        script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        script.system(Syscall::Fstatfs, &[FD.into(), FROM.into()]);
        script.load(A, FROM, 0);
        script.set(B, BTRFS_SUPER_MAGIC);
        script.goto_if(A, NotEqual, B, done);
        script.store(FS_NOCOW_FL, FROM, 0);
        script.system(Syscall::Ioctl, &[FD.into(), FS_IOC_SETFLAGS.into(), FROM.into()]);
        script.mark(done);
    }

    /// Leaves in `LIMIT` how many bytes it did not write.
    fn write_template(&mut self, incomplete: Label) {
        self.forbid_copy_on_write();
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
        let size = self.startup.geometry.header_size();
        let (has_header, checked) = (self.script.label(), self.script.label());
        self.script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        self.script.system(Syscall::Pread, &[FD.into(), FROM.into(), (size as i64).into(), 0.into()]);
        self.script.goto_if(RESULT, NotEqual, 0, has_header);
        self.write_template(self.failed);
        self.script.goto(checked);
        self.script.mark(has_header);
        self.fail_with(Text::OtherBuild);
        let script = &mut self.script;
        script.set(C, self.startup.template.start);
        for offset in (0..size as u8).step_by(8) {
            script.load(A, FROM, offset);
            script.load(B, C, offset);
            script.goto_if(A, NotEqual, B, self.failed);
        }
        script.mark(checked);
    }

    /// In place of a descriptor there may be an error, which tells more than the step in hand does.
    fn explain_failure_to_open(&mut self) {
        use Text::{Forbidden, NoRoom, ReadOnly};
        for (error, reason) in
            [(EROFS, ReadOnly), (EACCES, Forbidden), (EPERM, Forbidden), (ENOSPC, NoRoom), (EDQUOT, NoRoom)]
        {
            let other = self.script.label();
            self.script.goto_if(FD, NotEqual, error, other);
            self.fail_with(reason);
            self.script.mark(other);
        }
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
