use std::ffi::OsString;

use anyhow::Result;
use hotfold::Tune;

use super::shared::{Files, KeepArgs};
use super::summary;
use super::terminal::Terminal;

/// Instrument a program, train it with a command, and optimize it
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfold tune ./cc1plus -o cc1plus.fast -- ./train.sh {}
  hotfold tune libz.so.1 -o fast/libz.so.1 -- env LD_PRELOAD={} ./app typical-input")]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Count exactly in programs with threads, at several times the cost
    #[arg(long)]
    atomic: bool,
    /// Sample BIN itself instead of instrumenting it: training runs at nearly full speed, and gains less
    #[arg(long, conflicts_with = "atomic")]
    sample: bool,
    #[command(flatten)]
    keep: KeepArgs,
    /// The training command, in which {} stands for the instrumented file
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { files: Files { input, output }, atomic, sample, keep, command } = self;
        let tune = Tune { input, output, command, atomic, sample, keep: keep.into() };
        summary::say(terminal, &tune.output, &tune.run(terminal)?);
        Ok(())
    }
}
