use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_bundle::{Bundle, State};
use hotfold_elf::Image;
use hotfold_report::{Page, Row, Subject};

use crate::analyzed::Analyzed;
use crate::files::{Input, check_output};
use crate::optimize::Settled;
use crate::pending::Pending;
use crate::{Keep, Profiles, Progress, developer};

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

/// Writes one web page for all files of a bundle, from the profiles that they were tuned for.
#[derive(Clone, Debug)]
pub struct ReportBundle {
    pub bundle: PathBuf,
    pub output: PathBuf,
    /// What was left alone in tuning, which a bundle does not record.
    pub keep: Keep,
    /// As for [`Report`], over all files.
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
        check_output(&self.output)?;
        Pending::check_spares(&self.output, &self.input)?;
        let mut page = Page::empty();
        self.add_to(&mut page, &self.input.file_name().unwrap_or_default().to_string_lossy(), progress)?;
        write(&page, &self.output)
    }

    /// Returns the number of the file in the page.
    fn add_to(&self, page: &mut Page, name: &str, progress: &dyn Progress) -> Result<usize> {
        let input = Input::original(&self.input)?;
        let image = input.image()?;
        progress.phase("analyze");
        let analyzed = Analyzed::of(&input, &image, &self.keep, progress)?;
        let settled = Settled::load(&self.profiles, &self.input, &analyzed.program, progress)?;
        let plan = settled
            .plan(&analyzed, &developer::controls(&analyzed.program)?, progress)
            .with_context(|| input.name())?;

        progress.phase("link");
        let (stats, folded) = (&plan.stats.clone(), &plan.folded());
        let bytes = analyzed.write(plan).with_context(|| input.name())?.0;
        progress.phase("write");
        let output = &Image::parse(&bytes)?;
        let subject = Subject { name, program: &analyzed.program, profile: &settled.functions, output, stats, folded };
        Ok(page.add_file(&subject, self.max_size)?)
    }
}

impl ReportBundle {
    pub fn run(&self, progress: &dyn Progress) -> Result<Reported> {
        let bundle = Bundle::open(&self.bundle)?;
        ensure!(
            !bundle.files().is_empty(),
            "{}: it has no tuned file; `hotfold status` says why",
            self.bundle.display()
        );
        check_output(&self.output)?;
        let (mut page, mut numbers, mut rows) = (Page::empty(), HashMap::new(), Vec::new());
        for (index, entry) in bundle.files().iter().enumerate() {
            let name = entry.path.to_string_lossy().into_owned();
            if !numbers.contains_key(&entry.original) {
                // At its own path, the original also finds a debug file beside it.
                let input = if bundle.state(entry)? == State::Original {
                    entry.path.clone()
                } else {
                    bundle.original_file(entry)
                };
                Pending::check_spares(&self.output, &input)?;
                let room = self.max_size.saturating_sub(page.html.len()) / (bundle.files().len() - index);
                let (output, profiles, keep) =
                    (self.output.clone(), bundle.profile_file(entry).into(), self.keep.clone());
                let report = Report { input, output, profiles, keep, max_size: page.html.len() + room };
                numbers.insert(&entry.original, report.add_to(&mut page, &name, progress)?);
            }
            rows.push(Row {
                name,
                share: entry.share,
                result: "tuned".into(),
                file: numbers.get(&entry.original).copied(),
            });
        }
        let untuned = bundle.untuned().iter().cloned();
        rows.extend(untuned.map(|it| Row { name: it.name, share: it.share, result: it.reason, file: None }));
        rows.sort_by(|a, b| b.share.total_cmp(&a.share));
        page.add_application(&rows);
        write(&page, &self.output)
    }
}

fn write(page: &Page, output: &Path) -> Result<Reported> {
    let mut out = Pending::create(output)?;
    let written = out.writer().write_all(page.html.as_bytes());
    Ok(Reported { functions: page.functions, disassembled: page.disassembled, size: out.finish(written)? })
}
