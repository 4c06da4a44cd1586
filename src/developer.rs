//! Switches for those who work on hotfold. They are environment variables, so that they reach every command that
//! rewrites. `CONTRIBUTING.md` shows how to use them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hotfold_base::{Addr, Span};
use hotfold_program::Program;
use hotfold_rewrite::{Controls, pass_names};

/// Passes that do not run.
const DISABLE: &str = "HOTFOLD_DISABLE";
/// Passes after which the regions are printed.
const DUMP_AFTER: &str = "HOTFOLD_DUMP_AFTER";
/// A function's symbol, or `START-END`. No other code is transformed or printed.
const ONLY: &str = "HOTFOLD_ONLY";
/// Where to leave an output that fails its proof, instead of trying again.
const UNPROVED: &str = "HOTFOLD_UNPROVED";

pub(crate) fn controls(program: &Program) -> Result<Controls> {
    let only = std::env::var(ONLY)
        .ok()
        .map(|text| span(program, &text).with_context(|| format!("{ONLY}={text} names no function and no range")));
    Ok(Controls {
        disabled: passes(DISABLE)?,
        dump_after: passes(DUMP_AFTER)?,
        transform_only: only.transpose()?,
        ..Controls::default()
    })
}

pub(crate) fn path_for_unproved() -> Option<PathBuf> {
    std::env::var_os(UNPROVED).map(PathBuf::from)
}

/// The text that was asked for, each function under its name.
pub(crate) fn take_dumps(program: &Program, controls: &Controls) -> String {
    let function = |start| program.function_at(start).map(|id| &program.functions[id]);
    let dumps = controls.take_dumps().into_iter().filter_map(|(start, text)| {
        let function =
            function(start).filter(|it| controls.transform_only.is_none_or(|only| only.overlaps(it.span)))?;
        Some(format!("; {}\n{text}", function.name.escape_ascii()))
    });
    dumps.collect()
}

fn passes(variable: &str) -> Result<Vec<String>> {
    let known: Vec<_> = pass_names().chain([Controls::INPUT]).collect();
    let list = std::env::var(variable).unwrap_or_default();
    let names = list.split(',').filter(|name| !name.is_empty());
    if let Some(unknown) = names.clone().find(|name| !known.contains(name)) {
        bail!("{variable} names no pass in {unknown}; the passes are {}", known.join(", "));
    }
    Ok(names.map(str::to_owned).collect())
}

fn span(program: &Program, text: &str) -> Option<Span> {
    let address = |digits: &str| u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok().map(Addr);
    let range = text.split_once('-').and_then(|(start, end)| Some(Span::new(address(start)?, address(end)?)));
    range.or_else(|| {
        program.functions.iter().find(|function| function.name == text.as_bytes()).map(|function| function.span)
    })
}
