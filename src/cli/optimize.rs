use anyhow::Result;
use hotfold::{Layout, Optimize};

use super::shared::{Files, KeepArgs, ProfileArgs};
use super::summary;
use super::terminal::Terminal;

/// Write a program again, laid out for a profile
#[derive(clap::Args)]
#[command(mut_arg("profile", |profile| profile.required_unless_present("scramble")), after_help = "\
Examples:
  hotfold optimize ./app -p app.inst.counts -o app.fast
  hotfold optimize ./app -p perf.data profiles/ -o app.fast
  hotfold optimize ./app --scramble 1 --trap-old -o app.scrambled")]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    profiles: ProfileArgs,
    /// Use no profile, and copy everything in a random order: a test of hotfold, not an optimization
    #[arg(long, value_name = "SEED", conflicts_with = "profile")]
    scramble: Option<u64>,
    /// With --scramble, fill the old code that should now be unreachable with traps
    #[arg(long, requires = "scramble", conflicts_with = "profile")]
    trap_old: bool,
    #[command(flatten)]
    keep: KeepArgs,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { files: Files { input, output }, profiles, scramble, trap_old, keep } = self;
        let layout = scramble.map_or(Layout::Profiled(profiles.into()), |seed| Layout::Scrambled { seed, trap_old });
        let optimize = Optimize { input, output, layout, keep: keep.into() };
        summary::say(terminal, &optimize.output, &optimize.run(terminal)?);
        Ok(())
    }
}
