//! What the test needs to know of each machine.

use std::collections::HashMap;

use hotfold_base::{Machine, Random};
use hotfold_isa::{Flag, Isa};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register};

/// Starts with an instruction.
type Encoding = Vec<u8>;

pub struct Target {
    pub machine: Machine,
    prefix: &'static str,
    pub emulator: &'static [&'static str],
    pub syntax: &'static str,
    pub forms: &'static str,
    /// What `CC` in a form stands for.
    pub conditions: &'static str,
    /// The byte that fills the page of code.
    pub undefined: u8,
    pub registers: u8,
    /// With their positions in the flags register.
    pub flags: &'static [(Flag, u32)],
    /// The bytes of a system call, the register with its number, and the number of `getpid`.
    pub system_call: (&'static [u8], usize, u64),
    /// Random instructions, some of them near the listed forms. None can harm the harness.
    pub random: fn(&mut Random, &[Encoding]) -> Vec<Encoding>,
}

impl Target {
    pub fn isa(&self) -> &'static dyn Isa {
        hotfold_isa::for_machine(self.machine)
    }

    pub fn tool(&self, name: &str) -> String {
        format!("{}-linux-gnu-{name}", self.prefix)
    }

    pub fn flag_in(&self, word: u64, flag: Flag) -> u64 {
        word >> self.flags.iter().find(|entry| entry.0 == flag).unwrap().1 & 1
    }

    pub fn flag_mask(&self) -> u64 {
        self.flags.iter().fold(0, |mask, entry| mask | 1 << entry.1)
    }
}

pub const X86_64: Target = Target {
    machine: Machine::X86_64,
    prefix: "x86_64",
    emulator: &[],
    syntax: ".intel_syntax noprefix",
    forms: include_str!("x86_64.txt"),
    conditions: "o no b ae e ne be a s ns p np l ge le g",
    undefined: 0x06,
    registers: 16,
    flags: &[
        (Flag::Carry, 0),
        (Flag::Parity, 2),
        (Flag::Adjust, 4),
        (Flag::Zero, 6),
        (Flag::Sign, 7),
        (Flag::Overflow, 11),
    ],
    system_call: (&[0x0f, 0x05], 0, 39),
    random: random_x86_64,
};

pub const AARCH64: Target = Target {
    machine: Machine::Aarch64,
    prefix: "aarch64",
    emulator: &["qemu-aarch64", "-cpu", "max,sve-default-vector-length=16,sme=off,pauth-impdef=on"],
    syntax: ".arch armv8.5-a+sve",
    forms: include_str!("aarch64.txt"),
    conditions: "eq ne hs lo mi pl vs vc hi ls ge lt gt le al nv",
    undefined: 0,
    registers: 32,
    flags: &[(Flag::Overflow, 28), (Flag::Carry, 29), (Flag::Zero, 30), (Flag::Sign, 31)],
    system_call: (&[0x01, 0, 0, 0xd4], 8, 172),
    random: random_aarch64,
};

/// A few of every encoding that random bytes come upon.
fn random_x86_64(random: &mut Random, _forms: &[Encoding]) -> Vec<Encoding> {
    const ESCAPES: [&[u8]; 9] = [&[], &[], &[], &[0x0f], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a], &[0xc5], &[0xc4]];
    let (mut counts, mut found) = (HashMap::new(), Vec::new());
    for _ in 0..600_000 {
        let prefixes =
            [(0x66, 3), (0x67, 16), (0xf2, 8), (0xf3, 8), (0xf0, 16), (0x3e, 32), (0x40 | random.below(16), 2)];
        let mut bytes: Vec<_> = prefixes.iter().filter(|prefix| random.one_in(prefix.1)).map(|p| p.0 as u8).collect();
        bytes.extend(ESCAPES[random.below(ESCAPES.len())]);
        if bytes.last() == Some(&0xc4) {
            bytes = vec![0xc4, random.bits() as u8 & 0xe3];
        }
        // Many operands need an aligned address.
        let tail = if random.one_in(2) { 0xe0 } else { 0xff };
        bytes.extend((0..12).map(|index| random.bits() as u8 & if index < 3 { 0xff } else { tail }));
        let raw = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
        let count = counts.entry((raw.code(), raw.op_kinds().any(|kind| kind == OpKind::Memory))).or_insert(0);
        let is_integer = raw.op_kinds().zip(0..).all(|(_, index)| raw.op_register(index) <= Register::R15);
        if *count < if is_integer { 12 } else { 2 } && is_harmless(&raw) {
            *count += 1;
            found.push(bytes);
        }
    }
    found
}

/// Leaves out what enters the kernel, waits, gives another result each time, or changes what the harness relies on.
fn is_harmless(raw: &iced_x86::Instruction) -> bool {
    use Mnemonic::*;
    let is_far = raw.flow_control() == FlowControl::Return && raw.mnemonic() != Ret;
    let enters_kernel =
        matches!(raw.flow_control(), FlowControl::Call | FlowControl::Interrupt) && raw.mnemonic() != Call;
    let uses_segment = raw.op0_register().is_segment_register() || matches!(raw.segment_prefix(), Register::FS);
    let changes_harness = matches!(raw.mnemonic(), Lfs | Lgs | Lss | Wrfsbase | Wrgsbase | Wrpkru | Popf | Xbegin);
    let varies =
        matches!(raw.mnemonic(), Rdtsc | Rdtscp | Rdrand | Rdseed | Rdpid | Rdpmc | Rdpru | Cpuid | Lsl | Sgdt);
    let waits = matches!(raw.mnemonic(), Mwaitx | Umwait | Tpause);
    !(is_far
        || enters_kernel
        || uses_segment
        || changes_harness
        || varies
        || waits
        || raw.is_save_restore_instruction())
}

fn random_aarch64(random: &mut Random, forms: &[Encoding]) -> Vec<Encoding> {
    let word = |index| {
        let form = u32::from_le_bytes(*forms[random.below(forms.len())].first_chunk().unwrap());
        if index % 2 == 0 {
            random.bits() as u32
        } else {
            form ^ (random.bits() & random.bits() & random.bits()) as u32
        }
    };
    // Of the exceptions and system instructions, only hints.
    let is_harmless = |word: &u32| word >> 25 != 0xd4 >> 1 || word & 0xffff_f01f == 0xd503_201f;
    (0..12_000).map(word).filter(is_harmless).map(|word| word.to_le_bytes().to_vec()).collect()
}
