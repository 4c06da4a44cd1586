//! A parent for a command that answers for all its processes, also those that detach themselves.
//!
//! A training command is run more than once. A server that one run leaves behind would serve the next in place of the
//! instrumented one, or keep it from starting, and one left by the last run would stay instrumented for good. So the
//! keeper adopts every orphan. When the command has ended, it lets those finish their work, and then sends SIGTERM.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{c_int, pid_t};

use super::forked::{self, close_all_but, end_with, prctl, send};
use super::proc::{self, Family};
use super::tracer;
use crate::terms::Account;

pub(super) const NAME: &str = "hotfold-keeper";
/// Orphans count as idle if they use no more than a tick in this time.
const WINDOW: Duration = Duration::from_millis(400);
/// The longest wait for busy orphans, and again for their end after the signal.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Keeper {
    report: Arc<File>,
}

impl Keeper {
    pub fn new() -> io::Result<Self> {
        Ok(Self { report: tempfile::tempfile()?.into() })
    }

    /// The process that the command spawns becomes the keeper. Whatever is installed later applies to its child.
    pub fn install(&self, command: &mut Command) {
        let report = Arc::clone(&self.report);
        let split = move || {
            // An emulator may lack this, and then orphans go unseen.
            _ = prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
            match forked::fork()? {
                0 => Ok(()),
                child => end_with(|| keep(child, &report)),
            }
        };
        // SAFETY: see the head of the parent module.
        unsafe { command.pre_exec(split) };
    }

    /// Once the spawned process has ended.
    pub fn account(self) -> io::Result<Account> {
        (&*self.report).rewind()?;
        let text = io::read_to_string(&*self.report)?;
        let mut lines = text.lines();
        let mut number = || lines.next().and_then(|line| line.parse::<u64>().ok());
        let [Some(status), Some(user), Some(system)] = [number(), number(), number()] else {
            return Err(io::Error::other("the process that watched the command was killed"));
        };
        let [user_time, system_time] = [user, system].map(Duration::from_micros);
        let (status, terminated) = (ExitStatus::from_raw(status as c_int), lines.map(Into::into).collect());
        Ok(Account { status, user_time, system_time, terminated })
    }
}

fn keep(command: pid_t, mut report: &File) -> io::Result<()> {
    close_all_but(&[report.as_raw_fd()]);
    _ = std::fs::write("/proc/self/comm", NAME);
    let mut children = Children::new(command);
    while children.status.is_none() && !children.is_hurried {
        children.wait(PATIENCE, |children| children.status.is_some());
    }
    if children.status.is_none() {
        send(command, libc::SIGTERM);
        children.wait(WINDOW, |children| children.status.is_some());
        children.status.is_none().then(|| send(command, libc::SIGKILL));
    }
    let ended = Instant::now();
    while !children.are_gone && !children.is_hurried && ended.elapsed() < PATIENCE {
        let before = children.ticks();
        children.wait(WINDOW, |_| false);
        if children.ticks().abs_diff(before) <= 1 {
            break;
        }
    }
    let (mut terminated, asked) = (BTreeMap::new(), Instant::now());
    while !children.are_gone && asked.elapsed() < PATIENCE {
        // Only the adopted ones: a server stops its own workers in its own order.
        for (pid, name) in children.adopted() {
            terminated.entry(pid).or_insert_with(|| (send(pid, libc::SIGTERM), name).1);
        }
        children.wait(WINDOW, |_| false);
    }

    // SAFETY: the struct holds only integers, and the call writes one.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let [user, system] = [usage.ru_utime, usage.ru_stime].map(|time| time.tv_sec * 1_000_000 + time.tv_usec);
    let names: String = terminated.values().map(|name| format!("{}\n", name.escape_debug())).collect();
    report.write_all(format!("{}\n{user}\n{system}\n{names}", children.status.unwrap_or(libc::SIGKILL)).as_bytes())
}

struct Children {
    command: pid_t,
    status: Option<c_int>,
    are_gone: bool,
    /// By SIGTERM. Ctrl-C reaches the command by itself.
    is_hurried: bool,
    signals: libc::sigset_t,
    family: Family,
}

impl Children {
    fn new(command: pid_t) -> Self {
        // SAFETY: a set is plain bits, and each call is given that one.
        let signals = unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            for signal in [libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP] {
                libc::sigaddset(&mut set, signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
            set
        };
        let family = Family::of(std::process::id() as pid_t);
        Self { command, status: None, are_gone: false, is_hurried: false, signals, family }
    }

    /// Reaps children until none is left, the time is up, SIGTERM comes or `is_done` holds.
    fn wait(&mut self, time: Duration, is_done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        loop {
            match forked::wait(-1, libc::WNOHANG) {
                Ok(Some((pid, status))) => self.status = self.status.or((pid == self.command).then_some(status)),
                Ok(None) => {
                    let Some(left) = time.checked_sub(start.elapsed()).filter(|_| !is_done(self)) else { return };
                    let left = libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() };
                    // SAFETY: the pointers are to a set and a time, and the third may be null.
                    if unsafe { libc::sigtimedwait(&self.signals, std::ptr::null_mut(), &left) } == libc::SIGTERM {
                        self.is_hurried = true;
                        return;
                    }
                }
                Err(_) => {
                    (self.are_gone, self.status) = (true, self.status.or(Some(libc::SIGKILL)));
                    return;
                }
            }
        }
    }

    fn descendants(&mut self) -> impl Iterator<Item = (pid_t, proc::Status)> + use<> {
        let others = self.family.members().into_iter().filter(|&pid| pid != std::process::id() as pid_t);
        others.filter_map(|pid| Some((pid, proc::status(&format!("/proc/{pid}"))?)))
    }

    fn ticks(&mut self) -> u64 {
        self.descendants().map(|(_, status)| status.ticks).sum()
    }

    fn adopted(&mut self) -> impl Iterator<Item = (pid_t, String)> + use<> {
        let adopted =
            self.descendants().filter(|(_, it)| it.parent == std::process::id() as pid_t && it.name != tracer::NAME);
        adopted.map(|(pid, status)| (pid, status.name))
    }
}
