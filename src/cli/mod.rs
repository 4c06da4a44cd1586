//! Arguments, progress and messages. Each command has a module with its arguments and a `run` method.

mod apply;
mod compare;
mod convert;
mod failures;
mod inspect;
mod instrument;
mod live;
mod manual;
mod optimize;
mod record;
mod report;
mod run;
mod shared;
mod shims;
mod status;
mod summary;
mod table;
mod terminal;
mod translate;
mod tune;
mod verify;

use std::num::NonZeroUsize;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use self::failures::Usage;
use self::shared::use_threads;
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
  hotfold tune -o fast -- clang++ -O2 -c big.cpp         tune all that a command runs
  hotfold compare fast -- clang++ -O2 -c other.cpp       what it gained
  hotfold run fast -- make                               use it for one command
  sudo hotfold apply fast                                or install it

  hotfold tune ./app -o app.fast -- {} typical-input     one file, in one step
  hotfold compare ./app ./app.fast -- {} other-input

  hotfold instrument ./app -o app.inst                   or step by step
  ./app.inst typical-input
  hotfold optimize ./app -p app.inst.counts -o app.fast";

#[derive(Subcommand)]
enum Command {
    Tune(tune::Args),
    Compare(compare::Args),
    Run(run::Args),
    Apply(apply::ApplyArgs),
    Revert(apply::RevertArgs),
    Status(status::Args),
    Instrument(instrument::Args),
    Snapshot(live::SnapshotArgs),
    Zero(live::ZeroArgs),
    Record(record::Args),
    Optimize(optimize::Args),
    Convert(convert::Args),
    Report(report::Args),
    Verify(verify::Args),
    Inspect(inspect::Args),
    Translate(translate::Args),
    Shims(shims::Args),
    Completions(manual::CompletionsArgs),
    Man(manual::ManArgs),
}

pub fn main() -> ExitCode {
    if let Some(status) = shims::main() {
        return status;
    }
    let cli = Cli::parse();
    let terminal = Terminal::new(cli.quiet, cli.timings);
    let result = run(cli, &terminal);
    terminal.finish(result)
}

fn run(cli: Cli, terminal: &Terminal) -> Result<()> {
    use_threads(cli.threads.map(NonZeroUsize::get).filter(|_| !matches!(cli.command, Command::Run(_))))?;
    match cli.command {
        Command::Tune(args) => args.run(terminal),
        Command::Compare(args) => args.run(terminal),
        Command::Run(args) => args.run(terminal),
        Command::Apply(args) => args.run(terminal),
        Command::Revert(args) => args.run(terminal),
        Command::Status(args) => args.run(terminal),
        Command::Instrument(args) => args.run(terminal),
        Command::Snapshot(args) => args.run(terminal),
        Command::Zero(args) => args.run(terminal),
        Command::Record(args) => args.run(terminal),
        Command::Optimize(args) => args.run(terminal),
        Command::Convert(args) => args.run(terminal),
        Command::Report(args) => args.run(terminal),
        Command::Verify(args) => args.run(terminal),
        Command::Inspect(args) => args.run(terminal),
        Command::Translate(args) => args.run(terminal),
        Command::Shims(args) => args.run(terminal),
        Command::Completions(args) => args.run(Cli::command(), terminal),
        Command::Man(args) => args.run(Cli::command(), terminal),
    }
}
