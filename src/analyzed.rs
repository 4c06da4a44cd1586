//! A program or a kernel. The two are profiled alike, and planned and written each in its own way.

use anyhow::Result;
use hotfold_elf::Image;
use hotfold_kernel::Kernel;
use hotfold_program::Program;
use hotfold_records::Tallied;
use hotfold_rewrite::{Plan, Scramble};

/// For hotfold's tests. Their programs are often too small to gain, and are there to see their functions copied.
const COPY_ALL: &str = "HOTFOLD_COPY_ALL";

pub(crate) struct Analyzed<'a> {
    pub program: Program<'a>,
    kernel: Option<Kernel<'a>>,
}

impl<'a> Analyzed<'a> {
    pub fn new(image: &'a Image<'a>) -> Result<Self> {
        if !image.is_kernel() {
            return Ok(Self { program: Program::analyze(image)?, kernel: None });
        }
        let (kernel, program) = Kernel::analyze(image)?;
        Ok(Self { program, kernel: Some(kernel) })
    }

    pub fn optimize(&self, profile: &[Tallied]) -> Result<Plan> {
        Ok(match &self.kernel {
            Some(kernel) => kernel.optimize(&self.program, profile)?,
            None if std::env::var_os(COPY_ALL).is_some_and(|value| value == "1") => {
                Plan::optimize_all(&self.program, profile)?
            }
            None => Plan::optimize(&self.program, profile)?,
        })
    }

    /// A kernel's old code is always filled with traps.
    pub fn scramble(&self, options: Scramble) -> Result<Plan> {
        Ok(match &self.kernel {
            Some(kernel) => kernel.scramble(&self.program, options.seed)?,
            None => Plan::scramble(&self.program, options)?,
        })
    }

    pub fn write(&self, plan: Plan) -> Result<Vec<u8>> {
        Ok(match &self.kernel {
            Some(kernel) => kernel.write(&self.program, &plan)?,
            None => plan.write(&self.program)?,
        })
    }
}
