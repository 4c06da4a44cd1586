use hotfold_base::{Malformed, Writer};

use super::rows::op;
use super::{Cfa, CieId, Frames, Row, Rule};

/// Turns rows, given in address order, into the call-frame instructions of one FDE.
pub struct RowWriter<'a> {
    code_scale: u64,
    data_scale: i64,
    initial: Row<'a>,
    current: Row<'a>,
    offset: u32,
    bytes: Vec<u8>,
}

impl<'a> RowWriter<'a> {
    pub fn new(frames: &Frames<'a>, id: CieId) -> Result<Self, Malformed> {
        let (cie, initial) = (&frames.cies[id], frames.initial_row(id)?);
        let (code_scale, data_scale) = (cie.code_scale, cie.data_scale);
        Ok(Self { code_scale, data_scale, current: initial.clone(), initial, offset: 0, bytes: Vec::new() })
    }

    /// Makes `row` hold from `offset` on.
    pub fn set(&mut self, offset: u32, row: &Row<'a>) {
        if *row == self.current {
            return;
        }
        self.advance_to(offset);
        let mut old = Row { rules: std::mem::take(&mut self.current.rules), ..self.current };
        if old.cfa != row.cfa {
            self.cfa(old.cfa, row.cfa);
        }
        for &(register, _) in old.rules.iter().filter(|rule| row.rule(rule.0).is_none()) {
            self.rule(register, None);
        }
        for &(register, rule) in row.rules.iter().filter(|rule| old.rule(rule.0) != Some(rule.1)) {
            self.rule(register, Some(rule));
        }
        if old.args_size != row.args_size {
            self.op(op::ARGS_SIZE, row.args_size);
        }
        if old.return_address_signed != row.return_address_signed {
            self.bytes.push(op::NEGATE_RA_STATE);
        }
        old.rules.clone_from(&row.rules);
        self.current = Row { rules: old.rules, ..*row };
    }

    pub fn finish(self) -> Vec<u8> {
        self.bytes
    }

    fn op(&mut self, opcode: u8, operand: impl Into<u64>) -> &mut Vec<u8> {
        self.bytes.push(opcode);
        self.bytes.uleb(operand.into());
        &mut self.bytes
    }

    fn advance_to(&mut self, offset: u32) {
        let steps = u64::from(offset - self.offset) / self.code_scale;
        self.offset = offset;
        let (opcode, size) = match steps {
            0 => return,
            1..0x40 => (op::ADVANCE | steps as u8, 0),
            0x40..0x100 => (op::ADVANCE_1, 1),
            0x100..0x1_0000 => (op::ADVANCE_2, 2),
            _ => (op::ADVANCE_4, 4),
        };
        self.bytes.push(opcode);
        self.bytes.extend(&steps.to_le_bytes()[..size]);
    }

    fn cfa(&mut self, old: Cfa, new: Cfa) {
        match (old, new) {
            (_, Cfa::Expression(expression)) => {
                self.bytes.push(op::DEF_CFA_EXPRESSION);
                self.bytes.blob(expression);
            }
            (_, Cfa::Register { register, offset: offset @ ..0 }) => {
                let scaled = offset.wrapping_div(self.data_scale);
                self.op(op::DEF_CFA_SIGNED, register).sleb(scaled);
            }
            (Cfa::Register { register: before, .. }, Cfa::Register { register, offset }) if before == register => {
                self.op(op::DEF_CFA_OFFSET, offset as u64);
            }
            (_, Cfa::Register { register, offset }) => self.op(op::DEF_CFA, register).uleb(offset as u64),
        }
    }

    fn rule(&mut self, register: u16, rule: Option<Rule<'a>>) {
        let (is_low, data_scale) = (register < 0x40, self.data_scale);
        let scaled = |offset: i64| offset.wrapping_div(data_scale);
        // libgcc restores a register to "no rule" whatever the CIE says, so a CIE's rule is spelled out again.
        match rule.or(self.initial.rule(register).map(|_| Rule::Same)) {
            None if is_low => self.bytes.push(op::RESTORE | register as u8),
            None => _ = self.op(op::RESTORE_EXTENDED, register),
            Some(Rule::Undefined) => _ = self.op(op::UNDEFINED, register),
            Some(Rule::Same) => _ = self.op(op::SAME_VALUE, register),
            Some(Rule::SavedAt(offset)) if is_low && scaled(offset) >= 0 => {
                self.op(op::OFFSET | register as u8, scaled(offset) as u64);
            }
            Some(Rule::SavedAt(offset)) => self.op(op::OFFSET_SIGNED, register).sleb(scaled(offset)),
            Some(Rule::ValueIs(offset)) => self.op(op::VAL_OFFSET_SIGNED, register).sleb(scaled(offset)),
            Some(Rule::InRegister(other)) => self.op(op::REGISTER, register).uleb(other.into()),
            Some(Rule::SavedAtExpression(expression)) => self.op(op::EXPRESSION, register).blob(expression),
            Some(Rule::ValueIsExpression(expression)) => self.op(op::VAL_EXPRESSION, register).blob(expression),
        }
    }
}
