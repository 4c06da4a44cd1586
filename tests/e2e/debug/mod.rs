//! Debuggers, symbolizers and tracers must see in an output what they see in its original.

mod checkers;
mod debuggers;
mod files;
mod packaging;
mod positions;
mod profilers;
mod symbolizers;
mod transcripts;

use crate::kit::{Program, Trial, Variant, read_text, test_file};

pub fn tests() -> Vec<Trial> {
    let modules =
        [debuggers::tests, files::tests, packaging::tests, profilers::tests, symbolizers::tests, transcripts::tests];
    modules.into_iter().flat_map(|tests| tests()).collect()
}

fn debuggee(variant: &str) -> Program {
    let sources = ["debuggee.c", "debuggee_leaf.c"].map(|name| test_file("programs").join(name));
    Program::build(&sources, &Variant::parse(variant))
}

/// The number of the line of `debuggee.c` that has this comment.
fn line(comment: &str) -> usize {
    let source = read_text(test_file("programs/debuggee.c"));
    1 + source.lines().position(|line| line.ends_with(&format!("// {comment}"))).unwrap()
}

fn scrambled(program: &Program) -> Program {
    program.rewrite("optimize", args!["--scramble", "1"])
}

/// A stripped copy, whose debug link names a file beside it that is made from `debug`.
fn shipped(program: &Program, debug: &Program) -> Program {
    let stripped = program.stripped();
    let file = stripped.file.with_extension("dbg");
    cmd!["objcopy", "--only-keep-debug", "--compress-debug-sections", debug.file, file].succeeds();
    cmd!["objcopy", "--add-gnu-debuglink", file, stripped.file].succeeds();
    stripped
}
