//! Which binary each file of a recording is: the one being optimized, an output of it, or another build.
//!
//! Samples are addresses, and mean nothing in another build. So a recorded file is taken for a binary only on proof (its
//! build id, else [its inode](super::evidence)) or on the user's word (`--profiled-binary FILE`). Names and sizes only
//! rule candidates out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hotfold_base::hex;
use hotfold_elf::Image;
use hotfold_formats::{SampledFile, Tally};
use hotfold_profile::locate;
use hotfold_records::AddressMap;

use super::evidence::{Lifetime, OnDisk};
use super::sources::collect_files;
use crate::debug::address_map_of;
use crate::files::Input;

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

/// A file on disk, and the binary that it is a copy of.
struct Candidate {
    found: Found,
    on_disk: OnDisk,
}

pub(super) struct Finder<'a> {
    target_path: &'a Path,
    target: &'a Image<'a>,
    pub deployed: Vec<Deployed>,
    /// The target, then the given binaries, then those that recordings have led to.
    candidates: Vec<Candidate>,
    visited: BTreeSet<PathBuf>,
}

impl<'a> Finder<'a> {
    /// `given` are files, or directories of them.
    pub fn new(target_path: &'a Path, target: &'a Image<'a>, given: &[PathBuf]) -> Result<Self> {
        let candidates = OnDisk::at(target_path).map(|on_disk| Candidate { found: Found::Target, on_disk });
        let candidates = candidates.into_iter().collect();
        let mut finder = Self { target_path, target, deployed: Vec::new(), candidates, visited: BTreeSet::new() };
        for path in given {
            let (mut files, is_named) = (Vec::new(), !path.is_dir());
            collect_files(path, 0, &mut files)?;
            for path in files {
                match open_binary(&path) {
                    Ok(file) => {
                        let found = finder.add_deployed(file, is_named);
                        finder.candidates.extend(OnDisk::at(&path).map(|on_disk| Candidate { found, on_disk }));
                    }
                    Err(error) if is_named => return Err(error).context("--profiled-binary"),
                    Err(_) => {}
                }
            }
        }
        Ok(finder)
    }

    /// For each file of one recording, its binary and its tally at that binary's link-time addresses.
    pub fn find(&mut self, files: &[SampledFile], recording: Lifetime) -> Vec<Option<(Found, Tally)>> {
        files.iter().for_each(|file| self.look_for(file));
        let mut binaries: Vec<_> = files.iter().map(|file| self.proven(file, recording)).collect();
        let is_open = |&index: &usize| binaries[index].is_empty() && !self.has_true_build_id(&files[index], recording);
        let open: Vec<_> = (0..files.len()).filter(is_open).collect();
        for (index, named) in self.vouched_for(files, &open, &binaries) {
            binaries[index] = named;
        }
        // Without a build id, an output and its original look alike, but only the output has the new code.
        let best = |(file, binaries): (&SampledFile, Vec<Found>)| {
            let linked = |found| Some((found, self.with_image(found, |image| locate::linked(file, image))?));
            let tallies = binaries.into_iter().filter_map(linked);
            tallies.min_by_key(|(_, tally)| std::cmp::Reverse((tally.samples.total(), tally.runs.total())))
        };
        files.iter().zip(binaries).map(best).collect()
    }

    /// Whether `file` is probably a build of the target, to judge by its name.
    pub fn is_namesake(&self, file: &SampledFile) -> bool {
        has_same_stem(Path::new(file.name()), self.target_path) || file.is_kernel() && self.target.is_kernel()
    }

    /// Whether the binary is the target, or an output that was made from it.
    pub fn holds_target(&self, found: Found) -> bool {
        self.original_id(found).is_some_and(|id| id == *self.target.identity())
    }

    pub fn is_copy_of_target(&self, binary: &Deployed) -> bool {
        binary.file.image().is_ok_and(|image| image.identity() == self.target.identity())
    }

    /// Whether the recording gives `file` a build id that can be trusted.
    pub fn has_true_build_id(&self, file: &SampledFile, recording: Lifetime) -> bool {
        let has_displaced = |it: &&Candidate| it.on_disk.has_displaced(file, recording);
        let mut successors = self.candidates.iter().filter(has_displaced);
        !file.build_id.is_empty() && !successors.any(|it| self.has_build_id_of(it.found, file))
    }

    fn has_build_id_of(&self, found: Found, file: &SampledFile) -> bool {
        self.with_image(found, |image| image.build_id().is_some_and(|id| file.has_build_id(id))) == Some(true)
    }

    /// The binaries that `file` is known to be.
    fn proven(&self, file: &SampledFile, recording: Lifetime) -> Vec<Found> {
        if self.has_true_build_id(file, recording) {
            let mut all = self.candidates.iter().map(|candidate| candidate.found);
            return all.find(|&found| self.has_build_id_of(found, file)).into_iter().collect();
        }
        // Pre-aggregated text says nothing of the file that it is about: it is about the one that was given for it.
        if file.path.is_empty() {
            return vec![
                self.deployed.iter().position(|binary| binary.is_named).map_or(Found::Target, Found::Deployed),
            ];
        }
        let mapped = self.candidates.iter().filter(|candidate| candidate.on_disk.was_mapped_as(file, recording));
        mapped.map(|candidate| candidate.found).filter(|&found| self.could_be(found, file)).collect()
    }

