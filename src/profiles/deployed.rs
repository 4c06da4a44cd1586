//! The binaries that a recording was made on, when those are not the one that is being optimized.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotfold_base::hex;
use hotfold_elf::Image;
use hotfold_formats::{SampledFile, Tally};
use hotfold_profile::locate;
use hotfold_records::Claims;

use super::sources::collect_files;
use crate::files::Input;

/// Two builds of one program have at least this share of their strings in common, counting those this long.
const COMMON_STRINGS: f64 = 0.3;
const MIN_STRING: usize = 6;
/// Nor is one more than this many times as large as the other.
const MAX_GROWTH: usize = 4;

/// A binary as it ran: an output of hotfold or BOLT, or another build.
pub(super) struct Deployed {
    pub file: Input,
    /// At its link-time addresses.
    pub tally: Tally,
    /// Whether `--profiled-binary` names this very file, and not just its directory.
    pub is_named: bool,
}

/// Which binary a file of a recording is.
#[derive(Clone, Copy)]
pub(super) enum Found {
    Target,
    Deployed(usize),
}

pub(super) struct Finder<'a> {
    target_path: &'a Path,
    target: &'a Image<'a>,
    pub deployed: Vec<Deployed>,
    /// How many of those were given, and not come across.
    given: usize,
    /// What is at each path that a recording has led to; none if it is no build of the target.
    visited: BTreeMap<PathBuf, Option<usize>>,
}

impl<'a> Finder<'a> {
    /// `given` are files, or directories of them.
    pub fn new(target_path: &'a Path, target: &'a Image<'a>, given: &[PathBuf]) -> Result<Self> {
        let mut deployed = Vec::new();
        for path in given {
            let (mut files, is_named) = (Vec::new(), !path.is_dir());
            collect_files(path, 0, &mut files)?;
            for file in files {
                match open_binary(&file) {
                    Ok(file) => deployed.push(Deployed { file, tally: Tally::default(), is_named }),
                    Err(error) if is_named => return Err(error).context("--profiled-binary"),
                    Err(_) => {}
                }
            }
        }
        Ok(Self { target_path, target, given: deployed.len(), deployed, visited: BTreeMap::new() })
    }

    /// The binary, and the file's tally at its link-time addresses.
    pub fn find(&mut self, file: &SampledFile) -> Option<(Found, Tally)> {
        let mut candidates: Vec<_> = (0..self.given).map(Found::Deployed).collect();
        // Records without a path are about the binary that was given for them.
        candidates.insert(if file.path.is_empty() { self.given } else { 0 }, Found::Target);
        let is_certain = !file.build_id.is_empty() && candidates.iter().any(|&found| self.is_file_of(file, found));
        if !is_certain {
            let recorded = PathBuf::from(file.path.strip_suffix(" (deleted)").unwrap_or(&file.path));
            let paths = [Some(self.target_path.into()), Some(recorded), cached(&file.build_id)];
            candidates.extend(paths.into_iter().flatten().filter_map(|path| self.visit(path)).map(Found::Deployed));
        }
        // Without a build id, an output and its original look alike, but only the output has the new code.
        let fitting = candidates.into_iter().filter(|&found| self.is_file_of(file, found));
        let fitting = fitting.take(if file.build_id.is_empty() && !file.path.is_empty() { usize::MAX } else { 1 });
        let tallies =
            fitting.filter_map(|found| Some((found, self.with_image(found, |image| locate::linked(file, image))?)));
        tallies.min_by_key(|(_, tally)| std::cmp::Reverse((tally.samples.total(), tally.runs.total())))
    }

    /// Whether `file` is probably a build of the target, to judge by its name.
    pub fn is_namesake(&self, file: &SampledFile) -> bool {
        has_same_stem(Path::new(file.name()), self.target_path) || file.is_kernel() && self.target.is_kernel()
    }

    fn with_image<T>(&self, found: Found, then: impl FnOnce(&Image) -> T) -> Option<T> {
        match found {
            Found::Target => Some(then(self.target)),
            Found::Deployed(index) => self.deployed[index].file.image().ok().map(|image| then(&image)),
        }
    }

    fn is_file_of(&self, file: &SampledFile, found: Found) -> bool {
        let (path, is_named) = match found {
            Found::Target => (self.target_path, false),
            Found::Deployed(index) => (&*self.deployed[index].file.path, self.deployed[index].is_named),
        };
        // The kernel reports the file that a link leads to. A copy that was given by name may have any.
        let paths = [Some(path.into()), path.canonicalize().ok()];
        let names = paths.iter().flatten().filter_map(|path: &PathBuf| path.file_name()?.to_str());
        let names: Vec<_> = names.chain((is_named && !file.mappings.is_empty()).then(|| file.name())).collect();
        self.with_image(found, |image| locate::is_file_of(file, image, &names)).unwrap_or(false)
    }

    fn visit(&mut self, path: PathBuf) -> Option<usize> {
        *self.visited.entry(path).or_insert_with_key(|path| {
            let file = open_binary(path).ok()?;
            let image = file.image().ok()?;
            let is_output = image.section(Claims::SECTION).is_some();
            let is_news = is_output || image.identity() != self.target.identity();
            let is_kin = image.machine == self.target.machine
                && image.is_library() == self.target.is_library()
                && (is_output || has_same_stem(path, self.target_path) || have_common_strings(&image, self.target));
            (is_news && is_kin).then(|| {
                self.deployed.push(Deployed { file, tally: Tally::default(), is_named: false });
                self.deployed.len() - 1
            })
        })
    }
}

fn open_binary(path: &Path) -> Result<Input> {
    let file = Input::open(path)?;
    file.image()?;
    Ok(file)
}

/// Where perf keeps a copy of the file with this build id. Old versions made that path the file itself.
fn cached(build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_at_checked(1)?;
    let cache = std::env::var_os("PERF_BUILDID_DIR")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".debug")))?;
    let entry = cache.join(".build-id").join(hex(first)).join(hex(rest));
    Some(if entry.is_dir() { entry.join("elf") } else { entry })
}

/// Whether two file names are the same but for their versions and extensions.
fn has_same_stem(a: &Path, b: &Path) -> bool {
    let [a, b] = [a, b].map(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.split('.')
            .next()
            .unwrap_or_default()
            .trim_end_matches(|c: char| c.is_ascii_digit() || "-_".contains(c))
            .to_owned()
    });
    a == b && !a.is_empty()
}

/// Far quicker than matching functions, for which a recording of a whole machine has too many files.
fn have_common_strings(a: &Image, b: &Image) -> bool {
    let [a, b] =
        [a, b].map(|image| image.section(".rodata").map(|section| image.contents(section)).unwrap_or_default());
    if a.len().max(b.len()) > MAX_GROWTH * a.len().min(b.len()) {
        return false;
    }
    let is_text = |text: &&[u8]| text.len() >= MIN_STRING && text.iter().all(|byte| (b'\t'..=b'~').contains(byte));
    let [a, b] = [a, b].map(|data| data.split(|&byte| byte == 0).filter(is_text).collect::<HashSet<_>>());
    a.intersection(&b).count() as f64 >= COMMON_STRINGS * a.len().max(b.len()) as f64
}
