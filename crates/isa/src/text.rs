//! Instructions as text, for people.

use disarm64::InsnDisplay;
use hotfold_base::Machine;
use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};

use crate::Insn;

const UNKNOWN: &str = "(unknown)";

/// Prints x86-64 in Intel's syntax, and AArch64 without its aliases.
pub struct Printer(Syntax);

enum Syntax {
    Intel(Box<IntelFormatter>),
    Arm,
}

impl Printer {
    pub fn new(machine: Machine) -> Self {
        Self(match machine {
            Machine::X86_64 => Syntax::Intel(Box::new(intel_formatter())),
            Machine::Aarch64 => Syntax::Arm,
        })
    }

    /// The text of `insn`, whose bytes these are. Its [destination](Insn::destination) is left for the caller to name.
    pub fn print(&mut self, insn: &Insn, bytes: &[u8]) -> String {
        match &mut self.0 {
            Syntax::Intel(formatter) => print_x86(formatter, insn, bytes),
            Syntax::Arm => print_aarch64(insn, bytes),
        }
        .unwrap_or_else(|| UNKNOWN.into())
    }
}

fn intel_formatter() -> IntelFormatter {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_space_after_operand_separator(true);
    formatter
}

fn print_x86(formatter: &mut IntelFormatter, insn: &Insn, bytes: &[u8]) -> Option<String> {
    let (decoded, mut text) = (Decoder::with_ip(64, bytes, insn.addr.0, DecoderOptions::NONE).decode(), String::new());
    match insn.destination() {
        Some(_) => formatter.format_mnemonic(&decoded, &mut text),
        None => formatter.format(&decoded, &mut text),
    }
    (!decoded.is_invalid()).then_some(text)
}

fn print_aarch64(insn: &Insn, bytes: &[u8]) -> Option<String> {
    let text =
        disarm64::decoder::decode(u32::from_le_bytes(*bytes.first_chunk()?))?.display_at(insn.addr.0).to_string();
    let words: Vec<_> = text.split_whitespace().collect();
    Some(words[..words.len().saturating_sub(insn.destination().is_some().into())].join(" "))
}

#[cfg(test)]
mod tests {
    use hotfold_base::Addr;

    use super::*;

    fn listing(machine: Machine, bytes: &[u8]) -> Vec<String> {
        let (mut insns, mut printer) = (Vec::new(), Printer::new(machine));
        crate::for_machine(machine).decode(bytes, Addr(0), &mut insns);
        insns.iter().map(|insn| printer.print(insn, &bytes[insn.addr.0 as usize..])).collect()
    }

    #[test]
    fn x86_without_destinations() {
        let bytes = [0x48, 0x8b, 0x47, 0x18, 0x75, 0x10, 0xff, 0xd0];
        assert_eq!(listing(Machine::X86_64, &bytes), ["mov rax, [rdi+0x18]", "jne", "call rax"]);
    }

    #[test]
    fn aarch64_without_destinations() {
        let bytes = [0xf940_0c20u32, 0xb400_0040, 0x9400_0004].map(u32::to_le_bytes).concat();
        assert_eq!(listing(Machine::Aarch64, &bytes), ["ldr x0, [x1, #0x18]", "cbz x0,", "bl"]);
    }
}
