use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use hotfold::{Tune, Tuned};

use super::failures::Usage;
use super::shared::KeepArgs;
use super::terminal::Terminal;
use super::{summary, table};

/// Optimize the files that a command spends its time in, or the named ones, by training them with it
#[derive(clap::Args)]
#[command(after_help = "\
Without BIN, CMD runs twice, and OUT becomes a bundle for `compare`, `run` and `apply`.

With BIN, CMD runs once. In it, {} stands for the first instrumented file, and {NAME} for the one with that base name.
Libraries that CMD does not name are put on its LD_LIBRARY_PATH.

Examples:
  hotfold tune -o fast -- clang++ -O2 -c big.cpp
  hotfold tune -o fast -- .venv/bin/python benchmark.py
  hotfold tune ./app -o app.fast -- {} typical-input
  hotfold tune ./app lib/libapp.so -o fast/ -- ./train.sh {}
  hotfold tune build/app -o app.fast --in-place -- make check")]
pub struct Args {
    /// The programs and shared libraries, as they are shipped [default: those in which CMD spends its time]
    #[arg(value_name = "BIN")]
    inputs: Vec<PathBuf>,
    /// The file to write; without BIN or with several, a directory
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Put the instrumented files in place of the originals while CMD runs; the originals always come back
    #[arg(long)]
    in_place: bool,
    /// Count exactly in programs with threads, at several times the cost
    #[arg(long)]
    atomic: bool,
    /// Sample the files instead of instrumenting them: training runs at nearly full speed, and gains less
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
        if tune.inputs.is_empty() {
            if tune.command[0] == "{}" {
                bail!(Usage("{} stands for BIN; name that before --, or write the program itself".into()));
            }
            table::say(terminal, &tune.output, &tune.bundle(terminal)?);
            return Ok(());
        }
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
