//! Runs one test, with a directory of its own that is kept only if the test fails.

use std::cell::RefCell;
use std::fs;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Once;

use libtest_mimic::{Completion, Trial};

thread_local! {
    static DIRECTORY: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
    static FAILURE: RefCell<String> = const { RefCell::new(String::new()) };
}

struct Skipped(String);

/// A test that passes unless it panics.
pub fn trial(name: String, test: impl FnOnce() + Send + 'static) -> Trial {
    let folder = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("e2e").join(folder);
    Trial::ignorable_test(name, move || {
        capture_panics();
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fs::create_dir_all(&directory)?;
        DIRECTORY.set(Some(directory.clone()));
        let result = panic::catch_unwind(AssertUnwindSafe(test));
        DIRECTORY.set(None);
        let completion = match result.map_err(|payload| payload.downcast::<Skipped>()) {
            Ok(()) => Completion::Completed,
            Err(Ok(skipped)) => Completion::ignored_with(skipped.0),
            Err(Err(_)) => return Err(format!("{}\nIts files are in {}", FAILURE.take(), directory.display()).into()),
        };
        fs::remove_dir_all(&directory)?;
        Ok(completion)
    })
}

/// Keeps a test's panic message for its report, so that parallel failures do not interleave.
fn capture_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let default = panic::take_hook();
        panic::set_hook(Box::new(move |info| match DIRECTORY.with_borrow(Option::is_some) {
            true => FAILURE.set(info.to_string()),
            false => default(info),
        }));
    });
}

/// Ends a test that this machine cannot run. In CI that is a failure, so that no test is lost unnoticed.
pub fn skip(reason: &str) -> ! {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{reason}");
    panic::resume_unwind(Box::new(Skipped(reason.to_owned())))
}

/// A path in the running test's own directory, where its commands also run. Folders on the way are created.
pub fn scratch(name: impl AsRef<Path>) -> PathBuf {
    let path = DIRECTORY.with_borrow(|directory| directory.as_ref().expect("not on a test's thread").join(name));
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    path
}

/// Writes a [`scratch`] file, and returns its path.
pub fn write(name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = scratch(name);
    fs::write(&path, contents).unwrap();
    path
}
