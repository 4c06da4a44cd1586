//! The recording loop: open an event on each processor, and copy their buffers to the file until it is time to stop.

mod copier;
mod kernel;
mod proc;
mod ring;

use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::time::{Duration, Instant};

use hotfold_formats::perf::Attr;
use hotfold_formats::perf::abi::flag;
use hotfold_process::StopSignals;

use crate::source::{choose, explain_refusal};
use crate::{End, Error, Options, Outcome, Target};
use copier::Copier;
use ring::Ring;

/// A buffer holds several times what the largest samples fill in this time.
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);
/// To `perf_event_open`, the calling thread, and whichever runs.
const THIS_THREAD: u32 = 0;
const ANY_THREAD: u32 = u32::MAX;

pub(crate) fn record(target: Target, options: &Options, out: impl Write + Seek) -> Result<Outcome, Error> {
    // A command inherits the events of this thread, and they come on when it is executed: here they never do.
    let (threads, flags) = match target {
        _ if options.kernel => (vec![ANY_THREAD], flag::EXCLUDE_USER),
        Target::Command(_) => (vec![THIS_THREAD], flag::DISABLED | flag::ENABLE_ON_EXEC),
        Target::Process(pid) => (proc::threads(pid).map_err(|_| Error::NoProcess(pid))?, 0),
    };
    if threads.len() > 1 {
        ring::allow_many_descriptors();
    }
    // Before sampling starts, since listing its symbols is work for the kernel.
    let kernel = options.kernel.then(|| kernel::mapping().ok_or(Error::KernelForbidden)).transpose()?;
    let limit = proc::setting("perf_event_max_sample_rate").and_then(|limit| limit.try_into().ok());
    let frequency = options.frequency.min(limit.unwrap_or(u32::MAX));
    let (source, attr, events) =
        choose(frequency, flags, |attr| open_events(attr, &threads)).map_err(|refusal| match refusal.kind() {
            io::ErrorKind::PermissionDenied if options.kernel => Error::KernelForbidden,
            _ => explain_refusal(refusal, proc::setting("perf_event_paranoid")),
        })?;
    let rings = events.into_iter().map(Ring::new).collect::<io::Result<_>>().map_err(Error::Buffer)?;
    let mut copier = Copier::new(rings, attr, options.build_id_of, out)?;
    kernel.iter().try_for_each(|mapping| copier.describe_kernel(mapping))?;

    let signals = StopSignals::catch();
    (options.on_start)(source);
    let mut running = Running::start(target, &mut copier)?;
    let end = copy_until_end(&mut copier, &mut running, options.duration, &signals);
    let outcome = end.and_then(|end| {
        let (samples, lost) = copier.finish()?;
        Ok(Outcome { source, samples, lost, end })
    });
    running.stop();
    Ok(outcome?)
}

fn copy_until_end(
    copier: &mut Copier<impl Write + Seek>,
    running: &mut Running,
    duration: Option<Duration>,
    signals: &StopSignals,
) -> io::Result<End> {
    let start = Instant::now();
    loop {
        std::thread::sleep(DRAIN_INTERVAL);
        let time_up = duration.is_some_and(|duration| start.elapsed() >= duration).then_some(End::TimeUp);
        let end = running.end()?.or(time_up);
        copier.drain()?;
        if let Some(end) = signals.arrived().then_some(End::Interrupted).or(end) {
            return Ok(end);
        }
    }
}

/// For each processor, an event on each thread. The kernel maps no buffer for an inherited event that roams.
fn open_events(attr: &Attr, threads: &[u32]) -> io::Result<Vec<Vec<OwnedFd>>> {
    let mut events = Vec::new();
    for processor in proc::online_processors()? {
        let has_ended = |event: &io::Result<_>| event.as_ref().is_err_and(|e| e.raw_os_error() == Some(libc::ESRCH));
        let opened = threads.iter().map(|&thread| ring::open_event(attr, thread, processor));
        events.push(opened.filter(|event| !has_ended(event)).collect::<io::Result<Vec<_>>>()?);
    }
    events.retain(|events| !events.is_empty());
    Ok(events)
}

enum Running {
    Child(Child),
    Process(u32),
}

impl Running {
    fn start(target: Target, copier: &mut Copier<impl Write + Seek>) -> Result<Self, Error> {
        match target {
            Target::Command(mut command) => command
                .spawn()
                .map(Self::Child)
                .map_err(|cause| Error::Spawn { command: command.get_program().to_string_lossy().into(), cause }),
            Target::Process(pid) => Ok(copier.describe(pid).map(|()| Self::Process(pid))?),
        }
    }

    fn end(&mut self) -> io::Result<Option<End>> {
        Ok(match self {
            Self::Child(child) => child.try_wait()?.map(End::CommandExited),
            Self::Process(pid) => proc::has_ended(*pid).then_some(End::ProcessEnded),
        })
    }

    fn stop(self) {
        if let Self::Child(child) = self {
            hotfold_process::stop(child);
        }
    }
}
