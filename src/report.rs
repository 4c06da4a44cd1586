use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use hotfold_elf::Image;
use hotfold_report::Subject;

use crate::analyzed::Analyzed;
use crate::files::{Input, check_output};
use crate::optimize::plan_for;
use crate::pending::Pending;
use crate::{Keep, Profiles, Progress};

/// Writes a web page that shows what [`Optimize`](crate::Optimize) does with the same program and profiles.
#[derive(Clone, Debug)]
pub struct Report {
    pub input: PathBuf,
    pub output: PathBuf,
    pub profiles: Profiles,
    pub keep: Keep,
    /// In bytes. To fit, the coldest functions lose their disassembly, and then their flow graphs.
    pub max_size: usize,
}

/// What the written page holds.
#[derive(Clone, Copy, Debug)]
pub struct Reported {
    /// How many functions ran.
    pub functions: usize,
    /// How many of them, from the hottest down, come with their disassembly.
    pub disassembled: usize,
    pub size: u64,
}

impl Report {
    pub fn run(&self, progress: &dyn Progress) -> Result<Reported> {
        let input = Input::original(&self.input)?;
        let image = input.image()?;
        check_output(&self.output)?;
        Pending::check_spares(&self.output, &self.input)?;
        progress.phase("analyze");
        let mut analyzed = Analyzed::new(&image).with_context(|| input.name())?;
        analyzed.program.debugged = crate::debug::described_code(&input, &image);
        self.keep.apply(&mut analyzed.program, progress).with_context(|| input.name())?;
        let (plan, profile) = plan_for(&self.profiles, &self.input, &analyzed, progress)?;

        progress.phase("link");
        let (stats, sharers) = (&plan.stats.clone(), &plan.sharers());
        let bytes = analyzed.write(plan).with_context(|| input.name())?;
        progress.phase("write");
        let (name, output) = (&self.input.file_name().unwrap_or_default().to_string_lossy(), &Image::parse(&bytes)?);
        let subject = Subject { name, program: &analyzed.program, profile: &profile, output, stats, sharers };
        let page = hotfold_report::render(&subject, self.max_size)?;
        let mut out = Pending::create(&self.output)?;
        let written = out.writer().write_all(page.html.as_bytes());
        Ok(Reported { functions: page.functions, disassembled: page.disassembled, size: out.finish(written)? })
    }
}
