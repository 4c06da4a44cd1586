//! The recording loop: open events on each processor, and copy their buffers to the file until it is time to stop.

mod cgroup;
mod copier;
mod events;
mod kernel;
mod proc;
mod ring;
mod session;

use std::io::{Seek, Write};
use std::time::{Duration, Instant};

use hotfold_process::StopSignals;

use crate::{End, Error, Options, Outcome, Target};
pub(crate) use ring::generation_of;
use session::Session;

/// A buffer holds several times what the largest samples fill in this time.
const DRAIN_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) fn record(target: Target, options: &Options, out: impl Write + Seek) -> Result<Outcome, Error> {
    let signals = StopSignals::catch();
    let mut session = Session::start(target, options, out)?;
    let start = Instant::now();
    loop {
        std::thread::sleep(DRAIN_INTERVAL);
        let time_up = options.duration.is_some_and(|duration| start.elapsed() >= duration).then_some(End::TimeUp);
        let end = session.end()?.or(time_up);
        session.copy_records()?;
        if let Some(end) = signals.arrived().then_some(End::Interrupted).or(end) {
            return session.finish(end);
        }
    }
}
