//! Encodes rows as the opcodes of an existing line table.

use gimli::LineProgramHeader;
use gimli::constants::*;
use hotfold_base::Writer;

use super::{Bytes, Row};

pub(crate) struct LineWriter<'a> {
    header: &'a LineProgramHeader<Bytes<'a>>,
    /// None between sequences.
    pub last: Option<Row>,
    pub bytes: Vec<u8>,
}

impl<'a> LineWriter<'a> {
    /// Writes what may follow the opcodes of `last`.
    pub fn after(header: &'a LineProgramHeader<Bytes<'a>>, last: Option<Row>) -> Self {
        Self { header, last, bytes: Vec::new() }
    }

    pub fn add(&mut self, row: Row) {
        let last = self.last.unwrap_or(Row::initial(self.header.default_is_stmt()));
        let (distance, step) = (row.addr - last.addr, u64::from(self.header.minimum_instruction_length()));
        let (mut steps, opens_sequence) = (distance / step, self.last.is_none());
        if opens_sequence || row.addr < last.addr || distance % step != 0 {
            self.extended(DW_LNE_set_address, &row.addr.0.to_le_bytes());
            steps = 0;
        }
        self.last = Some(row).filter(|row| !row.ends_sequence);
        if row.ends_sequence {
            self.set(steps != 0, DW_LNS_advance_pc, steps);
            return self.extended(DW_LNE_end_sequence, &[]);
        }
        // GNU addr2line 2.40 starts a sequence of DWARF 5 in the wrong file.
        self.set(row.file != last.file || opens_sequence, DW_LNS_set_file, row.file.into());
        self.set(row.column != last.column, DW_LNS_set_column, row.column.into());
        self.flag(row.is_statement != last.is_statement, DW_LNS_negate_stmt);
        self.flag(row.ends_prologue, DW_LNS_set_prologue_end);
        self.flag(row.begins_epilogue, DW_LNS_set_epilogue_begin);
        if row.discriminator != 0 {
            let mut operand = Vec::new();
            operand.uleb(row.discriminator.into());
            self.extended(DW_LNE_set_discriminator, &operand);
        }
        self.advance(steps, i64::from(row.line) - i64::from(last.line));
    }

    fn advance(&mut self, mut steps: u64, mut lines: i64) {
        if lines != 0 && self.special(0, lines).is_none() {
            self.bytes.push(DW_LNS_advance_line.0);
            self.bytes.sleb(std::mem::take(&mut lines));
        }
        if steps != 0 && self.special(steps, lines).is_none() {
            self.set(true, DW_LNS_advance_pc, std::mem::take(&mut steps));
        }
        self.bytes.push(self.special(steps, lines).unwrap_or(DW_LNS_copy.0));
    }

    /// The one opcode that advances by this much and adds a row.
    fn special(&self, steps: u64, lines: i64) -> Option<u8> {
        let (range, base) = (self.header.line_range(), self.header.opcode_base());
        let lines = u8::try_from(lines - i64::from(self.header.line_base())).ok().filter(|&lines| lines < range)?;
        u8::try_from(steps).ok()?.checked_mul(range)?.checked_add(lines)?.checked_add(base)
    }

    fn set(&mut self, needed: bool, opcode: DwLns, operand: u64) {
        if needed {
            self.bytes.push(opcode.0);
            self.bytes.uleb(operand);
        }
    }

    /// Old tables lack the last opcodes.
    fn flag(&mut self, needed: bool, opcode: DwLns) {
        self.bytes.extend((needed && opcode.0 < self.header.opcode_base()).then_some(opcode.0));
    }

    fn extended(&mut self, opcode: DwLne, operands: &[u8]) {
        self.bytes.extend([0, 1 + operands.len() as u8, opcode.0]);
        self.bytes.extend_from_slice(operands);
    }
}
