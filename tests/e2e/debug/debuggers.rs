//! The same scripted session on an original and on its output.

use super::{debuggee, line, scrambled};
use crate::kit::{Program, Trial, compile, scratch, trial};

const FORMS: [&str; 5] = ["gcc -g", "gcc -g -O0", "gcc -gdwarf-4 -fcf-protection=full", "clang -g", "clang -g -O0"];

pub fn tests() -> Vec<Trial> {
    let forms = FORMS.map(|form| trial(format!("debug::debuggers::{form}"), move || check_sessions(&debuggee(form))));
    forms.into_iter().chain(tests![lldb_stops_in_a_copy, probes_fire_once]).collect()
}

/// What gdb prints, without addresses and process numbers.
pub fn gdb(program: &Program, commands: &[&str]) -> Vec<String> {
    let settings = ["set print address off", "set print entry-values compact", "set width 0"];
    let commands = settings.iter().chain(commands).flat_map(|command| ["-ex", command]);
    let text = cmd!["gdb", "-nx", "-batch", program.file].args(commands).run().text();
    let is_stable =
        |line: &&str| !line.is_empty() && !["process", "LWP", "Core was"].iter().any(|word| line.contains(word));
    // A value that the compiler gives both ways may be known in only one.
    let plain = |line: &str| line.replace("=n@entry", "").replace("=limit@entry", "").replace("=value@entry", "");
    text.lines().filter(is_stable).map(plain).collect()
}

/// Its lines from the start of the program on. Before that, gdb says how many locations a breakpoint has.
fn session(program: &Program, breakpoint: &str, commands: &[&str]) -> Vec<String> {
    let lines = gdb(
        program,
        &[&[&format!("tbreak {breakpoint}"), "echo START\\n", "run judge > /dev/null"], commands].concat(),
    );
    let lines = lines.into_iter().skip_while(|line| line != "START");
    lines
        .map(|line| {
            line.split_once(", ")
                .filter(|parts| parts.0.starts_with("Temporary"))
                .map_or(&line[..], |parts| parts.1)
                .to_owned()
        })
        .collect()
}

fn hits(program: &Program, places: &[String]) -> Vec<String> {
    let commands =
        places.iter().zip(1..).flat_map(|(place, number)| [format!("break {place}"), format!("ignore {number} 999")]);
    let commands: Vec<_> = commands.chain(["run judge".into(), "info breakpoints".into()]).collect();
    let mut lines = gdb(program, &commands.iter().map(String::as_str).collect::<Vec<_>>());
    lines.retain(|line| line.contains("already hit"));
    lines
}

fn check_sessions(program: &Program) {
    let [opening, common, rare, inlined] =
        ["opening", "common", "rare", "inlined"].map(|name| format!("debuggee.c:{}", line(name)));
    let functions = ["work", "report", "note", "debuggee_scale"].map(String::from);
    let places = [&functions[..], &[opening, rare.clone(), inlined]].concat();
    let (tuned, expected) = (program.tuned(&["train"]), hits(program, &places));
    assert_eq!(expected.len(), places.len());
    for output in [&tuned, &scrambled(program)] {
        assert_eq!(hits(output, &places), expected, "for {places:?}");
    }

    let look = ["bt 1", "print n", "print limit", "print calls"];
    let stepping = [&look[..], &["next", "next", "print doubled", "next", "next", "finish"]].concat();
    let core = format!("core-file {}", scratch("core").display());
    let crash =
        ["set print frame-arguments none", "run crash > /dev/null", "gcore core", "kill", &core, "bt", "up", "print n"];
    for (place, commands) in [("work", &stepping[..]), (&common, &look), (&rare, &look)] {
        let expected = session(program, place, commands);
        assert!(expected.iter().any(|line| line.starts_with("#0")), "{expected:#?}");
        assert_eq!(session(&tuned, place, commands), expected, "from {place}");
    }
    let backtrace =
        |program| gdb(program, &crash).into_iter().filter(|line| line.starts_with(['#', '$'])).collect::<Vec<_>>();
    assert!(backtrace(program).iter().any(|line| line.contains("main")));
    assert_eq!(backtrace(&tuned), backtrace(program));
}

fn lldb_stops_in_a_copy() {
    let tuned = debuggee("clang -g -O0").tuned(&["train"]);
    let commands =
        ["breakpoint set -n work -c 'n == 2'", "run judge", "bt"].into_iter().flat_map(|command| ["-o", command]);
    let text = cmd!["lldb", "--batch", "--no-lldbinit", tuned.file].args(commands).run().text();
    assert!(text.contains(&format!("work(n=2, limit=3) at debuggee.c:{}", line("opening"))), "{text}");
    assert!(text.contains("`main(argc=2"), "{text}");
}

fn probes_fire_once() {
    let program = compile("probed.c", "");
    let places = ["-probe-stap test:early", "-probe-stap test:odd"].map(String::from);
    for output in [program.tuned(&[]), scrambled(&program)] {
        assert_eq!(hits(&output, &places), ["\tbreakpoint already hit 6 times", "\tbreakpoint already hit 3 times"]);
        let lines = gdb(&output, &["break -probe-stap test:odd", "run", "continue", "print $_probe_arg0"]);
        assert!(lines.contains(&"$1 = 3".into()), "{lines:#?}");
    }
}
