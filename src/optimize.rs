use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotfold_records::Tallied;
use hotfold_rewrite::{Plan, Scramble};

use crate::analyzed::Analyzed;
use crate::pipeline::rewrite;
use crate::profiles::Loaded;
use crate::{Keep, Outcome, Profiles, Progress};

/// Writes a program again with a new layout.
#[derive(Clone, Debug)]
pub struct Optimize {
    pub input: PathBuf,
    pub output: PathBuf,
    pub layout: Layout,
    pub keep: Keep,
}

#[derive(Clone, Debug)]
pub enum Layout {
    /// The best one for these profiles.
    Profiled(Profiles),
    /// A random one, to test hotfold with. `trap_old` fills the old code that should be unreachable with traps.
    Scrambled { seed: u64, trap_old: bool },
}

impl Optimize {
    pub fn run(&self, progress: &dyn Progress) -> Result<Outcome> {
        let links = self.output.metadata().map_or(1, |replaced| replaced.nlink());
        let outcome =
            rewrite(&self.input, &self.output, &self.keep, progress, |analyzed| self.plan(analyzed, progress))?;
        if links > 1 {
            progress.warn(&format!(
                "{}: it had {links} hard links, and the others keep the old file; `hotfold apply` replaces all names",
                self.output.display()
            ));
        }
        Ok(outcome)
    }

    fn plan(&self, analyzed: &Analyzed, progress: &dyn Progress) -> Result<Plan> {
        match self.layout {
            Layout::Profiled(ref profiles) => {
                let (plan, counts) = plan_for(profiles, &self.input, analyzed, progress)?;
                rayon::spawn(move || drop(counts));
                Ok(plan)
            }
            Layout::Scrambled { seed, trap_old } => {
                progress.phase("scramble");
                analyzed.scramble(Scramble { seed, trap_old }).with_context(|| self.input.display().to_string())
            }
        }
    }
}

/// The plan for these profiles of the program at `input`, and the counts that it rests on.
pub(crate) fn plan_for(
    profiles: &Profiles,
    input: &Path,
    analyzed: &Analyzed,
    progress: &dyn Progress,
) -> Result<(Plan, Vec<Tallied>)> {
    let program = &analyzed.program;
    progress.phase("read profiles");
    let Loaded { profile, emphasis } = profiles.load(input, program, progress)?;
    progress.phase("infer");
    let matched = profiles.matched(profile, program, progress)?;
    profiles.warn_if_thin(&matched, progress);
    let fit = matched.stats();
    let functions = matched.settle(program, &emphasis);
    progress.phase("lay out");
    let mut plan = analyzed.optimize(&functions).with_context(|| input.display().to_string())?;
    plan.record_counts(program, &functions);
    plan.stats.0.extend(fit.0);
    Ok((plan, functions))
}
