//! End-to-end tests: real programs are compiled, rewritten by the `hotfold` command, and run.
//!
//! A new kind of input costs one source file under `tests/fixtures/` (see [`fixtures`]). Anything else is a plain
//! function in one of the modules below, written with [`kit`].

#[macro_use]
mod kit;

mod application;
mod bad_inputs;
mod boot_image;
mod compare;
mod confined;
mod counts;
mod debug;
mod differential;
mod exports;
mod figures;
mod fixtures;
mod interpreters;
mod kernel;
mod live;
mod manual;
mod odd_files;
mod outputs;
mod production;
mod profiles;
mod report;
mod runtimes;
mod samples;
mod shims;
mod tools;
mod tune;
mod unwind_tables;
mod verifier;

fn main() -> std::process::ExitCode {
    let modules = [
        application::tests, //
        bad_inputs::tests,
        compare::tests,
        confined::tests,
        counts::tests,
        debug::tests,
        differential::tests,
        exports::tests,
        figures::tests,
        fixtures::tests,
        interpreters::tests,
        kernel::tests,
        boot_image::tests,
        live::tests,
        manual::tests,
        odd_files::tests,
        outputs::tests,
        profiles::tests,
        report::tests,
        production::tests,
        runtimes::tests,
        samples::tests,
        shims::tests,
        tools::tests,
        tune::tests,
        unwind_tables::tests,
        verifier::tests,
    ];
    let trials = modules.iter().flat_map(|tests| tests()).collect();
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit_code()
}
