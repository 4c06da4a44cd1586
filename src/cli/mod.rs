//! Arguments, progress and messages. Each command has a module with its arguments and a `run` method.

mod convert;
mod inspect;
mod instrument;
mod optimize;
mod record;
mod shared;
mod summary;
mod terminal;
mod tune;
mod verify;

use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use self::terminal::Terminal;

/// Makes a finished Linux program faster, from a profile of that same program.
#[derive(Parser)]
#[command(version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print how long each phase took
    #[arg(long, global = true)]
    timings: bool,
    /// Print only warnings and errors
    #[arg(short, long, global = true)]
    quiet: bool,
    /// Use this many threads; the output is the same for any number [default: one for each core]
    #[arg(short = 'j', long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

const EXAMPLES: &str = "\
Examples:
  hotfold tune ./app -o app.fast -- {} typical-input     all in one step

  hotfold instrument ./app -o app.inst                   or step by step
  ./app.inst typical-input
  hotfold optimize ./app -p app.inst.counts -o app.fast";

#[derive(Subcommand)]
enum Command {
    Tune(tune::Args),
    Instrument(instrument::Args),
    Record(record::Args),
    Optimize(optimize::Args),
    Convert(convert::Args),
    Verify(verify::Args),
    Inspect(inspect::Args),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let terminal = Terminal::new(cli.quiet, cli.timings);
    let result = run(cli, &terminal);
    terminal.finish(result)
}

fn run(cli: Cli, terminal: &Terminal) -> Result<()> {
    if let Some(threads) = cli.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get()).build_global()?;
    }
    match cli.command {
        Command::Tune(args) => args.run(terminal),
        Command::Instrument(args) => args.run(terminal),
        Command::Record(args) => args.run(terminal),
        Command::Optimize(args) => args.run(terminal),
        Command::Convert(args) => args.run(terminal),
        Command::Verify(args) => args.run(terminal),
        Command::Inspect(args) => args.run(terminal),
    }
}
