//! Adds the source files of callees from other units to the header of a line table.

use gimli::FileEntryFormat;
use gimli::constants::*;
use hotfold_base::{Reader, Writer};
use rustc_hash::FxHashMap;

use super::callees::Callee;
use crate::dwarf::{Contribution, Field, Label, LineTable, SourceFile, Target, Unit, offset_in};
use crate::error::{Error, Result};
use crate::sections::{Kind, Sections};
use crate::splice::{Blob, Splice, Splices};

pub(super) struct Files<'t, 'a> {
    unit: Unit<'a>,
    pub table: &'t LineTable<'a>,
    /// The index of each full path. Filled when it is first needed.
    indices: FxHashMap<Vec<u8>, u32>,
    directories: Vec<Vec<u8>>,
    /// With the index of their directory.
    added: Vec<(SourceFile<'a>, u64)>,
}

fn joined(directory: &[u8], name: &[u8]) -> Vec<u8> {
    if name.starts_with(b"/") || directory.is_empty() { name.to_vec() } else { [directory, b"/", name].concat() }
}

fn directory_of(file: &SourceFile) -> Vec<u8> {
    file.directory.map_or(file.root.to_vec(), |directory| joined(file.root, directory))
}

impl<'t, 'a> Files<'t, 'a> {
    pub fn new(unit: Unit<'a>, table: &'t LineTable<'a>) -> Self {
        Self { unit, table, indices: FxHashMap::default(), directories: Vec::new(), added: Vec::new() }
    }

    /// The index in this table of the file that has this index in the callee's.
    pub fn adopt(&mut self, callee: &Callee<'a>, index: u32) -> u32 {
        let header = self.table.header;
        let file = callee.lines.file(callee.skeleton, index.into());
        let Some(file) = file.filter(|_| callee.lines.header.offset() != header.offset()) else { return index };
        // Before DWARF 5, the lists start at 1.
        let first = u32::from(header.version() < 5);
        let old_end = first + header.file_names().len() as u32;
        let path = |file: &SourceFile| joined(&directory_of(file), file.name);
        if self.indices.is_empty() {
            let own =
                (first..old_end).filter_map(|index| Some((path(&self.table.file(self.unit, index.into())?), index)));
            self.indices.extend(own);
        }
        *self.indices.entry(path(&file)).or_insert_with(|| {
            let root = self.table.file(self.unit, first.into()).map(|own| own.root);
            let directory =
                if root == Some(file.root) { file.directory.map(<[u8]>::to_vec) } else { Some(directory_of(&file)) };
            let directory = directory.filter(|name| !name.is_empty()).map_or(0, |directory| {
                self.directories.push(directory);
                u64::from(first) + (header.include_directories().len() + self.directories.len() - 1) as u64
            });
            self.added.push((file, directory));
            old_end + self.added.len() as u32 - 1
        })
    }

    pub fn finish(self, sections: &Sections, splices: &mut Splices) -> Result<()> {
        if self.added.is_empty() {
            return Ok(());
        }
        let (header, section) = (self.table.header, &sections[Kind::Line]);
        let lengths = header.standard_opcode_lengths();
        let mut reader = sections.reader(Kind::Line, offset_in(section, lengths) + lengths.len())?;
        let mut strings = Vec::new();
        let mut changes = match header.version() {
            5.. => self.extend_described_lists(&mut reader, &mut strings)?,
            _ => self.extend_plain_lists(&mut reader)?,
        };
        let growth: usize = changes.iter().map(|splice| splice.new.bytes.len() - splice.old.len()).sum();
        let mut start = Contribution::at(section, header.offset().0)?;
        start.reader.take(if header.version() >= 5 { 4 } else { 2 })?;
        let (field, size) = start.offset()?;
        let mut bytes = vec![0; field.size.into()];
        field.write((size + growth) as u64, &mut bytes)?;
        changes.push(Splice::replace(field.range(), bytes));
        // Ahead of any change to the first opcodes, which may lie at the same offset.
        splices[Kind::Line].splice(0..0, changes.into_iter().map(|splice| splice.within(self.table.length)));
        if !strings.is_empty() {
            splices[Kind::LineStr].push(Splice::insert(sections[Kind::LineStr].len(), strings).labelled(self.label()));
        }
        Ok(())
    }

    fn label(&self) -> Label {
        Label::Unit(self.unit.header.offset().0)
    }

    fn extend_plain_lists(&self, reader: &mut Reader) -> Result<Vec<Splice>> {
        while !reader.c_string()?.is_empty() {}
        let directories = self.directories.iter().flat_map(|name| name.iter().copied().chain([0]));
        let directories = Splice::insert(reader.position() - 1, directories.collect::<Vec<_>>());
        while !reader.c_string()?.is_empty() {
            (0..3).try_for_each(|_| reader.uleb().map(drop))?;
        }
        let mut files = Vec::new();
        for (file, directory) in &self.added {
            files.extend(file.name.iter().chain(&[0]));
            files.uleb(*directory);
            files.extend([0, 0]);
        }
        Ok(vec![directories, Splice::insert(reader.position() - 1, files)])
    }

    fn extend_described_lists(&self, reader: &mut Reader, strings: &mut Vec<u8>) -> Result<Vec<Splice>> {
        let header = self.table.header;
        let directories = self.directories.iter().map(|name| (&name[..], 0, [0; 16])).collect::<Vec<_>>();
        let files = self.added.iter().map(|(file, directory)| (file.name, *directory, file.md5)).collect();
        let mut splices = Vec::new();
        for (formats, added) in
            [(header.directory_entry_format(), directories), (header.file_name_entry_format(), files)]
        {
            reader.u8()?;
            (0..formats.len() * 2).try_for_each(|_| reader.uleb().map(drop))?;
            let ((field, count), mut new_count, mut entries) = (Field::take_leb(reader)?, Vec::new(), Blob::default());
            (0..count).flat_map(|_| formats).try_for_each(|format| self.skip(reader, format.form))?;
            new_count.uleb((count + added.len()) as u64);
            for entry in added {
                formats.iter().try_for_each(|format| self.write(format, entry, &mut entries, strings))?;
            }
            splices.extend([Splice::replace(field.range(), new_count), Splice::insert(reader.position(), entries)]);
        }
        Ok(splices)
    }

    fn skip(&self, reader: &mut Reader, form: DwForm) -> Result<()> {
        match form {
            DW_FORM_string => _ = reader.c_string()?,
            DW_FORM_udata => _ = reader.uleb()?,
            DW_FORM_line_strp => _ = reader.take(self.table.length.size.into())?,
            DW_FORM_data16 => _ = reader.take(16)?,
            _ => return Err(Error::Unsupported("a rare form in the header of a line table")),
        }
        Ok(())
    }

    /// The form is one that [`skip`](Self::skip) knows.
    fn write(
        &self,
        format: &FileEntryFormat,
        entry: (&[u8], u64, [u8; 16]),
        out: &mut Blob,
        strings: &mut Vec<u8>,
    ) -> Result<()> {
        let (path, directory, md5) = entry;
        let text = if format.content_type == DW_LNCT_path { path } else { b"" }.iter().chain(&[0]);
        match format.form {
            DW_FORM_string => out.bytes.extend(text),
            DW_FORM_line_strp => {
                out.link(self.table.length.size, Kind::LineStr, Target::New(self.label(), strings.len()), None);
                strings.extend(text);
            }
            DW_FORM_data16 => out.bytes.extend(md5),
            _ => out.bytes.uleb(if format.content_type == DW_LNCT_directory_index { directory } else { 0 }),
        }
        Ok(())
    }
}
