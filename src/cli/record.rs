use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use hotfold::{Progress, Record, Subject};
use hotfold_sampler::End;
use indicatif::HumanCount;

use super::terminal::Terminal;

/// Sample a command, running processes or a control group, and write a perf.data file
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfold record -o app.perf -- ./app typical-input
  hotfold record -o app.perf --pid 4242 --seconds 300
  hotfold record -o app.perf --cgroup system.slice/app.service --seconds 300
  hotfold optimize ./app -p app.perf -o app.fast")]
pub struct Args {
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Sample these running processes and all their descendants, until they end or Ctrl-C is pressed
    #[arg(long, conflicts_with = "command", num_args = 1.., value_parser = parse_pids)]
    pid: Vec<Pids>,
    /// Sample a service or a container: everything in this control group, until it is removed or Ctrl-C is pressed
    #[arg(long, value_name = "PATH", conflicts_with_all = ["command", "pid"])]
    cgroup: Option<PathBuf>,
    /// Sample the kernel instead, on all processors, for as long as the recording would last
    #[arg(long)]
    kernel: bool,
    /// Stop after this long
    #[arg(long, value_name = "N", value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Samples per second of processor time [default: 9973 for a command, else 997]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = clap::value_parser!(u32).range(1..))]
    frequency: Option<u32>,
    /// The command to sample, with all the processes that it starts
    #[arg(last = true, required_unless_present_any = ["pid", "cgroup"], value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(Clone)]
struct Pids(Vec<u32>);

/// Takes what `pidof` and `pgrep` print, also as one argument.
fn parse_pids(text: &str) -> Result<Pids, &'static str> {
    let words = text.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|word| !word.is_empty());
    let pids: Option<Vec<_>> = words.map(|word| word.parse().ok().filter(|&pid| pid > 0)).collect();
    pids.filter(|pids| !pids.is_empty()).map(Pids).ok_or("give process ids, separated by spaces or commas")
}

fn parse_seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { output, pid, cgroup, kernel, seconds, frequency, command } = self;
        let record = Record {
            output,
            subject: match cgroup {
                Some(path) => Subject::Cgroup(path),
                None if pid.is_empty() => Subject::Command(command),
                None => Subject::Processes(pid.into_iter().flat_map(|list| list.0).collect()),
            },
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
        if !outcome.forbidden.is_empty() {
            let pids: Vec<_> = outcome.forbidden.iter().map(u32::to_string).collect();
            terminal.warn(&format!("sampling these processes needs root or CAP_PERFMON: {}", pids.join(", ")));
        }
        match outcome.end {
            End::CommandExited(status) if !status.success() => {
                bail!("the command failed ({status}); {output} has its samples all the same")
            }
            _ => Ok(()),
        }
    }
}
