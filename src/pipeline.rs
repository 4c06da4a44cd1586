//! The stages that every rewrite goes through.
//!
//! Nothing is written that has not been proved. If the proof fails for some functions, the rewrite is made again with
//! plain copies of those, and if that fails too, with those left as they are.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};
use hotfold_base::{Addr, Span};
use hotfold_debug::Changes;
use hotfold_elf::Image;
use hotfold_program::{Pin, Program};
use hotfold_records::Stats;
use hotfold_rewrite::{Controls, Plan};
use hotfold_verify::Error as Refusal;

use crate::analyzed::Analyzed;
use crate::boot_image::Template;
use crate::debug::{Companion, Described};
use crate::files::{Input, check_output};
use crate::pending::Pending;
use crate::{Keep, Progress, Silent, cautions, debug, developer};

/// Each attempt takes as long as a whole rewrite.
const MOST_ATTEMPTS: usize = 6;

/// What a rewrite did.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The figures that the output stores, as [`inspect`](crate::inspect) gives them.
    pub stats: Stats,
    pub input_size: u64,
    pub output_size: u64,
}

/// `plan` is called once for each attempt. With a `template`, a kernel gets a boot image too, whose sizes are reported.
pub(crate) fn rewrite(
    input: &Path,
    output: &Path,
    template: Option<&Template>,
    keep: &Keep,
    progress: &dyn Progress,
    mut plan: impl FnMut(&Analyzed, &Controls) -> Result<Plan>,
) -> Result<Outcome> {
    let input = Input::original(input)?;
    let image = input.image()?;
    check_output(output)?;
    let cautions = match template {
        Some(template) => Vec::from_iter(template.caution()),
        None => cautions::check(&input, &image, output, keep.force)?,
    };

    let mut fallback = Fallback::default();
    loop {
        // An attempt would warn of all that the first did.
        let warner = if fallback.refusals.is_empty() { progress } else { &Silent };
        progress.phase("analyze");
        let mut analyzed = Analyzed::of(&input, &image, keep, warner)?;
        let mut controls = developer::controls(&analyzed.program)?;
        fallback.apply(&mut analyzed.program, &mut controls).with_context(|| input.name())?;
        let plan = plan(&analyzed, &controls)?;
        let (stats, dumps) = (plan.stats.clone(), developer::take_dumps(&analyzed.program, &controls));
        progress.suspended(&mut || eprint!("{dumps}"));

        progress.phase("link");
        let folded = plan.folded();
        let (bytes, lag) = analyzed.write(plan).with_context(|| input.name())?;
        drop(analyzed);

        progress.phase("describe");
        let Described { program: bytes, companions } =
            debug::describe(&input, bytes, &Changes { folded, lag }, output, warner)?;

        progress.phase("verify");
        let attributes = input.attributes();
        let verify = || hotfold_verify::verify(&image, &Image::parse(&bytes)?);
        let (proof, pending) = rayon::join(verify, || Pending::holding(output, &bytes, &attributes));
        if let Err(refusal) = proof {
            if let Some(path) = developer::path_for_unproved() {
                Pending::holding(&path, &bytes, &attributes)?.commit()?;
                bail!("{}: it fails its proof: {refusal}", path.display());
            }
            fallback.refusals.push(refusal);
            continue;
        }

        let boot_image = template.map(|template| template.fill(&bytes, progress)).transpose()?;
        let (input_size, output_size) = match &boot_image {
            Some(image) => (image.model.len(), image.bytes.len() as u64),
            None => (input.metadata.len(), bytes.len() as u64),
        };

        progress.phase("write");
        let pending = pending?;
        companions.iter().chain(&boot_image).try_for_each(Companion::write)?;
        pending.commit()?;
        let cautions = fallback.warning(controls.plain.len()).into_iter().chain(cautions);
        cautions.for_each(|caution| progress.warn(&caution));
        return Ok(Outcome { stats, input_size, output_size });
    }
}

/// Why the attempts so far have failed.
#[derive(Default)]
struct Fallback {
    refusals: Vec<Refusal>,
}

impl Fallback {
    /// Gives each function that has failed once a plain copy, and pins each that has failed again. An error if the last
    /// refusal leaves nothing new to try.
    fn apply(&self, program: &mut Program, controls: &mut Controls) -> Result<()> {
        let mut is_hopeless = false;
        for refusal in &self.refusals {
            let functions = refusal
                .originals()
                .into_iter()
                .filter_map(|addr| program.function_at(addr))
                .map(|id| &program.functions[id]);
            let starts: BTreeSet<Addr> =
                functions.filter(|function| function.pin.is_none()).map(|function| function.span.start).collect();
            is_hopeless = starts.is_empty() || self.refusals.len() == MOST_ATTEMPTS;
            for start in starts.into_iter().filter(|&start| !controls.plain.insert(start)) {
                program.pin(Span::sized(start, 1), Pin::Unproved);
            }
        }
        match self.refusals.last().filter(|_| is_hopeless) {
            Some(refusal) => bail!(
                "nothing was written, since the result could not be proved right ({refusal}); if the file is intact, \
                 leave that code alone with --keep, and please report this"
            ),
            None => Ok(()),
        }
    }

    fn warning(&self, functions: usize) -> Option<String> {
        let first = self.refusals.first()?;
        Some(format!(
            "the proof failed for {functions} of the functions ({first}), so those are copied plainly or left alone"
        ))
    }
}
