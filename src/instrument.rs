use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hotfold_profile::bolt::Names;
use hotfold_program::{Pin, Program};
use hotfold_rewrite::{Accuracy, Instrumentation, instrument};

use crate::analyzed::Analyzed;
use crate::optimize::Settled;
use crate::pipeline::rewrite;
use crate::{Keep, Outcome, Profiles, Progress};

/// Writes a copy of a program that counts what it runs.
#[derive(Clone, Debug, Default)]
pub struct Instrument {
    pub input: PathBuf,
    pub output: PathBuf,
    /// The file or directory that the counts go to. By default, the output's path with `.counts` added.
    pub counts: Option<PathBuf>,
    /// Makes the counts of threads exact, at several times the cost.
    pub atomic: bool,
    /// Earlier profiles, of this build or of others. If there are any, the output is optimized for them.
    pub profiles: Profiles,
    /// Whether threads or forked processes will run at once. By default, the program and the profiles tell.
    pub concurrent: Option<bool>,
    pub keep: Keep,
}

impl Instrument {
    /// The absolute path that the output will count into, unless `$HOTFOLD_COUNTS` names another.
    pub fn counts_path(&self) -> Result<PathBuf> {
        let path = self.counts.clone().unwrap_or_else(|| self.output.with_added_extension("counts"));
        std::path::absolute(&path).with_context(|| format!("{}: not a usable path for the counts", path.display()))
    }

    pub fn run(&self, progress: &dyn Progress) -> Result<Outcome> {
        let counts_path = self.counts_path()?.into_os_string().into_encoded_bytes();
        let mut settled = None;
        rewrite(&self.input, &self.output, None, &self.keep, progress, |Analyzed { program, .. }, controls| {
            require_movable_code(program).with_context(|| self.input.display().to_string())?;
            if settled.is_none() && !self.profiles.paths.is_empty() {
                settled = Some(Settled::load(&self.profiles, &self.input, program, progress)?);
            }
            progress.phase("add counters");
            let options = Instrumentation {
                counts_path: counts_path.clone(),
                atomic: self.atomic,
                is_concurrent: self.concurrent,
                name_suffixes: Names::new(program).suffixes(),
            };
            let (profile, accuracy) =
                settled.as_ref().map_or((&[][..], Accuracy::Measured), |it| (&it.functions, it.accuracy));
            let mut plan = instrument(program, profile, accuracy, &options, controls)
                .with_context(|| self.input.display().to_string())?;
            plan.stats.0.extend(settled.iter().flat_map(|settled| settled.fit.0.clone()));
            Ok(plan)
        })
    }
}

/// Spares the user a training run that could gain nothing.
fn require_movable_code(program: &Program) -> Result<()> {
    if program.image.is_kernel() {
        bail!("a kernel cannot be instrumented; sample it with `perf record -a` or `hotfold record --kernel`");
    }
    if program.functions.iter().any(|function| function.pin.is_none()) {
        return Ok(());
    }
    match program.functions.iter().find_map(|function| function.pin?.language()) {
        Some(language) => {
            bail!("it holds only {language} code, which cannot move: its runtime knows frames by address")
        }
        None if program.functions.iter().any(|function| function.pin == Some(Pin::Gprof)) => {
            bail!("it was linked with -pg, and gprof would lose the calls in code that moves; build it without")
        }
        None => bail!("it has no function that can be moved"),
    }
}
