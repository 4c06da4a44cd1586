use std::path::PathBuf;

use anyhow::{Result, bail};
use hotfold::{Action, Apply, Installed, Progress, Revert, printable};

use super::table::files;
use super::terminal::Terminal;

/// Install a bundle's tuned files over their originals
#[derive(clap::Args)]
#[command(after_help = "\
A file is replaced only if it still equals its original. It keeps its owner, mode, attributes and hard links.

Examples:
  sudo hotfold apply fast
  hotfold apply fast --to .venv
  hotfold apply fast --to dist/app-1.0-cp311-abi3-linux_x86_64.whl
  hotfold apply fast --to image.tar -o image-fast.tar")]
pub struct ApplyArgs {
    /// The bundle
    #[arg(value_name = "DIR")]
    bundle: PathBuf,
    /// Find the originals by content in this directory, wheel, OCI layout, or archive from `docker save`
    #[arg(long, value_name = "TARGET")]
    to: Option<PathBuf>,
    /// Leave TARGET as it is, and write the result here
    #[arg(short, long, value_name = "OUT", requires = "to")]
    output: Option<PathBuf>,
    /// Leave no original beside its tuned file, as for a directory that will be packaged
    #[arg(long)]
    no_backup: bool,
}

/// Put the originals back wherever a bundle has been applied
#[derive(clap::Args)]
#[command(after_help = "\
A file that has been upgraded since is left as it is.

Examples:
  sudo hotfold revert fast
  hotfold revert fast --to .venv")]
pub struct RevertArgs {
    /// The bundle
    #[arg(value_name = "DIR")]
    bundle: PathBuf,
    /// The directory that it was applied to
    #[arg(long, value_name = "DIRECTORY")]
    to: Option<PathBuf>,
}

impl ApplyArgs {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { bundle, to: target, output, no_backup } = self;
        let installed = Apply { bundle, target, output, no_backup }.run(terminal)?;
        say(terminal, &installed, "Replaced", "tuned already");
        let mut left: Vec<_> = installed.with(Action::Changed).map(|path| (path, "has changed")).collect();
        left.extend(installed.with(Action::Missing).map(|path| (path, "is missing")));
        if !left.is_empty() {
            let lines: String = left.iter().map(|(path, why)| format!("\n  {} {why}", printable(path))).collect();
            bail!("{} cannot be applied; tune again, or find the originals with --to:{lines}", files(left.len()));
        }
        Ok(())
    }
}

impl RevertArgs {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let installed = Revert { bundle: self.bundle, target: self.to }.run(terminal)?;
        say(terminal, &installed, "Restored", "original already");
        for path in installed.with(Action::Changed) {
            terminal.warn(&format!("{} has changed since it was tuned, and is left as it is", printable(path)));
        }
        Ok(())
    }
}

fn say(terminal: &Terminal, installed: &Installed, verb: &str, state: &str) {
    const MOST_LISTED: usize = 20;
    let [replaced, unneeded] = [Action::Replaced, Action::Unneeded].map(|action| installed.with(action).count());
    let rest = if unneeded > 0 { format!(" ({unneeded} {state})") } else { String::new() };
    terminal.say(&format!("{verb} {}{rest}.", files(replaced)));
    installed.with(Action::Replaced).take(MOST_LISTED).for_each(|path| terminal.say(&format!("  {}", printable(path))));
    if replaced > MOST_LISTED {
        terminal.say(&format!("  and {} more", replaced - MOST_LISTED));
    }
}
