//! Applies a bundle to container images, by adding one layer with the tuned files.
//!
//! The old layers stay byte for byte, so registries and hosts that have them fetch only the new one. An image is
//! listed in `index.json` (OCI), in `manifest.json` (`docker save`), or in both, which must then stay in step.
//!
//! Layers are read as streams and never unpacked. Each image costs one pass over its layers, and memory for its paths.

mod compression;
mod docker;
mod extend;
mod layer;
mod oci;
mod store;
mod view;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use self::extend::Extender;
use self::store::Store;
use crate::{Bundle, Installed};

pub(crate) fn is_layout(directory: &Path) -> bool {
    directory.join("oci-layout").is_file() && directory.join(store::INDEX).is_file()
}

pub(crate) fn apply_to_layout(bundle: &Bundle, directory: &Path) -> Result<Installed> {
    let mut store = Store::directory(directory);
    let installed = apply(bundle, &mut store)?;
    store.write_in_place()?;
    Ok(installed)
}

pub(crate) fn apply_to_archive(bundle: &Bundle, archive: File, out: &mut impl Write) -> Result<Installed> {
    const UNKNOWN: &str = "it is neither a directory, a wheel, an OCI archive nor the output of `docker save`";
    let mut store = anyhow::Context::context(Store::archive(archive), UNKNOWN)?;
    ensure!(store.has(store::INDEX) || store.has(docker::MANIFEST), UNKNOWN);
    let installed = apply(bundle, &mut store)?;
    store.write_archive(out)?;
    Ok(installed)
}

fn apply(bundle: &Bundle, store: &mut Store) -> Result<Installed> {
    let mut extender = Extender::new(bundle);
    if store.has(store::INDEX) {
        oci::update(store, &mut extender)?;
    }
    if store.has(docker::MANIFEST) {
        docker::update(store, &mut extender)?;
    }
    Ok(extender.installed)
}
