use anyhow::Result;
use hotfold::{Convert, Converted, Format};
use indicatif::{DecimalBytes, HumanCount};

use super::shared::{Files, ProfileArgs};
use super::terminal::Terminal;

/// Merge profiles of a program into one file, in hotfold's format or another tool's
#[derive(clap::Args)]
#[command(mut_arg("profile", |profile| profile.required(true)), after_help = "\
Examples:
  hotfold convert ./app -p recordings/ -o app.profile
  hotfold convert ./app -p production.perf:3 benchmark.counts -o app.profile
  hotfold convert ./app -p app.inst.counts --format fdata -o app.fdata")]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    profiles: ProfileArgs,
    /// The format to write
    #[arg(long, value_enum, default_value_t = Format::Hotfold)]
    format: Format,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { files: Files { input, output }, profiles, format } = self;
        run(&Convert { input, output, profiles: profiles.into(), format }, terminal)
    }
}

pub fn run(convert: &Convert, terminal: &Terminal) -> Result<()> {
    let Converted { functions, instructions, samples, size } = convert.run(terminal)?;
    let (output, seconds) = (convert.output.display(), terminal.elapsed().as_secs_f64());
    terminal.say(&format!("Wrote {output} ({}) in {seconds:.1} s.", DecimalBytes(size)));
    let amounts =
        [(instructions, "executed instructions"), (samples, "samples")].into_iter().filter(|amount| amount.0 > 0);
    let amounts: Vec<_> =
        amounts.map(|(amount, unit)| format!("{} {unit}", HumanCount(amount.try_into().unwrap_or(u64::MAX)))).collect();
    terminal.say(&format!("  It holds {} in {} functions.", amounts.join(" and "), HumanCount(functions as u64)));
    Ok(())
}
