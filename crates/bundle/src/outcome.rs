//! What installing or reverting did.

use std::path::PathBuf;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Installed {
    /// The files of the target that the bundle is about. In an archive or an image, paths count from its root.
    pub files: Vec<Placed>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    pub path: PathBuf,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Replaced,
    /// It had the wanted content already.
    Unneeded,
    /// It is neither the original nor a tuned form of that, and was left alone.
    Changed,
    Missing,
}

impl Installed {
    pub(crate) fn note(&mut self, path: impl Into<PathBuf>, action: Action) {
        self.files.push(Placed { path: path.into(), action });
    }

    /// The paths that met with `action`.
    pub fn with(&self, action: Action) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().filter(move |file| file.action == action).map(|file| &file.path)
    }
}
