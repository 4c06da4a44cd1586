//! The same scripted session on an original and on its output.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{debuggee, line, scrambled};
use crate::kit::{Program, Trial, compile, require, scratch, trial};

const FORMS: [&str; 11] = [
    "gcc -g",
    "gcc -g -O0",
    "gcc -gdwarf-4 -fcf-protection=full",
    "gcc -g -O0 -fcf-protection=full",
    "gcc -g -gsplit-dwarf",
    "gcc -g -fno-asynchronous-unwind-tables",
    "gcc aarch64 -g -mbranch-protection=standard",
    "clang lld aarch64 -g -O0",
    "clang -g",
    "clang -g -O0",
    "clang -g -fcf-protection=full",
];

pub fn tests() -> Vec<Trial> {
    let forms = FORMS.map(|form| trial(format!("debug::debuggers::{form}"), move || check_sessions(&debuggee(form))));
    forms.into_iter().chain(tests![lldb_stops_in_a_copy, probes_fire_once]).collect()
}

/// What gdb prints, without addresses and process numbers.
pub fn gdb(program: &Program, commands: &[&str]) -> Vec<String> {
    let settings = ["set print address off", "set print entry-values compact", "set width 0"];
    let is_foreign = program.variant.has("aarch64");
    let commands = settings.iter().chain(commands).flat_map(|command| match command.strip_prefix("run ") {
        Some(arguments) if is_foreign => run_under_qemu(program, arguments),
        _ => vec![command.to_string()],
    });
    let script = commands.flat_map(|command| ["-ex".into(), command]);
    let text =
        cmd![if is_foreign { "gdb-multiarch" } else { "gdb" }, "-nx", "-batch", program.file].args(script).run().text();
    let is_stable =
        |line: &&str| !line.is_empty() && !["process", "LWP", "Core was"].iter().any(|word| line.contains(word));
    // A value that the compiler gives both ways may be known in only one.
    let plain = |line: &str| line.replace("=n@entry", "").replace("=limit@entry", "").replace("=value@entry", "");
    text.lines().filter(is_stable).map(plain).collect()
}

/// What stands in for gdb's `run`. The processor signs no return addresses, which gdb cannot strip under QEMU.
fn run_under_qemu(program: &Program, arguments: &str) -> Vec<String> {
    const ROOT: &str = "/usr/aarch64-linux-gnu";
    let (qemu, file) = (require("qemu-aarch64"), program.file.display());
    // The socket's file is there before QEMU listens. The kernel's list says when it does, by a name that must be unique.
    static SOCKETS: AtomicUsize = AtomicUsize::new(0);
    let socket = format!("stub-{}-{}", std::process::id(), SOCKETS.fetch_add(1, Ordering::Relaxed));
    vec![
        format!(
            "shell timeout 60 {} -cpu cortex-a72 -g {socket} -L {ROOT} '{file}' {arguments} 2> /dev/null &",
            qemu.display()
        ),
        format!("shell until grep -q ' 00010000 .* {socket}$' /proc/net/unix; do sleep 0.01; done"),
        format!("set sysroot {ROOT}"),
        format!("target remote {socket}"),
        "continue".into(),
    ]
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
    let [opening, common, rare, inlined, bare_call] =
        ["opening", "common", "rare", "inlined", "bare call"].map(|name| format!("debuggee.c:{}", line(name)));
    let functions =
        ["work", "report", "note", "debuggee_scale", "debuggee_tick", "debuggee_leaf.c:10"].map(String::from);
    let places = [&functions[..], &[opening, rare.clone(), inlined.clone(), bare_call]].concat();
    let (tuned, expected) = (program.tuned(&["train"]), hits(program, &places));
    assert_eq!(expected.len(), places.len());
    for output in [&tuned, &scrambled(program)] {
        assert_eq!(hits(output, &places), expected, "for {places:?}");
    }

    let look = ["bt 1", "print n", "print limit", "print calls"];
    let stepping = [&look[..], &["next", "next", "print doubled", "next", "next", "finish"]].concat();
    let core = format!("core-file {}", scratch("core").display());
    // gdb gets no core file out of QEMU.
    let dump = if program.variant.has("aarch64") { &[][..] } else { &["gcore core", "kill", &core] };
    let crash = [&["set print frame-arguments none", "run crash > /dev/null"], dump, &["bt", "up", "print n"]].concat();
    // Optimizing, clang has the last line twice, and in the original gdb breaks only in the one on the rare path.
    let has_it_twice = program.variant.has("clang") && !program.variant.flags.contains(&"-O0".into());
    let common = if has_it_twice { format!("{common} if n == 4") } else { common };
    let sessions = [
        (&tuned, "work", &stepping[..]),
        (&tuned, &common, &look),
        (&tuned, &rare, &look),
        (&tuned, &inlined, &["bt 2", "print value", "up", "print n"]),
    ];
    for (output, place, commands) in sessions {
        let expected = session(program, place, commands);
        assert!(expected.iter().any(|line| line.starts_with("#0")), "{expected:#?}");
        assert_eq!(session(output, place, commands), expected, "from {place}");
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
