//! Leads the target of a call through a pointer on to the copy in which the callee runs.
//!
//! A pointer holds the old entry of a function, and a debugger trusts the call site only if its target is where the
//! function of the frame starts. So the expression for the target goes on to decode the jump at that entry:
//!
//! ```text
//! target                   the original's expression
//! target, entry            a copy of it, unless that lies outside the old code
//! target, destination      where the jump at the entry leads, less any marker before it
//! destination              if that lies in the new code; in every other case, the target
//! ```

use gimli::Encoding;
use gimli::constants::*;
use hotfold_base::{Addr, Machine, Span, Writer};

use super::locations::sole_register;
use crate::moves::Moves;

/// The names that DWARF 5 and GNU's extension give the expression.
pub(super) const TARGET: [DwAt; 2] = [DW_AT_call_target, DW_AT_GNU_call_site_target];

pub(super) fn through_entry_jump(moves: &Moves, target: &[u8], encoding: Encoding) -> Vec<u8> {
    let mut code = Code::default();
    match sole_register(target, encoding) {
        Some(register) => {
            code.ops(&[DW_OP_bregx]);
            code.bytes.uleb(register.into());
            code.bytes.sleb(0);
        }
        None if target.is_empty() || target.ends_with(&[DW_OP_stack_value.0]) => return target.into(),
        None => code.bytes.extend(target),
    }
    code.ops(&[DW_OP_dup]);
    code.give_up_outside(moves.old_code());
    match moves.original.machine {
        Machine::X86_64 => code.follow_x86_jump(),
        Machine::Aarch64 => code.follow_aarch64_jump(),
    }
    code.give_up_outside(moves.new_code);
    code.ops(&[DW_OP_swap]);
    code.finish()
}

#[derive(Default)]
struct Code {
    bytes: Vec<u8>,
    /// The ends of the branches to the last operation, which drops the top of the stack.
    exits: Vec<usize>,
}

impl Code {
    fn ops(&mut self, ops: &[DwOp]) {
        self.bytes.extend(ops.iter().map(|op| op.0));
    }

    /// Applies `op` to the top of the stack and `number`.
    fn with(&mut self, op: DwOp, number: u64) {
        self.ops(&[DW_OP_constu]);
        self.bytes.uleb(number);
        self.ops(&[op]);
    }

    /// Pushes the `size` bytes that the top of the stack points at.
    fn peek(&mut self, size: u8) {
        self.bytes.extend([DW_OP_dup.0, DW_OP_deref_size.0, size]);
    }

    fn give_up_if_set(&mut self) {
        self.bytes.extend([DW_OP_bra.0, 0, 0]);
        self.exits.push(self.bytes.len());
    }

    fn give_up_outside(&mut self, span: Span) {
        for (Addr(bound), beyond) in [(span.start, DW_OP_lt), (span.end, DW_OP_ge)] {
            self.ops(&[DW_OP_dup, DW_OP_addr]);
            self.bytes.u64(bound);
            self.ops(&[beyond]);
            self.give_up_if_set();
        }
    }

    /// Adds four to the entry if the top of the stack equals `marker`.
    fn skip_if(&mut self, marker: u64) {
        self.with(DW_OP_eq, marker);
        self.ops(&[DW_OP_lit2, DW_OP_shl, DW_OP_plus]);
    }

    /// Replaces the entry by the target plus the distance in the low `bits` of the word there, times `2^scale`.
    fn add_distance(&mut self, bits: u64, scale: u64) {
        self.bytes.extend([DW_OP_deref_size.0, 4]);
        self.with(DW_OP_shl, 64 - bits);
        self.with(DW_OP_shra, 64 - bits - scale);
        self.ops(&[DW_OP_over, DW_OP_plus]);
    }

    fn follow_x86_jump(&mut self) {
        const ENDBR64: u64 = 0xfa1e_0ff3;
        const JUMP: u64 = 0xe9;
        const JUMP_SIZE: u64 = 5;
        self.peek(4);
        self.skip_if(ENDBR64);
        self.peek(1);
        self.with(DW_OP_ne, JUMP);
        self.give_up_if_set();
        self.with(DW_OP_plus, 1);
        self.add_distance(32, 0);
        self.with(DW_OP_plus, JUMP_SIZE);
    }

    fn follow_aarch64_jump(&mut self) {
        const HINT: u64 = 0xd503_201f;
        const HINT_NUMBER: u64 = 0xfe0;
        const JUMP: u64 = 0b101;
        const DISTANCE_BITS: u64 = 26;
        self.peek(4);
        self.with(DW_OP_or, HINT_NUMBER);
        self.skip_if(HINT | HINT_NUMBER);
        self.peek(4);
        self.with(DW_OP_shr, DISTANCE_BITS);
        self.with(DW_OP_ne, JUMP);
        self.give_up_if_set();
        self.add_distance(DISTANCE_BITS, 2);
    }

    fn finish(mut self) -> Vec<u8> {
        let end = self.bytes.len();
        for &exit in &self.exits {
            self.bytes[exit - 2..exit].copy_from_slice(&((end - exit) as u16).to_le_bytes());
        }
        self.ops(&[DW_OP_drop]);
        self.bytes
    }
}
