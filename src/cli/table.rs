//! The table of a bundle: where the time goes, and what became of each part.

use std::path::Path;

use hotfold::{Bundle, printable};

use super::terminal::Terminal;

/// The busiest first. `describe` says what became of the tuned file with an index. Paths come last, since some are very long.
pub fn table(bundle: &Bundle, describe: impl Fn(usize) -> &'static str) -> String {
    let tuned = bundle.files().iter().enumerate().map(|(index, entry)| {
        let [before, after] = entry.taken_branches;
        // A file that counts has no such figures.
        let change =
            if before == 0.0 { String::new() } else { format!("{:+.0}%", (after / before.max(1.0) - 1.0) * 100.0) };
        (entry.share, describe(index), change, printable(&entry.path))
    });
    let untuned = bundle.untuned().iter().map(|row| {
        let text = format!("{}: {}", row.name, row.reason.lines().next().unwrap_or_default());
        (row.share, "left alone", String::new(), printable(text.as_ref()))
    });
    let mut rows: Vec<_> = tuned.chain(untuned).collect();
    rows.sort_by(|a, b| b.0.total_cmp(&a.0));
    let lines = rows
        .iter()
        .map(|(share, result, change, name)| format!("{:5.1}%  {result:10}  {change:>14}  {name}", share * 100.0));
    ["  Time  Result      Taken branches  Where".into()].into_iter().chain(lines).collect::<Vec<_>>().join("\n")
}

pub fn files(count: usize) -> String {
    format!("{count} file{}", if count == 1 { "" } else { "s" })
}

/// The lines with which the making of a bundle ends.
pub fn say(terminal: &Terminal, directory: &Path, bundle: &Bundle) {
    terminal.say(&format!("\n{}\n", table(bundle, |_| "tuned")));
    let (name, seconds) = (printable(directory), terminal.elapsed().as_secs_f64());
    let share = bundle.files().iter().fold(0.0, |sum, entry| sum + entry.share) * 100.0;
    let count = files(bundle.files().len());
    terminal.say(&format!("Wrote and verified {name} ({count}, with {share:.0}% of the time) in {seconds:.1} s."));
    if !bundle.files().is_empty() {
        terminal.say(&format!(
            "  Measure it with `hotfold compare {name} -- CMD`; use it with `hotfold run` or `hotfold apply`."
        ));
    }
}
