use hotfold_base::Addr;
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use super::X86;
use super::decode::decoder;
use super::emit::with_rel32;
use crate::{Code, Framing, StackUse, Target};

impl Framing for X86 {
    fn stack_use(&self, bytes: &[u8]) -> Option<StackUse> {
        use iced_x86::Code::*;
        let raw = decoder(bytes, Addr(0)).decode();
        let moves = |grows: i64, accessed| Some(StackUse { grows: grows.try_into().ok()?, accessed });
        match (raw.code(), raw.op0_register()) {
            (Sub_rm64_imm8 | Sub_rm64_imm32, Register::RSP) => moves(raw.immediate(1) as i64, 0..0),
            (Add_rm64_imm8 | Add_rm64_imm32, Register::RSP) => moves(-(raw.immediate(1) as i64), 0..0),
            _ if (0..raw.op_count()).any(|operand| raw.op_register(operand).full_register() == Register::RSP) => None,
            (Push_r64, _) => moves(8, 0..0),
            (Pop_r64, _) => moves(-8, 0..8),
            _ if names_a_fixed_place(&raw) => {
                let start = raw.memory_displacement64() as i64;
                moves(0, start..start + raw.memory_size().size() as i64)
            }
            _ => None,
        }
    }

    fn reserve_slot(&self, code: &mut Code) {
        code.put(&[0x50]); // push rax
    }

    fn release_slot(&self, code: &mut Code) {
        code.put(&[0x48, 0x8d, 0x64, 0x24, 8]); // lea rsp, [rsp + 8]
    }

    /// A real call keeps the return predictor and the shadow stack in step. It comes last, so that it returns to the end.
    fn call_into_frame(&self, slot: u32, target: Target, code: &mut Code) {
        let store = match i8::try_from(slot) {
            Ok(near) => vec![0x8f, 0x44, 0x24, near as u8],
            Err(_) => [&[0x8f, 0x84, 0x24][..], &slot.to_le_bytes()].concat(),
        };
        let skipped = store.len() as i32 + 5;
        code.put(&[0xeb, skipped as u8]); // jmp 2f
        code.set_stack_depth(8);
        code.put(&store); // 1: pop [rsp + slot]
        code.set_stack_depth(0);
        with_rel32(&[0xe9], target, code); // jmp target
        code.put(&[0xe8]); // 2: call 1b
        code.put(&(-skipped - 5).to_le_bytes());
    }
}

/// Whether the only use of the stack is an operand of a known size, at a known distance from the stack pointer.
fn names_a_fixed_place(raw: &Instruction) -> bool {
    use Mnemonic::{Bt, Btc, Btr, Bts, Lea};
    let registers = (raw.memory_base(), raw.memory_index(), raw.segment_prefix());
    registers == (Register::RSP, Register::None, Register::None)
        && raw.op_kinds().any(|kind| kind == OpKind::Memory)
        && raw.memory_size().size() > 0
        && !raw.is_stack_instruction()
        // The number of a bit reaches beyond the operand.
        && !matches!(raw.mnemonic(), Bt | Btc | Btr | Bts | Lea)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_uses_of_the_stack_are_understood() {
        let used = |bytes: &[u8]| X86.stack_use(bytes).map(|used| (used.grows, used.accessed));
        assert_eq!(used(&[0x53]), Some((8, 0..0)), "push rbx");
        assert_eq!(used(&[0x41, 0x5e]), Some((-8, 0..8)), "pop r14");
        assert_eq!(used(&[0x48, 0x83, 0xc4, 0x80]), Some((128, 0..0)), "add rsp, -128");
        assert_eq!(used(&[0x0f, 0x29, 0x44, 0x24, 0xf0]), Some((0, -16..0)), "movaps [rsp - 16], xmm0");
        let escapes: [&[u8]; 8] = [
            &[0x54],                         // push rsp
            &[0x48, 0x89, 0xe5],             // mov rbp, rsp
            &[0x48, 0x8d, 0x7c, 0x24, 0x08], // lea rdi, [rsp + 8]
            &[0x48, 0x8b, 0x04, 0xfc],       // mov rax, [rsp + rdi * 8]
            &[0x48, 0x0f, 0xa3, 0x04, 0x24], // bt [rsp], rax
            &[0xff, 0x74, 0x24, 0x08],       // push [rsp + 8]
            &[0x48, 0x83, 0xe4, 0xf0],       // and rsp, -16
            &[0xc9],                         // leave
        ];
        assert_eq!(escapes.map(used), [const { None }; 8]);
    }
}
