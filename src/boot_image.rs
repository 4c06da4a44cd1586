//! From a distribution's `vmlinuz` and its `vmlinux` to a boot image of the optimized kernel.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hotfold_boot::{BootImage, Payload};
use hotfold_elf::Image;

use crate::Progress;
use crate::debug::{Companion, address_map_of};
use crate::files::{Input, check_output, is_same_file};

/// The boot image that a kernel's new one is made from.
pub(crate) struct Template<'a> {
    file: &'a Input,
    image: BootImage<'a>,
    payload: Payload,
    output: &'a Path,
}

/// Where the rewritten `vmlinux` goes, whose boot image is written to `output`.
pub(crate) fn vmlinux_beside(output: &Path) -> PathBuf {
    output.with_added_extension("vmlinux")
}

impl<'a> Template<'a> {
    /// Fails unless `file` is the boot image of the kernel at `vmlinux`, and `output` can take its successor.
    pub fn read(file: &'a Input, vmlinux: &Path, output: &'a Path) -> Result<Self> {
        check_output(output)?;
        for written in [output, &vmlinux_beside(output)] {
            let is_input = is_same_file(written, &file.path) || is_same_file(written, vmlinux);
            ensure!(
                !is_input,
                "{}: that is the original, which you need to fall back on; name another output",
                written.display()
            );
        }
        let kernel = Input::original(vmlinux)?;
        ensure!(kernel.image()?.is_kernel(), "{}: it is no kernel, so leave out --boot-image", kernel.name());

        let image = BootImage::parse(file.bytes()).with_context(|| file.name())?;
        let payload = image.unpack().with_context(|| file.name())?;
        if let Err(difference) = payload.check_holds(&kernel.image()?) {
            bail!(
                "{}: it holds Linux {}, in another build than {} ({difference}); give the boot image and the vmlinux \
                 of one package version",
                file.name(),
                image.release(),
                kernel.name()
            );
        }
        Ok(Self { file, image, payload, output })
    }

    /// The verified boot image of `vmlinux`, which is proved.
    pub fn fill(&self, vmlinux: &[u8], progress: &dyn Progress) -> Result<Companion> {
        progress.phase("pack");
        let vmlinux = Image::parse(vmlinux)?;
        let payload = self.payload.rewritten(&vmlinux, &address_map_of(&vmlinux)?.view())?;
        let bytes = self.image.repack(&payload).with_context(|| self.file.name())?;
        hotfold_verify::verify_boot_image(&self.image, &self.payload, &bytes, &vmlinux).with_context(|| {
            format!(
                "{}: nothing was written, since the image failed its check; please report this",
                self.output.display()
            )
        })?;
        Ok(Companion { path: self.output.into(), bytes, model: self.file.metadata.clone() })
    }

    pub fn caution(&self) -> Option<String> {
        let output = self.output.display();
        self.image.is_signed.then(|| {
            format!(
                "{output}: the signature of {} is gone, so Secure Boot will refuse this; sign it with a key that the \
                 machine trusts, as in `sbsign --key MOK.key --cert MOK.pem --output SIGNED {output}`",
                self.file.name()
            )
        })
    }
}
