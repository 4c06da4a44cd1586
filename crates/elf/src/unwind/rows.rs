//! Call-frame instructions, run to give the rules that hold at each address.

use hotfold_base::{Addr, Machine, Malformed, Reader, Span};

use super::{Cie, CieId, Fde, Frames};

/// `DW_CFA` opcodes. The first three carry an operand in their low six bits.
pub(super) mod op {
    pub const ADVANCE: u8 = 0x40;
    pub const OFFSET: u8 = 0x80;
    pub const RESTORE: u8 = 0xc0;
    pub const NOP: u8 = 0x00;
    pub const ADVANCE_1: u8 = 0x02;
    pub const ADVANCE_2: u8 = 0x03;
    pub const ADVANCE_4: u8 = 0x04;
    pub const OFFSET_EXTENDED: u8 = 0x05;
    pub const RESTORE_EXTENDED: u8 = 0x06;
    pub const UNDEFINED: u8 = 0x07;
    pub const SAME_VALUE: u8 = 0x08;
    pub const REGISTER: u8 = 0x09;
    pub const REMEMBER_STATE: u8 = 0x0a;
    pub const RESTORE_STATE: u8 = 0x0b;
    pub const DEF_CFA: u8 = 0x0c;
    pub const DEF_CFA_REGISTER: u8 = 0x0d;
    pub const DEF_CFA_OFFSET: u8 = 0x0e;
    pub const DEF_CFA_EXPRESSION: u8 = 0x0f;
    pub const EXPRESSION: u8 = 0x10;
    pub const OFFSET_SIGNED: u8 = 0x11;
    pub const DEF_CFA_SIGNED: u8 = 0x12;
    pub const DEF_CFA_OFFSET_SIGNED: u8 = 0x13;
    pub const VAL_OFFSET: u8 = 0x14;
    pub const VAL_OFFSET_SIGNED: u8 = 0x15;
    pub const VAL_EXPRESSION: u8 = 0x16;
    pub const NEGATE_RA_STATE: u8 = 0x2d;
    pub const ARGS_SIZE: u8 = 0x2e;
    pub const NEGATIVE_OFFSET: u8 = 0x2f;
}

/// More than either machine has. It bounds the cost of a row.
const REGISTER_LIMIT: u64 = 160;

/// How to find the canonical frame address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cfa<'a> {
    Register { register: u16, offset: i64 },
    Expression(&'a [u8]),
}

/// How to find the value that a register had in the caller. Offsets count from the canonical frame address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule<'a> {
    Undefined,
    Same,
    SavedAt(i64),
    ValueIs(i64),
    InRegister(u16),
    SavedAtExpression(&'a [u8]),
    ValueIsExpression(&'a [u8]),
}

/// Everything that an unwinder knows about one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row<'a> {
    pub cfa: Cfa<'a>,
    /// Sorted by DWARF register number. A register without a rule keeps its value.
    pub rules: Vec<(u16, Rule<'a>)>,
    /// Bytes of outgoing arguments to pop before a landing pad runs.
    pub args_size: u64,
    pub return_address_signed: bool,
}

impl<'a> Row<'a> {
    pub fn rule(&self, register: u16) -> Option<Rule<'a>> {
        self.rules.iter().find(|rule| rule.0 == register).map(|rule| rule.1)
    }

    pub fn set(&mut self, register: u16, rule: Option<Rule<'a>>) {
        match (self.rules.binary_search_by_key(&register, |rule| rule.0), rule) {
            (Ok(index), Some(rule)) => self.rules[index].1 = rule,
            (Err(index), Some(rule)) => self.rules.insert(index, (register, rule)),
            (Ok(index), None) => _ = self.rules.remove(index),
            (Err(_), None) => {}
        }
    }
}

/// The rows of one FDE. There is at least one, and each holds from its address up to the next one's.
#[derive(Clone, Debug)]
pub struct Rows<'a>(Vec<(Addr, Row<'a>)>);

impl<'a> Rows<'a> {
    fn index(&self, addr: Addr) -> usize {
        self.0.partition_point(|row| row.0 <= addr).saturating_sub(1)
    }

    pub fn at(&self, addr: Addr) -> &Row<'a> {
        &self.0[self.index(addr)].1
    }

    /// The rows that begin after `addr`, with their addresses.
    pub fn after(&self, addr: Addr) -> &[(Addr, Row<'a>)] {
        &self.0[self.index(addr) + 1..]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Row<'a>> {
        self.0.iter().map(|row| &row.1)
    }
}

