use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use super::terminal::Terminal;

/// Translate addresses in a file that hotfold wrote to those of its original
#[derive(clap::Args)]
#[command(after_help = "\
Prints a line for each address. Where hotfold inlined a call, the line has the address of that call too.

Examples:
  hotfold translate app.fast 0x5d2c41
  hotfold translate app.fast --return-addresses < frames.txt | xargs addr2line -fie app")]
pub struct Args {
    /// The file that hotfold wrote; it may be stripped
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Hexadecimal addresses, less the load bias, as addr2line takes them [default: those on standard input]
    #[arg(value_name = "ADDRESS", value_parser = address)]
    addresses: Vec<u64>,
    /// The addresses follow a call, as those of all frames but the first do
    #[arg(short, long)]
    return_addresses: bool,
}

fn address(text: &str) -> Result<u64> {
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text);
    u64::from_str_radix(digits, 16).map_err(|_| anyhow!("{text:?} is not a hexadecimal address"))
}

impl Args {
    pub fn run(mut self, terminal: &Terminal) -> Result<()> {
        if self.addresses.is_empty() {
            let text = std::io::read_to_string(std::io::stdin()).context("cannot read standard input")?;
            let words = text.trim_start_matches('\u{feff}').split_whitespace();
            self.addresses = words.map(address).collect::<Result<_>>().context("standard input")?;
        }
        let translated = hotfold::translate(&self.output, &self.addresses, self.return_addresses)?;
        let line = |frames: &Vec<u64>| frames.iter().map(|addr| format!("{addr:#x}")).collect::<Vec<_>>().join(" ");
        if !translated.frames.is_empty() {
            terminal.print(&translated.frames.iter().map(line).collect::<Vec<_>>().join("\n"))?;
        }
        terminal.say(&format!("These are addresses in the original, whose build id is {}.", translated.original_id));
        Ok(())
    }
}
