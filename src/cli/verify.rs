use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanCount;

use super::terminal::Terminal;

/// Check a file that hotfold wrote against its original
#[derive(clap::Args)]
#[command(after_help = "Every rewrite ends with this check.\n\nExample:\n  hotfold verify ./app app.fast")]
pub struct Args {
    /// The original
    #[arg(value_name = "BIN")]
    input: PathBuf,
    /// The file that hotfold wrote
    #[arg(value_name = "OUT")]
    output: PathBuf,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let report = hotfold::verify(&self.input, &self.output)?;
        let (instructions, edits) = (HumanCount(report.instructions as u64), HumanCount(report.edits as u64));
        let (input, output) = (self.input.display(), self.output.display());
        terminal
            .say(&format!("{output} agrees with {input}: {instructions} new instructions and {edits} edits checked."));
        Ok(())
    }
}
