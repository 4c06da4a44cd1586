//! Makes the dynamic loader prefer instrumented libraries to their originals.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use hotfold_elf::{Image, abi};

use crate::files::{Input, directory_of};
use crate::mirror;

const SEARCH_PATH: &str = "LD_LIBRARY_PATH";

/// Puts the libraries among `files`, which lie in a mirror, at the front of the command's search path.
///
/// They get a directory of `links` to themselves, so that their neighbours shadow nothing. But the loader takes
/// `$ORIGIN` from the path at which it found a library, so one that uses it is offered in its mirrored directory.
pub(super) fn offer<'a>(files: impl Iterator<Item = &'a PathBuf>, links: &Path, command: &mut Command) -> Result<()> {
    let mut directories = Vec::<PathBuf>::new();
    for file in files {
        let input = Input::open(file)?;
        let image = input.image()?;
        if !image.is_library() {
            continue;
        }
        let mut paths = [abi::DT_RPATH, abi::DT_RUNPATH].into_iter().filter_map(|tag| dynamic_text(&image, tag));
        let directory = if paths.any(|path| path.as_bytes().contains(&b'$')) { directory_of(file) } else { links };
        let names =
            [file.file_name(), dynamic_text(&image, abi::DT_SONAME).and_then(|name| Path::new(name).file_name())];
        for link in names.into_iter().flatten().map(|name| directory.join(name)).filter(|link| !link.exists()) {
            let linked = std::fs::create_dir_all(directory).and_then(|()| symlink(file, link));
            linked.with_context(|| mirror::cannot_write(directory))?;
        }
        directories.push(directory.into());
    }
    if !directories.is_empty() {
        directories.dedup();
        let inherited = std::env::var_os(SEARCH_PATH).filter(|path| !path.is_empty());
        directories.extend(inherited.iter().flat_map(std::env::split_paths));
        command.env(SEARCH_PATH, std::env::join_paths(directories).context("a library's path holds a colon")?);
    }
    Ok(())
}

fn dynamic_text<'a>(image: &Image<'a>, tag: abi::DynamicTag) -> Option<&'a OsStr> {
    let bytes = image.bytes_from(image.dynamic.address(abi::DT_STRTAB)? + image.dynamic.value(tag)?);
    bytes.split(|&byte| byte == 0).next().map(OsStr::from_bytes)
}
