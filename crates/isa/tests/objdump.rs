//! Holds the AArch64 decoder against objdump's listing of the C library, which has SVE, atomics and much assembly.

use std::process::Command;

use hotfold_base::{Addr, Machine};
use hotfold_isa::{Flow, Insn, Reference, RegSet};

const LIBRARY: &str = "/usr/aarch64-linux-gnu/lib/libc.so.6";

struct Line<'a> {
    addr: Addr,
    word: u32,
    mnemonic: &'a str,
    operands: Vec<&'a str>,
}

impl<'a> Line<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.split(" <").next()?.split("//").next()?.split([' ', '\t', ',', '[', ']', '!']);
        let mut next = || fields.find(|field| !field.is_empty());
        let addr = Addr(u64::from_str_radix(next()?.strip_suffix(':')?, 16).ok()?);
        let (word, mnemonic) = (u32::from_str_radix(next()?, 16).ok()?, next()?);
        Some(Self { addr, word, mnemonic, operands: std::iter::from_fn(next).collect() })
    }

    fn flow(&self) -> Flow {
        match self.mnemonic {
            "b" => Flow::Jump,
            "bl" => Flow::Call,
            "br" => Flow::IndirectJump,
            "blr" => Flow::IndirectCall,
            "ret" => Flow::Return,
            "brk" | "udf" => Flow::Trap,
            "cbz" | "cbnz" | "tbz" | "tbnz" => Flow::Branch,
            other if other.starts_with("b.") => Flow::Branch,
            _ => Flow::Next,
        }
    }

    /// How many of the leading operands it overwrites, if they are general registers.
    fn destinations(&self) -> usize {
        let only_reads = ["st", "cm", "ccm", "tst", "cb", "tb", "br", "blr", "ret", "msr", "dc", "prf"];
        match self.mnemonic {
            "ldp" | "ldpsw" | "ldnp" => 2,
            "stxr" | "stxrb" | "stxrh" | "stlxr" | "stlxrb" | "stlxrh" => 1,
            other => usize::from(!only_reads.iter().any(|prefix| other.starts_with(prefix))),
        }
    }
}

fn registers(operands: &[&str]) -> RegSet {
    let number = |name: &&str| name.strip_prefix(['x', 'w'])?.parse::<u8>().ok();
    RegSet(operands.iter().filter_map(number).fold(0, |set, number| set | 1 << number))
}

#[test]
fn the_decoder_agrees_with_objdump() {
    let Ok(listing) = Command::new("aarch64-linux-gnu-objdump").args(["-d", LIBRARY]).output() else {
        assert!(std::env::var_os("CI").is_none(), "aarch64-linux-gnu-objdump is not installed");
        return eprintln!("skipped: aarch64-linux-gnu-objdump is not installed");
    };
    let (isa, listing) = (hotfold_isa::for_machine(Machine::Aarch64), String::from_utf8(listing.stdout).unwrap());
    let mut count = 0;
    for (text, line) in listing.lines().filter_map(|text| Some((text, Line::parse(text)?))) {
        let (bytes, mut insns) = (line.word.to_le_bytes(), Vec::<Insn>::new());
        isa.decode(&bytes, line.addr, &mut insns);
        let (insn, effect) = (insns[0], isa.effect(&insns[0], &bytes));
        assert_eq!(insn.flow, line.flow(), "{text}");
        if insn.destination().is_some() || insn.reference != Reference::None {
            assert_eq!(line.operands.last(), Some(&format!("{:x}", insn.target.0).as_str()), "{text}");
        }
        let (destinations, sources) = line.operands.split_at(line.destinations().min(line.operands.len()));
        let (destinations, sources) = (registers(destinations), registers(sources));
        assert!(sources.without(effect.reads).is_empty() || line.mnemonic.starts_with("prf"), "{text}: {effect:?}");
        assert!(destinations.without(effect.writes).is_empty(), "{text}: {effect:?}");
        let overwritten = effect.writes.without(effect.reads);
        assert!(insn.is_call() || overwritten.without(destinations).0 << 1 == 0, "{text}: {effect:?}");
        count += 1;
    }
    assert!(count > 100_000, "objdump listed only {count} instructions of {LIBRARY}");
}
