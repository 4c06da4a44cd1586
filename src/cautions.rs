//! What an input has that its output cannot keep, or keeps with a catch.

use std::path::Path;

use hotfold_elf::{Image, Section};

use crate::files::{Input, nameless_file_for};

/// The warnings about `output`, which has been written.
pub(crate) fn all(input: &Input, image: &Image, output: &Path) -> Vec<String> {
    let cautions = match image.is_kernel() {
        true => vec![kernel_relocations(image), kernel_debug_information(image)],
        false => vec![trailer(image), privileges(input, output), signature(input), integrity_check(input, image)],
    };
    cautions.into_iter().flatten().map(|caution| format!("{}: {caution}", output.display())).collect()
}

fn kernel_relocations(image: &Image) -> Option<String> {
    (!image.keeps_static_relocations()).then(|| {
        "the input has no relocations, so this cannot be loaded at a random address, and the input's KASLR list would \
         corrupt it; see docs/kernel.md for a vmlinux that keeps them"
            .into()
    })
}

fn kernel_debug_information(image: &Image) -> Option<String> {
    image
        .sections
        .iter()
        .any(Section::is_debug)
        .then(|| "a kernel gets no DWARF; `hotfold translate` turns its addresses into those of the input's".into())
}

fn trailer(image: &Image) -> Option<String> {
    let trailer = image.trailer();
    trailer.iter().any(|&byte| byte != 0).then(|| {
        format!(
            "the {} bytes after the ELF image are kept at the end; a signature there must be made again, \
             and an offset counted from the file's start no longer finds them",
            trailer.len()
        )
    })
}

fn signature(input: &Input) -> Option<String> {
    input.attributes().has_signature().then(|| "it lacks the input's IMA signature".into())
}

fn privileges(input: &Input, output: &Path) -> Option<String> {
    let lost = input.attributes().give_to(&nameless_file_for(output).ok()?).ok()?;
    (!lost.is_empty()).then(|| format!("it lacks the input's {}", lost.join(" and ")))
}

/// Certified modules keep a hash of their whole file, or of a whole segment, which any rewrite changes.
fn integrity_check(input: &Input, image: &Image) -> Option<String> {
    let name = input.path.file_name()?.to_string_lossy();
    let beside = [format!(".{name}.hmac"), format!("{}.chk", name.trim_end_matches(".so"))];
    let is_checked = beside.iter().any(|hash| input.path.with_file_name(hash).exists())
        || image.section(".note.fdo.integrity").is_some()
        || name == "fips.so";
    is_checked.then(|| "the input has a stored hash of itself; in FIPS mode that must be computed again".into())
}
