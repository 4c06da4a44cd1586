//! Every new instruction has the source position of its original.

use std::collections::HashMap;
use std::path::Path;

use object::{Object, ObjectSymbol};

use crate::kit::{Cmd, Elf, Program, write};

/// Returns how many instructions have a position.
pub fn assert_same_positions(original: &Program, output: &Path) -> usize {
    let (new, old): (Vec<_>, Vec<_>) = copied_instructions(original, output).into_iter().unzip();
    let symbolize = |file: &Path, addresses: &[u64]| {
        let text = ask(cmd!["llvm-symbolizer-22", "--no-demangle", "--obj", file], addresses);
        text.split_terminator("\n\n").map(frames).collect::<Vec<_>>()
    };
    let addr2line = |file: &Path, addresses: &[u64]| {
        let text = ask(cmd![original.variant.gnu_tool("addr2line"), "-e", file], addresses);
        text.lines().map(str::to_owned).collect::<Vec<_>>()
    };
    let innermost: Vec<_> = old.iter().map(|frames| frames[0]).collect();
    let (chains, mut old_chains) = (symbolize(output, &new), symbolize(&original.linked, &old.concat()).into_iter());
    let (lines, old_lines) = (addr2line(output, &new), addr2line(&original.linked, &innermost));

    let entries: Vec<_> = Elf::read(&original.linked).parsed().symbols().map(|symbol| symbol.address()).collect();
    let (mut described, mut differences) = (0, Vec::new());
    for (index, (addr, frames)) in new.iter().zip(&old).enumerate() {
        let mut parts: Vec<_> = old_chains.by_ref().take(frames.len()).collect();
        // Only debug information gives a directory. A callee without any passes for its call.
        let is_described = |chain: &Vec<String>| chain[0].contains('/');
        if !parts.last().is_some_and(is_described) {
            continue;
        }
        parts.retain(is_described);
        described += 1;
        let expected = parts.concat();
        let (chain, line, old_line) = (&chains[index], &lines[index], &old_lines[index]);
        // What only prepares for a call of the callee's entry is no instance of the callee, or a breakpoint stops twice.
        if parts.len() == 2 && *chain == parts[1] && entries.contains(&frames[0]) {
            continue;
        }
        if *chain != expected {
            differences.push(format!("{addr:#x} stands for {frames:x?}, but has\n  {chain:?}, not\n  {expected:?}"));
        } else if parts.len() == frames.len() && line != old_line && file_and_line(line) != file_and_line(&chain[0]) {
            differences.push(format!("{addr:#x} stands for {frames:x?}, but addr2line gives {line}, not {old_line}"));
        }
    }
    let report = write("differences", differences.join("\n"));
    assert!(differences.is_empty(), "{} of {described} in {report:?}, such as {}", differences.len(), differences[0]);
    assert!(described > 30, "only {described} instructions have a position");
    described
}

/// Each new address, with its frames in the original. Leaves out hotfold's own jumps, and the traps between copies.
fn copied_instructions(original: &Program, output: &Path) -> Vec<(u64, Vec<u64>)> {
    let objdump = || cmd![original.variant.gnu_tool("objdump"), "-d", "--no-show-raw-insn"];
    let new = instructions(objdump().args(args!["-j.hotfold.text", output]));
    let old: HashMap<_, _> = instructions(objdump().arg(&original.linked)).into_iter().collect();
    let translated = ask(hotfold!["translate", output], &new.iter().map(|it| it.0).collect::<Vec<_>>());
    let copies = new.into_iter().zip(translated.lines()).filter_map(|((addr, is_jump), line)| {
        let frames: Vec<_> = line.split(' ').map(|addr| u64::from_str_radix(&addr[2..], 16).unwrap()).collect();
        (frames[0] != addr && (!is_jump || old.get(&frames[0]) == Some(&true))).then_some((addr, frames))
    });
    copies.collect()
}

/// Each address, and whether it holds a jump.
fn instructions(objdump: Cmd) -> Vec<(u64, bool)> {
    let listing = objdump.succeeds().stdout;
    let lines = listing.lines().filter_map(|line| line.trim().split_once(":\t"));
    let is_jump = |text: &str| text.starts_with("jmp") || text.starts_with("b\t");
    lines.filter_map(|(addr, text)| Some((u64::from_str_radix(addr, 16).ok()?, is_jump(text)))).collect()
}

fn ask(tool: Cmd, addresses: &[u64]) -> String {
    let lines: String = addresses.iter().map(|addr| format!("{addr:#x}\n")).collect();
    tool.stdin(write("addresses", lines)).succeeds().stdout
}

/// Leaves out the directory, which the tools join differently, and what follows the line.
fn file_and_line(position: &str) -> Vec<&str> {
    position.rsplit('/').next().unwrap().split([':', ' ']).take(2).collect()
}

/// The outermost name comes from the symbols, which tell the parts of a function apart by a suffix.
fn frames(chain: &str) -> Vec<String> {
    let lines: Vec<_> = chain.lines().collect();
    lines.chunks(2).map(|frame| format!("{} {}", frame[0].split('.').next().unwrap(), frame[1])).collect()
}
