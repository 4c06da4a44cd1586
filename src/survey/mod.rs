//! Where a command spends its processor time: in which files, in the kernel, or in code that it generates.

mod sampling;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use hotfold_formats::{DropReason, Recording, SampledFile};

pub(crate) use self::sampling::{INTERRUPTED, Sampled, sample};

/// Shares of the whole time, which add up to 1.
#[derive(Debug, Default)]
pub(crate) struct Shares {
    /// The busiest first.
    pub files: Vec<BusyFile>,
    /// `None` if that was not measured.
    pub kernel: Option<f64>,
    pub generated: f64,
    pub samples: u64,
}

#[derive(Debug, Default)]
pub(crate) struct BusyFile {
    /// As its process saw it.
    pub path: PathBuf,
    pub share: f64,
    pub is_deleted: bool,
    /// Empty if unknown.
    pub build_id: Vec<u8>,
    /// Some of the processes that mapped it.
    pub pids: Vec<u32>,
    /// The indices of the recordings that have it.
    pub recordings: Vec<usize>,
}

/// Sums up recordings, one at a time.
#[derive(Default)]
pub(crate) struct Census {
    files: BTreeMap<(String, Vec<u8>), BusyFile>,
    kernel: Option<f64>,
    generated: f64,
    samples: u64,
    recordings: usize,
}

impl Census {
    pub fn add(&mut self, recording: &Recording, weight: u64) {
        let in_no_file = recording.dropped.iter().find(|dropped| dropped.0 == DropReason::NoFile).map_or(0, |it| it.1);
        self.generated += in_no_file as f64 * weight as f64;
        self.samples = self.samples.saturating_add(in_no_file);
        for file in &recording.files {
            self.add_file(file, file.sample_count as f64 * weight as f64);
            self.samples = self.samples.saturating_add(file.sample_count);
        }
        self.recordings += 1;
    }

    fn add_file(&mut self, file: &SampledFile, time: f64) {
        let path = file.plain_path();
        let is_anonymous =
            ["/memfd:", "/SYSV", "/dev/zero", "[anon", "[heap", "[stack"].iter().any(|it| path.starts_with(it));
        let is_perf_map = file.name().starts_with("perf-") && path.ends_with(".map");
        if is_anonymous || is_perf_map || path.is_empty() {
            self.generated += time;
        } else if !path.starts_with('/') || file.name().split('.').skip(1).any(|extension| extension == "ko") {
            // The kernel's own mappings have names in brackets, the vDSO among them.
            *self.kernel.get_or_insert(0.0) += time;
        } else {
            let busy = self.files.entry((file.path.clone(), file.build_id.clone())).or_insert_with(|| BusyFile {
                path: undo_lossy(path),
                is_deleted: file.is_deleted(),
                build_id: file.build_id.clone(),
                ..BusyFile::default()
            });
            busy.share += time;
            busy.pids.extend(&file.pids);
            if busy.recordings.last() != Some(&self.recordings) {
                busy.recordings.push(self.recordings);
            }
        }
    }

    /// `unsampled_kernel` is the kernel's share by another measure, if only user code was sampled.
    pub fn shares(self, unsampled_kernel: Option<f64>) -> Shares {
        let mut files: Vec<_> = self.files.into_values().collect();
        let total = files.iter().map(|file| file.share).sum::<f64>() + self.generated + self.kernel.unwrap_or(0.0);
        let scale = if total > 0.0 { (1.0 - unsampled_kernel.unwrap_or(0.0)) / total } else { 0.0 };
        files.sort_by(|a, b| b.share.total_cmp(&a.share));
        files.iter_mut().for_each(|file| file.share *= scale);
        let kernel =
            [self.kernel.map(|time| time * scale), unsampled_kernel].into_iter().flatten().reduce(|a, b| a + b);
        Shares { files, kernel, generated: self.generated * scale, samples: self.samples }
    }
}

/// A recording's paths are text, with a replacement character for each byte that is not UTF-8. The directories tell
/// what stood there.
fn undo_lossy(text: &str) -> PathBuf {
    Path::new(text).iter().fold(PathBuf::new(), |path, part| {
        let is_lossy = part.to_string_lossy().contains(char::REPLACEMENT_CHARACTER);
        let names = is_lossy.then(|| path.read_dir().ok()).flatten().into_iter().flatten().flatten();
        let name = names.map(|entry| entry.file_name()).find(|name| OsStr::new(&*name.to_string_lossy()) == part);
        path.join(name.as_deref().unwrap_or(part))
    })
}

/// A path for one line of a message.
pub fn printable(path: &Path) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_default().collect() } else { String::from(c) };
    path.to_string_lossy().chars().map(escaped).collect()
}
