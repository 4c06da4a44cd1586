use std::path::PathBuf;

use anyhow::Result;
use hotfold::{Held, LiveCounts};
use indicatif::HumanCount;

use super::terminal::Terminal;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct CountsArgs {
    /// Counts files, or directories of them
    counts: Vec<PathBuf>,
    /// The counts files that this process uses
    #[arg(long)]
    pid: Option<u32>,
}

impl From<CountsArgs> for LiveCounts {
    fn from(args: CountsArgs) -> Self {
        args.pid.map_or(Self::Paths(args.counts), Self::Process)
    }
}

/// Save the counts of a running instrumented program as a profile
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfold snapshot server.inst.counts -o noon.profile
  hotfold snapshot --pid 4242 --zero -o last-hour.profile")]
pub struct SnapshotArgs {
    #[command(flatten)]
    counts: CountsArgs,
    /// The profile to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Also zero the counts, so that the next snapshot starts where this one ends
    #[arg(long)]
    zero: bool,
}

impl SnapshotArgs {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let held = LiveCounts::from(self.counts).snapshot(&self.output, self.zero)?;
        let zeroed = if self.zero { ", and zeroed them there" } else { "" };
        terminal.say(&format!("Wrote {}: {}{zeroed}.", self.output.display(), describe(&held)));
        Ok(())
    }
}

/// Discard the counts of a running instrumented program, as after its warm-up
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hotfold zero server.inst.counts\n  hotfold zero --pid 4242")]
pub struct ZeroArgs {
    #[command(flatten)]
    counts: CountsArgs,
}

impl ZeroArgs {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        terminal.say(&format!("Discarded {}.", describe(&LiveCounts::from(self.counts).zero()?)));
        Ok(())
    }
}

fn describe(Held { files, functions, instructions }: &Held) -> String {
    let source = if let [file] = &files[..] { file.display().to_string() } else { format!("{} files", files.len()) };
    let (instructions, functions) = (u64::try_from(*instructions).unwrap_or(u64::MAX), *functions as u64);
    format!("{} executed instructions in {} functions, from {source}", HumanCount(instructions), HumanCount(functions))
}
