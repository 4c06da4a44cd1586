//! A program or a kernel. The two are profiled alike, and planned and written each in its own way.

use anyhow::{Context, Result};
use hotfold_elf::Image;
use hotfold_kernel::Kernel;
use hotfold_program::{Options, Program};
use hotfold_records::{Lag, Tallied};
use hotfold_rewrite::{Accuracy, Controls, Plan, Scramble};

use crate::files::Input;
use crate::{Keep, Progress};

pub(crate) struct Analyzed<'a> {
    pub program: Program<'a>,
    kernel: Option<Kernel<'a>>,
}

impl<'a> Analyzed<'a> {
    pub fn new(image: &'a Image<'a>) -> Result<Self> {
        Self::with(image, &Options::default(), false)
    }

    fn with(image: &'a Image<'a>, options: &Options, is_forced: bool) -> Result<Self> {
        if !image.is_kernel() {
            return Ok(Self { program: Program::analyze_with(image, options)?, kernel: None });
        }
        let (kernel, program) = Kernel::analyze(image, options, is_forced)?;
        Ok(Self { program, kernel: Some(kernel) })
    }

    /// The program that `input` holds, with what the user wants left alone pinned.
    pub fn of(input: &Input, image: &'a Image<'a>, keep: &Keep, progress: &dyn Progress) -> Result<Self> {
        let kept = keep.find(image).with_context(|| input.name())?;
        let options = Options { skipped: kept.spans() };
        let analyzed = Self::with(image, &options, keep.force).with_context(|| input.name())?;
        kept.warn_of_unmatched(&analyzed.program, progress);
        Ok(analyzed)
    }

    pub fn optimize(&self, profile: &[Tallied], accuracy: Accuracy, controls: &Controls) -> Result<Plan> {
        Ok(match &self.kernel {
            Some(kernel) => kernel.optimize(&self.program, profile, accuracy, controls)?,
            None => hotfold_rewrite::optimize(&self.program, profile, accuracy, controls)?,
        })
    }

    /// A kernel's old code is always filled with traps.
    pub fn scramble(&self, options: Scramble, controls: &Controls) -> Result<Plan> {
        Ok(match &self.kernel {
            Some(kernel) => kernel.scramble(&self.program, options.seed, controls)?,
            None => hotfold_rewrite::scramble(&self.program, options, controls)?,
        })
    }

    pub fn write(&self, plan: Plan) -> Result<(Vec<u8>, Lag)> {
        Ok(match &self.kernel {
            Some(kernel) => (kernel.write(&self.program, &plan)?, Lag::default()),
            None => plan.write(&self.program)?,
        })
    }
}
