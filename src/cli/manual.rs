//! Help for shells and for `man`, made from the definitions of the arguments.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use super::terminal::Terminal;

/// Print a script that completes hotfold's arguments in a shell
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfold completions bash > ~/.local/share/bash-completion/completions/hotfold
  hotfold completions fish > ~/.config/fish/completions/hotfold.fish")]
pub struct CompletionsArgs {
    /// The shell
    shell: Shell,
}

impl CompletionsArgs {
    pub fn run(self, mut hotfold: Command, terminal: &Terminal) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut hotfold, "hotfold", &mut script);
        terminal.print(String::from_utf8_lossy(&script).trim_end())
    }
}

/// Print the man page, or write one for each command
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hotfold man | man -l -\n  hotfold man -o ~/.local/share/man/man1")]
pub struct ManArgs {
    /// Write hotfold.1, hotfold-tune.1 and so on into this directory
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl ManArgs {
    pub fn run(self, hotfold: Command, terminal: &Terminal) -> Result<()> {
        let mut hotfold = hotfold.disable_help_subcommand(true);
        hotfold.build();
        let Some(directory) = self.output else { return terminal.print(page(&hotfold)?.trim_end()) };
        let cannot_write = || format!("{}: cannot write there", directory.display());
        std::fs::create_dir_all(&directory).with_context(cannot_write)?;
        for command in hotfold.get_subcommands().chain([&hotfold]) {
            let name = command.get_display_name().unwrap_or(command.get_name());
            std::fs::write(directory.join(format!("{name}.1")), page(command)?).with_context(cannot_write)?;
        }
        terminal.say(&format!("Wrote hotfold.1 and a page for each command into {}.", directory.display()));
        Ok(())
    }
}

/// The text after the options is laid out in lines, so it gets a section that `man` does not fill.
fn page(command: &Command) -> Result<String> {
    let mut page = Vec::new();
    let source = concat!("hotfold ", env!("CARGO_PKG_VERSION"));
    Man::new(command.clone().after_help(None::<&str>)).source(source).manual("hotfold manual").render(&mut page)?;
    let mut page = String::from_utf8(page)?;
    if let Some(notes) = command.get_after_help() {
        let escaped = notes.to_string().replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq");
        let lines: String = escaped.lines().map(|line| format!("\\&{line}\n")).collect();
        page += &format!(".SH NOTES\n.nf\n{lines}.fi\n");
    }
    Ok(page)
}
