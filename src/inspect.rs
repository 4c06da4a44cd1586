//! What a file can tell about itself, long after the log of its build is gone.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use hotfold_base::{Addr, hex};
use hotfold_elf::Image;
use hotfold_records::{AddressMap, BlockCounts, CopiedBlock, Stats, StoredMap};
use regex::Regex;
use serde_json::{Map, Value, json};

use crate::analyzed::Analyzed;
use crate::files::Input;

/// What clang's `-mllvm -persist-profile-staleness` leaves. Linkers join the sections of all objects.
const COMPILER_STATS: &str = ".llvm_stats";
/// Keys deeper than this are not split further.
const MAX_KEY_PARTS: usize = 8;

/// What a file is, and for an output of hotfold the figures that it stores.
pub fn inspect(path: &Path) -> Result<Value> {
    let input = Input::open(path)?;
    facts(&input.image()?).with_context(|| input.name())
}

/// The blocks of the functions whose mangled name matches: of their copies in an output, and else of the code as it is.
pub fn inspect_blocks(path: &Path, names: &Regex) -> Result<Value> {
    let input = Input::open(path)?;
    let image = input.image()?;
    let functions = match contents(&image, AddressMap::SECTION) {
        Some(map) => copied_blocks(&image, map, names),
        None => own_blocks(&image, names),
    };
    functions.map(Value::Array).with_context(|| input.name())
}

fn contents<'a>(image: &Image<'a>, name: &str) -> Option<&'a [u8]> {
    image.section(name).map(|section| image.contents(section))
}

fn facts(image: &Image) -> Result<Value> {
    let mut facts =
        json!({ "machine": image.machine.to_string(), "build_id": image.build_id().map(hex), "mode": "original" });
    if let Some(map) = contents(image, AddressMap::SECTION) {
        facts["original_build_id"] = hex(StoredMap::parse(map)?.original_id()).into();
    }
    if let Some(stats) = contents(image, Stats::SECTION) {
        facts["functions"] = json!({ "pinned": {} });
        for (key, value) in Stats::parse(stats)?.0 {
            let is_text = key.ends_with(".name") || key.ends_with(".build_id");
            *key.splitn(MAX_KEY_PARTS, '.').fold(&mut facts, child) = if is_text { value.into() } else { typed(value) };
        }
        make_lists(&mut facts);
    }
    let sections = image.sections.iter().filter(|section| section.name == COMPILER_STATS.as_bytes());
    for section in sections {
        let stats = Stats::parse(image.contents(section)).context("its .llvm_stats section is damaged")?;
        let sums = child(&mut facts, "compiler_stats");
        stats.0.into_iter().for_each(|(key, value)| add(child(sums, &key), typed(value)));
    }
    Ok(facts)
}

fn typed(value: String) -> Value {
    value.parse().map_or(Value::String(value), Value::Number)
}

fn child<'a>(parent: &'a mut Value, key: &str) -> &'a mut Value {
    if !parent.is_object() {
        *parent = Map::new().into();
    }
    &mut parent[key]
}

/// Whole numbers add up. Other values are listed, if they differ.
fn add(sum: &mut Value, value: Value) {
    match (sum.as_u64().zip(value.as_u64()), &mut *sum) {
        (Some((a, b)), _) => *sum = a.saturating_add(b).into(),
        (None, Value::Null) => *sum = value,
        (None, Value::Array(values)) => values.extend((!values.contains(&value)).then_some(value)),
        (None, same) if *same == value => {}
        (None, other) => *other = json!([other, value]),
    }
}

/// Keys that count from zero stand for a list.
fn make_lists(value: &mut Value) {
    let Value::Object(map) = value else { return };
    map.values_mut().for_each(make_lists);
    let keys = || (0..map.len()).map(|index| index.to_string());
    if !map.is_empty() && keys().all(|key| map.contains_key(&key)) {
        *value = keys().map(|key| map[&key].clone()).collect();
    }
}

fn copied_blocks(image: &Image, map: &[u8], names: &Regex) -> Result<Vec<Value>> {
    let counts = contents(image, BlockCounts::SECTION).map(BlockCounts::parse).transpose()?;
    let (has_counts, counts) = (counts.is_some(), counts.unwrap_or_default());
    let symbols = [image.dynamic_symbols(), image.symbols()].concat();
    let symbols: HashMap<_, _> =
        symbols.iter().filter(|symbol| symbol.is_function()).map(|symbol| (symbol.addr, symbol.name)).collect();
    let block = |CopiedBlock { span, of, inlined_at, count }| {
        let mut block = json!({ "address": span.start.0, "size": span.len(), "original": of.0 });
        has_counts.then(|| block["count"] = count.into());
        inlined_at.into_iter().for_each(|call: Addr| block["inlined_at"] = call.0.into());
        block
    };
    let mut functions = Vec::new();
    for fragment in StoredMap::parse(map)?.view().fragments.iter().filter(|fragment| fragment.function != Addr(0)) {
        let name = symbols.get(&fragment.span.start).or(symbols.get(&fragment.function));
        let name = String::from_utf8_lossy(name.copied().unwrap_or_default());
        if names.is_match(&name) {
            let (address, size, original) = (fragment.span.start.0, fragment.span.len(), fragment.function.0);
            let blocks: Value = counts.copies(fragment)?.into_iter().map(block).collect();
            functions.push(
                json!({ "name": name, "address": address, "size": size, "original": original, "blocks": blocks }),
            );
        }
    }
    Ok(functions)
}

fn own_blocks(image: &Image, names: &Regex) -> Result<Vec<Value>> {
    let program = Analyzed::new(image)?.program;
    let functions = program.functions.iter().filter_map(|function| {
        let name = Some(String::from_utf8_lossy(function.name)).filter(|name| names.is_match(name))?;
        let blocks = program.body(program.function_at(function.span.start)?).blocks.into_iter();
        let blocks: Value =
            blocks.map(|block| json!({ "address": block.span.start.0, "size": block.span.len() })).collect();
        Some(json!({ "name": name, "address": function.span.start.0, "size": function.span.len(), "blocks": blocks }))
    });
    Ok(functions.collect())
}
