//! Makes an instruction read other registers.
//!
//! No table says which fields of an encoding are read and which written. Each choice of fields is tried, and the one
//! that lifts to the wanted effects is kept, so a wrong guess at an encoding can only miss a chance.

use crate::effects::{Effects, Location, Op};
use crate::{Encoded, Insn, Isa, Reg};

/// A backend has at most this many ways to apply a renaming.
const CHOICES: u8 = 16;

/// `encoded`, but reading `rename(reg)` wherever it reads `reg`. It writes what it wrote. None if there is no such
/// instruction.
pub fn rename_reads(isa: &dyn Isa, encoded: &Encoded, rename: &dyn Fn(Reg) -> Reg) -> Option<Encoded> {
    let (old, mut wanted, mut found) = (encoded.insn, Effects::default(), Effects::default());
    isa.lift(encoded.bytes(), old.addr, &mut wanted).then_some(())?;
    for op in &mut wanted.ops {
        if let Op::Read(Location::Reg(reg)) = op {
            *reg = rename(*reg);
        }
    }
    (1..CHOICES).find_map(|choice| {
        let bytes = isa.rename_fields(encoded.bytes(), choice, rename)?;
        // A reference relative to the program counter may count from the end of the instruction.
        let addr = old.end().offset(-(bytes.len() as i64));
        let is_wanted = isa.lift(&bytes, addr, &mut found)
            && (&found.ops, found.control, usize::from(found.len)) == (&wanted.ops, wanted.control, bytes.len());
        let insn = is_wanted.then(|| isa.decode_one(&bytes, addr)).flatten()?;
        Some(Encoded::new(Insn { addr: old.addr, ..insn }, &bytes))
    })
}

#[cfg(test)]
mod tests {
    use hotfold_base::{Addr, Machine};

    use super::*;
    use crate::text::Printer;

    fn renamed(machine: Machine, bytes: &[u8], from: u8, to: u8) -> Option<String> {
        let isa = crate::for_machine(machine);
        let encoded = Encoded::new(isa.decode_one(bytes, Addr(0x1000))?, bytes);
        let renamed = rename_reads(isa, &encoded, &|reg| if reg.0 == from { Reg(to) } else { reg })?;
        assert_eq!(renamed.insn.target, encoded.insn.target);
        Some(Printer::new(machine).print(&renamed.insn, renamed.bytes()))
    }

    #[test]
    fn x86_gets_the_prefix_and_the_address_form_that_a_register_needs() {
        let x86 = |bytes: &[u8], from, to| renamed(Machine::X86_64, bytes, from, to).unwrap_or_default();
        assert_eq!(x86(&[0x48, 0x8b, 0x1b], 3, 7), "mov rbx, [rdi]");
        assert_eq!(x86(&[0x8b, 0x03], 3, 12), "mov eax, [r12]");
        assert_eq!(x86(&[0x8b, 0x03], 3, 13), "mov eax, [r13]");
        assert_eq!(x86(&[0x41, 0x8b, 0x04, 0x24], 12, 6), "mov eax, [rsi]");
        assert_eq!(x86(&[0x8b, 0x04, 0x9b], 3, 9), "mov eax, [r9+r9*4]");
        assert_eq!(x86(&[0x84, 0xdb], 3, 6), "test sil, sil");
        assert_eq!(x86(&[0x41, 0x56], 14, 7), "push rdi");
        assert_eq!(x86(&[0x89, 0x1d, 0, 1, 0, 0], 3, 8), "mov [0x1107], r8d");
        assert_eq!(x86(&[0x48, 0x01, 0xc3], 3, 7), "", "add rbx, rax");
        assert_eq!(x86(&[0xd3, 0xe0], 1, 7), "", "shl eax, cl");
        assert_eq!(x86(&[0x88, 0x23], 3, 8), "", "mov [rbx], ah");
    }

    #[test]
    fn aarch64_keeps_its_destination() {
        let arm = |word: u32, from, to| renamed(Machine::Aarch64, &word.to_le_bytes(), from, to).unwrap_or_default();
        assert_eq!(arm(0x9100_4273, 19, 0), "add x19, x0, #0x10");
        assert_eq!(arm(0xb400_0053, 19, 1), "cbz x1,");
        assert_eq!(arm(0xf840_8660, 19, 1), "", "ldr x0, [x19], #8");
    }
}
