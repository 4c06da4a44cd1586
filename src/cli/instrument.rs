use std::path::PathBuf;

use anyhow::Result;
use hotfold::{Instrument, Progress};

use super::shared::{Files, KeepArgs};
use super::summary;
use super::terminal::Terminal;

/// Write a copy of a program that counts what it runs
#[derive(clap::Args)]
#[command(after_help = "\
Counts add up over runs, threads and processes, and survive a crash or a kill.
When the program runs, HOTFOLD_COUNTS can name another file or directory for them.

Example:
  hotfold instrument ./app -o app.inst
  ./app.inst typical-input
  hotfold optimize ./app -p app.inst.counts -o app.fast")]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// The file that counts go to, or a directory that gets one file for each build [default: OUT.counts]
    #[arg(long, value_name = "FILE")]
    counts: Option<PathBuf>,
    /// Count exactly in programs with threads, at several times the cost
    #[arg(long)]
    atomic: bool,
    #[command(flatten)]
    keep: KeepArgs,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { files: Files { input, output }, counts, atomic, keep } = self;
        let instrument = Instrument { input, output, counts, atomic, keep: keep.into() };
        summary::say(terminal, &instrument.output, &instrument.run(terminal)?);
        let counts = instrument.counts_path()?;
        terminal.say(&format!("  Run it on typical work, then pass -p {} to `hotfold optimize`.", counts.display()));
        if std::fs::metadata(&counts).is_ok_and(|file| file.is_file() && file.len() > 0) {
            let counts = counts.display();
            terminal
                .warn(&format!("{counts} exists: runs add to it if it is this build's, and are not counted otherwise"));
        }
        Ok(())
    }
}