    /// Pairs the binaries that the user named with the `open` files, wherever only one pairing is possible.
    fn vouched_for(&self, files: &[SampledFile], open: &[usize], proven: &[Vec<Found>]) -> BTreeMap<usize, Vec<Found>> {
        let mut claimants = BTreeMap::<usize, Vec<Found>>::new();
        for (index, binary) in self.deployed.iter().enumerate().filter(|(_, binary)| binary.is_named) {
            let found = Found::Deployed(index);
            let is_accounted_for = proven.iter().flatten().any(|&other| self.identity(other) == self.identity(found));
            let fitting: Vec<_> = open.iter().copied().filter(|&file| self.could_be(found, &files[file])).collect();
            let has_its_name = |file: &SampledFile| binary.file.path.file_name() == Some(file.name().as_ref());
            let preferences: [&dyn Fn(&SampledFile) -> bool; 3] =
                [&has_its_name, &|file| self.is_namesake(file), &|_| true];
            let mut pools = preferences.iter().map(|prefers| fitting.iter().copied().filter(|&it| prefers(&files[it])));
            let pool: Vec<_> = pools.find(|pool| pool.clone().next().is_some()).into_iter().flatten().collect();
            // One file may be listed several times: as deleted and not, or with its generation and without.
            let key = |file: usize| (files[file].plain_path(), files[file].inode.map(|inode| inode.number));
            let inodes = pool.iter().filter_map(|&file| files[file].inode);
            let generations: BTreeSet<_> = inodes.map(|inode| inode.generation).filter(|&it| it != 0).collect();
            if !is_accounted_for && generations.len() <= 1 && pool.iter().all(|&file| key(file) == key(pool[0])) {
                pool.iter().for_each(|&file| claimants.entry(file).or_default().push(found));
            }
        }
        claimants.retain(|_, named| named.iter().all(|&it| self.original_id(it) == self.original_id(named[0])));
        // Of an output and its original, the output would not have been named unless it ran.
        let is_original = |found: &Found| self.original_id(*found) == self.identity(*found);
        claimants.values_mut().for_each(|named| named.sort_by_key(is_original));
        claimants
    }

    fn could_be(&self, found: Found, file: &SampledFile) -> bool {
        let fits = |image: &Image| file.is_kernel() == image.is_kernel() && locate::has_size_of(file, image);
        self.with_image(found, fits) == Some(true)
    }

    fn identity(&self, found: Found) -> Option<Vec<u8>> {
        self.with_image(found, |image| image.identity().into_owned())
    }

    fn original_id(&self, found: Found) -> Option<Vec<u8>> {
        let of_output = |image: &Image| address_map_of(image).ok().map(|map| map.original_id().to_vec());
        self.with_image(found, of_output)?.or_else(|| self.identity(found))
    }

    fn with_image<T>(&self, found: Found, then: impl FnOnce(&Image) -> T) -> Option<T> {
        match found {
            Found::Target => Some(then(self.target)),
            Found::Deployed(index) => self.deployed[index].file.image().ok().map(|image| then(&image)),
        }
    }

    fn add_deployed(&mut self, file: Input, is_named: bool) -> Found {
        self.deployed.push(Deployed { file, tally: Tally::default(), is_named });
        Found::Deployed(self.deployed.len() - 1)
    }

    /// Adds the places where `file` may be to the candidates: its path, here and for its processes, and perf's cache.
    fn look_for(&mut self, file: &SampledFile) {
        let recorded = Path::new(file.plain_path());
        self.visit(self.target_path.into(), self.target_path, None);
        if recorded.is_absolute() {
            self.visit(recorded.into(), recorded, None);
        }
        let is_found = |this: &Self| this.candidates.iter().any(|it| this.has_build_id_of(it.found, file));
        for pid in file.pids.iter().filter(|_| recorded.is_absolute()) {
            let program = PathBuf::from(format!("/proc/{pid}/exe"));
            let is_program = program
                .read_link()
                .is_ok_and(|path| path.to_string_lossy().trim_end_matches(" (deleted)") == file.plain_path());
            let way = if is_program { program } else { format!("/proc/{pid}/root{}", file.plain_path()).into() };
            if file.build_id.is_empty() || !is_found(self) {
                self.visit(way, recorded, Some(recorded));
            }
        }
        if let Some(path) = cached(&file.build_id).filter(|_| !is_found(self)) {
            self.visit(path, recorded, None);
        }
    }

    /// Makes the file at `path` a candidate, if it is the target, an output, or a binary whose `name` is like the
    /// target's. `seen_as` is its path for a process that has another root.
    fn visit(&mut self, path: PathBuf, name: &Path, seen_as: Option<&Path>) -> Option<()> {
        let file = self.visited.insert(path.clone()).then(|| open_binary(&path).ok())??;
        let (image, mut on_disk) = (file.image().ok()?, OnDisk::at(&path)?);
        let is_output = image.section(AddressMap::SECTION).is_some();
        let is_akin = image.machine == self.target.machine && image.is_library() == self.target.is_library();
        let is_target = !is_output && is_akin && image.identity() == self.target.identity();
        if !(is_target || is_akin && (is_output || has_same_stem(name, self.target_path))) {
            return None;
        }
        let found = if is_target { Found::Target } else { self.add_deployed(file, false) };
        on_disk.path = seen_as.map_or(on_disk.path, PathBuf::from);
        self.candidates.push(Candidate { found, on_disk });
        Some(())
    }
}

fn open_binary(path: &Path) -> Result<Input> {
    let file = Input::open(path)?;
    file.image()?;
    Ok(file)
}

/// Where perf keeps a copy of the file with this build id. Old versions made that path the file itself.
pub(crate) fn cached(build_id: &[u8]) -> Option<PathBuf> {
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
