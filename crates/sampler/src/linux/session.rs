//! One recording: attaching to its target, keeping up with the target's processes, and telling when it has ended.
//!
//! A child inherits its parent's events, and the kernel reports the fork. Any other process needs events of its own,
//! and exactly one set, or its samples would count twice. So a process is attached late only if it was listed at the
//! previous look already, and no fork has been reported for it since.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::process::Child;
use std::time::{Duration, Instant};

use hotfold_formats::perf::abi::flag;

use super::copier::Copier;
use super::events::Events;
use super::ring::{self, Scope};
use super::{cgroup, kernel, proc};
use crate::source::explain_refusal;
use crate::{End, Error, Options, Outcome, Target};

/// How often a control group is listed, if the kernel does not sample it as a whole.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

enum Running {
    Command(StoppedOnDrop),
    Processes(Vec<u32>),
    Cgroup(PathBuf),
}

struct StoppedOnDrop(Option<Child>);

impl Drop for StoppedOnDrop {
    fn drop(&mut self) {
        if let Some(child) = self.0.take() {
            hotfold_process::stop(child);
        }
    }
}

pub(super) struct Session<'a, W> {
    events: Events,
    copier: Copier<'a, W>,
    running: Running,
    /// When to look for processes without events again, and those that the last look found.
    next_look: Option<Instant>,
    newcomers: Vec<u32>,
    forbidden: BTreeSet<u32>,
}

impl<'a, W: Write + Seek> Session<'a, W> {
    pub fn start(target: Target, options: &Options<'a>, out: W) -> Result<Self, Error> {
        // Before sampling starts, since listing its symbols is work for the kernel.
        let kernel = options.kernel.then(|| kernel::mapping().ok_or(Error::KernelForbidden)).transpose()?;
        // This thread's own events never come on. A command inherits them, and they do when it is executed.
        let (scope, flags) = match target {
            _ if options.kernel => (Scope::Machine, flag::EXCLUDE_USER),
            Target::Command(_) => (Scope::THIS_THREAD, flag::DISABLED | flag::ENABLE_ON_EXEC),
            Target::Processes(_) | Target::Cgroup(_) => (Scope::THIS_THREAD, flag::DISABLED),
        };
        let events = Events::open(scope, flags, options)?;
        let mut copier = Copier::new(events.attr, options.build_id_of, out)?;
        kernel.iter().try_for_each(|mapping| copier.describe_kernel(mapping))?;
        let running = match target {
            Target::Command(mut command) => {
                (options.on_start)(events.source);
                let name = command.get_program().to_string_lossy().into();
                let child = command.spawn().map_err(|cause| Error::Spawn { command: name, cause })?;
                Running::Command(StoppedOnDrop(Some(child)))
            }
            Target::Processes(ids) => {
                let pids = ids.into_iter().map(|id| proc::process_of(id).ok_or(Error::NoProcess(id)));
                Running::Processes(pids.collect::<Result<_, _>>()?)
            }
            Target::Cgroup(name) => Running::Cgroup(cgroup::directory(&name)?),
        };
        let mut session =
            Self { events, copier, running, next_look: None, newcomers: Vec::new(), forbidden: BTreeSet::new() };
        if !matches!(session.running, Running::Command(_)) {
            if !options.kernel {
                session.attach_all()?;
            }
            (options.on_start)(session.events.source);
        }
        Ok(session)
    }

    fn attach_all(&mut self) -> Result<(), Error> {
        // That takes privileges, and a hierarchy with the perf_event controller.
        if let Running::Cgroup(directory) = &self.running
            && File::open(directory).and_then(|directory| self.events.add_cgroup(&directory)).is_ok()
        {
            return Ok(self.members().into_iter().try_for_each(|pid| self.copier.describe(pid))?);
        }
        ring::allow_many_descriptors();
        let members = self.members();
        members.iter().try_for_each(|&pid| self.attach(pid))?;
        let is_forbidden = |pid| self.forbidden.contains(pid);
        let is_refused = match &self.running {
            Running::Processes(named) => named.iter().any(is_forbidden),
            _ => !members.is_empty() && members.iter().all(is_forbidden),
        };
        if is_refused {
            return Err(explain_refusal(io::ErrorKind::PermissionDenied.into(), proc::setting("perf_event_paranoid")));
        }
        self.look()
    }

    /// The target's processes at this moment, without the recorder, which may be among them.
    fn members(&self) -> BTreeSet<u32> {
        let mut members = match &self.running {
            Running::Command(_) => BTreeSet::new(),
            Running::Processes(named) => proc::with_descendants(named),
            Running::Cgroup(directory) => cgroup::members(directory).into_iter().collect(),
        };
        members.remove(&std::process::id());
        members
    }

    fn attach(&mut self, pid: u32) -> Result<(), Error> {
        match self.events.add_process(pid) {
            Ok(()) => self.copier.describe(pid)?,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => drop(self.forbidden.insert(pid)),
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(Error::TooManyThreads),
            Err(error) => return Err(Error::Unsupported(error)),
        }
        Ok(())
    }

    /// Attaches the processes that were forked while their parent was being attached, or that joined the group.
    fn look(&mut self) -> Result<(), Error> {
        let is_new = |this: &Self, pid: &u32| !this.copier.knows(*pid) && !this.forbidden.contains(pid);
        for pid in std::mem::take(&mut self.newcomers) {
            if is_new(self, &pid) {
                self.attach(pid)?;
            }
        }
        self.newcomers = self.members().into_iter().filter(|pid| is_new(self, pid)).collect();
        let may_grow = matches!(self.running, Running::Cgroup(_)) || !self.newcomers.is_empty();
        self.next_look = may_grow.then(|| Instant::now() + LOOK_INTERVAL);
        Ok(())
    }

    pub fn copy_records(&mut self) -> Result<(), Error> {
        self.copier.copy(&self.events.drain())?;
        if self.next_look.is_some_and(|time| Instant::now() >= time) { self.look() } else { Ok(()) }
    }

    /// A group that is empty has not ended, since its service may be restarting.
    pub fn end(&mut self) -> io::Result<Option<End>> {
        Ok(match &mut self.running {
            Running::Command(StoppedOnDrop(child)) => {
                child.as_mut().map(Child::try_wait).transpose()?.flatten().map(End::CommandExited)
            }
            Running::Processes(named) => {
                named.retain(|&pid| !proc::has_ended(pid));
                named.is_empty().then_some(End::ProcessEnded)
            }
            Running::Cgroup(directory) => (!directory.exists()).then_some(End::ProcessEnded),
        })
    }

    pub fn finish(self, end: End) -> Result<Outcome, Error> {
        let (samples, lost) = self.copier.finish()?;
        Ok(Outcome { source: self.events.source, samples, lost, forbidden: self.forbidden.into_iter().collect(), end })
    }
}
