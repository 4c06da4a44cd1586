//! An output is an ordinary ELF file to the tools that packagers run on it.

use std::collections::BTreeSet;
use std::path::Path;

use crate::kit::{Cmd, Program, Trial, compile, inspect, trial};

const VARIANTS: [&str; 8] = [
    "gcc bfd pie -fcf-protection=full -Wl,-z,now,-z,ibt,-z,shstk",
    "gcc gold nopie",
    "clang lld pie stripped",
    "gcc mold pie",
    "gcc bfd static",
    "clang lld static-pie",
    "gcc bfd shared stripped",
    "clang lld shared",
];

/// The tools that refuse or break a variant as it is linked. Any other failure on an original fails the test.
const FAILS_ON_ORIGINAL: [(&str, &str); 3] =
    [("llvm-strip", "gcc bfd static"), ("patchelf", "gcc bfd static"), ("patchelf", "clang lld static-pie")];

pub fn tests() -> Vec<Trial> {
    let test = |variant: &'static str| {
        let words: Vec<_> = variant.split(' ').filter(|word| !word.starts_with('-')).collect();
        trial(format!("tools::{}", words.join(",")), move || check(variant))
    };
    VARIANTS.map(test).into()
}

fn check(variant: &str) {
    let original = compile("workload.cc", variant);
    let instrumented = original.rewrite("instrument", &[]);
    instrumented.command(&["train"]).succeeds();
    let optimized = original.rewrite("optimize", args!["-p", instrumented.counts()]);
    let expected = original.command(&["judge"]).succeeds();

    for output in [&instrumented, &optimized] {
        assert_no_new_complaints(&original.file, &output.file);
        assert_protections_kept(&original.file, &output.file);
    }
    for (name, tool) in TOOLS {
        let works = |program: Program| program.command(&["judge"]).run().stdout == expected.stdout;
        if !edited(&original, name, tool).is_ok_and(works) {
            assert!(FAILS_ON_ORIGINAL.contains(&(name, variant)), "{name} fails on the original");
            continue;
        }
        let [_, optimized_after] = [&instrumented, &optimized].map(|output| {
            let after = edited(output, name, tool).unwrap_or_else(|failure| panic!("{failure}"));
            after.command(&["judge"]).run().assert_same_as(&expected);
            after
        });
        assert_eq!(inspect(&optimized_after.file)["coverage"], inspect(&optimized.file)["coverage"], "after {name}");
    }
}

/// The commands that edit a file in place.
type Tool = fn(&Path) -> Vec<Cmd>;

const TOOLS: [(&str, Tool); 5] = [
    ("strip", |file| vec![cmd!["strip", file]]),
    ("llvm-strip", |file| vec![cmd!["llvm-strip", file]]),
    ("eu-strip", |file| vec![cmd!["eu-strip", file]]),
    ("debuglink", |file| {
        let split = cmd!["objcopy", "--only-keep-debug", file, "split.debug"];
        vec![split, cmd!["objcopy", "--strip-debug", "--add-gnu-debuglink=split.debug", file]]
    }),
    ("patchelf", |file| vec![cmd!["patchelf", "--set-rpath", "/opt/a/path/that/needs/a/larger/string/table", file]]),
];

fn edited(program: &Program, name: &str, tool: Tool) -> Result<Program, String> {
    let copy = program.sibling(name);
    std::fs::copy(&program.file, &copy.file).unwrap();
    let failure = tool(&copy.file).into_iter().map(Cmd::run).find(|outcome| !outcome.status.success());
    failure.map_or(Ok(copy), |outcome| Err(outcome.to_string()))
}

fn assert_no_new_complaints(original: &Path, output: &Path) {
    let complaints = |file: &Path| -> BTreeSet<String> {
        let text = cmd!["readelf", "--all", "--wide", "--debug-dump=frames", file].run().stderr
            + &cmd!["eu-elflint", "--gnu-ld", "--quiet", file].run().text();
        // Sections and symbols have other numbers in the output.
        let is_numbering = |letter: char| letter.is_ascii_digit() || letter == ' ';
        let lines = text.lines().map(|line| line.replace(file.to_str().unwrap(), ""));
        lines
            .map(|line| line.split(is_numbering).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" "))
            .collect()
    };
    let new = &complaints(output) - &complaints(original);
    assert!(new.is_empty(), "{}: {new:#?}", output.display());
}

fn assert_protections_kept(original: &Path, output: &Path) {
    let describe = |file: &Path| cmd!["readelf", "--segments", "--notes", "--wide", file].succeeds().stdout;
    let protections = |text: &str| -> Vec<String> {
        let fields = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let kept = fields.filter_map(|fields| match fields.as_slice() {
            [kind @ ("GNU_STACK" | "GNU_RELRO"), _offset, rest @ ..] => Some(format!("{kind} {rest:?}")),
            ["GNU_PROPERTY", _offset, _address, _physical, rest @ ..] => Some(format!("GNU_PROPERTY {rest:?}")),
            fields => fields.contains(&"NT_GNU_PROPERTY_TYPE_0").then(|| fields.join(" ")),
        });
        kept.collect()
    };
    let after = describe(output);
    assert_eq!(protections(&after), protections(&describe(original)), "in {}", output.display());
    assert!(!after.contains(" RWE "), "a segment is writable and executable:\n{after}");
}
