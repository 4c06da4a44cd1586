use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use hotfold::{Tune, Tuned};

use super::shared::KeepArgs;
use super::summary;
use super::terminal::Terminal;

/// Instrument a program, train it with a command, and optimize it
#[derive(clap::Args)]
#[command(after_help = "\
In CMD, {} stands for the first instrumented file, and {NAME} for the one with that base name.
Libraries that CMD does not name are put on its LD_LIBRARY_PATH.

Examples:
  hotfold tune ./app -o app.fast -- {} typical-input
  hotfold tune ./app lib/libapp.so -o fast/ -- ./train.sh {}
  hotfold tune build/app -o app.fast --in-place -- make check")]
pub struct Args {
    /// The programs and shared libraries, as they are shipped
    #[arg(value_name = "BIN", required = true)]
    inputs: Vec<PathBuf>,
    /// The file to write; with several inputs, a directory for them
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Put the instrumented files in place of the originals while CMD runs; the originals always come back
    #[arg(long)]
    in_place: bool,
    /// Count exactly in programs with threads, at several times the cost
    #[arg(long)]
    atomic: bool,
    /// Sample BIN itself instead of instrumenting it: training runs at nearly full speed, and gains less
    #[arg(long, conflicts_with_all = ["atomic", "in_place"])]
    sample: bool,
    #[command(flatten)]
    keep: KeepArgs,
    /// The training command, in which {} stands for the instrumented file
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { inputs, output, in_place, atomic, sample, keep, command } = self;
        let tune = Tune { inputs, output, command, in_place, atomic, sample, keep: keep.into() };
        let mut idle = Vec::new();
        for Tuned { input, output, outcome } in tune.run(terminal)? {
            match outcome {
                Some(outcome) => summary::say(terminal, &output, &outcome),
                None => idle.push(input),
            }
        }
        if !idle.is_empty() {
            bail!(tune.never_ran(&idle));
        }
        Ok(())
    }
}
