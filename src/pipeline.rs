//! The stages that every rewrite goes through.

use std::path::Path;

use anyhow::{Context, Result};
use hotfold_elf::{Image, Section};
use hotfold_program::{Pin, Program};
use hotfold_records::Stats;
use hotfold_rewrite::Plan;
use regex::bytes::Regex;

use crate::Progress;
use crate::files::{Input, check_output, write_atomically};

/// Code to leave exactly as it is.
#[derive(Clone, Debug, Default)]
pub struct Keep {
    /// Functions whose mangled name matches any of these.
    pub names: Vec<Regex>,
}

/// What a rewrite did.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The figures that the output stores, as [`inspect`](crate::inspect) gives them.
    pub stats: Stats,
    pub input_size: u64,
    pub output_size: u64,
}

pub(crate) fn rewrite(
    input: &Path,
    output: &Path,
    keep: &Keep,
    progress: &dyn Progress,
    plan: impl FnOnce(&Program) -> Result<Plan>,
) -> Result<Outcome> {
    let input = Input::original(input)?;
    let image = input.image()?;
    check_output(output)?;

    progress.phase("analyze");
    let mut program = Program::analyze(&image).with_context(|| input.name())?;
    keep.apply(&mut program, progress);
    let plan = plan(&program)?;
    let stats = plan.stats.clone();

    progress.phase("link");
    let bytes = plan.write(&program).with_context(|| input.name())?;
    drop(program);

    progress.phase("verify");
    let checked =
        Image::parse(&bytes).map_err(anyhow::Error::from).and_then(|new| Ok(hotfold_verify::verify(&image, &new)?));
    checked.with_context(|| {
        format!("{}: nothing was written, since the result failed its check; this is a bug in hotfold", input.name())
    })?;

    progress.phase("write");
    write_atomically(output, &bytes, input.metadata.permissions())?;
    if image.sections.iter().any(Section::is_debug) {
        progress.warn(&format!(
            "{} has no debug information or debug link: the input's would describe the old code only",
            output.display()
        ));
    }
    Ok(Outcome { stats, input_size: input.metadata.len(), output_size: bytes.len() as u64 })
}

impl Keep {
    fn apply(&self, program: &mut Program, progress: &dyn Progress) {
        if self.names.is_empty() {
            return;
        }
        let symbols = [program.image.symbols(), program.image.dynamic_symbols()].concat();
        for pattern in &self.names {
            let matching = symbols.iter().filter(|symbol| symbol.is_located() && pattern.is_match(symbol.name));
            let functions: Vec<_> = matching.filter_map(|symbol| program.function_at(symbol.addr)).collect();
            if functions.is_empty() {
                progress.warn(&format!("--skip {pattern} matches no function"));
            }
            functions.into_iter().for_each(|id| program.functions[id].pin(Pin::Skipped));
        }
    }
}
