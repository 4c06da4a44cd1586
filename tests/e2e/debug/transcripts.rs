//! gdb shows the same frames and values on an output as on its input, or says that a value is optimized out.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::kit::{
    Program, Trial, Variant, compile, inspect, number, read, read_text, scratch, test_file, trial, write,
};

const FORMS: [(&str, &str); 4] = [
    ("gcc", "gcc -g -fno-ipa-icf"),
    ("gcc split", "gcc -gdwarf-4 -gsplit-dwarf -fno-ipa-icf"),
    ("clang", "clang lld -gdwarf-4 -fcf-protection=full"),
    ("rustc", "-g -Cstrip=none -Cpanic=abort"),
];
const UNKNOWN: &str = "<optimized out>";

pub fn tests() -> Vec<Trial> {
    let forms =
        FORMS.map(|(name, form)| trial(format!("debug::transcripts::{name}"), move || check(name == "rustc", form)));
    forms
        .into_iter()
        .chain(tests![
            debug_information_changes_no_instruction,
            entry_values_are_found_through_pointers,
            each_folded_function_can_be_stopped_in
        ])
        .collect()
}

fn debug_information_changes_no_instruction() {
    let program = Program::build(&sources(false), &Variant::parse("clang -g"));
    let (twin, counts) = (program.sibling("twin"), program.train(&[]));
    cmd!["strip", "--strip-debug", program.file, "-o", twin.file].succeeds();
    let [with, without] = [program, twin].map(|input| {
        let output = input.rewrite("optimize", args!["-p", counts]);
        cmd!["objcopy", "--only-section=.hotfold.text", "--output-target=binary", output.file, "code"].succeeds();
        read(scratch("code"))
    });
    assert!(!with.is_empty() && with == without);
}

fn entry_values_are_found_through_pointers() {
    for form in ["gcc -g", "gcc -gdwarf-4 -gsplit-dwarf nopie", "gcc lld -g -fcf-protection=full"] {
        let program = compile("called_back.c", form);
        let [old, new] = [&program, &program.tuned(&[])]
            .map(|program| backtraces(program, "break stop_here\nrun\nbt\n").remove(0).remove(1));
        assert!(old.variables.contains(&("amount@entry".into(), "8001".into())), "{form}: {old:?}");
        assert_eq!(new, old, "{form}");
    }
}

fn each_folded_function_can_be_stopped_in() {
    let (program, source) =
        (Program::build(&sources(false), &Variant::parse(FORMS[0].1)), read_text(&sources(false)[1]));
    let tuned = program.tuned(&[]);
    for name in ["long twin(", "long other_twin("] {
        let last_line = source.lines().position(|line| line.starts_with(name)).unwrap() + 3;
        let script = format!("break inspected_callees.c:{last_line}\nrun judge > /dev/null\nbt\n");
        assert_eq!(backtraces(&tuned, &script)[0][0].function, "twin");
    }
}

fn sources(is_rust: bool) -> Vec<PathBuf> {
    let names = if is_rust { &["inspected.rs"][..] } else { &["inspected.c", "inspected_callees.c"] };
    names.iter().map(|name| test_file("programs").join(name)).collect()
}

#[derive(Debug, PartialEq)]
struct Frame {
    function: String,
    position: String,
    is_inlined: bool,
    /// Names and values. Each argument is followed by its `@entry`.
    variables: Vec<(String, String)>,
}

