//! What the fuzz targets share. Any error is a good answer to their inputs; a panic, a hang or a huge allocation is not.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use hotfold::{Keep, Layout, Optimize, Silent};
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::with_prefix("hotfold-fuzz-").unwrap());

pub fn scratch(name: &str) -> PathBuf {
    FOLDER.path().join(name)
}

/// The commands take files.
pub fn as_file(bytes: &[u8]) -> PathBuf {
    let path = scratch("input");
    std::fs::write(&path, bytes).unwrap();
    path
}

pub fn optimize(input: PathBuf, layout: Layout) -> Result<(), String> {
    let optimize = Optimize { input, output: scratch("output"), layout, keep: Keep::default() };
    optimize.run(&Silent).map(drop).map_err(|error| format!("{error:#}"))
}

/// Optimizes the program that the seed profiles are of. Whatever a profile says, the result must pass the verifier.
pub fn optimize_with(profile: &[u8]) {
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus/program");
    assert!(program.exists(), "run fuzz/seed first");
    if let Err(message) = optimize(program, Layout::Profiled(as_file(profile).into())) {
        assert!(!message.contains("could not be proved right"), "{message}");
    }
}
