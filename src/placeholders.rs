//! The `{}` in a command that the user gives.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

/// What goes between the braces, and the path that they stand for.
pub(crate) type Placeholder<'a> = (&'a OsStr, &'a Path);

/// Other braces stay as they are, since shell scripts and patterns are full of them.
pub(crate) fn fill(words: &[OsString], placeholders: &[Placeholder]) -> Vec<OsString> {
    words.iter().map(|word| substitute(word.as_bytes(), placeholders)).collect()
}

pub(crate) fn command(words: Vec<OsString>) -> Result<Command> {
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().context("there is no command to run; give one after --")?);
    command.args(words);
    Ok(command)
}

pub(crate) fn occurs(words: &[OsString], name: &OsStr) -> bool {
    words.iter().map(|word| word.as_bytes()).any(|word| (0..word.len()).any(|at| after(&word[at..], name).is_some()))
}

fn substitute(mut rest: &[u8], placeholders: &[Placeholder]) -> OsString {
    let mut result = Vec::new();
    while let Some((first, others)) = rest.split_first() {
        let found =
            placeholders.iter().find_map(|&(name, path)| Some((path.as_os_str().as_bytes(), after(rest, name)?)));
        let text;
        (text, rest) = found.unwrap_or((std::slice::from_ref(first), others));
        result.extend(text);
    }
    OsString::from_vec(result)
}

/// The rest of `text`, if it starts with the placeholder `name`.
fn after<'a>(text: &'a [u8], name: &OsStr) -> Option<&'a [u8]> {
    text.strip_prefix(b"{")?.strip_prefix(name.as_bytes())?.strip_prefix(b"}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_names_are_replaced_and_only_once() {
        let placeholders = [(OsStr::new(""), Path::new("/{z.so}")), (OsStr::new("z.so"), Path::new("/lib"))];
        assert_eq!(substitute(b"{{}} a{2} {z.so}{} {", &placeholders), "{/{z.so}} a{2} /lib/{z.so} {");
    }
}
