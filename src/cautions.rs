//! What an input has that its output cannot keep. Such an input is refused, unless the user insists.

use std::path::Path;

use anyhow::{Context, Result, bail};
use hotfold_elf::Image;

use crate::files::{Input, cannot_write, nameless_file_for};
use crate::{payloads, stored_hashes};

/// Why an output would not work as its input does.
struct Obstacle {
    cause: String,
    way_out: &'static str,
}

/// Fails if a file at `output` would not work as `input` does, unless that is `forced`. Returns the warnings to give
/// once it is written.
pub(crate) fn check(input: &Input, image: &Image, output: &Path, forced: bool) -> Result<Vec<String>> {
    let warnings: Vec<_> = match image.is_kernel() {
        true => Vec::from_iter(kernel_relocations(image)),
        false => match &obstacles(input, output)?[..] {
            [Obstacle { cause, way_out }, ..] if !forced => {
                bail!("{}: {cause}; {way_out}, or give --force to write the output all the same", input.name())
            }
            all => {
                all.iter().map(|Obstacle { cause, .. }| format!("it may not work as its input does: {cause}")).collect()
            }
        },
    };
    Ok(warnings.into_iter().map(|warning| format!("{}: {warning}", output.display())).collect())
}

fn obstacles(input: &Input, output: &Path) -> Result<Vec<Obstacle>> {
    // Offsets and hashes are those of the file on the disk, whatever stands in for it.
    let stored = Image::parse(input.stored_bytes()).with_context(|| input.name())?;
    let attributes = input.attributes();
    let lost = attributes.give_to(&nameless_file_for(output)?).with_context(|| cannot_write(output))?;

    let hash = stored_hashes::place(&input.path, &stored);
    let hash = hash.or_else(|| attributes.has_signature().then(|| "its extended attributes".into()));
    let hash = hash.map(|place| format!("a hash or signature of it is stored in {place}, and will no longer fit"));
    let privileges = (!lost.is_empty()).then(|| format!("this user cannot give the output its {}", lost.join(" and ")));
    let found = [
        (hash, "optimize it before that is computed"),
        (payloads::obstacle(&stored), "optimize the program before its payload is added"),
        (privileges, "run hotfold as root"),
    ];
    Ok(found.into_iter().filter_map(|(cause, way_out)| Some(Obstacle { cause: cause?, way_out })).collect())
}

fn kernel_relocations(image: &Image) -> Option<String> {
    (!image.keeps_static_relocations()).then(|| {
        "the input has no relocations, so this cannot be loaded at a random address, and the input's KASLR list would \
         corrupt it; give --boot-image for an image with a list that fits"
            .into()
    })
}
