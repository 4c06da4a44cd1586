//! The figures that an output stores agree with what its run does.

use object::{Object, ObjectSegment};

use crate::kit::{Elf, Program, Trial, compile, inspect, number, read_text, scratch, trial};

pub fn tests() -> Vec<Trial> {
    let test = |variant: &'static str| {
        let name = variant.split(' ').take(2).collect::<Vec<_>>().join(",");
        trial(format!("figures::instructions_are_those_that_run::{name}"), move || {
            instructions_are_those_that_run(variant)
        })
    };
    ["x86_64 gcc -fcf-protection=full -Wl,-z,ibtplt", "x86_64 clang", "aarch64 gcc", "aarch64 clang"].map(test).into()
}

/// How many instructions of the program's own file QEMU executes.
fn executed(program: &Program) -> f64 {
    let (elf, machine) = (Elf::read(&program.file), program.variant.words[0]);
    let end = elf.parsed().segments().map(|segment| segment.address() + segment.size()).max().unwrap();
    let qemu = cmd![format!("qemu-{machine}"), "-L", format!("/usr/{machine}-linux-gnu")];
    let qemu = qemu.args(["-d", "exec,nochain", "-dfilter", &format!("0..{end:#x}"), "-D", "trace"]);
    // The second is the name from QEMU 8.1 on.
    qemu.env("QEMU_SINGLESTEP", "1").env("QEMU_ONE_INSN_PER_TB", "1").arg(&program.file).succeeds();
    read_text(scratch("trace")).lines().count() as f64
}

fn instructions_are_those_that_run(variant: &str) {
    let original = compile("added_code.c", &format!("nopie {variant}"));
    let optimized = original.tuned(&[]);
    let facts = inspect(&optimized.file);
    let [before, after] = [&original, &optimized].map(executed);
    for (key, expected) in [("instructions.before", before), ("instructions.after", after)] {
        let found = number(&facts, key);
        assert!((found / expected - 1.0).abs() < 0.01, "{key} is {found}, and {expected} ran");
    }
}
