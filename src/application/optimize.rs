//! Tunes the files that recordings name.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_base::hex;
use hotfold_bundle::{Bundle, Draft};
use hotfold_formats::SampledFile;

use super::assembly::Assembly;
use super::choice;
use crate::profiles::{cached, sources::collect_files};
use crate::record::build_id_of;
use crate::survey::{BusyFile, Census};
use crate::{Keep, Profiles, Progress, mirror};

/// Writes a bundle with the files in which recordings show time being spent, as far as they gain.
#[derive(Clone, Debug, Default)]
pub struct OptimizeApplication {
    /// The directory of the bundle. An older bundle there is replaced.
    pub output: PathBuf,
    /// Recordings: perf.data or pprof. Their `binaries` may also be root file systems, such as an unpacked image.
    pub profiles: Profiles,
    /// Code to leave alone, in every file.
    pub keep: Keep,
}

impl OptimizeApplication {
    pub fn run(&self, progress: &dyn Progress) -> Result<Bundle> {
        let (draft, scratch) = (Draft::create(&self.output)?, mirror::scratch()?);
        progress.phase("read profiles");
        let (mut census, mut arguments) = (Census::default(), Vec::new());
        self.with_input_saved(scratch.path())?.for_each_recording(|argument, weight, recording| {
            census.add(recording, weight);
            arguments.push(argument);
        })?;
        let shares = census.shares(None);
        ensure!(
            !shares.files.is_empty(),
            "{}: no sample lies in a file; record while the program is busy",
            self.profiles.names()
        );

        let pids: BTreeSet<_> = shares.files.iter().flat_map(|file| file.pids.iter().copied()).collect();
        let running: Vec<_> =
            pids.into_iter().filter(|pid| Path::new(&format!("/proc/{pid}/root/")).exists()).collect();
        let mut held = Vec::new();
        let (candidates, untuned) =
            choice::choose(&shares, &draft, |file| self.locate(file, &running).map(|way| lasting(way, &mut held)));
        if let Some(missed) = untuned.iter().find(|row| row.reason.starts_with(NOT_FOUND)) {
            let way_out = "name a copy, or the root file system that it ran in, with --profiled-binary";
            let message = format!("{}: {}; {way_out}", missed.name.escape_debug(), missed.reason);
            ensure!(!candidates.is_empty(), message);
            progress.warn(&message);
        }
        let mut assembly = Assembly::new(draft, untuned, &self.keep, progress);
        for candidate in &candidates {
            let is_used = |index: &usize| candidate.recordings.contains(index);
            let paths = (0..arguments.len()).filter(is_used).map(|index| arguments[index].clone()).collect();
            // A file without a build id is taken for the one that ran only on the user's word.
            let is_given = self.profiles.binaries.iter().any(|given| candidate.input.starts_with(given));
            let binaries = Vec::from_iter(is_given.then(|| candidate.input.clone()));
            let recordings = Profiles { paths, binaries, max_stale: self.profiles.max_stale };
            assembly.add_sampled(candidate, &recordings, shares.samples)?;
        }
        assembly.finish()
    }

    /// Each file reads the recordings again, which standard input does not allow.
    fn with_input_saved(&self, scratch: &Path) -> Result<Profiles> {
        let (mut profiles, saved) = (self.profiles.clone(), scratch.join("standard input"));
        for path in profiles.paths.iter_mut().filter(|path| path.as_os_str() == "-") {
            let copied = File::create(&saved).and_then(|mut file| std::io::copy(&mut std::io::stdin(), &mut file));
            copied.with_context(|| mirror::cannot_write(scratch))?;
            *path = saved.clone();
        }
        Ok(profiles)
    }

    /// Looks among the given files, at the file's path here, in containers, and in perf's cache. The file's own
    /// processes may have ended, so the containers of all recorded processes that are `running` count.
    fn locate(&self, file: &BusyFile, running: &[u32]) -> Result<PathBuf, String> {
        let (given, inner) = (&self.profiles.binaries, file.path.strip_prefix("/").unwrap_or(&file.path));
        let in_roots = given.iter().filter(|it| it.is_dir()).map(|root| root.join(inner));
        let in_containers =
            file.pids.iter().chain(running).map(|pid| Path::new(&format!("/proc/{pid}/root")).join(inner));
        let anywhere_given = given.iter().flat_map(|given| {
            let mut files = Vec::new();
            _ = collect_files(given, 0, &mut files);
            files
        });
        let found = if file.build_id.is_empty() {
            let namesakes = anywhere_given.filter(|path| path.file_name() == file.path.file_name());
            let is_own_view = |path: &PathBuf| is_same_file(path, &file.path);
            let mut ways =
                in_roots.chain(namesakes).chain(in_containers.filter(|it| !is_own_view(it))).chain([file.path.clone()]);
            ways.find(|path| path.is_file())
        } else {
            let programs = file.pids.iter().map(|pid| PathBuf::from(format!("/proc/{pid}/exe")));
            let recorded = SampledFile { build_id: file.build_id.clone(), ..SampledFile::default() };
            let ways =
                in_roots.chain([file.path.clone()]).chain(in_containers).chain(programs).chain(cached(&file.build_id));
            ways.chain(anywhere_given).find(|path| build_id_of(path).is_some_and(|id| recorded.has_build_id(&id)))
        };
        let build_id =
            if file.build_id.is_empty() { String::new() } else { format!(" (build id {})", hex(&file.build_id)) };
        found.ok_or_else(|| format!("{NOT_FOUND}{build_id}"))
    }
}

const NOT_FOUND: &str = "the file that ran was not found";

/// A way through another process ends with that process. This one lasts as long as the file is `held`.
fn lasting(way: PathBuf, held: &mut Vec<File>) -> PathBuf {
    let Some(file) = way.starts_with("/proc").then(|| File::open(&way).ok()).flatten() else { return way };
    let way = format!("/proc/self/fd/{}", file.as_raw_fd());
    held.push(file);
    way.into()
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    matches!([a, b].map(Path::metadata), [Ok(a), Ok(b)] if (a.dev(), a.ino()) == (b.dev(), b.ino()))
}
