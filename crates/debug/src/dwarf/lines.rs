//! A line table as rows, each with the place in the section where its opcodes end.

use std::ops::Range;

use gimli::LineProgramHeader;
use gimli::constants::*;
use hotfold_base::{Addr, Reader, Span};

use super::{Bytes, Contribution, Field, Unit, offset_in};
use crate::error::{Error, Result};
use crate::sections::{Kind, Sections};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Row {
    pub addr: Addr,
    pub file: u32,
    pub line: u32,
    pub column: u32,
    pub discriminator: u32,
    /// Whether a debugger may put a breakpoint for the line here, or stop here when it steps.
    pub is_statement: bool,
    pub ends_prologue: bool,
    pub begins_epilogue: bool,
    pub ends_sequence: bool,
}

impl Row {
    pub fn initial(is_statement: bool) -> Self {
        Self { file: 1, line: 1, is_statement, ..Self::default() }
    }

    pub fn end(addr: Addr) -> Self {
        Self { addr, ends_sequence: true, ..Self::default() }
    }

    pub fn at(self, addr: Addr) -> Self {
        Self { addr, ..self }
    }

    /// The same position in the source, but no place to stop.
    pub fn quiet(self) -> Self {
        Self { is_statement: false, ends_prologue: false, begins_epilogue: false, ..self }
    }
}

pub(crate) struct LineTable<'a> {
    pub header: &'a LineProgramHeader<Bytes<'a>>,
    pub length: Field,
    /// Where its opcodes are in the section.
    pub program: Range<usize>,
    pub rows: Vec<Row>,
    /// Whether its compiler says where prologues end.
    pub marks_prologues: bool,
    /// For each row, the offset after the opcode that adds it.
    pub ends: Vec<usize>,
    /// The code that each covers, and its rows with the one that ends it. Sorted.
    pub sequences: Vec<(Span, Range<usize>)>,
}

/// A file of a line table, in a form that another table can take.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SourceFile<'a> {
    /// The directory of the compilation.
    pub root: &'a [u8],
    /// None for `root` itself.
    pub directory: Option<&'a [u8]>,
    pub name: &'a [u8],
    pub md5: [u8; 16],
}

impl<'a> LineTable<'a> {
    /// `is_code` tells real sequences from those of functions that the linker has discarded.
    pub fn read(sections: &'a Sections, unit: Unit<'a>, is_code: impl Fn(Addr) -> bool) -> Result<Option<Self>> {
        let Some(header) = unit.unit.line_program.as_ref().map(|program| program.header()) else { return Ok(None) };
        if header.maximum_operations_per_instruction() != 1 {
            return Err(Error::Unsupported("a line table for a VLIW machine"));
        }
        let Contribution { length, mut reader, end, .. } = Contribution::at(&sections[Kind::Line], header.offset().0)?;
        let program = offset_in(&sections[Kind::Line], &header.raw_program_buf())..end;
        reader.take((program.start - reader.position()) as u64)?;
        let mut table = Self {
            header,
            length,
            program,
            marks_prologues: false,
            rows: Vec::new(),
            ends: Vec::new(),
            sequences: Vec::new(),
        };
        let (mut row, mut first) = (Row::initial(header.default_is_stmt()), 0);
        while !reader.is_empty() {
            if !table.execute(&mut reader, &mut row)? {
                continue;
            }
            table.marks_prologues |= row.ends_prologue;
            table.rows.push(row);
            table.ends.push(reader.position());
            row = Row { discriminator: 0, is_statement: row.is_statement, ..row.quiet() };
            if row.ends_sequence {
                let (span, rows) = (Span::new(table.rows[first].addr, row.addr), first..table.rows.len());
                if is_code(span.start) && !span.is_empty() && table.rows[first..].is_sorted_by_key(|row| row.addr) {
                    table.sequences.push((span, rows));
                }
                (row, first) = (Row::initial(header.default_is_stmt()), table.rows.len());
            }
        }
        table.sequences.sort_by_key(|sequence| sequence.0);
        Ok(Some(table))
    }

