//! Recordings, which may cover any number of builds of a program, rewritten or not.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use hotfold_base::hex;
use hotfold_formats::{DropReason, Dropped, Recording, SampledFile, Tally};
use hotfold_profile::{Kind, Prior, translation};
use hotfold_program::Program;
use hotfold_records::{AddressMap, BlockCounts, StoredMap};

use super::addresses::{Addresses, add_weighted};
use super::deployed::{Deployed, Finder, Found};
use super::sources::Source;
use crate::debug::address_map_of;
use crate::files::Input;

/// How many of a recording's files a message lists.
const LISTED_FILES: usize = 6;

pub(super) struct Recordings<'a> {
    finder: Finder<'a>,
    pub dropped: Dropped,
    /// The plain samples in the files that were found. Both count with the weights of their recordings.
    pub samples: u128,
}

impl<'a> Recordings<'a> {
    pub fn new(target: &Addresses<'a>, binaries: &[PathBuf]) -> Result<Self> {
        let finder = Finder::new(target.binary, target.program.image, binaries)?;
        Ok(Self { finder, dropped: Dropped::default(), samples: 0 })
    }

    /// Returns the kinds of tallies that it holds.
    pub fn add(&mut self, target: &mut Addresses, source: &Source, recording: &Recording) -> Result<Vec<Kind>> {
        let warn = |warning: &str| target.progress.warn(&format!("{}: {warning}", source.name()));
        recording.warnings.iter().for_each(|warning| warn(warning));
        let (mut kinds, mut missing) = (Vec::new(), Vec::new());
        let (lifetime, weighted) = (source.lifetime(), |count: u64| count.saturating_mul(source.weight));
        recording.dropped.iter().for_each(|(reason, count)| self.dropped.add(reason, weighted(count)));
        let found = self.finder.find(&recording.files, lifetime);
        let is_own = |found: &Option<(Found, Tally)>| found.as_ref().is_some_and(|it| self.finder.holds_target(it.0));
        let own: Vec<_> = recording.files.iter().zip(&found).filter(|it| is_own(it.1)).map(|it| it.0).collect();
        for (file, found) in recording.files.iter().zip(found) {
            let is_neighbour = !own.contains(&file) && own.iter().any(|own| are_neighbours(own, file));
            let Some((found, tally)) = found.filter(|_| !is_neighbour) else {
                let is_namesake = !is_neighbour && self.finder.is_namesake(file);
                let reason = if is_namesake { DropReason::UnknownBuild } else { DropReason::OtherFile };
                self.dropped.add(reason, weighted(file.sample_count));
                missing.extend(is_namesake.then_some(file));
                continue;
            };
            self.samples += u128::from(weighted(file.tally.samples.total()));
            let sum = match found {
                Found::Target => &mut target.recorded,
                Found::Deployed(index) => &mut self.finder.deployed[index].tally,
            };
            kinds.extend(add_weighted(sum, tally, source.weight));
        }
        if kinds.is_empty() {
            if let Some(file) = missing.iter().find(|file| !self.finder.has_true_build_id(file, lifetime)) {
                bail!(
                    "it has no samples of {} for certain: {} of them are in {}, but the recording lacks that file's \
                     build id, and no file here is known to be the one that ran; name a copy of the one that did with \
                     --profiled-binary",
                    target.binary.display(),
                    file.sample_count,
                    file.path.escape_debug()
                );
            }
            let build_id =
                target.program.image.build_id().map(|id| format!(" (build id {})", hex(id))).unwrap_or_default();
            bail!("it has no samples of {}{build_id}; {}", target.binary.display(), describe(recording));
        }
        for file in missing {
            let (count, file) = (file.sample_count, name(file));
            warn(&format!("{count} samples are unused; give a copy of {file} with --profiled-binary"));
        }
        Ok(kinds)
    }

