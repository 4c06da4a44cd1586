//! What a file has besides its content: owner, mode, extended attributes and modification time.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};

use anyhow::{Context, Result, ensure};
use xattr::FileExt;

/// These vouch for the content, so on other content they would be wrong. The kernel makes them anew.
pub(crate) const CONTENT_SIGNATURES: [&str; 2] = ["security.ima", "security.evm"];
const SET_ID_BITS: u32 = 0o6000;

/// Gives `copy` the attributes of `model`. It changes only those that differ, and so needs no rights for the others.
///
/// The order matters. A new owner clears set-id bits and capabilities, and the mode or an access control list may
/// take away the right to set extended attributes.
pub(crate) fn copy(model: &File, copy: &File) -> Result<()> {
    let (wanted, found) = (model.metadata()?, copy.metadata()?);
    if (wanted.uid(), wanted.gid()) != (found.uid(), found.gid()) {
        fchown(copy, Some(wanted.uid()), Some(wanted.gid())).context("cannot keep its owner")?;
    }
    let (attributes, present) = (extended(model)?, extended(copy)?);
    // A new file inherits its directory's default access control list.
    for name in present.keys().filter(|name| !attributes.contains_key(*name)) {
        copy.remove_xattr(name).with_context(|| format!("cannot leave off the attribute {}", name.display()))?;
    }
    for (name, value) in attributes.iter().rev().filter(|(name, value)| present.get(*name) != Some(value)) {
        copy.set_xattr(name, value).with_context(|| format!("cannot keep its attribute {}", name.display()))?;
    }
    if wanted.modified()? != found.modified()? {
        copy.set_modified(wanted.modified()?).context("cannot keep its modification time")?;
    }
    if copy.metadata()?.mode() != wanted.mode() {
        copy.set_permissions(wanted.permissions()).context("cannot keep its mode")?;
        // The kernel silently drops the set-gid bit for someone outside the group.
        ensure!(copy.metadata()?.mode() == wanted.mode(), "cannot keep its mode");
    }
    Ok(())
}

/// Whether running the file gives more rights than its caller has.
pub(crate) fn lends_rights(file: &File) -> io::Result<bool> {
    Ok(file.metadata()?.mode() & SET_ID_BITS != 0 || matches!(file.get_xattr("security.capability"), Ok(Some(_))))
}

fn extended(file: &File) -> io::Result<BTreeMap<OsString, Vec<u8>>> {
    let names = match file.list_xattr() {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(BTreeMap::new()),
        names => names?,
    };
    let names = names.filter(|name| !CONTENT_SIGNATURES.iter().any(|signature| name == signature));
    names.map(|name| file.get_xattr(&name).map(|value| (name, value.unwrap_or_default()))).collect()
}
