//! Adds up profiles in BOLT's formats, and hotfold's counts files, without the binary.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hotfold_formats::Foreign;
use hotfold_formats::fdata::{Fdata, Site};
use hotfold_formats::yaml::{Block, Document, Function};
use hotfold_records::counts;

use crate::Progress;
use crate::files::{Input, check_output};
use crate::pending::Pending;
use crate::profiles::sources::collect_files;

/// A sum of profiles: BOLT's YAML if they were, and otherwise .fdata.
pub struct MergedProfile(Sum);

enum Sum {
    Fdata(Fdata),
    Yaml(Document),
}

impl MergedProfile {
    /// Reads files, and every file below directories.
    pub fn read(paths: &[PathBuf], progress: &dyn Progress) -> Result<Self> {
        let (mut files, mut total) = (Vec::new(), None::<Sum>);
        paths.iter().try_for_each(|path| collect_files(path, 0, &mut files))?;
        for file in files {
            let input = Input::open(&file)?;
            if input.bytes().is_empty() {
                progress.warn(&format!("{}: it is empty", input.name()));
                continue;
            }
            let profile = Sum::parse(input.bytes()).with_context(|| input.name())?;
            match &mut total {
                Some(total) => total.add(profile).with_context(|| input.name())?,
                None => total = Some(profile),
            }
        }
        let total =
            total.filter(|total| !matches!(total, Sum::Fdata(f) if f.branches.is_empty() && f.samples.is_empty()));
        total.map(Self).context("the profiles are empty; run the instrumented program on a workload first")
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        match &self.0 {
            Sum::Fdata(fdata) => fdata.write(out),
            Sum::Yaml(document) => document.write(out),
        }
    }

    /// The file appears whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        check_output(path)?;
        let mut out = Pending::create(path)?;
        let written = self.write(&mut out.writer());
        out.finish(written).map(drop)
    }
}

impl Sum {
    fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.starts_with(counts::MAGIC) {
            return Ok(Self::Fdata(hotfold_profile::bolt::counts_to_fdata(bytes)?));
        }
        const NEEDS_BINARY: &str = "this format needs the binary; merge it with `hotfold convert --format fdata`";
        ensure!(!bytes.starts_with(hotfold_profile::Profile::MAGIC), NEEDS_BINARY);
        match hotfold_formats::read(hotfold_formats::Input::new(bytes)?)? {
            Foreign::Fdata(fdata) => Ok(Self::Fdata(fdata)),
            Foreign::Yaml(document) => Ok(Self::Yaml(document)),
            Foreign::Recording(_) => bail!(NEEDS_BINARY),
        }
    }

    fn add(&mut self, other: Self) -> Result<()> {
        match (self, other) {
            (Self::Fdata(sum), Self::Fdata(other)) => add_fdata(sum, other),
            (Self::Yaml(sum), Self::Yaml(other)) => add_yaml(sum, other),
            _ => bail!("YAML and .fdata cannot be merged without the binary; use `hotfold convert`"),
        }
    }
}

const MIXED_KINDS: &str = "samples and branches cannot be merged without the binary; use `hotfold convert`";

fn add_fdata(sum: &mut Fdata, other: Fdata) -> Result<()> {
    let known: HashMap<_, _> = sum.names.clone().into_iter().zip(0..).collect();
    let intern = |name: String| {
        known.get(&name).copied().unwrap_or_else(|| {
            sum.names.push(name);
            sum.names.len() as u32 - 1
        })
    };
    let indices: Vec<u32> = other.names.into_iter().map(intern).collect();
    let renamed = |site: Site| site.map(|(name, offset)| (indices[name as usize], offset));
    sum.branches.add_mapped(&other.branches, |(from, to)| Some((renamed(from), renamed(to))));
    sum.samples.add_mapped(&other.samples, |site| Some(renamed(site)));
    ensure!(sum.branches.is_empty() || sum.samples.is_empty(), MIXED_KINDS);
    Ok(())
}

fn add_yaml(sum: &mut Document, other: Document) -> Result<()> {
    ensure!(sum.has_samples == other.has_samples, MIXED_KINDS);
    ensure!(sum.dfs_order == other.dfs_order, "it numbers blocks in another order than the profiles before it");
    let key = |function: &Function| function.name.clone();
    add_by_key(&mut sum.functions, other.functions, key, |sum, other| {
        let is_alike = (sum.id, sum.hash, sum.block_count) == (other.id, other.hash, other.block_count);
        ensure!(is_alike, "{:?} is of another build than in the profiles before it", sum.name);
        sum.executions = sum.executions.saturating_add(other.executions);
        add_by_key(&mut sum.blocks, other.blocks, |block| block.id, add_block)
    })
}

fn add_block(sum: &mut Block, other: Block) -> Result<()> {
    let add = |sum: &mut u64, count| {
        *sum = sum.saturating_add(count);
        Ok(())
    };
    (sum.executions, sum.events) =
        (sum.executions.saturating_add(other.executions), sum.events.saturating_add(other.events));
    add_by_key(&mut sum.calls, other.calls, |call| (call.offset, call.callee), |a, b| add(&mut a.count, b.count))?;
    add_by_key(&mut sum.successors, other.successors, |edge| edge.block, |a, b| add(&mut a.count, b.count))
}

/// Keeps the order of `sums`, and appends the items with new keys.
fn add_by_key<T, K: Ord>(
    sums: &mut Vec<T>,
    items: Vec<T>,
    key: impl Fn(&T) -> K,
    add: impl Fn(&mut T, T) -> Result<()>,
) -> Result<()> {
    let positions: BTreeMap<_, _> = sums.iter().map(&key).zip(0..).collect();
    for item in items {
        match positions.get(&key(&item)) {
            Some(&position) => add(&mut sums[position], item)?,
            None => sums.push(item),
        }
    }
    Ok(())
}
