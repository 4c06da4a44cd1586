//! Builds `harness.c` and talks to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use hotfold_base::Addr;

use crate::machines::Target;

/// Where the instruction lies, in the middle of its page.
pub const CODE: Addr = Addr(0x2000_0000_0800);

/// An instruction and the state that it starts in.
#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub bytes: Vec<u8>,
    pub registers: [u64; 32],
    pub flags: u64,
    pub rest_seed: u64,
    /// Memory is a pattern under this mask. The bytes in `kept` have a seed of their own.
    pub mask: u64,
    pub seed: u64,
    pub kept_seed: u64,
    pub kept: std::ops::Range<u64>,
}

#[derive(Debug)]
pub struct Outcome {
    /// [`CODE`] if the instruction faulted.
    pub pc: u64,
    pub registers: [u64; 32],
    pub flags: u64,
    /// Hashes of the other state.
    pub rest_before: u64,
    pub rest: u64,
    /// The bytes of each word that changed.
    pub memory: BTreeMap<u64, u8>,
}

pub fn mix(seed: u64, value: u64) -> u64 {
    let value = (value ^ seed).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    value ^ value >> 32
}

impl Trial {
    pub fn byte(&self, target: &Target, at: u64) -> u8 {
        if at >> 12 == CODE.0 >> 12 {
            return self.bytes.get(at.wrapping_sub(CODE.0) as usize).copied().unwrap_or(target.undefined);
        }
        let seed = if self.kept.contains(&at) { self.kept_seed } else { self.seed };
        ((mix(seed, at & !7) & self.mask) >> (at % 8 * 8)) as u8
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.bytes.iter().chain(&[0; 16]).take(16));
        let others = [self.flags, self.rest_seed, self.mask, self.seed, self.kept_seed, self.kept.start, self.kept.end];
        out.extend(
            [self.bytes.len() as u64].iter().chain(&self.registers).chain(&others).flat_map(|w| w.to_le_bytes()),
        );
    }
}

fn output(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
    output.stdout
}

pub fn has_tools(target: &Target) -> bool {
    let tools = [target.tool("gcc")].into_iter().chain(target.emulator.first().map(ToString::to_string));
    let missing: Vec<_> = tools.filter(|tool| Command::new(tool).arg("--version").output().is_err()).collect();
    if !missing.is_empty() {
        assert!(std::env::var_os("CI").is_none(), "not installed: {missing:?}");
        eprintln!("skipped: not installed: {missing:?}");
    }
    missing.is_empty()
}

/// The bytes of each line, padded to 16.
pub fn assemble(target: &Target, lines: &[String], folder: &Path) -> Vec<Vec<u8>> {
    let text: String = lines.iter().map(|line| format!("{line}\n.balign 16\n")).collect();
    fs::write(folder.join("forms.s"), format!("{}\n{text}", target.syntax)).unwrap();
    output(Command::new(target.tool("as")).args(["forms.s", "-o", "forms.o"]).current_dir(folder));
    output(Command::new(target.tool("objcopy")).args(["-Obinary", "-j.text", "forms.o", "forms"]).current_dir(folder));
    let forms: Vec<_> = fs::read(folder.join("forms")).unwrap().chunks(16).map(<[u8]>::to_vec).collect();
    assert_eq!(forms.len(), lines.len());
    forms
}

pub fn run<'a>(target: &Target, trials: impl Iterator<Item = &'a Trial>, folder: &Path) -> Vec<Outcome> {
    let (program, mut input) = (folder.join("harness"), Vec::new());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/execution/harness.c");
    // A program at a low, fixed address would be within the reach of random operands.
    let options = ["-O1", "-fno-strict-aliasing", "-fPIE", "-static-pie", source, "-o"];
    output(Command::new(target.tool("gcc")).args(options).arg(&program));
    trials.for_each(|trial| trial.write(&mut input));
    fs::write(folder.join("trials"), input).unwrap();

    let line: Vec<_> = target.emulator.iter().copied().chain(program.to_str()).collect();
    let bytes = output(Command::new(line[0]).args(&line[1..]).stdin(File::open(folder.join("trials")).unwrap()));
    let mut words = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let read = || {
        let pc = words.next()?;
        let mut word = || words.next().unwrap();
        let (registers, flags, rest_before, rest) = (std::array::from_fn(|_| word()), word(), word(), word());
        let memory = (0..word()).flat_map(|_| (word()..).zip(word().to_le_bytes())).collect();
        Some(Outcome { pc, registers, flags, rest_before, rest, memory })
    };
    std::iter::from_fn(read).collect()
}
