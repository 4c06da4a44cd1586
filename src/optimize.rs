use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotfold_program::Program;
use hotfold_records::{Stats, Tallied};
use hotfold_rewrite::{Accuracy, Controls, Plan, Scramble};

use crate::analyzed::Analyzed;
use crate::boot_image::{Template, vmlinux_beside};
use crate::files::Input;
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

/// Optimizes a kernel, and writes a boot image of it.
#[derive(Clone, Debug)]
pub struct OptimizeBootImage {
    /// Its input is the `vmlinux`, and its output the new boot image.
    pub kernel: Optimize,
    /// The boot image of the same build.
    pub boot_image: PathBuf,
}

impl OptimizeBootImage {
    pub fn run(&self, progress: &dyn Progress) -> Result<Outcome> {
        progress.phase("unpack");
        let file = Input::open(&self.boot_image)?;
        let template = Template::read(&file, &self.kernel.input, &self.kernel.output)?;
        Optimize { output: self.vmlinux(), ..self.kernel.clone() }.write(Some(&template), progress)
    }

    /// Where the `vmlinux` of the new image is written, with its symbols and debug information.
    pub fn vmlinux(&self) -> PathBuf {
        vmlinux_beside(&self.kernel.output)
    }
}

impl Optimize {
    pub fn run(&self, progress: &dyn Progress) -> Result<Outcome> {
        self.write(None, progress)
    }

    fn write(&self, template: Option<&Template>, progress: &dyn Progress) -> Result<Outcome> {
        let (links, mut settled) = (self.output.metadata().map_or(1, |replaced| replaced.nlink()), None);
        let outcome = rewrite(&self.input, &self.output, template, &self.keep, progress, |analyzed, controls| {
            let plan = match self.layout {
                Layout::Profiled(ref profiles) => match &mut settled {
                    Some(settled) => settled,
                    none => none.insert(Settled::load(profiles, &self.input, &analyzed.program, progress)?),
                }
                .plan(analyzed, controls, progress),
                Layout::Scrambled { seed, trap_old } => {
                    progress.phase("scramble");
                    analyzed.scramble(Scramble { seed, trap_old }, controls)
                }
            };
            plan.with_context(|| self.input.display().to_string())
        })?;
        rayon::spawn(move || drop(settled));
        if links > 1 {
            progress.warn(&format!(
                "{}: it had {links} hard links, and the others keep the old file; `hotfold apply` replaces all names",
                self.output.display()
            ));
        }
        Ok(outcome)
    }
}

/// The counts that profiles come to for one program.
pub(crate) struct Settled {
    pub functions: Vec<Tallied>,
    pub accuracy: Accuracy,
    /// How well the profiles fit it.
    pub fit: Stats,
}

impl Settled {
    pub fn load(profiles: &Profiles, input: &Path, program: &Program, progress: &dyn Progress) -> Result<Self> {
        progress.phase("read profiles");
        let Loaded { profile, emphasis } = profiles.load(input, program, progress)?;
        progress.phase("infer");
        let matched = profiles.matched(profile, program, progress)?;
        profiles.warn_if_thin(&matched, progress);
        let fit = matched.stats();
        let accuracy = if matched.has_only_samples() { Accuracy::Estimated } else { Accuracy::Measured };
        Ok(Self { functions: matched.settle(program, &emphasis), accuracy, fit })
    }

    pub fn plan(&self, analyzed: &Analyzed, controls: &Controls, progress: &dyn Progress) -> Result<Plan> {
        progress.phase("lay out");
        let mut plan = analyzed.optimize(&self.functions, self.accuracy, controls)?;
        plan.stats.0.extend(self.fit.0.clone());
        Ok(plan)
    }
}