impl<'a> Frames<'a> {
    /// The row that every FDE of `cie` starts from.
    pub fn initial_row(&self, cie: CieId) -> Result<Row<'a>, Malformed> {
        let cfa = Cfa::Register { register: 0, offset: 0 };
        let blank = Row { cfa, rules: Vec::new(), args_size: 0, return_address_signed: false };
        let cie = &self.cies[cie];
        let mut interpreter = Interpreter::new(self.machine, cie, &blank, cie.instructions);
        while interpreter.run_to_advance()?.is_some() {}
        Ok(interpreter.row)
    }

    /// The row at the start of `fde`, without the cost of the others.
    pub fn first_row(&self, fde: &Fde<'a>) -> Result<Row<'a>, Malformed> {
        let initial = self.initial_row(fde.cie)?;
        let mut interpreter = Interpreter::new(self.machine, &self.cies[fde.cie], &initial, fde.instructions);
        interpreter.run_to_advance()?;
        Ok(interpreter.row)
    }

    /// Whether the rows of `fde` can be read, and would hold at other addresses too.
    pub fn is_movable(&self, fde: &Fde<'a>) -> bool {
        /// `DW_OP_breg16`: on x86-64, the program counter. The entry for a table of import stubs computes with it.
        const READS_PC: [u8; 2] = [0x80, 0x00];
        let Ok(initial) = self.initial_row(fde.cie) else { return false };
        let mut interpreter = Interpreter::new(self.machine, &self.cies[fde.cie], &initial, fde.instructions);
        loop {
            let advance = interpreter.run_to_advance();
            let reads_pc =
                matches!(interpreter.row.cfa, Cfa::Expression(code) if code.windows(2).any(|op| op == READS_PC));
            match advance {
                Ok(Some(_)) if !reads_pc => {}
                _ => return advance.is_ok() && !reads_pc,
            }
        }
    }

    pub fn rows(&self, fde: &Fde<'a>) -> Result<Rows<'a>, Malformed> {
        let mut rows = Vec::with_capacity(fde.instructions.len() / 4 + 1);
        self.for_each_row(fde, |span, row| rows.push((span.start, row.clone()))).map(|()| Rows(rows))
    }

    /// Visits each row with the addresses at which it holds, without the cost of keeping them.
    pub fn for_each_row(&self, fde: &Fde<'a>, mut visit: impl FnMut(Span, &Row<'a>)) -> Result<(), Malformed> {
        let initial = self.initial_row(fde.cie)?;
        let mut interpreter = Interpreter::new(self.machine, &self.cies[fde.cie], &initial, fde.instructions);
        let mut rest = fde.span;
        while !rest.is_empty() {
            let span = Span::sized(rest.start, interpreter.run_to_advance()?.unwrap_or(u64::MAX).min(rest.len()));
            visit(span, &interpreter.row);
            rest.start = span.end;
        }
        Ok(())
    }
}

struct Interpreter<'a, 'b> {
    machine: Machine,
    cie: &'b Cie<'a>,
    initial: &'b Row<'a>,
    reader: Reader<'a>,
    row: Row<'a>,
    remembered: Vec<Row<'a>>,
    /// Unwinders keep the last offset while an expression is in force, and assembly relies on it.
    cfa_offset: i64,
}

impl<'a, 'b> Interpreter<'a, 'b> {
    fn new(machine: Machine, cie: &'b Cie<'a>, initial: &'b Row<'a>, instructions: &'a [u8]) -> Self {
        const USUAL_RULES: usize = 16;
        let (reader, mut row) = (Reader::new(instructions), Row { rules: Vec::with_capacity(USUAL_RULES), ..*initial });
        row.rules.extend(&initial.rules);
        Self { machine, cie, initial, reader, row, remembered: Vec::new(), cfa_offset: 0 }
    }

