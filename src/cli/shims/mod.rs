//! hotfold under the names of BOLT's tools.

mod catalog;
mod flags;
mod llvm_bolt;
mod response;

use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use hotfold::shims::{self, MergedProfile};

use self::catalog::{Group, Treatment};
use self::flags::{Flags, comma_list};
use super::Usage;
use super::terminal::Terminal;

/// Make links named llvm-bolt, perf2bolt and merge-fdata, for builds that have a BOLT step
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  hotfold shims ~/hotfold-shims
  PATH=~/hotfold-shims:$PATH cargo pgo bolt build")]
pub struct Args {
    /// The directory for the links, which is created if need be
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let hotfold = std::env::current_exe().and_then(|path| path.canonicalize());
        shims::install(&self.directory, &hotfold.context("cannot find hotfold's own path")?)?;
        let directory = std::path::absolute(&self.directory)?;
        terminal.say(&format!("Made {} in {}.", shims::NAMES.join(", "), directory.display()));
        terminal.say("  Put that directory at the front of PATH, and configure the build again.");
        Ok(())
    }
}

/// Acts as the tool by whose name this program was started, if that is one of BOLT's. A version may follow the name.
pub fn main() -> Option<ExitCode> {
    let mut arguments = std::env::args_os();
    let own_name = Path::new(&arguments.next()?).file_name()?.to_owned();
    let tool = shims::NAMES.into_iter().find(|tool| own_name.as_bytes().starts_with(tool.as_bytes()))?;
    let groups = if tool == "merge-fdata" { catalog::MERGE_FDATA } else { catalog::LLVM_BOLT };
    let flags = response::expand(arguments).and_then(|arguments| Ok(Flags::parse(groups, arguments)?));
    let timings = flags.as_ref().is_ok_and(|flags| flags.is_on("time-rewrite") || flags.is_on("time-opts"));
    let terminal = Terminal::new(false, timings);
    let result = flags.and_then(|flags| run(tool, groups, &flags, &terminal));
    Some(terminal.finish(result))
}

fn run(tool: &str, groups: &[Group], flags: &Flags, terminal: &Terminal) -> Result<()> {
    let title = format!("hotfold {}, standing in for {tool}", env!("CARGO_PKG_VERSION"));
    if flags.is_on("version") {
        return terminal.print(&title);
    }
    if catalog::HELP.iter().any(|name| flags.is_on(name)) {
        return terminal.print(&groups.iter().map(help).fold(title, |text, group| format!("{text}\n\n{group}")));
    }
    flags.check(groups)?;
    flags.notes(groups).for_each(|note| terminal.say(&format!("hotfold: note: {note}")));
    match tool {
        "merge-fdata" => merge_fdata(flags, terminal),
        _ => llvm_bolt::run(flags, tool == "perf2bolt", terminal),
    }
}

fn help(group: &Group) -> String {
    let heading = match group.treatment {
        Treatment::Obeyed => "Honoured:".into(),
        Treatment::Ignored(reason) => format!("No effect here, since {reason}:"),
        Treatment::Refused(reason) => format!("Refused, since {reason}:"),
    };
    let line = |(name, needs_value)| format!("\n  -{name}{}", if needs_value { "=VALUE" } else { "" });
    heading + &group.flags().map(line).collect::<String>()
}

fn merge_fdata(flags: &Flags, terminal: &Terminal) -> Result<()> {
    ensure!(!flags.operands.is_empty(), Usage("name the profiles to merge".into()));
    let paths = flags.operands.iter().flat_map(|operand| match Path::new(operand).exists() {
        true => vec![operand.into()],
        false => comma_list(operand).map(PathBuf::from).collect(),
    });
    let merged = MergedProfile::read(&paths.collect::<Vec<_>>(), terminal)?;
    match flags.value("o").filter(|&output| output != "-") {
        Some(output) => merged.save(Path::new(output)),
        None if flags.is_on("q") => Ok(()),
        None => {
            let mut out = BufWriter::new(std::io::stdout().lock());
            merged.write(&mut out).and_then(|()| out.flush()).context("cannot write to standard output")
        }
    }
}
