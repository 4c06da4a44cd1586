//! The ways to build one source, each named by a word.

use std::fmt;

/// A variant takes one word from each axis. The first of each is the default.
const AXES: [&[&str]; 6] = [
    &["x86_64", "aarch64"],
    &["gcc", "clang"],
    &["bfd", "gold", "lld", "mold"],
    &["pie", "nopie", "static", "static-pie", "shared"],
    &["glibc", "musl"],
    &["symbols", "stripped"],
];

/// Pairs that Debian's toolchains cannot build.
const IMPOSSIBLE: [[&str; 2]; 4] =
    [["gold", "static-pie"], ["musl", "static-pie"], ["musl", "clang"], ["musl", "aarch64"]];

#[derive(Clone, Debug)]
pub struct Variant {
    pub words: [&'static str; AXES.len()],
    pub flags: Vec<String>,
}

impl Variant {
    /// Reads words and compiler flags in any order, such as `clang static -O3`. Axes left out get their default.
    pub fn parse(text: &str) -> Self {
        Self::matching(text).into_iter().next().unwrap_or_else(|| panic!("{text:?} cannot be built"))
    }

    /// Every possible variant that has the words and flags of `text`.
    pub fn matching(text: &str) -> Vec<Self> {
        let (flags, words): (Vec<_>, Vec<_>) = text.split_whitespace().partition(|word| word.starts_with('-'));
        let first = Self { words: AXES.map(|axis| axis[0]), flags: flags.into_iter().map(str::to_owned).collect() };
        let mut variants = vec![first];
        for (index, axis) in AXES.iter().enumerate() {
            variants = variants.iter().flat_map(|variant| axis.iter().map(|word| variant.with(index, word))).collect();
        }
        variants.retain(|variant| variant.has_all(&words) && !IMPOSSIBLE.iter().any(|pair| variant.has_all(pair)));
        variants
    }

    fn with(&self, axis: usize, word: &'static str) -> Self {
        let mut variant = self.clone();
        variant.words[axis] = word;
        variant
    }

    pub fn has(&self, word: &str) -> bool {
        assert!(AXES.iter().any(|axis| axis.contains(&word)), "{word:?} is none of {AXES:?}");
        self.words.contains(&word)
    }

    pub fn has_all(&self, words: &[&str]) -> bool {
        words.iter().all(|word| self.has(word))
    }

    pub fn linker(&self) -> &'static str {
        self.words[2]
    }

    /// The name of one of GNU's tools for this variant's machine.
    pub fn gnu_tool(&self, name: &str) -> String {
        if self.has("aarch64") { format!("aarch64-linux-gnu-{name}") } else { name.to_owned() }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words.join(","))
    }
}
