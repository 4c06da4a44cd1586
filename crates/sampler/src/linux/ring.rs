//! Events, and the ring buffer through which the kernel hands over their records.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use hotfold_formats::perf::Attr;

/// What an unprivileged user may lock for each processor by default, and the least that is worth trying.
const BUFFER_SIZE: usize = 512 << 10;
const MIN_BUFFER_SIZE: usize = 32 << 10;
/// Where `data_head` and `data_tail` lie in the control page.
const HEAD_OFFSET: usize = 1024;
const TAIL_OFFSET: usize = 1032;
const OPEN_CGROUP: libc::c_ulong = 1 << 2;
const OPEN_CLOSE_ON_EXEC: libc::c_ulong = 1 << 3;
const IOCTL_SET_OUTPUT: libc::Ioctl = 0x2405;

fn checked(result: i64) -> io::Result<i64> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// What an event watches.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    Machine,
    Thread(u32),
    /// The open directory of a control group.
    Cgroup(BorrowedFd<'a>),
}

impl Scope<'_> {
    pub const THIS_THREAD: Self = Self::Thread(0);
}

pub(super) fn open_event(attr: &Attr, scope: Scope, processor: u32) -> io::Result<OwnedFd> {
    let (subject, flags) = match scope {
        Scope::Machine => (-1, OPEN_CLOSE_ON_EXEC),
        Scope::Thread(thread) => (thread as i32, OPEN_CLOSE_ON_EXEC),
        Scope::Cgroup(directory) => (directory.as_raw_fd(), OPEN_CLOSE_ON_EXEC | OPEN_CGROUP),
    };
    let mut attr = attr.to_bytes();
    // SAFETY: the kernel touches no more of `attr` than the size stated in it, and the descriptor is new.
    unsafe {
        let event = libc::syscall(libc::SYS_perf_event_open, attr.as_mut_ptr(), subject, processor, -1, flags);
        Ok(OwnedFd::from_raw_fd(checked(event)? as i32))
    }
}

/// A process with many threads takes a descriptor for each, on each processor.
pub(super) fn allow_many_descriptors() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls only touch `limit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
    }
}

pub(crate) fn generation_of(file: &File) -> Option<u64> {
    let mut generation: libc::c_long = 0;
    // SAFETY: the request writes at most a `long`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) };
    (result == 0).then_some(u64::from(generation as u32))
}

/// The buffer that all events on one processor share: a control page, then `size` bytes of records.
pub(super) struct Ring {
    base: *mut u8,
    page_size: usize,
    size: usize,
    events: Vec<OwnedFd>,
}

impl Ring {
    pub fn new(event: OwnedFd) -> io::Result<Self> {
        // SAFETY: it takes no pointers.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let owner = event.as_raw_fd();
        let mut size = BUFFER_SIZE.max(page_size);
        let base = loop {
            let protection = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the kernel chooses the address, so nothing is overwritten.
            let base = unsafe { libc::mmap(ptr::null_mut(), page_size + size, protection, libc::MAP_SHARED, owner, 0) };
            match checked(base as i64) {
                Ok(_) => break base.cast(),
                Err(_) if size > MIN_BUFFER_SIZE.max(page_size) => size /= 2,
                Err(error) => return Err(error),
            }
        };
        Ok(Self { base, page_size, size, events: vec![event] })
    }

    /// Makes another event of the same processor write here.
    pub fn add(&mut self, event: OwnedFd) -> io::Result<()> {
        // SAFETY: this request takes a descriptor, not a pointer.
        checked(unsafe { libc::ioctl(event.as_raw_fd(), IOCTL_SET_OUTPUT, self.events[0].as_raw_fd()) }.into())?;
        self.events.push(event);
        Ok(())
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both positions are aligned words of the control page, which is mapped for as long as `self` lives.
        unsafe { AtomicU64::from_ptr(self.base.add(offset).cast()) }
    }

    /// Appends the records that have arrived, and gives their room back to the kernel.
    pub fn drain(&mut self, records: &mut Vec<u8>) {
        let head = self.position(HEAD_OFFSET).load(Ordering::Acquire);
        let tail = self.position(TAIL_OFFSET).load(Ordering::Relaxed);
        let (start, length) = (tail as usize % self.size, (head.wrapping_sub(tail) as usize).min(self.size));
        let before_wrap = length.min(self.size - start);
        for (start, length) in [(start, before_wrap), (0, length - before_wrap)] {
            // SAFETY: the range lies in the buffer, between tail and head, where the kernel does not write.
            records.extend(unsafe { std::slice::from_raw_parts(self.base.add(self.page_size + start), length) });
        }
        self.position(TAIL_OFFSET).store(head, Ordering::Release);
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no reference into it outlives `self`.
        unsafe { libc::munmap(self.base.cast(), self.page_size + self.size) };
    }
}
