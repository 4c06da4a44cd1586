//! `tune_application DIR CMD...` : tunes all that a command runs, and keeps the bundle only if it is measurably faster.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hotfold::{CompareBundle, Silent, Tune, Verdict};

fn main() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1);
    let directory = PathBuf::from(arguments.next().context("usage: tune_application DIR CMD...")?);
    anyhow::ensure!(!directory.exists(), "{} exists already", directory.display());
    let command: Vec<_> = arguments.collect();

    let tune = Tune { output: directory.clone(), command: command.clone(), ..Tune::default() };
    for file in tune.bundle(&Silent)?.files() {
        println!("{:3.0}%  {}", file.share * 100.0, file.path.display());
    }
    let compare = CompareBundle { bundle: directory, command, ..CompareBundle::default() };
    let speed_up = compare.run(&Silent)?.deciding_measure().speed_up;
    println!("{:.3} times as fast", speed_up.estimate);
    if speed_up.verdict() != Verdict::Faster {
        std::fs::remove_dir_all(&compare.bundle)?;
    }
    Ok(())
}