    /// Applies instructions until one moves the address, and returns by how much; `None` at the end.
    fn run_to_advance(&mut self) -> Result<Option<u64>, Malformed> {
        while let Ok(opcode) = self.reader.u8() {
            let steps = match opcode {
                op::ADVANCE..op::OFFSET => u64::from(opcode - op::ADVANCE),
                op::ADVANCE_1 => self.reader.u8()?.into(),
                op::ADVANCE_2 => self.reader.u16()?.into(),
                op::ADVANCE_4 => self.reader.u32()?.into(),
                _ => self.apply(opcode).map(|()| 0)?,
            };
            if steps > 0 {
                return Ok(Some(steps.saturating_mul(self.cie.code_scale)));
            }
        }
        Ok(None)
    }

    fn apply(&mut self, opcode: u8) -> Result<(), Malformed> {
        match opcode {
            op::NOP => {}
            op::DEF_CFA..=op::DEF_CFA_EXPRESSION | op::DEF_CFA_SIGNED | op::DEF_CFA_OFFSET_SIGNED => {
                self.row.cfa = self.cfa(opcode)?;
            }
            op::REMEMBER_STATE => self.remembered.push(self.row.clone()),
            op::RESTORE_STATE => {
                let row = self.remembered.pop().ok_or(Malformed("an unwind entry restores a state it never saved"))?;
                // The size of the arguments is not part of the remembered state.
                self.row = Row { args_size: self.row.args_size, ..row };
            }
            op::ARGS_SIZE => self.row.args_size = self.reader.uleb()?,
            op::NEGATE_RA_STATE if self.machine == Machine::Aarch64 => self.row.return_address_signed ^= true,
            _ => {
                let register = if opcode >= op::OFFSET { u16::from(opcode & 0x3f) } else { self.register()? };
                let rule = self.rule(opcode, register)?;
                self.row.set(register, rule);
            }
        }
        Ok(())
    }

    fn cfa(&mut self, opcode: u8) -> Result<Cfa<'a>, Malformed> {
        if let Cfa::Register { offset, .. } = self.row.cfa {
            self.cfa_offset = offset;
        }
        let register = match (opcode, self.row.cfa) {
            (op::DEF_CFA_EXPRESSION, _) => return Ok(Cfa::Expression(self.reader.blob()?)),
            (op::DEF_CFA | op::DEF_CFA_SIGNED | op::DEF_CFA_REGISTER, _) => self.register()?,
            (_, Cfa::Register { register, .. }) => register,
            (_, Cfa::Expression(_)) => return Err(Malformed("an unwind entry gives an expression an offset")),
        };
        let offset = match opcode {
            op::DEF_CFA | op::DEF_CFA_OFFSET => self.reader.uleb()? as i64,
            op::DEF_CFA_REGISTER => self.cfa_offset,
            _ => self.signed_offset()?,
        };
        Ok(Cfa::Register { register, offset })
    }

    fn rule(&mut self, opcode: u8, register: u16) -> Result<Option<Rule<'a>>, Malformed> {
        Ok(Some(match opcode {
            op::RESTORE.. | op::RESTORE_EXTENDED => return Ok(self.initial.rule(register)),
            op::OFFSET.. | op::OFFSET_EXTENDED => Rule::SavedAt(self.offset()?),
            op::OFFSET_SIGNED => Rule::SavedAt(self.signed_offset()?),
            op::NEGATIVE_OFFSET => Rule::SavedAt(self.offset()?.wrapping_neg()),
            op::VAL_OFFSET => Rule::ValueIs(self.offset()?),
            op::VAL_OFFSET_SIGNED => Rule::ValueIs(self.signed_offset()?),
            op::UNDEFINED => Rule::Undefined,
            op::SAME_VALUE => Rule::Same,
            op::REGISTER => Rule::InRegister(self.register()?),
            op::EXPRESSION => Rule::SavedAtExpression(self.reader.blob()?),
            op::VAL_EXPRESSION => Rule::ValueIsExpression(self.reader.blob()?),
            _ => return Err(Malformed("an unwind entry has an unknown instruction")),
        }))
    }

    fn register(&mut self) -> Result<u16, Malformed> {
        let number = self.reader.uleb()?;
        if number < REGISTER_LIMIT {
            Ok(number as u16)
        } else {
            Err(Malformed("an unwind entry names no real register"))
        }
    }

    fn offset(&mut self) -> Result<i64, Malformed> {
        Ok((self.reader.uleb()? as i64).wrapping_mul(self.cie.data_scale))
    }

    fn signed_offset(&mut self) -> Result<i64, Malformed> {
        Ok(self.reader.sleb()?.wrapping_mul(self.cie.data_scale))
    }
}
