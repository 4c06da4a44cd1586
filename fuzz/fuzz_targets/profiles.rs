//! The readers of other tools' profiles, and everything that is done with what they accept.
#![no_main]

use hotfold_formats::{Input, read};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if Input::new(bytes).is_ok_and(|input| read(input).is_ok()) {
        hotfold_fuzz::optimize_with(bytes);
    }
});
