//! The manual is true: its commands run, and its reference names every option.
//!
//! A page's `sh` blocks run in order in one shell, beside a small project. A block marked `file=PATH` is added to that
//! file first. What cannot run here is marked `console`.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::kit::{HOTFOLD, Trial, compile, inspect, read_text, scratch, test_file, trial, write};

pub fn tests() -> Vec<Trial> {
    let guides = fs::read_dir(root().join("docs/guides")).unwrap().map(|entry| entry.unwrap().path());
    let others = ["README.md", "docs/from-bolt.md"].map(|page| root().join(page));
    let pages = guides.chain(others).filter(|page| !script(page).is_empty());
    let mut trials = tests![
        the_reference_names_every_option,
        the_reference_names_every_key,
        every_shim_flag_is_listed,
        completions_and_man_pages_load,
        a_terminal_gets_colour_unless_it_declines,
    ];
    trials.extend(
        pages.map(|page| trial(format!("manual::{}", page.file_stem().unwrap().display()), move || run(&page))),
    );
    trials
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The words after each opening fence, and the block's text.
fn blocks(page: &Path) -> Vec<(String, String)> {
    let text = read_text(page);
    let fenced = text.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    fenced.map(|(info, body)| (info.into(), format!("{body}\n"))).collect()
}

/// The README also tells how to install and test hotfold itself.
fn script(page: &Path) -> String {
    let shell = blocks(page).into_iter().filter(|(info, _)| info == "sh").map(|(_, body)| body);
    if !page.ends_with("README.md") {
        return shell.collect();
    }
    let is_about_hotfold_itself = |line: &str| ["cargo ", "git ", ".ci/"].iter().any(|start| line.starts_with(start));
    let uses: String = shell.filter(|body| body.lines().any(|line| line.starts_with("hotfold "))).collect();
    uses.split_inclusive('\n').filter(|line| !is_about_hotfold_itself(line)).collect()
}

fn make_project() {
    for source in ["app.c", "digest.c"] {
        fs::copy(test_file("programs/manual").join(source), scratch(source)).unwrap();
    }
    cmd!["gcc", "-O2", "-g", "-Wl,-q", "app.c", "digest.c", "-o", "app"].succeeds();
    fs::copy(scratch("app"), scratch("server")).unwrap();
    write("typical-input", "The quick brown fox. ".repeat(50));
    write("other-input", "Over the lazy dog. ".repeat(50));
    write("Cargo.toml", "[package]\nname = \"app\"\nedition = \"2024\"\n\n[workspace]\n");
    write("src/main.rs", "fn main() { println!(\"{:?}\", std::env::args().nth(1).map(std::fs::read).is_some()) }");
    // Both return once a server has begun to count, and has had time to work.
    let client = "#!/bin/sh\nuntil hotfold -q snapshot counts -o seen 2>/dev/null; do sleep 0.1; done\n";
    for name in ["warm-up", "load-test"] {
        cmd!["chmod", "+x", write(name, client)].succeeds();
    }
}

fn run(page: &Path) {
    make_project();
    for (info, body) in blocks(page) {
        if let Some((_, file)) = info.split_once(" file=") {
            let mut file = fs::File::options().create(true).append(true).open(scratch(file)).unwrap();
            file.write_all(body.as_bytes()).unwrap();
        }
    }
    let path = format!("{}:{}", Path::new(HOTFOLD).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let script = format!("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{}", script(page));
    let shell = cmd!["bash", "-euxo", "pipefail", "-c", script].env("PATH", path).env("CARGO_TARGET_DIR", "target");
    assert!(shell.for_gain_only().succeeds().text().contains("hotfold"));
}

/// The first word of each indented line of a help text.
fn listed(help: &str, heading: &str) -> Vec<String> {
    let lines = help.split_once(heading).unwrap().1.lines().skip(1).take_while(|line| !line.is_empty());
    lines.filter(|line| !line.starts_with("   ")).map(|line| line.split_whitespace().next().unwrap().into()).collect()
}

fn commands() -> Vec<String> {
    listed(&hotfold!["-h"].succeeds().stdout, "Commands:").into_iter().filter(|name| name != "help").collect()
}

fn page(name: &str) -> String {
    read_text(PathBuf::from_iter([root(), "docs".as_ref(), name.as_ref()]))
}

fn the_reference_names_every_option() {
    let reference = page("reference.md");
    let section = |title: &str| {
        let text = reference.split_once(&format!("# {title}\n")).unwrap_or_else(|| panic!("no section on {title}")).1;
        text.split("\n#").next().unwrap().to_owned()
    };
    let shared = section("Shared options");
    let mut missing = Vec::new();
    for command in commands() {
        let (help, own) = (hotfold![command, "-h"].succeeds().stdout, section(&command));
        let lines = help.split_once("Options:").unwrap().1.lines().filter(|line| line.trim_start().starts_with('-'));
        let options = lines.filter_map(|line| line.split_whitespace().take(2).find(|word| word.starts_with("--")));
        let options = options.filter_map(|option| option.split('[').next());
        let absent = options.filter(|option| !own.contains(option) && !shared.contains(option));
        missing.extend(absent.map(|option| format!("{command} {option}")));
    }
    assert!(missing.is_empty(), "docs/reference.md lacks {missing:?}");
}

fn the_reference_names_every_key() {
    let (reference, program) = (page("reference.md"), compile("small.c", ""));
    let rewrites = [program.rewrite("instrument", &[]), program.rewrite("optimize", args!["--scramble", "1"])];
    for file in rewrites.into_iter().chain([program.tuned(&[])]) {
        let facts = inspect(&file.file);
        let is_named = |key: &&String| ["`", "."].iter().any(|end| reference.contains(&format!("`{key}{end}")));
        let missing: Vec<_> = facts.as_object().unwrap().keys().filter(|key| !is_named(key)).collect();
        assert!(missing.is_empty(), "docs/reference.md lacks {missing:?}");
    }
}

fn every_shim_flag_is_listed() {
    hotfold!["shims", "shims"].succeeds();
    let (help, table) = (cmd![scratch("shims/llvm-bolt"), "--help"].succeeds().stdout, page("from-bolt.md"));
    let flags = listed(&help, "Honoured:");
    let missing: Vec<_> =
        flags.iter().filter(|flag| !table.contains(&format!("`{}", flag.trim_end_matches("=VALUE")))).collect();
    assert!(flags.len() > 10 && missing.is_empty(), "docs/from-bolt.md lacks {missing:?}");
}

fn completions_and_man_pages_load() {
    write("completions", hotfold!["completions", "bash"].succeeds().stdout);
    let script =
        r#". ./completions; COMP_WORDS=(hotfold tune --in); COMP_CWORD=2; _hotfold hotfold --in tune; echo $COMPREPLY"#;
    assert_eq!(cmd!["bash", "-c", script].succeeds().stdout, "--in-place\n");

    hotfold!["man", "-o", "man1"].succeeds();
    assert_eq!(hotfold!["man"].succeeds().stdout, read_text(scratch("man1/hotfold.1")));
    for command in commands() {
        let page = cmd!["groff", "-man", "-Tascii", "-P-cbou", "-ww", format!("man1/hotfold-{command}.1")].succeeds();
        let words = page.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains(&format!("hotfold {command}")) && page.stderr.is_empty(), "{page}");
    }
}

fn a_terminal_gets_colour_unless_it_declines() {
    let on_terminal = |no_color| {
        let script = cmd!["script", "-qc", format!("{HOTFOLD} -q inspect missing"), "/dev/null"];
        script.env("TERM", "xterm").env("NO_COLOR", no_color).run().stdout
    };
    assert!(on_terminal("").contains("\x1b[31merror:"));
    assert!(on_terminal("1").starts_with("hotfold: error: missing"));
    assert!(hotfold!["inspect", "missing"].run().stderr.starts_with("hotfold: error: missing"));
    assert_eq!(hotfold!["-q", "shims", "shims"].succeeds().text(), "");
}
