//! The program that a path stands for: an output holds its original, and a stripped file may have a debug file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hotfold_records::AddressMap;

use crate::debug;
use crate::files::Input;

impl Input {
    /// The program at `path`; if hotfold wrote that, the original inside it. It has the symbols of its debug file.
    pub fn original(path: &Path) -> Result<Self> {
        let mut input = Self::open(path)?;
        if input.image()?.is_kernel() {
            let way_out = "give the vmlinux that it was made from";
            let is_output = input.image()?.section(AddressMap::SECTION).is_some();
            ensure!(!is_output, "{}: an optimized kernel does not hold its original; {way_out}", input.name());
            return Ok(input);
        }
        if let Some(debug_file) = debug::find_file(&input.image()?, path) {
            input.restored = debug::with_symbols(&input.image()?, &debug_file).with_context(|| input.name())?;
            input.debug_file = Some(debug_file.into());
        }
        let restored = hotfold_restore::original(&input.image()?).with_context(|| input.name())?;
        input.restored = restored.or(input.restored);
        Ok(input)
    }
}
