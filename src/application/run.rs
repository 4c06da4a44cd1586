use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use hotfold_bundle::{Bundle, State};

use crate::{Progress, placeholders, stand_ins};

/// Runs a command with the tuned files of a bundle in their originals' places. Nothing on disk changes.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub bundle: PathBuf,
    /// The program and its arguments.
    pub command: Vec<OsString>,
}

impl Run {
    pub fn run(&self, progress: &dyn Progress) -> Result<ExitStatus> {
        self.command(progress)?.status().with_context(|| format!("cannot run {}", self.command[0].display()))
    }

    /// The command, to be given an environment or pipes before it is started. A file that has changed since it was
    /// tuned runs as it is, with a warning.
    pub fn command(&self, progress: &dyn Progress) -> Result<Command> {
        let (mut command, bundle) = (placeholders::command(self.command.clone())?, Bundle::open(&self.bundle)?);
        let needed = stand_ins::usable(&bundle, progress)?.into_iter().filter(|(_, state)| *state != State::Applied);
        let overlay = stand_ins::overlay(needed.map(|(entry, _)| (entry.path.clone(), bundle.tuned_file(entry))));
        overlay.map_err(|error| anyhow::anyhow!("{error:#}; `hotfold apply` installs them"))?.install(&mut command);
        Ok(command)
    }
}
