//! Turns the signals that ask a program to stop into a flag, so that the recording can be completed first.
#![allow(unsafe_code)]

use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::c_int;

const STOP_SIGNALS: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

static ARRIVED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_arrival(_signal: c_int) {
    ARRIVED.store(true, Ordering::Relaxed);
}

/// Holds the previous handlers, which come back when it is dropped.
pub(super) struct StopSignals([libc::sighandler_t; 3]);

impl StopSignals {
    pub fn catch() -> Self {
        ARRIVED.store(false, Ordering::Relaxed);
        Self(STOP_SIGNALS.map(|signal| {
            // SAFETY: the handler only stores to an atomic.
            unsafe {
                let previous = libc::signal(signal, note_arrival as *const () as libc::sighandler_t);
                // Under `nohup`, a closed terminal must not end the recording.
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

impl Drop for StopSignals {
    fn drop(&mut self) {
        for (signal, previous) in STOP_SIGNALS.into_iter().zip(self.0) {
            // SAFETY: it is the handler that this signal had before.
            unsafe { libc::signal(signal, previous) };
        }
    }
}

/// The child must not have been waited for, or its pid could be another's by now.
pub(super) fn send(child: &Child, signal: c_int) {
    // SAFETY: it takes no pointers.
    unsafe { libc::kill(child.id() as libc::pid_t, signal) };
}
