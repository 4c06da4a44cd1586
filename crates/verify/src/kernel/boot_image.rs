//! A boot image: it must load the output, and KASLR must adjust each field that it adjusted, wherever that is now.

use hotfold_base::{Addr, Span};
use hotfold_boot::{BootImage, Payload};
use hotfold_elf::{Image, abi};
use hotfold_records::{AddressMap, EditKind, Fragment, Run, RunKind, StoredMap};

use crate::{Error, Require, Rule, require};

/// Checks `new`, whose kernel must be `output`, against `old` and its `payload`. That payload holds the original of
/// `output`, and [`verify`](crate::verify) has proved the one against the other.
pub fn verify_boot_image(old: &BootImage, payload: &Payload, new: &[u8], output: &Image) -> Result<(), Error> {
    let (new, start) = (BootImage::parse(new)?, output.span().start);
    let unpacked = new.unpack()?;
    unpacked.check_holds(output)?;
    require(new.has_boot_code_of(old) && unloaded(payload)? == unloaded(&unpacked)?, start, Rule::BootCode)?;

    let map = StoredMap::parse(output.contents(output.section(AddressMap::SECTION).ok_or(Error::NoAddressMap)?))?;
    let map = map.view();
    let runs = map.fragments.iter().map(Fragment::runs).collect::<Result<Vec<_>, _>>()?.concat();
    require(payload.relocations.len() == unpacked.relocations.len(), start, Rule::Relocation)?;
    for (index, (old, new)) in payload.relocations.iter().zip(&unpacked.relocations).enumerate() {
        let size = if index == 0 { 8 } else { 4 };
        let found = new.iter().map(|&at| original(&map, &runs, Span::sized(at, size)).or_break(at, Rule::Relocation));
        let (mut found, mut expected) = (found.collect::<Result<Vec<_>, _>>()?, old.clone());
        found.sort_unstable();
        expected.sort_unstable();
        require(found.len() == expected.len(), start, Rule::Relocation)?;
        found.iter().zip(&expected).try_for_each(|(found, &at)| require(*found == at, at, Rule::Relocation))?;
    }
    Ok(())
}

/// Where the input has the `field` of the output. None if it lies in bytes that hotfold has made.
fn original(map: &AddressMap, runs: &[Run], field: Span) -> Option<Addr> {
    if let Some(run) = Span::find(runs, field.start, |run| run.span).map(|index| &runs[index]) {
        return (run.kind == RunKind::Copy && run.span.covers(field)).then(|| run.original(field.start));
    }
    let edit = Span::find(&map.edits, field.start, |edit| edit.span()).map(|index| map.edits[index].kind);
    edit.is_none_or(|kind| !matches!(kind, EditKind::Redirect | EditKind::Trap)).then_some(field.start)
}

/// The file with zeros in the place of its segments. The decompressor goes by its headers.
fn unloaded(payload: &Payload) -> Result<Vec<u8>, Error> {
    let mut bytes = payload.elf.clone();
    for load in Image::parse(&payload.elf)?.segments.iter().filter(|it| it.kind == abi::PT_LOAD && it.file_size > 0) {
        bytes[load.offset as usize..][..load.file_size as usize].fill(0);
    }
    Ok(bytes)
}
