use anyhow::{Result, bail};
use hotfold::{Profiles, Report, ReportBundle, Reported};
use indicatif::{DecimalBytes, HumanCount};

use super::failures::Usage;
use super::shared::{Files, KeepArgs, ProfileArgs};
use super::terminal::Terminal;

/// Write a web page that shows what optimizing a program with a profile does, or what a bundle holds
#[derive(clap::Args)]
#[command(mut_arg("force", |force| force.hide(true)))]
#[command(mut_arg("input", |input| input.help("The program or shared library, as it is shipped; or a bundle, without -p")), after_help = "\
The page is one file, and works offline.

Examples:
  hotfold report fast -o report.html
  hotfold report ./app -p app.inst.counts -o report.html")]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    profiles: ProfileArgs,
    #[command(flatten)]
    keep: KeepArgs,
    /// Leave out the details of the coldest functions, to keep the page within this many megabytes
    #[arg(long, value_name = "MB", default_value_t = 9.5)]
    max_size: f64,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { files: Files { input, output }, profiles, keep, max_size } = self;
        let max_size = (max_size * 1e6) as usize;
        let (profiles, keep, name) = (Profiles::from(profiles), keep.into(), output.display().to_string());
        let Reported { functions, disassembled, size } = match (input.is_dir(), profiles.paths.is_empty()) {
            (false, false) => Report { input, output, profiles, keep, max_size }.run(terminal)?,
            (true, true) => ReportBundle { bundle: input, output, keep, max_size }.run(terminal)?,
            _ => bail!(Usage("give a program with --profile, or the directory of a bundle without".into())),
        };
        let (output, seconds) = (name, terminal.elapsed().as_secs_f64());
        terminal.say(&format!("Wrote {output} ({}) in {seconds:.1} s; open it in a browser.", DecimalBytes(size)));
        if disassembled < functions {
            let [some, all] = [disassembled, functions].map(|count| HumanCount(count as u64));
            terminal.say(&format!("  It disassembles the hottest {some} of {all} functions; --max-size allows more."));
        }
        Ok(())
    }
}
