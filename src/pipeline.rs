//! The stages that every rewrite goes through.

use std::path::Path;

use anyhow::{Context, Result};
use hotfold_elf::Image;
use hotfold_records::Stats;
use hotfold_rewrite::Plan;

use crate::analyzed::Analyzed;
use crate::debug::{self, Companion, Described};
use crate::files::{Input, check_output};
use crate::pending::Pending;
use crate::{Keep, Progress, cautions};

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
    plan: impl FnOnce(&Analyzed) -> Result<Plan>,
) -> Result<Outcome> {
    let input = Input::original(input)?;
    let image = input.image()?;
    check_output(output)?;
    let cautions = cautions::check(&input, &image, output, keep.force)?;

    progress.phase("analyze");
    let mut analyzed = Analyzed::new(&image).with_context(|| input.name())?;
    analyzed.program.debugged = debug::described_code(&input, &image);
    keep.apply(&mut analyzed.program, progress).with_context(|| input.name())?;
    let plan = plan(&analyzed)?;
    let stats = plan.stats.clone();

    progress.phase("link");
    let bytes = analyzed.write(plan).with_context(|| input.name())?;
    drop(analyzed);

    progress.phase("describe");
    let Described { program: bytes, companions } = match image.is_kernel() {
        true => Described { program: bytes, companions: Vec::new() },
        false => debug::describe(&input, bytes, output, progress)?,
    };

    progress.phase("verify");
    let verify = || anyhow::Ok(hotfold_verify::verify(&image, &Image::parse(&bytes)?)?);
    let attributes = input.attributes();
    let (checked, pending) = rayon::join(verify, || Pending::holding(output, &bytes, &attributes));
    checked.with_context(|| {
        format!("{}: nothing was written, since the result failed its check; this is a bug in hotfold", input.name())
    })?;

    progress.phase("write");
    let pending = pending?;
    companions.iter().try_for_each(Companion::write)?;
    pending.commit()?;
    cautions.iter().for_each(|caution| progress.warn(caution));
    Ok(Outcome { stats, input_size: input.metadata.len(), output_size: bytes.len() as u64 })
}
