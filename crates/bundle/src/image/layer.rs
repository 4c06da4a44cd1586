//! Writes the layer with the tuned files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use flate2::write::GzEncoder;
use tar::{Builder, EntryType, Header};

use super::store::scratch_file;
use super::view::{Attributes, Node, View};
use crate::attributes::CONTENT_SIGNATURES;
use crate::fingerprint::{BUFFER_SIZE, Hashing, open_regular};
use crate::{Action, Bundle, Fingerprint, Installed, State};

pub(super) struct Layer {
    pub file: File,
    pub is_gzipped: bool,
    /// Of the file, and of the tar stream in it.
    pub stored: Fingerprint,
    pub plain: Fingerprint,
}

impl Layer {
    /// `None` if the view has nothing to replace.
    pub fn write(bundle: &Bundle, view: &View, is_gzipped: bool, installed: &mut Installed) -> Result<Option<Self>> {
        let mut is_needed = false;
        for (path, file) in view.known_files() {
            let action = if file.state == State::Applied { Action::Unneeded } else { Action::Replaced };
            installed.note(Path::new("/").join(path), action);
            is_needed |= action == Action::Replaced;
        }
        if !is_needed {
            return Ok(None);
        }
        let mut file = scratch_file()?;
        let mut out = BufWriter::with_capacity(BUFFER_SIZE, &file);
        let plain = if is_gzipped {
            let mut encoder = GzEncoder::new(&mut out, flate2::Compression::default());
            let plain = write_tar(bundle, view, &mut encoder)?;
            encoder.finish().map(|_| plain)?
        } else {
            write_tar(bundle, view, &mut out)?
        };
        out.into_inner().map_err(io::IntoInnerError::into_error)?;
        file.rewind()?;
        Ok(Some(Self { stored: Fingerprint::of(&file)?, file, is_gzipped, plain }))
    }
}

fn write_tar(bundle: &Bundle, view: &View, out: impl Write) -> Result<Fingerprint> {
    let (mut tar, mut directories, mut first_names) =
        (Builder::new(Hashing::new(out)), BTreeSet::new(), BTreeMap::new());
    for (path, file) in view.known_files().filter(|(_, file)| file.state != State::Applied) {
        // In an overlay the top layer's directory counts, so each must be repeated with its owner and mode.
        let ancestors: Vec<_> = path.ancestors().skip(1).collect();
        for directory in ancestors.into_iter().rev().filter(|&directory| directories.insert(directory)) {
            if let Some(Node::Directory(attributes)) = view.get(directory) {
                let mut header = start_entry(&mut tar, attributes, EntryType::Directory, directory)?;
                tar.append_data(&mut header, directory.join(""), io::empty())?;
            }
        }
        let first_name = *first_names.entry(Rc::as_ptr(file)).or_insert(path);
        if first_name != path {
            let mut header = start_entry(&mut tar, &file.attributes, EntryType::Link, path)?;
            tar.append_link(&mut header, path, first_name)?;
            continue;
        }
        bundle.copy_tuned(file.entry, io::sink())?;
        let mut header = start_entry(&mut tar, &file.attributes, EntryType::Regular, path)?;
        header.set_size(file.entry.tuned.size);
        tar.append_data(&mut header, path, open_regular(&bundle.tuned_file(file.entry))?)?;
    }
    Ok(tar.into_inner()?.finish().1)
}

/// Writes the extensions of the old entry that still hold, and returns a header with its owner, mode and time.
fn start_entry(tar: &mut Builder<impl Write>, old: &Attributes, kind: EntryType, path: &Path) -> Result<Header> {
    let extensions =
        old.extensions.as_ref().with_context(|| format!("cannot keep the extended attributes of {path:?}"))?;
    let still_holds = |key: &str| {
        !["path", "linkpath", "size"].contains(&key)
            && !key.starts_with("GNU.sparse.")
            && !CONTENT_SIGNATURES.iter().any(|signature| key.ends_with(signature))
    };
    let extensions = extensions.iter().filter(|(key, _)| still_holds(key));
    tar.append_pax_extensions(extensions.map(|(key, value)| (&key[..], &value[..])))?;

    let (old, mut header) = (&old.header, Header::new_gnu());
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(old.mode()?);
    // Some writers leave a field blank for zero.
    header.set_uid(old.uid().unwrap_or(0));
    header.set_gid(old.gid().unwrap_or(0));
    header.set_mtime(old.mtime().unwrap_or(0));
    old.username().ok().flatten().map_or(Ok(()), |name| header.set_username(name))?;
    old.groupname().ok().flatten().map_or(Ok(()), |name| header.set_groupname(name))?;
    Ok(header)
}
