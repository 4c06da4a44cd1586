//! Stand-ins without namespaces: a helper process traces the command and redirects its system calls.
//!
//! The helper is not the command's parent, so the command keeps its process id, its signals and its exit status. It
//! lives as long as any tracee does, since a filtered call fails without a tracer, and a daemon may outlive the command.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;

use libc::{c_int, pid_t};

use super::filter;
use super::forked::{self, close_all_but, end_with, prctl};
use super::ptrace::{Stop, Tracee};
use super::redirect::{self, Pending};
use super::stand_ins::StandIns;
use crate::terms::StandIn;

pub(super) const NAME: &str = "hotfold-tracer";

const OPTIONS: c_int = libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_EXITKILL;

pub(super) fn enter(stand_ins: &[StandIn]) -> io::Result<()> {
    let command = std::process::id() as pid_t;
    let ((mut from_tracer, to_command), (from_command, mut to_tracer)) = (io::pipe()?, io::pipe()?);
    forked::in_a_child(move || match forked::fork()? {
        0 => end_with(|| trace(command, from_command, to_command, stand_ins)),
        _ => Ok(()),
    })?;
    let mut receive = || {
        let mut number = [0; 4];
        from_tracer.read_exact(&mut number).map_err(|_| io::Error::from_raw_os_error(libc::EPERM))?;
        io::Result::Ok(i32::from_ne_bytes(number))
    };
    // Yama lets only ancestors trace, unless the tracee names another. Without Yama, the call fails.
    _ = prctl(libc::PR_SET_PTRACER, receive()? as libc::c_ulong);
    to_tracer.write_all(&[0])?;
    match receive()? {
        0 => filter::install(),
        error => Err(io::Error::from_raw_os_error(error)),
    }
}

fn trace(
    command: pid_t,
    mut from_command: PipeReader,
    mut to_command: PipeWriter,
    stand_ins: &[StandIn],
) -> io::Result<()> {
    close_all_but(&[from_command.as_raw_fd(), to_command.as_raw_fd()]);
    // SAFETY: none of these takes a pointer. A signal for the whole service must leave the command time to end.
    unsafe {
        libc::setsid();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
            libc::signal(signal, libc::SIG_IGN);
        }
    }
    _ = (std::fs::write("/proc/self/comm", NAME), std::env::set_current_dir("/"));
    to_command.write_all(&std::process::id().to_ne_bytes())?;
    from_command.read_exact(&mut [0])?;
    let seized = Tracee(command).seize(OPTIONS);
    to_command.write_all(&seized.as_ref().err().and_then(io::Error::raw_os_error).unwrap_or(0).to_ne_bytes())?;
    seized?;

    let (mut stand_ins, mut pending) = (StandIns::new(stand_ins), HashMap::<Tracee, Pending>::new());
    // It ends with the error that there is no tracee left.
    while let Some((thread, status)) = forked::wait(-1, libc::__WALL)? {
        let (tracee, mut signal) = (Tracee(thread), 0);
        let earlier = pending.remove(&tracee);
        let Some(stop) = Stop::of(status) else {
            stand_ins.programs.remove(&thread);
            continue;
        };
        let next = match stop {
            Stop::Filter => redirect::at_filter(tracee, &mut stand_ins).unwrap_or(None),
            Stop::Call => earlier.and_then(|earlier| redirect::at_call(tracee, earlier).unwrap_or(None)),
            Stop::Exec if matches!(earlier, Some(Pending::SecondExec { .. })) => None,
            Stop::Exec => redirect::at_exec(tracee, &mut stand_ins),
            Stop::Parent => {
                let inherited = tracee.event_message().ok().zip(stand_ins.programs.get(&thread).cloned());
                // The child may have been seen to `exec` already.
                inherited
                    .into_iter()
                    .for_each(|(child, path)| _ = stand_ins.programs.entry(child as pid_t).or_insert(path));
                earlier
            }
            Stop::Group | Stop::Plain => earlier,
            Stop::Signal(arrived) => {
                signal = arrived;
                earlier
            }
        };
        // A tracee may be killed at any time.
        _ = if matches!(stop, Stop::Group) { tracee.listen() } else { tracee.resume(signal, next.is_some()) };
        pending.extend(next.map(|next| (tracee, next)));
    }
    Ok(())
}
