//! Turns the signals that ask a program to stop into a flag, so that it can put things in order first.

use std::io;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use libc::{c_int, sighandler_t};

const STOP_SIGNALS: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];
/// How long a command gets to end by itself, and then after each signal.
const GRACE: Duration = Duration::from_secs(1);

static ARRIVED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_arrival(_signal: c_int) {
    ARRIVED.store(true, Ordering::Relaxed);
}

/// Holds the previous handlers, which come back when it is dropped. One may live inside another.
pub struct StopSignals([sighandler_t; 3]);

impl StopSignals {
    pub fn catch() -> Self {
        Self(STOP_SIGNALS.map(|signal| {
            // SAFETY: the handler only stores to an atomic.
            unsafe {
                let previous = libc::signal(signal, handler());
                // Under `nohup`, a closed terminal must not end the work.
                if signal == libc::SIGHUP && previous == libc::SIG_IGN {
                    libc::signal(signal, previous);
                }
                previous
            }
        }))
    }

    pub fn arrived(&self) -> bool {
        ARRIVED.load(Ordering::Relaxed)
    }
}

fn handler() -> sighandler_t {
    note_arrival as *const () as sighandler_t
}

impl Drop for StopSignals {
    fn drop(&mut self) {
        for (signal, previous) in STOP_SIGNALS.into_iter().zip(self.0) {
            // SAFETY: it is the handler that this signal had before.
            unsafe { libc::signal(signal, previous) };
        }
        if !self.0.contains(&handler()) {
            ARRIVED.store(false, Ordering::Relaxed);
        }
    }
}

/// `None` if a signal asked to stop, and the command has been ended.
pub fn run_to_its_end(mut command: Command, signals: &StopSignals) -> io::Result<Option<ExitStatus>> {
    let mut child = command.spawn()?;
    loop {
        match child.try_wait()? {
            _ if signals.arrived() => {
                stop(child);
                return Ok(None);
            }
            Some(status) => return Ok(Some(status)),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Ends a command that is still running. After Ctrl-C it has had the signal too, and is given time for that first.
pub fn stop(mut child: Child) {
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        let start = Instant::now();
        while start.elapsed() < GRACE {
            if !matches!(child.try_wait(), Ok(None)) {
                return;
            }
            std::thread::sleep(GRACE / 50);
        }
        // SAFETY: it takes no pointers. The child has not been waited for, so the pid is still its own.
        unsafe { libc::kill(child.id() as libc::pid_t, signal) };
    }
}
