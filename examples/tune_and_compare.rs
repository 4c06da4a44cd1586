//! Optimizes a program with hotfold's library, and keeps the result only if it is measurably faster.
//!
//! ```text
//! cargo run --release --example tune_and_compare -- ./app typical-input
//! ```

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use hotfold::{Compare, Silent, Tune, Verdict};

fn main() -> Result<()> {
    let mut arguments = std::env::args_os().skip(1);
    let program = PathBuf::from(arguments.next().context("give a program and its arguments")?);
    let command: Vec<OsString> = std::iter::once("{}".into()).chain(arguments).collect();
    let output = program.with_added_extension("fast");

    Tune { inputs: vec![program.clone()], output: output.clone(), command: command.clone(), ..Tune::default() }
        .run(&Silent)?;
    println!("coverage: {}", hotfold::inspect(&output)?["coverage"]);

    let comparison = Compare { files: [program, output.clone()], command, ..Compare::default() }.run(&Silent)?;
    let speed_up = comparison.deciding_measure().speed_up;
    if speed_up.verdict() == Verdict::Faster {
        println!("{} is {:.2} times as fast", output.display(), speed_up.estimate);
    } else {
        println!("no measurable gain");
        std::fs::remove_file(output)?;
    }
    Ok(())
}
