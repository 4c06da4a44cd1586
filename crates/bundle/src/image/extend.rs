//! Gives one image its new layer and configuration, whichever manifest lists it.

use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::compression::Compression;
use super::layer::Layer;
use super::store::Store;
use super::view::View;
use crate::fingerprint::{BUFFER_SIZE, Hashing};
use crate::{Bundle, Fingerprint, Installed};

pub(super) struct Extension {
    pub layer: Layer,
    pub config: Vec<u8>,
    pub config_fingerprint: Fingerprint,
}

pub(super) struct Extender<'a> {
    bundle: &'a Bundle,
    /// By the name of the old configuration, which determines the layers. Tags and manifests share images.
    done: BTreeMap<String, Option<Rc<Extension>>>,
    pub installed: Installed,
}

impl<'a> Extender<'a> {
    pub fn new(bundle: &'a Bundle) -> Self {
        Self { bundle, done: BTreeMap::new(), installed: Installed::default() }
    }

    /// `None` if the image has nothing to replace. The new layer is compressed if the one below it is.
    pub fn extend(&mut self, store: &Store, config_name: &str, layers: &[String]) -> Result<Option<Rc<Extension>>> {
        if let Some(done) = self.done.get(config_name) {
            return Ok(done.clone());
        }
        // As plain JSON, since Docker's configurations have keys that the specification lacks, such as health checks.
        let mut config: Value = store.read_json(config_name)?;
        let diff_ids = config.pointer_mut("/rootfs/diff_ids").and_then(Value::as_array_mut);
        let diff_ids = diff_ids.filter(|ids| ids.len() == layers.len());
        let diff_ids = diff_ids.with_context(|| format!("its {config_name:?} does not list the image's layers"))?;

        let (mut view, mut compression) = (View::new(self.bundle), Compression::None);
        for (name, diff_id) in layers.iter().zip(&*diff_ids) {
            compression = read_layer(store, name, diff_id, &mut view).with_context(|| format!("its layer {name:?}"))?;
        }
        let layer = Layer::write(self.bundle, &view, compression != Compression::None, &mut self.installed)?;
        diff_ids.extend(layer.iter().map(|layer| format!("sha256:{}", layer.plain.sha256).into()));
        let extension = layer.map(|layer| Extension::new(layer, config)).transpose()?.map(Rc::new);
        self.done.insert(config_name.into(), extension.clone());
        Ok(extension)
    }
}

impl Extension {
    fn new(layer: Layer, mut config: Value) -> Result<Self> {
        // With the image's own date, the same inputs give the same digest.
        let mut step = json!({ "created_by": "hotfold apply" });
        config.get("created").into_iter().for_each(|created| step["created"] = created.clone());
        if let Some(history) = config.get_mut("history").and_then(Value::as_array_mut).filter(|it| !it.is_empty()) {
            history.push(step);
        }
        let config = serde_json::to_vec(&config)?;
        Ok(Self { layer, config_fingerprint: Fingerprint::of(&config[..])?, config })
    }
}

fn read_layer(store: &Store, name: &str, diff_id: &Value, view: &mut View) -> Result<Compression> {
    let mut stored = BufReader::with_capacity(BUFFER_SIZE, store.open(name)?);
    let compression = Compression::of(&mut stored)?;
    let mut plain = BufReader::with_capacity(BUFFER_SIZE, Hashing::new(compression.decoder(stored)));
    // Some writers, umoci among them, end a layer without its last padding.
    view.add_layer(io::Read::chain(&mut plain, io::Read::take(io::repeat(0), 1024)))?;
    io::copy(&mut plain, &mut io::sink())?;
    let (found, expected) = (plain.into_inner().finish().1, diff_id.as_str().and_then(|id| id.strip_prefix("sha256:")));
    ensure!(
        expected.is_none_or(|it| it == found.sha256),
        "it is damaged: its hash is not the one that the image states"
    );
    Ok(compression)
}
