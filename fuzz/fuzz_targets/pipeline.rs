//! Every stage on a mutated ELF file: an original, or an output with its records.
#![no_main]

use hotfold::{Instrument, Layout, Silent};
use hotfold_fuzz::{as_file, optimize, scratch};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = as_file(bytes);
    if hotfold::inspect(&input).is_err() {
        return;
    }
    // The padding of the ELF header chooses the command.
    match bytes[15] % 3 {
        0 => drop(optimize(input, Layout::Scrambled { seed: 1, trap_old: true })),
        1 => drop(optimize(input, Layout::Scrambled { seed: bytes[14].into(), trap_old: false })),
        _ => drop(Instrument { input, output: scratch("output"), ..Instrument::default() }.run(&Silent)),
    }
});
