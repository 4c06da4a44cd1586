//! Runs a training command and samples it, in the best way that the machine allows.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, BufWriter};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hotfold_formats::perf::abi::{event, misc, record, sample as field};
use hotfold_formats::perf::{self, Attr, Mapping, Writer};
use hotfold_formats::{Inode, Recording};
use hotfold_process::{Polled, StopSignals};
use hotfold_sampler::{End, Error, Options, Target};

use crate::mirror;
use crate::record::build_id_of;

pub(crate) const INTERRUPTED: &str = "the training was interrupted; nothing was written";
/// Each sample by ptrace stops a thread for a while.
const HIGHEST_POLLING_FREQUENCY: u32 = 1999;

pub(crate) struct Sampled {
    pub status: ExitStatus,
    pub recording: Recording,
    /// Where not even ptrace is allowed, the files that were in use.
    pub unsampled: BTreeSet<PathBuf>,
}

/// Runs the command once, and leaves a perf.data file at `output`. `command` may be called twice.
pub(crate) fn sample(command: &dyn Fn() -> Result<Command>, frequency: u32, output: &Path) -> Result<Sampled> {
    let (signals, first) = (StopSignals::catch(), command()?);
    let cannot_start = format!("cannot start the training command {}", first.get_program().display());
    let cannot_write = || mirror::cannot_write(output);
    let options = Options { kernel: false, frequency, duration: None, build_id_of: &build_id_of, on_start: &|_| {} };
    let out = BufWriter::new(File::create(output).with_context(cannot_write)?);
    let (status, unsampled) =
        match hotfold_sampler::record(Target::Command(first.into()), &options, out).map(|it| it.end) {
            Ok(End::CommandExited(status)) => (status, BTreeSet::new()),
            Ok(_) => bail!(INTERRUPTED),
            Err(Error::Spawn { cause, .. }) => return Err(cause).context(cannot_start),
            Err(Error::Io(error)) => return Err(error).with_context(cannot_write),
            // Any other error is a refusal to sample, from before the command was started.
            Err(_) => {
                let period = Duration::from_secs(1) / frequency.min(HIGHEST_POLLING_FREQUENCY);
                let polled = hotfold_process::run_polled(command()?, period, &signals).context(cannot_start)?;
                write_recording(&polled, period, output).with_context(cannot_write)?;
                (polled.status.context(INTERRUPTED)?, polled.unsampled)
            }
        };
    Ok(Sampled { status, recording: perf::read(BufReader::new(File::open(output)?))?, unsampled })
}

/// Each piece of code gets a made-up process of its own.
fn write_recording(polled: &Polled, period: Duration, output: &Path) -> io::Result<()> {
    const START: u64 = 1 << 40;
    let (kind, config, period) = (event::SOFTWARE, event::CPU_CLOCK, period.as_nanos() as u64);
    let attr = Attr { kind, config, period, sample_type: field::IP | field::TID, ..Attr::default() };
    let mut writer = Writer::new(BufWriter::new(File::create(output)?), attr)?;
    for ((code, samples), pid) in polled.samples.iter().zip(1u32..) {
        let path = if code.path.as_os_str().is_empty() { "//anon".into() } else { code.path.to_string_lossy().into() };
        let build_id = code.path.is_absolute().then(|| build_id_of(&code.path)).flatten().unwrap_or_default();
        let inode = code.path.metadata().ok().map(|file| Inode { number: file.ino(), ..Inode::default() });
        let (length, file_offset) = (code.length, code.file_offset);
        writer.existing_mapping(&Mapping { pid, start: START, length, file_offset, path, build_id, inode })?;
        for (&offset, &count) in samples {
            let body = [&(START + offset).to_le_bytes()[..], &pid.to_le_bytes(), &pid.to_le_bytes()].concat();
            (0..count).try_for_each(|_| writer.record(record::SAMPLE, misc::USER, &body))?;
        }
    }
    writer.finish(&[]).map(drop)
}
