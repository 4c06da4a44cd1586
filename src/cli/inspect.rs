use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use super::terminal::Terminal;

/// Show what a file is, and what hotfold did to it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hotfold inspect app.fast --json | jq .coverage")]
pub struct Args {
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let facts = hotfold::inspect(&self.file)?;
        terminal.print(&if self.json { format!("{facts:#}") } else { lines("", &facts).join("\n") })
    }
}

/// One line for each value, named by the path of its keys.
fn lines(path: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Object(map) => map.iter().flat_map(|(key, value)| lines(&format!("{path}.{key}"), value)).collect(),
        Value::String(text) => {
            vec![format!("{:<44} {}", path.trim_start_matches('.').escape_debug().to_string(), text.escape_debug())]
        }
        _ => vec![format!("{:<44} {value}", path.trim_start_matches('.').escape_debug().to_string())],
    }
}
