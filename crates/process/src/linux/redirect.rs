//! Changes a tracee's system calls so that it meets the stand-ins.
//!
//! | The tracee | gets |
//! |---|---|
//! | opens or examines an original | the stand-in. The dynamic loader keeps the path it asked for, so `$ORIGIN` holds |
//! | executes an original | a second `execve`, of the stand-in, before its first instruction. That covers `#!` too |
//! | reads `/proc/PID/exe` | the original's path |
//!
//! If any step fails, the tracee goes on with the original.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use libc::pid_t;

use super::filter::CALLS;
use super::proc;
use super::ptrace::{Registers, Tracee};
use super::stand_ins::StandIns;

/// The psABI lets a function keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;

/// What is left to do at a tracee's next system call stop.
pub(super) enum Pending {
    /// A system call leaves its argument registers as they were.
    RestoreArgument { index: usize, value: u64 },
    /// The bytes after the answer's `length` are the buffer's own, which the kernel's longer answer overwrites.
    AnswerLink { buffer: u64, bytes: Vec<u8>, length: usize },
    /// The tracee is about to leave the `execve` of an original.
    Execute(PathBuf),
    /// It is about to enter the second `execve`, and then, if that fails, to leave it.
    SecondExec { has_entered: bool, saved: Box<Registers>, instruction: u64 },
}

pub(super) fn at_filter(tracee: Tracee, stand_ins: &mut StandIns) -> io::Result<Option<Pending>> {
    let Some(call) = CALLS.get(tracee.event_message()? as usize) else { return Ok(None) };
    let mut registers = tracee.registers()?;
    let value = *registers.argument(call.path);
    let path = tracee.string(value)?;
    let path = Path::new(OsStr::from_bytes(&path));
    if call.reads_link {
        let (buffer, size) = (*registers.argument(call.path + 1), *registers.argument(call.path + 2) as u32);
        let Some((process, program)) = program_behind(tracee, path) else { return Ok(None) };
        let Some(original) = stand_ins.original_of(process, &program).map(|it| it.as_os_str().as_bytes()) else {
            return Ok(None);
        };
        let length = original.len().min(size as usize);
        let mut bytes = tracee.read(buffer, program.as_os_str().len().clamp(length, size as usize))?;
        bytes[..length].copy_from_slice(&original[..length]);
        return Ok(Some(Pending::AnswerLink { buffer, bytes, length }));
    }
    // `/proc/self` would be the tracer.
    if path.starts_with("/proc") || path.starts_with("/dev/fd") {
        return Ok(None);
    }
    let directory = if call.path == 0 { libc::AT_FDCWD } else { *registers.argument(0) as i32 };
    let start = match directory {
        _ if path.has_root() => "root".into(),
        libc::AT_FDCWD => "cwd".into(),
        descriptor => format!("fd/{descriptor}"),
    };
    let found = [format!("/proc/{}/{start}/", tracee.0).as_bytes(), path.as_os_str().as_bytes()].concat();
    let Some(file) = stand_ins.find(tracee.0, Path::new(OsStr::from_bytes(&found))) else { return Ok(None) };
    *registers.argument(call.path) = push(tracee, &registers, &file)?;
    tracee.set_registers(registers)?;
    Ok(Some(Pending::RestoreArgument { index: call.path, value }))
}

/// A process and the file that it runs, if `link` asks for that.
fn program_behind(tracee: Tracee, link: &Path) -> Option<(pid_t, PathBuf)> {
    let process = link.to_str()?.strip_prefix("/proc/")?.strip_suffix("/exe")?;
    let process = if matches!(process, "self" | "thread-self") { tracee.0 } else { process.parse().ok()? };
    Some((process, program_of(process)?))
}

fn program_of(process: pid_t) -> Option<PathBuf> {
    proc::with_rights_over(process, || fs::read_link(format!("/proc/{process}/exe"))).ok()
}

pub(super) fn at_exec(tracee: Tracee, stand_ins: &mut StandIns) -> Option<Pending> {
    let file = stand_ins.find(tracee.0, Path::new(&format!("/proc/{}/exe", tracee.0)))?;
    stand_ins.programs.insert(tracee.0, program_of(tracee.0)?);
    let name = fs::read(format!("/proc/{}/comm", tracee.0)).ok()?;
    Some(Pending::Execute(stand_ins.named(file, OsStr::from_bytes(name.strip_suffix(b"\n")?))))
}

pub(super) fn at_call(tracee: Tracee, pending: Pending) -> io::Result<Option<Pending>> {
    let mut registers = tracee.registers()?;
    let mut next = None;
    match pending {
        // On AArch64 the first argument's register holds the result by now, but no call there has its path first.
        Pending::RestoreArgument { index, value } => *registers.argument(index) = value,
        Pending::AnswerLink { buffer, bytes, length } => {
            if *registers.result() as i64 > 0 {
                tracee.write(buffer, &bytes)?;
                *registers.result() = length as u64;
            }
        }
        Pending::Execute(file) => {
            // A new stack holds the count of the arguments, their pointers and a null, then those of the environment.
            let (saved, instruction) = (Box::new(registers), tracee.word(registers.pc())?);
            let (count, arguments) = (tracee.word(registers.sp())?, registers.sp() + 8);
            let values = [push(tracee, &registers, &file)?, arguments, arguments + 8 * (count + 1)];
            values.into_iter().enumerate().for_each(|(index, value)| *registers.argument(index) = value);
            *registers.next_call() = libc::SYS_execve as u64;
            tracee.write(registers.pc(), Registers::SYSTEM_CALL)?;
            next = Some(Pending::SecondExec { has_entered: false, saved, instruction });
        }
        Pending::SecondExec { has_entered: false, saved, instruction } => {
            return Ok(Some(Pending::SecondExec { has_entered: true, saved, instruction }));
        }
        Pending::SecondExec { has_entered: true, saved, instruction } => {
            registers = *saved;
            tracee.set_word(registers.pc(), instruction)?;
        }
    }
    tracee.set_registers(registers).map(|()| next)
}

/// Puts a path into the free part of the stack, and returns its address.
fn push(tracee: Tracee, registers: &Registers, path: &Path) -> io::Result<u64> {
    let text = [path.as_os_str().as_bytes(), &[0]].concat();
    let address = registers.sp().wrapping_sub(RED_ZONE + text.len() as u64);
    tracee.write(address, &text).map(|()| address)
}
