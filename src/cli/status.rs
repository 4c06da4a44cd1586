use std::path::PathBuf;

use anyhow::Result;
use hotfold::{Bundle, Entry, State};
use serde_json::{Value, json};

use super::table;
use super::terminal::Terminal;

/// Show each file of a bundle, its share of the time, and whether it is installed
#[derive(clap::Args)]
pub struct Args {
    /// The bundle
    #[arg(value_name = "DIR")]
    bundle: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let bundle = Bundle::open(&self.bundle)?;
        let states = bundle.files().iter().map(|entry| entry.state_at(&entry.path)).collect::<Result<Vec<_>>>()?;
        if self.json {
            let files: Value = bundle.files().iter().zip(states).map(|(entry, state)| to_json(entry, state)).collect();
            return terminal.print(&format!("{:#}", json!({ "files": files, "untuned": bundle.untuned() })));
        }
        terminal.print(&table::table(&bundle, |index| match states[index] {
            State::Original => "original",
            State::Applied => "applied",
            State::Earlier => "outdated",
            State::Changed => "changed",
            State::Missing => "missing",
        }))
    }
}

fn to_json(entry: &Entry, state: State) -> Value {
    let state = match state {
        State::Original => "original",
        State::Applied => "applied",
        State::Earlier | State::Changed | State::Missing => "changed",
    };
    let Entry { path, share, original, tuned, taken_branches: [before, after], .. } = entry;
    json!({
        "path": path.to_string_lossy(),
        "share": share,
        "state": state,
        "original": original,
        "tuned": tuned,
        "taken_branches": { "before": before, "after": after },
    })
}