    /// The binaries that `--profiled-binary` names and no recording covers. Naming the target itself is never a mistake.
    pub fn unused(&self) -> impl Iterator<Item = &Path> {
        let unused = self.finder.deployed.iter().filter(|binary| binary.is_named && binary.tally.is_empty());
        let unused = unused.filter(|binary| !self.finder.deployed.iter().any(|output| was_made_from(output, binary)));
        let unused = unused.filter(|binary| !self.finder.is_copy_of_target(binary));
        unused.map(|binary| &*binary.file.path)
    }

    /// Turns what was recorded on each binary into a profile of its original.
    pub fn attribute(self, target: &mut Addresses) -> Result<()> {
        let mut recorded = self.finder.deployed.iter().filter(|binary| !binary.tally.is_empty());
        recorded.try_for_each(|binary| attribute(binary, &self.finder.deployed, target))
    }
}

/// Files that one process mapped from different paths are no two builds of one program, even if they share a name.
fn are_neighbours(a: &SampledFile, b: &SampledFile) -> bool {
    a.plain_path() != b.plain_path() && a.pids.iter().any(|pid| b.pids.contains(pid))
}

/// Whether `output` is an optimized kernel, which alone does not hold its original, and `other` is that original.
fn was_made_from(output: &Deployed, other: &Deployed) -> bool {
    let (Ok(output), Ok(other)) = (output.file.image(), other.file.image()) else { return false };
    output.is_kernel() && address_map_of(&output).is_ok_and(|map| map.original_id() == &*other.identity())
}

fn attribute(binary: &Deployed, all: &[Deployed], target: &mut Addresses) -> Result<()> {
    let Deployed { file, tally, .. } = binary;
    let image = file.image()?;
    let map = image.section(AddressMap::SECTION).map(|section| StoredMap::parse(image.contents(section)));
    let map = map.transpose().with_context(|| file.name())?;
    let map = map.as_ref().map(StoredMap::view);
    let translated = |program: &Program| map.as_ref().map(|map| translation::from_copies(tally, map, program));
    let prior = image.section(BlockCounts::SECTION).filter(|_| !tally.samples.is_empty());
    let prior =
        prior.map(|section| BlockCounts::parse(image.contents(section))).transpose().with_context(|| file.name())?;
    let prior = prior.zip(map.as_ref()).map(|(counts, map)| Prior::new(counts, map));
    let own: Option<Tally> = match &map {
        Some(map) if map.original_id == &*target.program.image.identity() => translated(target.program),
        None if translation::is_bolt_output_of(&image, target.program.image) => {
            Some(translation::from_bolt(tally, &image, target.program.image).with_context(|| file.name())?)
        }
        _ => None,
    };
    if let Some(own) = own {
        add_weighted(&mut target.recorded, own, 1);
        target.priors.extend(prior);
        return Ok(());
    }
    let original = all.iter().find(|other| was_made_from(binary, other)).unwrap_or(binary);
    target.on_other_build(&Input::original(&original.file.path)?, |build| {
        build.recorded = translated(build.program).unwrap_or_else(|| tally.clone());
        build.priors.extend(prior);
        Ok(())
    })
}

fn name(file: &SampledFile) -> String {
    let build_id =
        if file.build_id.is_empty() { "no build id".into() } else { format!("build id {}", hex(&file.build_id)) };
    format!("{} ({build_id})", file.path.escape_debug())
}

/// What a recording does hold.
fn describe(Recording { files, dropped, .. }: &Recording) -> String {
    if let Some((_, count)) = dropped.iter().find(|&(reason, _)| reason == DropReason::NoFile && files.is_empty()) {
        return format!(
            "it does not say which files its {count} samples are in, as when --overwrite has overwritten that; record \
             with a larger buffer (-m), or with -p while the program runs on"
        );
    }
    if files.is_empty() {
        return "it has none of any file, so record while the program is busy".into();
    }
    let line = |file: &SampledFile| format!("\n  {:>9}  {}", file.sample_count, name(file));
    let more =
        files.len().checked_sub(LISTED_FILES).filter(|&more| more > 0).map(|more| format!("\n  and {more} more"));
    let list: String = files.iter().take(LISTED_FILES).map(line).chain(more).collect();
    format!(
        "it has samples of:{list}\nIf one of those is a build of this program, give a copy of it with --profiled-binary."
    )
}
