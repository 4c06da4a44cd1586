//! Which of the files that took time are worth tuning.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use hotfold_bundle::{Bundle, Draft, Fingerprint, Untuned, backup_of};
use hotfold_elf::Image;

use crate::debug::address_map_of;
use crate::files::Input;
use crate::survey::{BusyFile, Shares};

/// A file gains a tenth of its own time or so. Below this share, nobody could measure that.
pub(super) const SMALLEST_SHARE: f64 = 0.01;
/// Copies of one file add up, so those down to this share are looked at.
const SMALLEST_PART: f64 = 0.001;

/// One original, which may lie at several paths.
pub(super) struct Candidate {
    /// The paths, with their shares.
    pub places: Vec<(PathBuf, f64)>,
    /// What to rewrite: the original, or else the installed output that holds it.
    pub input: PathBuf,
    /// An exact copy of the original.
    pub source: PathBuf,
    pub original: Fingerprint,
    /// An earlier tuning that lies in the original's place.
    pub installed: Option<Fingerprint>,
    /// The indices of the recordings that have samples of it.
    pub recordings: Vec<usize>,
}

impl Candidate {
    pub fn path(&self) -> &Path {
        &self.places[0].0
    }

    pub fn share(&self) -> f64 {
        self.places.iter().map(|place| place.1).sum()
    }

    pub fn is_c_library(&self) -> bool {
        let name = self.path().file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libc.so") || name.starts_with("libc-2.")
    }

    pub fn left_alone(&self, reason: &str) -> Untuned {
        untuned(self.path(), self.share(), reason)
    }
}

fn untuned(name: &Path, share: f64, reason: &str) -> Untuned {
    Untuned { name: name.to_string_lossy().into(), share, reason: reason.into() }
}

/// Returns the candidates, and a row for all the other time. `locate` gives a path at which a file can be read as it
/// ran, or else the reason to leave it alone.
pub(super) fn choose(
    shares: &Shares,
    draft: &Draft,
    mut locate: impl FnMut(&BusyFile) -> Result<PathBuf, String>,
) -> (Vec<Candidate>, Vec<Untuned>) {
    let (mut candidates, mut rows, mut small) = (Vec::<Candidate>::new(), Vec::new(), Vec::new());
    for file in &shares.files {
        if file.share < SMALLEST_PART {
            small.push(file.share);
            continue;
        }
        let is_taken = candidates.iter().flat_map(|it| &it.places).any(|place| place.0 == file.path);
        let examined = match is_taken {
            true => Err("another build at that path took more time".into()),
            false => {
                locate(file).and_then(|found| examine(file, &found, draft).map_err(|error| reason(&error, &found)))
            }
        };
        match examined {
            Ok(new) => match candidates.iter_mut().find(|other| other.original == new.original) {
                Some(other) => {
                    other.places.extend(new.places);
                    other.recordings.extend(new.recordings);
                    other.installed = other.installed.take().or(new.installed);
                }
                None => candidates.push(new),
            },
            Err(_) if file.share < SMALLEST_SHARE => small.push(file.share),
            Err(reason) => rows.push(untuned(&file.path, file.share, &reason)),
        }
    }
    small.extend(candidates.extract_if(.., |it| it.share() < SMALLEST_SHARE).map(|it| it.share()));

    rows.extend(small_files(&small));
    let kernel_reason = if shares.kernel.is_some() { "not part of the application" } else { "not recorded" };
    rows.push(untuned("the kernel".as_ref(), shares.kernel.unwrap_or(0.0), kernel_reason));
    rows.push(untuned("generated code".as_ref(), shares.generated, "it lies in no file"));
    (candidates, rows)
}

/// One row for all the files with these shares.
pub(super) fn small_files(shares: &[f64]) -> Option<Untuned> {
    let name = format!("{} other file{}", shares.len(), if shares.len() == 1 { "" } else { "s" });
    (!shares.is_empty()).then(|| untuned(name.as_ref(), shares.iter().sum(), "each takes under 1% of the time"))
}

/// The message of an error about the file at `path`, for a row that names the file already.
pub(super) fn reason(error: &anyhow::Error, path: &Path) -> String {
    let message = format!("{error:#}");
    message.strip_prefix(&format!("{}: ", path.display())).unwrap_or(&message).into()
}

pub(super) fn examine(file: &BusyFile, found: &Path, draft: &Draft) -> Result<Candidate> {
    let input = Input::open(found)?;
    let image = input.image()?;
    ensure!(!draft.replaces(&file.path), "it lies in the bundle that is being replaced");
    ensure!(!is_loader(&file.path), "it is the dynamic loader");

    let current = Fingerprint::of_file(found)?;
    let (places, recordings, found) =
        (vec![(file.path.clone(), file.share)], file.recordings.clone(), found.to_owned());
    Ok(match exact_original(&image, &found, &current, draft.previous()) {
        Some(source) => {
            // Only a backup has the original's attributes, and finds a debug file that lies beside it.
            let input = if source == backup_of(&found) { source.clone() } else { found };
            let original = Fingerprint::of_file(&source)?;
            Candidate { places, input, source, original, installed: Some(current), recordings }
        }
        None => {
            Candidate { places, input: found.clone(), source: found, original: current, installed: None, recordings }
        }
    })
}

/// The kernel loads it by itself, so tracing cannot put another in its place. And every program needs it to start.
fn is_loader(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.contains(".so") && ["ld-linux", "ld-musl", "ld-2.", "ld.so"].iter().any(|start| name.starts_with(start))
}

/// If the file at `path` is an installed output, a copy of what it was made from: its backup, or the older bundle's.
fn exact_original(image: &Image, path: &Path, current: &Fingerprint, previous: Option<&Bundle>) -> Option<PathBuf> {
    let map = address_map_of(image).ok()?;
    let is_its_original = |copy: &PathBuf| {
        let identity = Input::open(copy).ok().and_then(|copy| Some(copy.image().ok()?.identity().into_owned()));
        identity.is_some_and(|identity| identity == map.original_id())
    };
    let stored = previous.and_then(|bundle| {
        let entry = bundle.files().iter().find(|entry| entry.tuned == *current || entry.earlier.contains(current))?;
        Some(bundle.original_file(entry))
    });
    Some(backup_of(path)).filter(is_its_original).or(stored.filter(|copy| copy.is_file()))
}
