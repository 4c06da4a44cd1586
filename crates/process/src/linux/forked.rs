//! Children that never `exec`.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fs, io};

use libc::{c_int, pid_t};

/// For the calls that return -1 and set `errno`.
pub(super) fn checked<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Returns 0 in the child, which must leave by `exec` or by [`end_with`].
pub(super) fn fork() -> io::Result<pid_t> {
    // SAFETY: see the head of the parent module.
    checked(unsafe { libc::fork() })
}

/// Ends a child with the number of its error. Neither a panic nor a destructor gets to touch what the parent owns.
pub(super) fn end_with(work: impl FnOnce() -> io::Result<()>) -> ! {
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(io::ErrorKind::Other.into()));
    // SAFETY: it takes no pointers.
    unsafe { libc::_exit(result.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EIO), |()| 0)) }
}

pub(super) fn in_a_child(work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let child = match fork()? {
        0 => end_with(work),
        child => child,
    };
    match wait(child, 0)?.map_or(0, |(_, status)| status) {
        0 => Ok(()),
        status if libc::WIFEXITED(status) => Err(io::Error::from_raw_os_error(libc::WEXITSTATUS(status))),
        // As by a seccomp filter that kills.
        _ => Err(io::Error::from_raw_os_error(libc::EPERM)),
    }
}

/// `waitpid`. `None` if `WNOHANG` found nothing.
pub(super) fn wait(pid: pid_t, flags: c_int) -> io::Result<Option<(pid_t, c_int)>> {
    let mut status = 0;
    loop {
        // SAFETY: the pointer is to an integer.
        match checked(unsafe { libc::waitpid(pid, &mut status, flags) }) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            found => return found.map(|pid| (pid != 0).then_some((pid, status))),
        }
    }
}

/// A helper that held the command's pipes open would keep their readers waiting.
pub(super) fn close_all_but(kept: &[RawFd]) {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| !kept.contains(descriptor)) {
        // SAFETY: the child leaves by `end_with`, so the owners of these descriptors never use them again.
        unsafe { libc::close(descriptor) };
    }
}

pub(super) fn send(pid: pid_t, signal: c_int) {
    // SAFETY: it takes no pointers.
    unsafe { libc::kill(pid, signal) };
}

/// For the options that take one integer.
pub(super) fn prctl(option: c_int, value: libc::c_ulong) -> io::Result<()> {
    const UNUSED: libc::c_ulong = 0;
    // SAFETY: no option that is passed here reads its value as a pointer.
    checked(unsafe { libc::prctl(option, value, UNUSED, UNUSED, UNUSED) }).map(drop)
}
