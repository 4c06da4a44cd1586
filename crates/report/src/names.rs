//! Symbols as people read them.

use std::fmt::{self, Write};

use hotfold_base::Addr;

/// A short symbol can demangle to gigabytes.
const LONGEST: usize = 800;

/// Demangled, of bounded length, and without control characters.
pub(crate) fn readable(symbol: &[u8], addr: Addr) -> String {
    let (text, mut name) = (String::from_utf8_lossy(symbol), Bounded::default());
    // Rust goes first, since its older names also parse as C++.
    let written = match rustc_demangle::try_demangle(&text) {
        _ if symbol.is_empty() => write!(name, "function at {addr}"),
        Ok(rust) => write!(name, "{rust:#}"),
        Err(_) => demangle_cpp(symbol, &mut name),
    };
    if written.is_err() && name.0.len() < LONGEST {
        name.0.clear();
        _ = name.write_str(&text);
    }
    name.0
}

fn demangle_cpp(symbol: &[u8], name: &mut Bounded) -> fmt::Result {
    // Without the prefix, a function named `i` would pass for the type `int`.
    let parsed = symbol.starts_with(b"_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    parsed.ok_or(fmt::Error)?.structured_demangle(name, &Default::default())
}

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for letter in text.chars() {
            if self.0.len() >= LONGEST {
                self.0.extend((!self.0.ends_with('…')).then_some('…'));
                return Err(fmt::Error);
            }
            self.0.push(if letter.is_control() { char::REPLACEMENT_CHARACTER } else { letter });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_language_is_read_as_its_own() {
        let cases = [
            ("_ZN4llvm5Value7getNameEv", "llvm::Value::getName()"),
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("i", "i"),
            ("_Zbroken\n", "_Zbroken\u{fffd}"),
            ("", "function at 0x10"),
        ];
        cases.into_iter().for_each(|(symbol, name)| assert_eq!(readable(symbol.as_bytes(), Addr(16)), name));
        assert_eq!(readable(&[b'x'; 5000], Addr(0)), "x".repeat(LONGEST) + "…");
    }
}
