//! Updates the images that `index.json` leads to.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use oci_spec::image::{Descriptor, Digest, ImageIndex, ImageManifest, MediaType};
use serde::Serialize;
use serde_json::Value;

use super::extend::Extender;
use super::store::{INDEX, Store};
use crate::Fingerprint;

const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
const DOCKER_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar";
/// The annotation by which BuildKit ties an attestation to its image.
const ATTESTED: &str = "vnd.docker.reference.digest";
const DEEPEST_NESTING: usize = 8;

pub(super) fn blob_name(content: &Fingerprint) -> String {
    format!("blobs/sha256/{}", content.sha256)
}

pub(super) fn update(store: &mut Store, extender: &mut Extender) -> Result<()> {
    // Docker 25 writes null there for an image without a tag.
    if store.read_json::<Value>(INDEX)?.get("manifests") == Some(&Value::Null) {
        return Ok(());
    }
    let mut index = store.read_json(INDEX)?;
    if (Updater { store, extender, updated: BTreeMap::new() }).index(&mut index, 0)? {
        store.add_bytes(INDEX, &to_json(&index)?)?;
    }
    Ok(())
}

struct Updater<'a, 'b> {
    store: &'a mut Store,
    extender: &'a mut Extender<'b>,
    /// What has become of each manifest and index so far, by its old digest. `None` if it stays.
    updated: BTreeMap<String, Option<Fingerprint>>,
}

impl Updater<'_, '_> {
    /// Returns whether it changed.
    fn index(&mut self, index: &mut ImageIndex, depth: usize) -> Result<bool> {
        ensure!(depth < DEEPEST_NESTING, "its indexes are nested more than {DEEPEST_NESTING} deep");
        let (mut manifests, mut has_changed) = (index.manifests().clone(), false);
        for descriptor in &mut manifests {
            let digest = descriptor.digest().to_string();
            if !self.updated.contains_key(&digest) {
                let document = self.document(descriptor, depth)?;
                self.updated.insert(digest.clone(), document);
            }
            if let Some(document) = &self.updated[&digest] {
                point_at(descriptor, document)?;
                has_changed = true;
            }
        }
        let is_outdated = |descriptor: &Descriptor| {
            let attested = descriptor.annotations().as_ref().and_then(|annotations| annotations.get(ATTESTED));
            attested.is_some_and(|digest| matches!(self.updated.get(digest), Some(Some(_))))
        };
        if manifests.iter().any(is_outdated) {
            manifests.retain(|descriptor| !is_outdated(descriptor));
            self.extender.installed.warnings.push("the attestations no longer hold, and are left out".into());
        }
        index.set_manifests(manifests);
        Ok(has_changed)
    }

    /// Stores the successor of a manifest or an index, if it needs one.
    fn document(&mut self, descriptor: &Descriptor, depth: usize) -> Result<Option<Fingerprint>> {
        let (name, kind) = (name_of(descriptor), descriptor.media_type());
        // A saved image lists all its platforms, and holds only some.
        let document = if depth > 0 && !self.store.has(&name) {
            None
        } else if *kind == MediaType::ImageIndex || kind.as_ref() == DOCKER_INDEX {
            let mut index = self.store.read_json(&name)?;
            self.index(&mut index, depth + 1)?.then(|| to_json(&index))
        } else if *kind == MediaType::ImageManifest || kind.as_ref() == DOCKER_MANIFEST {
            let mut manifest: ImageManifest = self.store.read_json(&name)?;
            let is_here = depth == 0 || manifest.layers().iter().all(|layer| self.store.has(&name_of(layer)));
            (is_here && self.manifest(&mut manifest, kind.as_ref() == DOCKER_MANIFEST)?).then(|| to_json(&manifest))
        } else {
            None
        };
        let Some(document) = document.transpose()? else { return Ok(None) };
        let fingerprint = Fingerprint::of(&document[..])?;
        self.store.add_bytes(&blob_name(&fingerprint), &document)?;
        Ok(Some(fingerprint))
    }

    /// Returns whether it changed.
    fn manifest(&mut self, manifest: &mut ImageManifest, is_dockers: bool) -> Result<bool> {
        let mut config = manifest.config().clone();
        let is_image = (*config.media_type() == MediaType::ImageConfig
            || config.media_type().as_ref() == DOCKER_CONFIG)
            && manifest.layers().iter().all(|layer| layer.media_type().as_ref().contains(".tar"));
        if !is_image || manifest.layers().is_empty() {
            return Ok(false);
        }
        let layers: Vec<_> = manifest.layers().iter().map(name_of).collect();
        let Some(extension) = self.extender.extend(self.store, &name_of(&config), &layers)? else { return Ok(false) };
        let layer = &extension.layer;
        self.store.add(&blob_name(&layer.stored), layer.file.try_clone()?);
        self.store.add_bytes(&blob_name(&extension.config_fingerprint), &extension.config)?;

        let kind = match (is_dockers, layer.is_gzipped) {
            (false, false) => MediaType::ImageLayer,
            (false, true) => MediaType::ImageLayerGzip,
            (true, false) => MediaType::Other(DOCKER_LAYER.into()),
            (true, true) => MediaType::Other(format!("{DOCKER_LAYER}.gzip")),
        };
        manifest.layers_mut().push(Descriptor::new(kind, layer.stored.size, digest_of(&layer.stored)?));
        point_at(&mut config, &extension.config_fingerprint)?;
        manifest.set_config(config);
        Ok(true)
    }
}

fn name_of(descriptor: &Descriptor) -> String {
    format!("blobs/{}/{}", descriptor.digest().algorithm(), descriptor.digest().digest())
}

fn digest_of(content: &Fingerprint) -> Result<Digest> {
    Ok(format!("sha256:{}", content.sha256).parse()?)
}

/// Keeps the annotations, among them the tag, and the platform.
fn point_at(descriptor: &mut Descriptor, content: &Fingerprint) -> Result<()> {
    descriptor.set_digest(digest_of(content)?).set_size(content.size).set_data(None).set_urls(None);
    Ok(())
}

/// By way of a tree with sorted keys: annotations are held in hash maps, whose order would change the digest.
fn to_json(document: &impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&serde_json::to_value(document)?)?)
}
