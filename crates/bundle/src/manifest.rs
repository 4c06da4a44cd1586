//! `manifest.json`. It may come from anywhere, so whatever becomes part of a path is checked on reading.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Fingerprint;

/// New keys need no new version; a key that changes its meaning does.
const VERSION: u64 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    version: u64,
    pub files: Vec<Entry>,
    #[serde(default)]
    pub untuned: Vec<Untuned>,
}

/// A tuned file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Where the original was. It is absolute, and has no `..`.
    #[serde(with = "any_path")]
    pub path: PathBuf,
    /// Of the command's processor time, from 0 to 1.
    pub share: f64,
    pub original: Fingerprint,
    pub tuned: Fingerprint,
    /// Other tunings of the same original, which may still be installed somewhere.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Fingerprint>,
    /// Under the profile, in the original and in the tuned file.
    pub taken_branches: [f64; 2],
}

/// Where the rest of the time went: a file that was left alone, the kernel, or generated code.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Untuned {
    pub name: String,
    pub share: f64,
    pub reason: String,
}

impl Manifest {
    pub const NAME: &str = "manifest.json";

    pub fn new(files: Vec<Entry>, untuned: Vec<Untuned>) -> Self {
        Self { version: VERSION, files, untuned }
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        const MALFORMED: &str = "it is not the manifest of a bundle";
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let Versioned { version } = serde_json::from_slice(text).context(MALFORMED)?;
        ensure!(version == VERSION, "it has version {version}, and this hotfold reads {VERSION}; use a newer hotfold");
        let manifest: Self = serde_json::from_slice(text).context(MALFORMED)?;
        let mut paths = BTreeSet::new();
        for Entry { path, original, tuned, earlier, .. } in &manifest.files {
            ensure!(is_plain(path), "the path {path:?} is not absolute, or has `..` in it");
            ensure!(paths.insert(path), "it lists {path:?} twice");
            let is_well_formed = [original, tuned].into_iter().chain(earlier).all(Fingerprint::is_well_formed);
            ensure!(is_well_formed, "a hash of {path:?} is not 64 hexadecimal digits");
        }
        Ok(manifest)
    }
}

/// Whether `path` leads from the root straight down to a name.
pub(crate) fn is_plain(path: &Path) -> bool {
    let only_descends = path.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
    let ends_in_its_name =
        |name: &std::ffi::OsStr| path.as_os_str().as_encoded_bytes().ends_with(name.as_encoded_bytes());
    path.has_root() && only_descends && path.file_name().is_some_and(ends_in_its_name)
}

/// A path is a string, or an array of its bytes if those are not UTF-8.
mod any_path {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Stored {
        Text(String),
        Bytes(Vec<u8>),
    }

    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = || Stored::Bytes(path.as_os_str().as_bytes().into());
        path.to_str().map_or_else(bytes, |text| Stored::Text(text.into())).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        Ok(match Stored::deserialize(deserializer)? {
            Stored::Text(text) => text.into(),
            Stored::Bytes(bytes) => OsString::from_vec(bytes).into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    fn round_trip(path: &[u8], sha256: &str) -> Result<PathBuf> {
        let (path, tuned) = (std::ffi::OsStr::from_bytes(path).into(), Fingerprint { size: 1, sha256: sha256.into() });
        let entry =
            Entry { path, share: 1.0, original: tuned.clone(), tuned, earlier: vec![], taken_branches: [2., 1.] };
        Ok(Manifest::parse(&serde_json::to_vec(&Manifest::new(vec![entry], vec![]))?)?.files.remove(0).path)
    }

    #[test]
    fn any_name_survives() {
        for path in [&b"/usr/bin/a b\n\"c"[..], b"/opt/\xff\xfe/x", b"/a/..b"] {
            assert_eq!(round_trip(path, &"0".repeat(64)).unwrap().as_os_str().as_bytes(), path);
        }
    }

    #[test]
    fn nothing_leads_out_of_a_directory() {
        for path in ["", "/", "usr/bin/x", "/usr/../../x", "/usr/..", "/usr/x/", "/usr/x/.", "../x"] {
            assert!(round_trip(path.as_bytes(), &"0".repeat(64)).is_err(), "{path}");
        }
        assert!(round_trip(b"/x", &format!("../{}", "0".repeat(61))).is_err());
    }

    #[test]
    fn a_later_version_is_named() {
        let error = Manifest::parse(br#"{"version": 2, "files": {}}"#).unwrap_err();
        assert!(error.to_string().contains("version 2"));
    }
}
