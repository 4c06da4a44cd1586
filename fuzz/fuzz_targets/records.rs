//! The formats that hotfold itself stores.
#![no_main]

use std::io::Write;

use flate2::{Compression, write::ZlibEncoder};
use hotfold_profile::Profile;
use hotfold_records::counts::Described;
use hotfold_records::{Stats, StoredMap};

/// The magic number and the version.
const PREAMBLE: usize = 12;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = Stats::parse(bytes);
    if let Ok(map) = StoredMap::parse(bytes) {
        map.view().fragments.iter().for_each(|fragment| drop(fragment.runs()));
    }
    // No mutation gets past the checksum of a counts file's description, so its parts are also tried on their own.
    if let Some((&counters, encoded)) = bytes.split_first() {
        for version in [1, 2] {
            _ = Described { counters: counters.into(), encoded }.decode(version, &vec![u64::MAX / 3; counters.into()]);
        }
    }
    if Profile::from_counts(bytes).is_ok() {
        hotfold_fuzz::optimize_with(bytes);
    }
    // For the same reason, profiles in the corpus are not compressed.
    if let Some((preamble, body)) = bytes.split_at_checked(PREAMBLE).filter(|_| bytes.starts_with(Profile::MAGIC)) {
        let mut encoder = ZlibEncoder::new(preamble.to_vec(), Compression::none());
        encoder.write_all(body).unwrap();
        let native = encoder.finish().unwrap();
        if Profile::from_native(&native).is_ok() {
            hotfold_fuzz::optimize_with(&native);
        }
    }
});
