//! What an input has that its output cannot keep, or keeps with a catch.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hotfold_elf::{Image, Section};

use crate::files::{Input, SET_ID_BITS};

/// The warnings about `output`, which has been written.
pub(crate) fn all(input: &Input, image: &Image, output: &Path) -> Vec<String> {
    let cautions = match image.is_kernel() {
        true => vec![kernel_relocations(image), kernel_debug_information(image)],
        false => vec![trailer(image), set_id(input, output), capabilities(input), integrity_check(input, image)],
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

fn set_id(input: &Input, output: &Path) -> Option<String> {
    let is_kept = std::fs::metadata(output).ok()?.mode() & SET_ID_BITS != 0;
    (input.metadata.mode() & SET_ID_BITS != 0).then(|| match is_kept {
        true => "it is set-uid or set-gid, like the input, and has the input's owner".into(),
        false => "the set-uid and set-gid bits are left off, since it cannot be given the input's owner".into(),
    })
}

fn capabilities(input: &Input) -> Option<String> {
    let has_any = rustix::fs::getxattr(&input.path, "security.capability", &mut [0; 64]).is_ok();
    has_any.then(|| "it lacks the input's file capabilities; see them with getcap, and grant them with setcap".into())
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
