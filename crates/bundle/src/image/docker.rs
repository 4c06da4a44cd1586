//! Updates the images that the `manifest.json` of `docker save` lists.
//!
//! From version 25 on, Docker writes an OCI layout around that. Before, each layer has a directory of its own.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::extend::Extender;
use super::oci;
use super::store::Store;

pub(super) const MANIFEST: &str = "manifest.json";
/// Names the top layer of each tag, for loaders that are older than the manifest.
const REPOSITORIES: &str = "repositories";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Image {
    config: String,
    layers: Vec<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

pub(super) fn update(store: &mut Store, extender: &mut Extender) -> Result<()> {
    let (mut images, mut new_tops) = (store.read_json::<Vec<Image>>(MANIFEST)?, BTreeMap::new());
    for image in &mut images {
        let Some(extension) = extender.extend(store, &image.config, &image.layers)? else { continue };
        let (layer, config) = (&extension.layer.stored, &extension.config_fingerprint);
        let old_top = image.layers.last().map(|name| layer_id(name)).unwrap_or_default();
        let (layer_name, config_name) = if store.has(super::store::INDEX) {
            (oci::blob_name(layer), oci::blob_name(config))
        } else {
            let description = json!({ "id": layer.sha256, "parent": old_top });
            store.add_bytes(&format!("{}/VERSION", layer.sha256), b"1.0")?;
            store.add_bytes(&format!("{}/json", layer.sha256), &serde_json::to_vec(&description)?)?;
            (format!("{}/layer.tar", layer.sha256), format!("{}.json", config.sha256))
        };
        store.add(&layer_name, extension.layer.file.try_clone()?);
        store.add_bytes(&config_name, &extension.config)?;
        image.layers.push(layer_name);
        image.config = config_name;
        new_tops.insert(old_top, layer.sha256.clone());
    }
    if new_tops.is_empty() {
        return Ok(());
    }
    // A parent is named by the hash of a configuration, which may be gone now.
    images.iter_mut().for_each(|image| _ = image.rest.remove("Parent"));
    if store.has(REPOSITORIES) {
        let mut repositories: BTreeMap<String, BTreeMap<String, String>> = store.read_json(REPOSITORIES)?;
        for top in repositories.values_mut().flat_map(BTreeMap::values_mut) {
            *top = new_tops.get(top).unwrap_or(top).clone();
        }
        store.add_bytes(REPOSITORIES, &serde_json::to_vec(&repositories)?)?;
    }
    store.add_bytes(MANIFEST, &serde_json::to_vec(&images)?)
}

/// From `ID/layer.tar`, `ID.tar` or `blobs/sha256/ID`.
fn layer_id(name: &str) -> String {
    Path::new(name.strip_suffix("/layer.tar").unwrap_or(name)).file_stem().unwrap_or_default().to_string_lossy().into()
}
