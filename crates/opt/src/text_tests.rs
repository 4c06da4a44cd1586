//! Runs each file of `tests/`: facts and regions, then a line `==> PASS`, then the first region as that pass leaves it.
//!
//! The other regions are callees. `HOTFOLD_BLESS=1 cargo test -p hotfold-opt` writes what the passes give.
//!
//! | A line of facts | Means |
//! |---|---|
//! | `aarch64` | The machine, if it is not x86-64 |
//! | `executed COUNT` | The goal is speed, under a profile of that many instructions. The default is 1,000 |
//! | `estimated COUNT` | The same, but the profile is estimated from samples |
//! | `import STUB SLOT`, `target SITE FUNCTION SHARE`, `inlined BLOCK COUNT`, `moved-pointer FUNCTION` | One entry of a table of [`Facts`] |
//! | `loaded-as-linked`, `distant-imports`, `jump-only-targets`, `flags-cross-pointers` | That fact holds |

use std::path::{Path, PathBuf};

use hotfold_base::Machine;
use hotfold_ir::text::{Words, parse, print};

use crate::{
    Accuracy, CALL_PASSES, COUNTING_PASSES, Context, Controls, Facts, Goal, LAYOUT_PASSES, Pass, UNPROFILED_PASSES,
    inlinable_blocks,
};

fn passes() -> impl Iterator<Item = &'static Pass> {
    [CALL_PASSES, LAYOUT_PASSES, COUNTING_PASSES, UNPROFILED_PASSES].into_iter().flatten()
}

fn files() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn speed(executed: f64, accuracy: Accuracy) -> Goal {
    Goal::Speed { executed, code_size: u64::MAX, accuracy }
}

fn read_fact(words: &mut Words, facts: &mut Facts, goal: &mut Goal) -> Result<(), &'static str> {
    match words.word().unwrap_or_default() {
        "" => {}
        "aarch64" => facts.machine = Machine::Aarch64,
        "executed" => *goal = speed(words.number()?, Accuracy::Measured),
        "estimated" => *goal = speed(words.number()?, Accuracy::Estimated),
        "import" => _ = facts.import_slots.insert(words.addr()?, words.addr()?),
        "distant-imports" => facts.has_distant_imports = true,
        "target" => facts.call_targets.entry(words.addr()?).or_default().push((words.addr()?, words.number()?)),
        "inlined" => _ = facts.inlined_counts.insert(words.addr()?, words.number()?),
        "moved-pointer" => _ = facts.moved_pointers.insert(words.addr()?),
        "loaded-as-linked" => facts.is_loaded_as_linked = true,
        "jump-only-targets" => facts.has_jump_only_targets = true,
        "flags-cross-pointers" => facts.flags_cross_pointers = true,
        _ => return Err("a fact"),
    }
    Ok(())
}

/// What should follow the line that names the pass.
fn result(input: &str, pass: &str, path: &Path) -> String {
    let (mut facts, mut goal) = (Facts::new(Machine::X86_64), speed(1000.0, Accuracy::Measured));
    let header: Vec<_> = input.lines().take_while(|line| !line.starts_with("region")).collect();
    for line in &header {
        let read = read_fact(&mut Words::new(line), &mut facts, &mut goal);
        read.unwrap_or_else(|expected| panic!("{}: expected {expected} in {line:?}", path.display()));
    }
    // Blank lines in place of the facts keep the line numbers true.
    let regions = "\n".repeat(header.len()) + &input.lines().skip(header.len()).collect::<Vec<_>>().join("\n");
    let mut regions = parse(facts.machine, &regions).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let callees = regions[1..].iter().flat_map(|callee| inlinable_blocks(callee, &facts)).collect();
    let pass =
        passes().find(|it| it.name == pass).unwrap_or_else(|| panic!("{}: no pass is named {pass}", path.display()));
    (pass.run)(&mut regions[0], &Context { goal, facts: &facts, callees: &callees, controls: &Controls::default() });
    print(facts.machine, &regions[0])
}

#[test]
fn each_pass_gives_the_expected_region() {
    let mut differing = String::new();
    for path in files() {
        let text = std::fs::read_to_string(&path).unwrap();
        let (input, rest) =
            text.split_once("==> ").unwrap_or_else(|| panic!("{}: no line names a pass", path.display()));
        let (pass, expected) = rest.split_once('\n').unwrap_or((rest, ""));
        let found = result(input, pass, &path);
        if std::env::var_os("HOTFOLD_BLESS").is_some() {
            std::fs::write(&path, format!("{input}==> {pass}\n{found}")).unwrap();
        } else if found != expected {
            differing += &format!("{} gives\n{found}and not\n{expected}\n", path.display());
        }
    }
    assert!(differing.is_empty(), "{differing}");
}

#[test]
fn each_pass_has_a_test() {
    let texts: Vec<_> = files().iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let is_tested =
        |pass: &&Pass| texts.iter().any(|text| text.lines().any(|line| line == format!("==> {}", pass.name)));
    let untested: Vec<_> = passes().filter(|pass| !is_tested(pass)).map(|pass| pass.name).collect();
    assert!(untested.is_empty(), "no file in crates/opt/tests tests {untested:?}");
}
