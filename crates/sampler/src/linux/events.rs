//! The events of a recording. Each processor has one buffer, to which all events on that processor write.
//!
//! The kernel maps no buffer for an inherited event that roams, so a thread takes an event on every processor.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use hotfold_formats::perf::Attr;
use hotfold_formats::perf::abi::flag;

use super::proc;
use super::ring::{self, Ring, Scope};
use crate::source::{Source, choose, explain_refusal};
use crate::{Error, Options};

pub(super) struct Events {
    pub source: Source,
    pub attr: Attr,
    rings: Vec<(u32, Ring)>,
}

impl Events {
    /// Opens the events that own the buffers, with the best source that the machine has.
    pub fn open(scope: Scope, flags: u64, options: &Options) -> Result<Self, Error> {
        let limit = proc::setting("perf_event_max_sample_rate").and_then(|limit| limit.try_into().ok());
        let frequency = options.frequency.min(limit.unwrap_or(u32::MAX));
        let processors = proc::online_processors()?;
        let open = |attr: &Attr| -> io::Result<Vec<OwnedFd>> {
            processors.iter().map(|&processor| ring::open_event(attr, scope, processor)).collect()
        };
        let (source, attr, owners) = choose(frequency, flags, open).map_err(|refusal| match refusal.kind() {
            io::ErrorKind::PermissionDenied if options.kernel => Error::KernelForbidden,
            _ => explain_refusal(refusal, proc::setting("perf_event_paranoid")),
        })?;
        let rings: Vec<_> = owners.into_iter().map(Ring::new).collect::<io::Result<_>>().map_err(Error::Buffer)?;
        Ok(Self { source, attr, rings: processors.into_iter().zip(rings).collect() })
    }

    /// Samples every thread of a process, and whatever those start from now on.
    pub fn add_process(&mut self, pid: u32) -> io::Result<()> {
        for thread in proc::threads(pid) {
            match self.add(Scope::Thread(thread), flag::DISABLED) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                added => added?,
            }
        }
        Ok(())
    }

    /// Samples whatever runs in a control group or below it.
    pub fn add_cgroup(&mut self, directory: &File) -> io::Result<()> {
        self.add(Scope::Cgroup(directory.as_fd()), flag::DISABLED | flag::INHERIT)
    }

    /// Adds an event on all processors, or on none.
    fn add(&mut self, scope: Scope, cleared_flags: u64) -> io::Result<()> {
        let attr = Attr { flags: self.attr.flags & !cleared_flags, ..self.attr };
        let events = self.rings.iter().map(|&(processor, _)| ring::open_event(&attr, scope, processor));
        let events = events.collect::<io::Result<Vec<_>>>()?;
        self.rings.iter_mut().zip(events).try_for_each(|((_, ring), event)| ring.add(event))
    }

    /// Takes the records that have arrived.
    pub fn drain(&mut self) -> Vec<u8> {
        let mut records = Vec::new();
        self.rings.iter_mut().for_each(|(_, ring)| ring.drain(&mut records));
        records
    }
}
