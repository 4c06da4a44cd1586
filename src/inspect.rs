use std::path::Path;

use anyhow::{Context, Result};
use hotfold_base::hex;
use hotfold_records::{Claims, Stats};
use serde_json::{Map, Value, json};

use crate::files::Input;

/// What a file is, and for an output of hotfold the figures that it stores.
pub fn inspect(path: &Path) -> Result<Value> {
    let input = Input::open(path)?;
    let image = input.image()?;
    let contents = |name| image.section(name).map(|section| image.contents(section));
    let mut facts =
        json!({ "machine": image.machine.to_string(), "build_id": image.build_id().map(hex), "mode": "original" });
    if let Some(claims) = contents(Claims::SECTION) {
        facts["original_build_id"] = hex(Claims::parse(claims).with_context(|| input.name())?.original_id).into();
    }
    if let Some(stats) = contents(Stats::SECTION) {
        facts["functions"] = json!({ "pinned": {} });
        for (key, value) in Stats::parse(stats).with_context(|| input.name())?.0 {
            *key.split('.').fold(&mut facts, child) = value.parse().map_or(Value::String(value), Value::Number);
        }
    }
    Ok(facts)
}

fn child<'a>(parent: &'a mut Value, key: &str) -> &'a mut Value {
    if !parent.is_object() {
        *parent = Map::new().into();
    }
    &mut parent[key]
}
