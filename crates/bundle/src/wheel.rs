//! Applies a bundle to a Python wheel: a zip file whose `RECORD` lists the hash and the size of every other entry.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::{Action, Bundle, Entry, Installed, State};

const LARGEST_RECORD: u64 = 256 << 20;
const SIGNATURE_SUFFIXES: [&str; 2] = [".jws", ".p7s"];

pub(crate) fn apply(bundle: &Bundle, wheel: File, out: &mut (impl Write + Seek)) -> Result<Installed> {
    let mut archive = ZipArchive::new(BufReader::new(wheel)).context("it is not a whole zip file")?;
    ensure!(!archive.has_duplicate_names(), "it has two entries of one name");
    let names = archive.file_names().map(|name| Ok(name?.into_owned())).collect::<Result<Vec<_>>>()?;
    let record_name = find_record(&names)?;

    let (mut installed, mut replaced) = (Installed::default(), BTreeMap::new());
    for name in &names {
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(Path::new(name).components().all(descends), "its entry {name:?} would be installed outside the target");
        let file = archive.by_name(name).with_context(|| format!("cannot read its entry {name:?}"))?;
        match bundle.recognise(file.size(), || Ok(file)).with_context(|| format!("cannot read its entry {name:?}"))? {
            Some((_, State::Applied)) => installed.note(name, Action::Unneeded),
            Some((entry, _)) => {
                installed.note(name, Action::Replaced);
                replaced.insert(&name[..], entry);
            }
            None => {}
        }
    }

    let record = updated_record(archive.by_name(record_name)?, &replaced).context("cannot read its RECORD")?;
    let mut writer = ZipWriter::new(out);
    writer.set_raw_comment(archive.comment().into())?;
    for name in &names {
        let old = archive.get_raw_by_raw_name(name.as_bytes())?;
        let options = old.options().compression_method(CompressionMethod::Deflated);
        let is_signature = name.strip_prefix(record_name).is_some_and(|suffix| SIGNATURE_SUFFIXES.contains(&suffix));
        if let Some(entry) = replaced.get(&name[..]) {
            writer.start_file(name, options.large_file(entry.tuned.size >= u32::MAX.into()))?;
            bundle.copy_tuned(entry, &mut writer)?;
        } else if name == record_name && !replaced.is_empty() {
            writer.start_file(name, options)?;
            writer.write_all(&record)?;
        } else if is_signature && !replaced.is_empty() {
            installed.warnings.push(format!("the signature {name} no longer holds, and is left out"));
        } else {
            writer.raw_copy_file(old)?;
        }
    }
    writer.finish()?;
    Ok(installed)
}

/// Vendored packages have records too, further down.
fn find_record(names: &[String]) -> Result<&str> {
    let is_record = |name: &&String| name.strip_suffix(".dist-info/RECORD").is_some_and(|stem| !stem.contains('/'));
    match names.iter().filter(is_record).collect::<Vec<_>>()[..] {
        [record] => Ok(record),
        _ => {
            bail!("it is a zip file, but not a wheel with one .dist-info/RECORD; unpack it, and apply to the directory")
        }
    }
}

fn updated_record(record: impl Read, replaced: &BTreeMap<&str, &Entry>) -> Result<Vec<u8>> {
    let text = io::read_to_string(record.take(LARGEST_RECORD))?;
    ensure!((text.len() as u64) < LARGEST_RECORD, "it is over {} MiB long", LARGEST_RECORD >> 20);
    let terminator = if text.contains("\r\n") { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
    let mut writer = csv::WriterBuilder::new().flexible(true).terminator(terminator).from_writer(Vec::new());
    let mut unlisted = replaced.clone();
    for row in csv::ReaderBuilder::new().flexible(true).has_headers(false).from_reader(text.as_bytes()).records() {
        let row = row?;
        match row.get(0).and_then(|name| replaced.get_key_value(name)) {
            Some((name, entry)) => {
                unlisted.remove(name);
                writer.write_record(row_for(name, entry)?)?;
            }
            None => writer.write_record(&row)?,
        }
    }
    for (name, entry) in unlisted {
        writer.write_record(row_for(name, entry)?)?;
    }
    Ok(writer.into_inner()?)
}

fn row_for(name: &str, Entry { tuned, .. }: &Entry) -> Result<[String; 3]> {
    let bytes = (0..tuned.sha256.len()).step_by(2).map(|at| u8::from_str_radix(&tuned.sha256[at..at + 2], 16));
    let hash = BASE64_URL_SAFE_NO_PAD.encode(bytes.collect::<Result<Vec<_>, _>>()?);
    Ok([name.into(), format!("sha256={hash}"), tuned.size.to_string()])
}
