use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Takes a write lock on the byte at `offset`, unless another process has one. The lock ends when this process closes
/// any descriptor of the file.
pub fn try_lock_byte(file: &File, offset: u64) -> io::Result<bool> {
    // SAFETY: the struct holds only integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence, lock.l_start, lock.l_len) = (libc::F_WRLCK as _, libc::SEEK_SET as _, offset as _, 1);
    // SAFETY: this command reads one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &lock) } == 0 {
        return Ok(true);
    }
    match io::Error::last_os_error() {
        error if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        error => Err(error),
    }
}
