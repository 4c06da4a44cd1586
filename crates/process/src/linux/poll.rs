//! Samples a command where `perf_event_open` is forbidden, as it is in most containers.
//!
//! At each tick, every running thread among the command's processes is attached to, stopped, asked for its program
//! counter and let go. In between nothing is traced, so debuggers, sanitizers and set-uid programs work.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use libc::pid_t;

use super::proc::{self, Family};
use super::ptrace::{Registers, Stop, Tracee};
use super::{forked, keeper};
use crate::signals::{StopSignals, stop};
use crate::terms::Polled;

/// How soon a thread that was asked to stop is looked at again.
const PAUSE: Duration = Duration::from_micros(50);
/// Sampling takes no more than about one part in this many of the time, however many threads there are.
const TIME_SHARE: u32 = 5;
/// A call that ends with this is made again, unless a signal handler runs first.
const ERESTARTNOHAND: i64 = 514;

/// Runs the command to its end, or until a signal asks to stop.
pub fn run_polled(command: Command, period: Duration, signals: &StopSignals) -> io::Result<Polled> {
    // A thread of its own can wait for all its children without taking the caller's, and its end lets go of any tracee.
    let polled = std::thread::scope(|scope| scope.spawn(|| poll(command, period, signals)).join());
    polled.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn poll(mut command: Command, period: Duration, signals: &StopSignals) -> io::Result<Polled> {
    let child = command.spawn()?;
    let head = child.id() as pid_t;
    let (mut polled, mut family, mut attached, mut next_tick) =
        (Polled::default(), Family::of(head), Vec::new(), Instant::now());
    loop {
        while let Some((thread, status)) = forked::wait(-1, libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD)? {
            attached.retain(|&other| other != thread);
            match Stop::of(status) {
                Some(stop) => sample(Tracee(thread), &stop, &mut polled),
                None if thread == head => return Ok(Polled { status: Some(ExitStatus::from_raw(status)), ..polled }),
                None => {}
            }
        }
        if signals.arrived() && !attached.contains(&head) {
            stop(child);
            return Ok(polled);
        }
        if Instant::now() >= next_tick {
            let start = processor_time();
            // A thread that calls `exec` takes its process's id, and is never heard of under its own again.
            attached.retain(|thread| proc::owner(*thread).is_some());
            for thread in family.members().into_iter().flat_map(running_threads) {
                if !attached.contains(&thread) {
                    match proc::with_rights_over(thread, || Tracee(thread).seize(0)) {
                        Ok(()) => attached.extend(Tracee(thread).interrupt().map(|()| thread)),
                        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                        Err(_) => polled.unsampled.extend(proc::mapped_code(thread).into_iter().map(|it| it.code.path)),
                    }
                }
            }
            next_tick = Instant::now() + period.max((processor_time() - start) * TIME_SHARE);
        }
        let until_tick = next_tick.saturating_duration_since(Instant::now());
        std::thread::sleep(if attached.is_empty() { until_tick } else { PAUSE });
    }
}

/// Of the calling thread.
fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a time.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn running_threads(process: pid_t) -> impl Iterator<Item = pid_t> {
    let is_running = move |thread: &pid_t| {
        proc::status(&format!("/proc/{process}/task/{thread}"))
            .is_some_and(|it| it.is_running && it.name != keeper::NAME)
    };
    proc::numbered_entries(&format!("/proc/{process}/task")).filter(is_running)
}

fn sample(tracee: Tracee, stop: &Stop, polled: &mut Polled) {
    let (mut pc, mut maps) = (None, Vec::new());
    if let (Stop::Plain, Ok(mut registers)) = (stop, tracee.registers()) {
        if !has_left_a_system_call(tracee, &registers) {
            (pc, maps) = (Some(registers.pc()), proc::mapped_code(tracee.0));
        } else if cfg!(target_arch = "x86_64") && *registers.result() as i64 == -i64::from(libc::EINTR) {
            // A few calls, such as `epoll_wait`, fail when they are stopped.
            *registers.result() = -ERESTARTNOHAND as u64;
            _ = tracee.set_registers(registers);
        }
    }
    _ = tracee.detach(if let Stop::Signal(signal) = stop { *signal } else { 0 });
    let hit = pc.and_then(|pc| {
        maps.into_iter().map(|it| (pc.wrapping_sub(it.start), it.code)).find(|(at, code)| *at < code.length)
    });
    if let Some((offset, code)) = hit {
        *polled.samples.entry(code).or_default().entry(offset).or_default() += 1;
    }
}

/// Then its time was the kernel's.
fn has_left_a_system_call(tracee: Tracee, registers: &Registers) -> bool {
    let before = tracee.word(registers.pc().wrapping_sub(Registers::SYSTEM_CALL.len() as u64));
    before.is_ok_and(|word| word.to_ne_bytes().starts_with(Registers::SYSTEM_CALL))
}
