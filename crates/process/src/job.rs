//! A command that is timed, and can be paused together with all that it starts.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use libc::{c_int, pid_t};

/// A process group. Dropping it before its leader has ended kills it.
pub struct Job {
    group: pid_t,
    end: Receiver<io::Result<Ended>>,
    has_ended: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub elapsed: Duration,
    /// In user and kernel mode, of the command and the descendants that it waited for.
    pub processor_time: Duration,
}

impl Job {
    /// With `on_one_core`, every job runs on the same processor, where the system allows that.
    pub fn start(mut command: Command, on_one_core: bool) -> io::Result<Self> {
        let ((send_start, start), (send_end, end)) = (mpsc::channel(), mpsc::channel());
        // A thread of its own sees the end at once, and its affinity is inherited without being left on the caller.
        std::thread::spawn(move || {
            if on_one_core {
                stay_on_the_last_core();
            }
            let started = Instant::now();
            match command.process_group(0).spawn().map(|child| child.id() as pid_t) {
                Ok(pid) => _ = (send_start.send(Ok(pid)), send_end.send(reap(pid, started))),
                Err(error) => _ = send_start.send(Err(error)),
            }
        });
        Ok(Self { group: start.recv().map_err(io::Error::other)??, end, has_ended: false })
    }

    pub fn pause(&self) {
        self.signal(libc::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(libc::SIGCONT);
    }

    /// Returns the end once, if it comes within `patience`.
    pub fn wait(&mut self, patience: Duration) -> io::Result<Option<Ended>> {
        let ended = match self.end.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => return Ok(None),
            ended => ended.map_err(io::Error::other)?,
        };
        self.has_ended = true;
        ended.map(Some)
    }

    fn signal(&self, signal: c_int) {
        // SAFETY: it takes no pointers.
        unsafe { libc::killpg(self.group, signal) };
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.has_ended && self.end.try_recv().is_err() {
            self.signal(libc::SIGKILL);
            _ = self.end.recv();
        }
    }
}

fn reap(pid: pid_t, started: Instant) -> io::Result<Ended> {
    // SAFETY: the struct holds only integers.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both pointers are to values of the types that it writes.
    while unsafe { libc::wait4(pid, &mut status, 0, &mut usage) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    let processor_time = duration(usage.ru_utime) + duration(usage.ru_stime);
    Ok(Ended { status: ExitStatus::from_raw(status), elapsed: started.elapsed(), processor_time })
}

#[cfg(target_os = "linux")]
fn stay_on_the_last_core() {
    // SAFETY: a set is plain bits, each call is given its size, and every index is within it.
    unsafe {
        let (mut set, size) = (std::mem::zeroed::<libc::cpu_set_t>(), size_of::<libc::cpu_set_t>());
        libc::sched_getaffinity(0, size, &mut set);
        if let Some(last) = (0..size * 8).rfind(|&core| libc::CPU_ISSET(core, &set)) {
            libc::CPU_ZERO(&mut set);
            libc::CPU_SET(last, &mut set);
            libc::sched_setaffinity(0, size, &set);
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn stay_on_the_last_core() {}
