use std::path::Path;

use anyhow::{Context, Result};

use crate::files::Input;

/// Checks that `output` does what `input` does. Every rewrite ends with this check.
pub fn verify(input: &Path, output: &Path) -> Result<hotfold_verify::Report> {
    let (input, output) = (Input::original(input)?, Input::open(output)?);
    hotfold_verify::verify(&input.image()?, &output.image()?).with_context(|| output.name())
}
