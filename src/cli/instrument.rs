use std::path::PathBuf;

use anyhow::Result;
use clap::builder::BoolishValueParser;
use hotfold::{Instrument, Progress, RenewBundle};

use super::shared::{Files, KeepArgs, ProfileArgs, is_bundle};
use super::terminal::Terminal;
use super::{summary, table};

/// Write a copy of a program that counts what it runs
#[derive(clap::Args)]
#[command(after_help = "\
Counts add up over runs, threads and processes, and survive a crash or a kill.
When the program runs, HOTFOLD_COUNTS can name another file or directory for them.
With -p the copy is also optimized for those profiles, and fast enough for production.
BIN may be a bundle, whose own profiles are then the default.

Examples:
  hotfold instrument ./app -o app.inst
  ./app.inst typical-input
  hotfold optimize ./app -p app.inst.counts -o app.fast
  hotfold instrument ./app-2 -p app.inst.counts -o app-2.inst")]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    profiles: ProfileArgs,
    /// The file that counts go to, or a directory that gets one file for each build [default: OUT.counts]
    #[arg(long, value_name = "FILE")]
    counts: Option<PathBuf>,
    /// Count exactly in programs with threads, at several times the cost
    #[arg(long)]
    atomic: bool,
    /// Whether threads or forked processes will be busy at once, and so need counters of their own [default: as the
    /// program and the profiles suggest]
    #[arg(long, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    concurrent: Option<bool>,
    #[command(flatten)]
    keep: KeepArgs,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { files: Files { input, output }, profiles, counts, atomic, concurrent, keep } = self;
        let instrument =
            Instrument { input, output, counts, atomic, profiles: profiles.into(), concurrent, keep: keep.into() };
        if is_bundle(&instrument.input) {
            let Instrument { input, output, profiles, keep, .. } = instrument.clone();
            let renew = RenewBundle { input, output: output.components().collect(), profiles, keep };
            table::say(terminal, &renew.output, &renew.instrument(&instrument, terminal)?);
            let (counts, name) =
                (Instrument { output: renew.output.clone(), ..instrument }.counts_path()?, renew.output.display());
            terminal.say(&format!(
                "  Its files count into {}; pass that with -p to `hotfold optimize {name}`.",
                counts.display()
            ));
            return Ok(());
        }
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