    /// Runs one opcode, and says whether it adds a row.
    #[inline]
    fn execute(&self, reader: &mut Reader, row: &mut Row) -> Result<bool> {
        let (header, opcode) = (self.header, reader.u8()?);
        let advance = |row: &mut Row, steps: u64| {
            row.addr += steps.wrapping_mul(header.minimum_instruction_length().into());
        };
        if let Some(special) = opcode.checked_sub(header.opcode_base()) {
            advance(row, (special / header.line_range()).into());
            let lines = i32::from(header.line_base()) + i32::from(special % header.line_range());
            row.line = row.line.wrapping_add_signed(lines);
            return Ok(true);
        }
        match DwLns(opcode) {
            DwLns(0) => return extended(reader.blob()?, row),
            DW_LNS_copy => return Ok(true),
            DW_LNS_advance_pc => advance(row, reader.uleb()?),
            DW_LNS_advance_line => row.line = row.line.wrapping_add(reader.sleb()? as u32),
            DW_LNS_set_file => row.file = reader.uleb()? as u32,
            DW_LNS_set_column => row.column = reader.uleb()? as u32,
            DW_LNS_negate_stmt => row.is_statement ^= true,
            DW_LNS_const_add_pc => advance(row, ((255 - header.opcode_base()) / header.line_range()).into()),
            DW_LNS_fixed_advance_pc => row.addr += reader.u16()?.into(),
            DW_LNS_set_prologue_end => row.ends_prologue = true,
            DW_LNS_set_epilogue_begin => row.begins_epilogue = true,
            _ => {
                let operands = header.standard_opcode_lengths().slice()[usize::from(opcode) - 1];
                (0..operands).try_for_each(|_| reader.uleb().map(drop))?;
            }
        }
        Ok(false)
    }

    /// The row in force just before `span` if none starts it, and the rows in it.
    pub fn rows_over(&self, span: Span) -> (Option<Row>, &[Row]) {
        let sequence = Span::find(&self.sequences, span.start, |sequence| sequence.0);
        let Some(rows) = sequence.map(|index| &self.sequences[index].1) else { return (None, &[]) };
        let rows = &self.rows[rows.start..rows.end - 1];
        let (before, rest) = rows.split_at(rows.partition_point(|row| row.addr < span.start));
        let within = &rest[..rest.iter().take_while(|row| row.addr < span.end).count()];
        (before.last().copied().filter(|_| within.first().is_none_or(|row| row.addr > span.start)), within)
    }

    /// The rows of `code` alone, which can be looked up but not changed.
    pub fn excerpt(&self, code: &[Span]) -> Self {
        let (mut rows, mut sequences) = (Vec::new(), Vec::new());
        for &span in code {
            let ((before, within), first) = (self.rows_over(span), rows.len());
            rows.extend(before.iter().chain(within).chain([&Row::default()]));
            sequences.push((span, first..rows.len()));
        }
        sequences.sort_by_key(|sequence| sequence.0);
        Self { rows, sequences, ends: Vec::new(), program: self.program.clone(), ..*self }
    }

    /// The row that a symbolizer gives for `addr`.
    pub fn row_at(&self, addr: Addr) -> Option<Row> {
        let (before, within) = self.rows_over(Span::sized(addr, 1));
        within.last().copied().or(before)
    }

    pub fn file(&self, unit: Unit<'a>, index: u64) -> Option<SourceFile<'a>> {
        let (file, text) = (self.header.file(index)?, |value| Some(unit.attr_string(value).ok()?.slice()));
        let directory = if file.directory_index() == 0 { None } else { Some(text(file.directory(self.header)?)?) };
        let root = self.header.directory(0).and_then(text).unwrap_or_default();
        Some(SourceFile { root, directory, name: text(file.path_name())?, md5: *file.md5() })
    }
}

fn extended(bytes: &[u8], row: &mut Row) -> Result<bool> {
    let mut reader = Reader::new(bytes);
    match DwLne(reader.u8()?) {
        DW_LNE_end_sequence => row.ends_sequence = true,
        DW_LNE_set_address => row.addr = Addr(reader.u64()?),
        DW_LNE_set_discriminator => row.discriminator = reader.uleb()? as u32,
        DW_LNE_define_file => return Err(Error::Unsupported("a file defined in the midst of a line table")),
        _ => {}
    }
    Ok(row.ends_sequence)
}
