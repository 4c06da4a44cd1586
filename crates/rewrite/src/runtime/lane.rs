//! The part of the start-up code that takes a lane of the counts file, and maps it over the counters.

use hotfold_isa::routine::Condition::{Below, Equal, Less, NotEqual};
use hotfold_isa::routine::{Label, Operand, Step, Syscall};
use hotfold_records::counts::COUNTER_SIZE;

use super::texts::Text;
use super::writer::{A, B, C, CURSOR, D, FD, FROM, LIMIT, PROT_READ_WRITE, RESULT, SCRATCH, Writer, scratch};

const MAP_SHARED: i64 = 0x1;
const MAP_FIXED: i64 = 0x10;
const F_OFD_SETLK: i64 = 37;
const F_WRLCK: i64 = 1;
const F_UNLCK: i64 = 2;
const EPERM: i64 = -1;
const EAGAIN: i64 = -11;
const ENOSYS: i64 = -38;
const EOPNOTSUPP: i64 = -95;

/// Processes beyond this many at once share lanes, and so do those beyond this many bytes of lanes.
const MOST_LANES: u64 = 256;
const MOST_BYTES: u64 = 4 << 30;
/// Of the hot counters, no more bytes are searched for counts from before start-up.
const MOST_SEARCHED: u64 = 4 << 20;

impl Writer<'_> {
    /// Leaves the lane's offset in the cursor. The lock lasts as long as the mapping, and no longer.
    pub fn take_lane(&mut self) {
        let (first, size) = (self.startup.geometry.first_lane() as i64, self.startup.geometry.lane_size() as i64);
        let lanes = 1 << (MOST_BYTES / size as u64).clamp(1, MOST_LANES).ilog2();
        self.script.set(CURSOR, first);
        self.script.set_sum(FROM, SCRATCH, scratch::STRUCT);
        let (next, busy, taken) = (self.script.here(), self.script.label(), self.script.label());
        self.lock(F_WRLCK);
        self.script.goto_if(RESULT, Equal, EAGAIN, busy);
        self.take_unless_owned(taken);
        self.lock(F_UNLCK);
        let script = &mut self.script;
        script.mark(busy);
        script.add(CURSOR, size);
        script.goto_if(CURSOR, Below, first + lanes * size, next);
        script.system(Syscall::GetPid, &[]);
        script.steps.extend([Step::And(RESULT, (lanes - 1).into()), Step::Multiply(RESULT, size.into())]);
        script.set_sum(CURSOR, RESULT, first);
        script.mark(taken);
        self.check_size_limit();
        self.allocate_lane(size);
    }

    fn lock(&mut self, kind: i64) {
        for (offset, field) in [(0, kind.into()), (8, CURSOR.into()), (16, 1.into()), (24, Operand::Number(0))] {
            self.script.store(field, FROM, offset);
        }
        self.script.system(Syscall::Fcntl, &[FD.into(), F_OFD_SETLK.into(), FROM.into()]);
    }

    /// On overlayfs a mapping does not keep the lock, so the lane's last owner must have ended too.
    fn take_unless_owned(&mut self, taken: Label) {
        let (offset, script) = (self.startup.owner - self.startup.counters, &mut self.script);
        script.store(0, FROM, 0);
        script.set_sum(D, CURSOR, offset as i64);
        script.system(Syscall::Pread, &[FD.into(), FROM.into(), 8.into(), D.into()]);
        script.load(LIMIT, FROM, 0);
        script.goto_if(LIMIT, Equal, 0, taken);
        script.system(Syscall::GetPid, &[]);
        script.goto_if(LIMIT, Equal, RESULT, taken);
        script.system(Syscall::GetPgid, &[LIMIT.into()]);
        script.goto_if(RESULT, Less, 0, taken);
    }

    /// On a full disk, a store to a page without a block would crash the program.
    fn allocate_lane(&mut self, size: i64) {
        const BLOCK: i64 = 4096;
        let (script, failed) = (&mut self.script, self.failed);
        let (by_writing, allocated) = (script.label(), script.label());
        script.system(Syscall::Fallocate, &[FD.into(), 0.into(), CURSOR.into(), size.into()]);
        script.goto_if(RESULT, Equal, 0, allocated);
        // A filter of system calls may give the last two.
        [EOPNOTSUPP, ENOSYS, EPERM].into_iter().for_each(|error| script.goto_if(RESULT, Equal, error, by_writing));
        script.goto(failed);
        script.mark(by_writing);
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

    pub fn map_lane(&mut self) {
        self.fail_with(Text::CannotMap);
        let (geometry, size) = (self.startup.geometry, self.startup.geometry.lane_size());
        let mapping = |at: Operand, flags: i64| {
            [at, (size as i64).into(), PROT_READ_WRITE.into(), flags.into(), FD.into(), CURSOR.into()]
        };
        self.script.system(Syscall::Mmap, &mapping(0.into(), MAP_SHARED));
        self.script.goto_if(RESULT, Less, 0, self.failed);
        let hot = geometry.hot_offset(0, 0);
        self.carry_over(0, geometry.counters * COUNTER_SIZE);
        self.carry_over(hot, size.min(hot + MOST_SEARCHED));
        self.script.system(Syscall::Munmap, &[RESULT.into(), (size as i64).into()]);
        self.script.system(Syscall::Mmap, &mapping(self.startup.counters.into(), MAP_SHARED | MAP_FIXED));
        self.script.goto_if(RESULT, Less, 0, self.failed);
    }

    /// Code may have run already, such as resolvers of indirect functions. This adds its counts between two offsets to the
    /// lane at `RESULT`.
    fn carry_over(&mut self, start: u64, end: u64) {
        if start == end {
            return;
        }
        let (counters, script) = (self.startup.counters, &mut self.script);
        script.set(FROM, counters + start);
        script.set_sum(LIMIT, FROM, (end - start) as i64);
        script.set(D, RESULT);
        script.subtract(D, counters);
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
    }
}
