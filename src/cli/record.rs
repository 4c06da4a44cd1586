use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use hotfold::{Record, Subject};
use hotfold_sampler::End;
use indicatif::HumanCount;

use super::terminal::Terminal;

/// Sample a command or a running process, and write a perf.data file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfold record -o app.perf -- ./app typical-input
  hotfold record -o app.perf --pid 4242 --seconds 300
  hotfold optimize ./app -p app.perf -o app.fast")]
pub struct Args {
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Sample this running process, until it ends or Ctrl-C is pressed
    #[arg(long, conflicts_with = "command", value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Sample the kernel instead, on all processors, while the command or the process runs
    #[arg(long)]
    kernel: bool,
    /// Stop after this long
    #[arg(long, value_name = "N", value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Samples per second of processor time [default: 9973 for a command, 997 for a running process]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u32).range(1..))]
    frequency: Option<u32>,
    /// The command to sample, with all the processes that it starts
    #[arg(last = true, required_unless_present = "pid", value_name = "CMD")]
    command: Vec<OsString>,
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { output, pid, kernel, seconds, frequency, command } = self;
        let record = Record {
            output,
            subject: pid.map_or(Subject::Command(command), Subject::Process),
            kernel,
            frequency,
            duration: seconds,
        };
        let outcome = record.run(&|source| terminal.say(&format!("Sampling {source}.")))?;
        let (output, samples) = (record.output.display(), HumanCount(outcome.samples));
        terminal.say(&format!("Wrote {samples} samples to {output}."));
        if outcome.lost > 0 {
            terminal.say(&format!(
                "  {} more were lost, since the machine was too busy to save them.",
                HumanCount(outcome.lost)
            ));
        }
        match outcome.end {
            End::CommandExited(status) if !status.success() => {
                bail!("the command failed ({status}); {output} has its samples all the same")
            }
            _ => Ok(()),
        }
    }
}
