//! Response files: an argument `@FILE` stands for the words in that file, as in all of LLVM's tools.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::cli::Usage;

/// Far more than a build has, and few enough to stop files that each name the next many times.
const MAX_FILES: usize = 10_000;

/// A response file may name others, relative to the working directory. `@NAME` stays as it is if there is no such file.
pub fn expand(arguments: impl IntoIterator<Item = OsString>) -> Result<Vec<OsString>> {
    let mut expansion = Expansion::default();
    arguments.into_iter().try_for_each(|argument| expansion.add(argument))?;
    Ok(expansion.words)
}

#[derive(Default)]
struct Expansion {
    words: Vec<OsString>,
    /// The files that are being expanded, outermost first.
    open: Vec<PathBuf>,
    files: usize,
}

impl Expansion {
    fn add(&mut self, word: OsString) -> Result<()> {
        const MAX_DEPTH: usize = 100;
        let named = word.as_bytes().strip_prefix(b"@").map(|name| Path::new(OsStr::from_bytes(name)));
        let Some(path) = named.filter(|path| path.exists()) else {
            self.words.push(word);
            return Ok(());
        };
        if self.open.iter().any(|open| open == path) {
            bail!(Usage(format!("{}: this response file includes itself", path.display())));
        }
        self.files += 1;
        let is_within_limits = self.files <= MAX_FILES && self.open.len() < MAX_DEPTH;
        ensure!(is_within_limits, Usage(format!("{}: too many response files; join them", path.display())));
        self.open.push(path.into());
        split(&read_text(path)?).into_iter().try_for_each(|word| self.add(word))?;
        self.open.pop();
        Ok(())
    }
}

/// The bytes of a text file, in UTF-8 if a byte order mark says that it is in another encoding.
pub fn read_text(path: &Path) -> Result<Vec<u8>> {
    let text = File::open(path).and_then(hotfold_formats::Input::new).and_then(hotfold_formats::Input::into_bytes);
    text.with_context(|| format!("{}: cannot read it", path.display()))
}

/// White space separates words, unless it is within quotes of either kind. A backslash keeps the next byte anywhere.
fn split(text: &[u8]) -> Vec<OsString> {
    let (mut words, mut word, mut quote) = (Vec::new(), Vec::new(), None);
    let mut bytes = text.iter().copied();
    while let Some(byte) = bytes.next() {
        match (byte, quote) {
            (b'\\', _) => word.push(bytes.next().unwrap_or(byte)),
            (b'"' | b'\'', None) => quote = Some(byte),
            _ if quote == Some(byte) => quote = None,
            (_, None) if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.into_iter().chain([word]).filter(|word| !word.is_empty()).map(OsString::from_vec).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_quoted_as_in_llvm() {
        let words = split(b" -o 'a b'\r\n-x=\"it's\"c\t d\\ e \"\\\"\" '' end\\");
        assert_eq!(words, ["-o", "a b", "-x=it'sc", "d e", "\"", "end\\"]);
    }
}
