use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::Result;
use hotfold::Run;

use super::failures::CannotRun;
use super::terminal::Terminal;

/// Run a command with a bundle's tuned files in their originals' places, and change nothing
#[derive(clap::Args)]
#[command(after_help = "\
hotfold becomes CMD, so the process id, the signals and the exit status are CMD's own.

Example:
  hotfold run fast -- make -j8")]
pub struct Args {
    /// The bundle
    #[arg(value_name = "DIR")]
    bundle: PathBuf,
    /// The command. All that it starts sees the tuned files too
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    /// Returns only if the command cannot be started. No thread may have been started, or no user namespace can be.
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut command = Run { bundle: self.bundle, command: self.command }.command(terminal)?;
        Err(CannotRun(command.get_program().into(), command.exec()).into())
    }
}
