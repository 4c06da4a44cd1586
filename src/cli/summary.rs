//! The few lines with which a rewrite ends: what was done, what was left alone, and why.

use std::path::Path;

use hotfold::{Outcome, Stats};
use indicatif::{DecimalBytes, HumanCount};

use super::terminal::Terminal;

pub fn say(terminal: &Terminal, output: &Path, outcome: &Outcome) {
    let Outcome { stats, input_size, output_size } = outcome;
    let (size, before, seconds) =
        (DecimalBytes(*output_size), DecimalBytes(*input_size), terminal.elapsed().as_secs_f64());
    terminal.say(&format!("Wrote and verified {} ({size}, from {before}) in {seconds:.1} s.", output.display()));
    [moved(stats), without_room(stats), coverage(stats), stale(stats), trapped(stats), pinned(stats)]
        .into_iter()
        .flatten()
        .for_each(|line| terminal.say(&format!("  {line}")));
}

fn moved(stats: &Stats) -> Option<String> {
    let (moved, found) = (HumanCount(stats.get("functions.moved")?), HumanCount(stats.get("functions.found")?));
    Some(format!("Copied {moved} of {found} functions into {} of new code.", DecimalBytes(stats.get("bytes.new")?)))
}

fn without_room(stats: &Stats) -> Option<String> {
    let count = HumanCount(stats.get("functions.without_room").filter(|&count| count > 0)?);
    Some(format!(
        "{count} more did not fit the kernel's tables and its {} of padding.",
        DecimalBytes(stats.get("bytes.room")?)
    ))
}

fn coverage(stats: &Stats) -> Option<String> {
    let (before, after): (f64, f64) = (stats.get("taken_branches.before")?, stats.get("taken_branches.after")?);
    let (coverage, change) = (stats.get::<f64>("coverage")? * 100.0, (after - before) / before.max(1.0) * 100.0);
    Some(format!("{coverage:.1}% of the profile runs there, and taken branches change by {change:+.0}%."))
}

fn stale(stats: &Stats) -> Option<String> {
    let [exact, inferred, lost] = ["exact", "inferred", "lost"].map(|key| stats.get::<f64>(&format!("stale.{key}")));
    let [exact, inferred, lost] = [exact.filter(|&exact| exact < 1.0)?, inferred?, lost?].map(|share| share * 100.0);
    Some(format!(
        "The code has changed: {exact:.1}% of the profile fits exactly, {inferred:.1}% is inferred and {lost:.1}% lost."
    ))
}

fn trapped(stats: &Stats) -> Option<String> {
    let trapped = stats.get::<f64>("bytes.trapped").filter(|&bytes| bytes > 0.0)?;
    Some(format!("{:.1}% of the old code is now traps.", trapped / stats.get::<f64>("bytes.code")? * 100.0))
}

fn pinned(stats: &Stats) -> Option<String> {
    let reasons: Vec<_> = stats.under("functions.pinned.").map(|(reason, count)| format!("{count} {reason}")).collect();
    (!reasons.is_empty()).then(|| format!("Left as they are, by reason: {}.", reasons.join(", ")))
}
