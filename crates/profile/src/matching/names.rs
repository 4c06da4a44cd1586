//! What is left of a function's name when a compiler or a programmer has changed it.

use xxhash_rust::xxh3::xxh3_64;

use super::graph::{Token, set};

/// The name without what changes from build to build: the numbers of clones, and the hash of a Rust symbol.
pub(super) fn stem(name: &[u8]) -> Vec<u8> {
    const RUST_HASH_SIZE: usize = "17h0123456789abcdefE".len();
    let mut parts = name.split(|&byte| byte == b'.').filter(|part| !part.iter().all(u8::is_ascii_digit));
    let first = parts.next().unwrap_or_default();
    let (path, hash) = first.split_at(first.len().saturating_sub(RUST_HASH_SIZE));
    let first = if hash.starts_with(b"17h") && hash.ends_with(b"E") { path } else { first };
    // A part that was split off is another function. Any other clone does what its original does.
    let pieces = parts.filter(|part| [&b"cold"[..], b"part"].contains(part));
    [first].into_iter().chain(pieces).collect::<Vec<_>>().join(&b'.')
}

/// The identifiers in a mangled name, each of which follows its length; or the words of a plain one.
pub(super) fn words(name: &[u8]) -> Vec<Token> {
    let hash = |word: &[u8]| xxh3_64(word) as Token;
    if !name.starts_with(b"_Z") && !name.starts_with(b"_R") {
        return set(name.split(|byte| !byte.is_ascii_alphabetic()).filter(|word| !word.is_empty()).map(hash));
    }
    let (mut words, mut length, mut rest) = (Vec::new(), 0usize, name);
    while let Some((&byte, after)) = rest.split_first() {
        if byte.is_ascii_digit() {
            (length, rest) = (length.saturating_mul(10).saturating_add(usize::from(byte - b'0')), after);
        } else if let Some((word, after)) =
            rest.split_at_checked(std::mem::take(&mut length)).filter(|(word, _)| word.len() > 1 && byte != b'_')
        {
            words.push(hash(word));
            rest = after;
        } else {
            rest = after;
        }
    }
    set(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unstable_suffixes_go() {
        let same = |a: &str, b: &str| stem(a.as_bytes()) == stem(b.as_bytes());
        assert!(same("parse.constprop.0.isra.0", "parse.lto_priv.12"));
        assert!(same("_ZL4scanv.llvm.123.cold", "_ZL4scanv.__uniq.77.cold.1"));
        assert!(same("_ZN3app4main17h0123456789abcdefE", "_ZN3app4main17hfedcba9876543210E.llvm.5"));
        assert!(!same("parse.cold", "parse") && !same("parse.part.0", "parse"));
    }

    #[test]
    fn a_new_signature_keeps_the_words() {
        assert_eq!(words(b"_ZN4llvm5Value7getNameEv"), words(b"_ZNK4llvm5Value7getNameEbS0_"));
        assert_eq!(words(b"_ZN4llvm5Value7getNameEv"), words(b"llvm_Value_getName"));
    }
}