/// The backtraces that `script` prints, with all variables.
fn backtraces(program: &Program, script: &str) -> Vec<Vec<Frame>> {
    let settings = "set print entry-values both\nset width 0\nset suppress-cli-notifications on\n";
    let text = cmd!["gdb", "-nx", "-batch", "-x", write("script", [settings, script].concat()), program.file]
        .succeeds()
        .stdout;
    let pair = |text: &str, sign| {
        let (name, value) = text.split_once(sign)?;
        Some((name.trim().to_owned(), if value.starts_with("0x") { "a pointer" } else { value }.to_owned()))
    };
    let mut all = Vec::<Vec<Frame>>::new();
    for line in text.lines() {
        if let Some((number, rest)) = line.strip_prefix('#').and_then(|line| line.split_once(' ')) {
            // A frame has an address unless the one before it is inlined in it.
            let (rest, has_address) = rest.split_once(" in ").map_or((rest, false), |parts| (parts.1, true));
            if let Some(inner) = all.last_mut().and_then(|frames| frames.last_mut()).filter(|_| number != "0") {
                inner.is_inlined = !has_address;
            }
            let (function, rest) = rest.trim().split_once(" (").unwrap_or((rest, ""));
            let (arguments, position) = rest.rsplit_once(") at ").unwrap_or_default();
            let variables = arguments.split(", ").filter_map(|argument| pair(argument, "=")).collect();
            let function = function.trim_start_matches("inspected::").to_owned();
            let mut frame = Frame { function, position: position.to_owned(), is_inlined: false, variables };
            // The two are folded, and so run under one name.
            if frame.function.ends_with("twin") {
                (frame.function, frame.position) = ("twin".into(), String::new());
            }
            all.extend((number == "0").then(Vec::new));
            all.last_mut().unwrap().push(frame);
        } else if let Some(frame) = all.last_mut().and_then(|frames| frames.last_mut()) {
            frame.variables.extend(line.strip_prefix("        ").and_then(|line| pair(line, " = ")));
        }
    }
    all
}

fn check(is_rust: bool, form: &str) {
    let program = Program::build(&sources(is_rust), &Variant::parse(form));
    let tuned = program.tuned(&[]);
    assert!(is_rust || number(&inspect(&tuned.file)["functions"], "shared") == 1.0);

    let mut script = String::new();
    for source in sources(is_rust) {
        let name = source.file_name().unwrap().to_str().unwrap().to_owned();
        for (_, line) in read_text(&source).lines().zip(1..).filter(|line| line.0.ends_with("// stop")) {
            script += &format!("break {name}:{line}\ncommands\nsilent\nbt full\ncontinue\nend\n");
        }
    }
    script += "run judge > /dev/null\n";
    assert_same_stops(&backtraces(&program, &script), &backtraces(&tuned, &script));

    let stepping =
        "tbreak scan\nrun judge > /dev/null\nset language c\nwhile !*(int *)&finished\nstepi\nbt full 3\nend\n";
    let [old, new] = [&program, &tuned].map(|program| values(backtraces(program, stepping)));
    assert!(new.len() > 40, "{new:?}");
    assert!(new.is_subset(&old), "the input never shows {:?}", &new - &old);
}

fn assert_same_stops(old: &[Vec<Frame>], new: &[Vec<Frame>]) {
    let positions = |stops: &[Vec<Frame>]| -> Vec<String> {
        let position = |frame: &Frame| format!("{} {} ", frame.function, frame.position.rsplit('/').next().unwrap());
        stops.iter().map(|frames| frames.iter().map(position).collect()).collect()
    };
    assert!(old.len() > 12, "{old:#?}");
    assert_eq!(positions(new), positions(old));
    for (old, new) in old.iter().flatten().zip(new.iter().flatten()) {
        assert_eq!(old.variables.len(), new.variables.len(), "{old:?} became {new:?}");
        for (was, is) in old.variables.iter().zip(&new.variables) {
            // A function without a frame has no entry to have values at.
            let may_be_lost = was.0.ends_with("@entry") && new.is_inlined;
            assert!(is == was || is.0 == was.0 && is.1 == UNKNOWN && may_be_lost, "{old:?} became {new:?}");
        }
    }
}

/// Each function, variable and value, wherever it was seen. A variable in memory holds anything until it is set.
fn values(stops: Vec<Vec<Frame>>) -> BTreeSet<(String, String, String)> {
    let frames = stops.into_iter().flatten();
    let all = frames.flat_map(|frame| frame.variables.into_iter().map(move |it| (frame.function.clone(), it.0, it.1)));
    all.filter(|it| it.2.parse::<i64>().is_ok() && !["on_stack", "spilled"].contains(&it.1.as_str())).collect()
}
