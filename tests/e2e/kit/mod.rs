//! What every end-to-end test needs. All of it panics on failure, with the command and its output.
//!
//! ```ignore
//! pub fn tests() -> Vec<Trial> {
//!     tests![a_static_program_is_covered]
//! }
//!
//! fn a_static_program_is_covered() {
//!     let program = compile("workload.cc", "clang lld static -O3");
//!     let counts = program.train(&["train"]);
//!     let optimized = program.rewrite("optimize", args!["-p", counts]);
//!     optimized.assert_runs_like(&program, &["judge"]);
//!     assert!(number(&inspect(&optimized.file), "coverage") > 0.98);
//!     hotfold!["verify", program.file, scratch("missing")].fails_with("missing");
//! }
//! ```

/// The trials of a module, from its plain test functions.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {{
        let module = module_path!().trim_start_matches("e2e::");
        vec![$($crate::kit::trial(format!("{module}::{}", stringify!($test)), $test)),*]
    }};
}

/// A list of arguments from a mix of strings and paths, which it only borrows.
macro_rules! args {
    ($($arg:expr),* $(,)?) => {
        &[$(AsRef::<std::ffi::OsStr>::as_ref(&$arg)),*]
    };
}

/// A [`Cmd`] from a program and its arguments. A program that is not installed [skips](skip) the test.
macro_rules! cmd {
    ($program:expr $(, $arg:expr)* $(,)?) => {
        $crate::kit::Cmd::new(&$program)$(.arg(&$arg))*
    };
}

/// A [`Cmd`] that runs the `hotfold` under test.
macro_rules! hotfold {
    ($($arg:expr),* $(,)?) => {
        cmd![$crate::kit::HOTFOLD $(, $arg)*]
    };
}

mod elf;
mod process;
mod program;
mod trial;
mod variant;

use std::path::{Path, PathBuf};

pub use elf::Elf;
pub use libtest_mimic::Trial;
pub use process::{Cmd, require};
pub use program::{Program, compile};
pub use trial::{scratch, skip, trial, write};
pub use variant::Variant;

pub const HOTFOLD: &str = env!("CARGO_BIN_EXE_hotfold");

/// A path under the repository's `tests/`.
pub fn test_file(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

pub fn read(path: impl AsRef<Path>) -> Vec<u8> {
    let path = path.as_ref();
    std::fs::read(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

pub fn read_text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&read(path)).into_owned()
}

/// What `hotfold inspect --json` says of a file.
pub fn inspect(file: &Path) -> serde_json::Value {
    let json = hotfold!["inspect", file, "--json"].succeeds().stdout;
    serde_json::from_str(&json).unwrap_or_else(|error| panic!("{error} in {json}"))
}

/// The number under a dotted key, such as `functions.moved`.
#[track_caller]
pub fn number(json: &serde_json::Value, key: &str) -> f64 {
    let value = key.split('.').fold(json, |value, part| &value[part]);
    value.as_f64().unwrap_or_else(|| panic!("no number at {key} in {json:#}"))
}
