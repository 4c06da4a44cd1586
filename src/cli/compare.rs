use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::builder::RangedU64ValueParser;
use hotfold::{Compare, CompareBundle, Comparison, Measure, SpeedUp, Verdict};
use serde_json::{Value, json};

use super::failures::Usage;
use super::terminal::Terminal;

/// Measure how much faster a bundle makes a command, or one file is than another
#[derive(clap::Args)]
#[command(after_help = "\
Each run gets a fresh copy of its file, with the same name and neighbours. CMD's output is not shown.

Examples:
  hotfold compare fast -- clang++ -O2 -c other.cpp
  hotfold compare ./app ./app.fast -- {} typical-input
  hotfold compare ./app ./app.fast --interleave -- sh -c '{} < queries.sql'")]
pub struct Args {
    /// A bundle, which is compared with its originals; or the baseline file
    #[arg(value_name = "A")]
    first: PathBuf,
    /// The file that may be faster
    #[arg(value_name = "B")]
    second: Option<PathBuf>,
    /// Run each file this often, 9 times at least [default: as often as fits in ten seconds]
    #[arg(short = 'n', long, value_name = "N", value_parser = rounds())]
    rounds: Option<usize>,
    /// Run both at once on one core, in alternating slices: far more exact on a busy or virtual machine, but the two
    /// must not write the same file or use the same port
    #[arg(long)]
    interleave: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The command to time. With two files, {} in it stands for A or B
    #[arg(last = true, required = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn rounds() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(*Compare::ROUNDS.start() as u64..=*Compare::ROUNDS.end() as u64)
}

/// An interval wider than this hides the gains that people look for.
const BLURRED: f64 = 1.04;

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let Self { first, second, rounds, interleave, json, command } = self;
        let (names, comparison) = match second {
            Some(second) => {
                let compare = Compare { files: [first, second], command, rounds, interleave };
                (compare.files.each_ref().map(|file| file.display().to_string()), compare.run(terminal)?)
            }
            None if first.is_file() => bail!(Usage("give two files to compare, or the directory of a bundle".into())),
            None => {
                let compare = CompareBundle { bundle: first, command, rounds, interleave };
                (["the originals".into(), compare.bundle.display().to_string()], compare.run(terminal)?)
            }
        };
        if json {
            return terminal.print(&format!("{:#}", to_json(&comparison)));
        }
        terminal.print(&headline(&names, &comparison))?;
        terminal.print(&table(&comparison))?;
        let SpeedUp { low, high, .. } = comparison.deciding_measure().speed_up;
        if high / low > BLURRED {
            let remedy = if interleave { "more --rounds" } else { "--interleave or more --rounds" };
            terminal.say(&format!("The times scatter; {remedy} will narrow the interval."));
        }
        Ok(())
    }
}

fn headline([first, second]: &[String; 2], comparison: &Comparison) -> String {
    let speed_up = comparison.deciding_measure().speed_up;
    let is_elapsed = comparison.elapsed.is_some_and(|elapsed| elapsed.speed_up == speed_up);
    let SpeedUp { estimate, low, high } = speed_up;
    let clock = if is_elapsed { "" } else { " by CPU time" };
    let ratio = format!("{estimate:.3} times as fast{clock} ({low:.3} to {high:.3})");
    match speed_up.verdict() {
        Verdict::Faster => format!("{second} is faster than {first}: {ratio}."),
        Verdict::Slower => format!("{second} is slower than {first}: {ratio}."),
        Verdict::Level => format!("{second} is level with {first}: {ratio}, and the difference is noise."),
    }
}

fn table(comparison: &Comparison) -> String {
    let row = |clock: &str, &Measure { medians: [first, second], speed_up: SpeedUp { estimate, low, high } }| {
        format!("\n  {clock:<12}{first:>11.2?}{second:>11.2?}{estimate:>11.3}   {low:.3} to {high:.3}")
    };
    let rounds = format!("{} rounds", comparison.rounds);
    let elapsed = comparison.elapsed.as_ref().map(|elapsed| row("elapsed", elapsed)).unwrap_or_default();
    let processor = row("CPU time", &comparison.processor);
    format!("  {rounds:<12}{:>11}{:>11}{:>11}   99% interval{elapsed}{processor}", "A", "B", "speed-up")
}

fn to_json(comparison: &Comparison) -> Value {
    let measure = |&Measure { medians, speed_up: SpeedUp { estimate, low, high } }| json!({ "seconds": medians.map(|time| time.as_secs_f64()), "speed_up": estimate, "low": low, "high": high });
    let verdict = match comparison.deciding_measure().speed_up.verdict() {
        Verdict::Faster => "faster",
        Verdict::Slower => "slower",
        Verdict::Level => "level",
    };
    let (elapsed, cpu) = (comparison.elapsed.as_ref().map(measure), measure(&comparison.processor));
    json!({ "verdict": verdict, "rounds": comparison.rounds, "elapsed": elapsed, "cpu": cpu })
}
