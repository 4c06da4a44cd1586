use std::path::PathBuf;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

use super::terminal::Terminal;

/// Show what a file is, what hotfold did to it, and how good its profile was
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  hotfold inspect app.fast --json | jq .stale
  hotfold inspect app.fast --blocks='^parse'")]
pub struct Args {
    file: PathBuf,
    /// Print every figure, as JSON
    #[arg(long)]
    json: bool,
    /// List the blocks of each function too, or of those whose mangled name matches: address, size and count
    #[arg(long, value_name = "REGEX", num_args = 0..=1, require_equals = true, default_missing_value = "")]
    blocks: Option<Regex>,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut facts = hotfold::inspect(&self.file)?;
        let blocks = self.blocks.map(|names| hotfold::inspect_blocks(&self.file, &names)).transpose()?;
        if self.json {
            blocks.into_iter().for_each(|blocks| facts["blocks"] = blocks);
            return terminal.print(&format!("{facts:#}"));
        }
        let tables = blocks.iter().flat_map(items).flat_map(table);
        terminal.print(&[hotfold_report::summary(&facts)].into_iter().chain(tables).collect::<Vec<_>>().join("\n"))
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A function's name, and a row for each of its blocks.
fn table(function: &Value) -> impl Iterator<Item = String> {
    let row = |[address, size, original, count, inlined_at]: [String; 5]| {
        format!("{address:>12} {size:>6} {original:>12} {count:>14} {inlined_at:>12}").trim_end().to_owned()
    };
    let cells = |block: &Value| {
        let number = |key: &str| block[key].as_u64().map(|number| number.to_string()).unwrap_or_default();
        let address = |key: &str| block[key].as_u64().map(|address| format!("{address:#x}")).unwrap_or_default();
        [address("address"), number("size"), address("original"), number("count"), address("inlined_at")]
    };
    let name = function["name"].as_str().filter(|name| !name.is_empty()).unwrap_or("(no name)");
    let heading = row(["address", "size", "original", "count", "inlined at"].map(String::from));
    [format!("\n{}", name.escape_debug()), heading].into_iter().chain(items(&function["blocks"]).map(cells).map(row))
}
