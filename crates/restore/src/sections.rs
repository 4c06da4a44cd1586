//! The original's sections, each beside what became of it.

use std::borrow::Cow;

use hotfold_base::{Addr, Writer};
use hotfold_elf::write::{REPLACED_PREFIX, Strings, Trailer};
use hotfold_elf::{Image, Section, Symbol, abi};

use crate::record::{Record, SECTION_COUNT_FIELDS, SECTION_TABLE_FIELD};

pub(crate) struct Sections<'a> {
    output: &'a Image<'a>,
    /// The original's headers, without those of its symbols and section names, each with its index in the output.
    list: Vec<(Section<'a>, Option<usize>)>,
    recorded: usize,
    /// The index in `list` of each section of the output.
    indices: Vec<Option<u16>>,
}

impl<'a> Sections<'a> {
    /// Pairs by name. Of two with one name, the original's comes first.
    pub fn pair(record: &Record<'a>, output: &'a Image<'a>) -> Self {
        let mut sections = Self {
            output,
            list: Vec::new(),
            recorded: record.sections.len(),
            indices: vec![None; output.sections.len()],
        };
        for old in &record.sections {
            let is_it = |(now, index): (&Section, &Option<u16>)| {
                index.is_none()
                    && (now.name == old.name || now.name.strip_prefix(REPLACED_PREFIX.as_bytes()) == Some(old.name))
            };
            sections.push(*old, output.sections.iter().zip(&sections.indices).position(is_it));
        }
        for (index, now) in output.sections.iter().enumerate() {
            let is_rebuilt = [abi::SHT_SYMTAB, abi::SHT_SYMTAB_SHNDX].contains(&now.kind)
                || [&b".strtab"[..], b".shstrtab"].contains(&now.name);
            // The output's debug information describes the output.
            if sections.indices[index].is_none() && !now.is_loaded() && !is_rebuilt && !now.is_debug() {
                sections.push(*now, Some(index));
            }
        }
        sections
    }

    fn push(&mut self, header: Section<'a>, in_output: Option<usize>) {
        in_output.into_iter().for_each(|index| self.indices[index] = Some(self.list.len() as u16));
        self.list.push((header, in_output));
    }

    /// The sections that the output still has: as they were, and as they are.
    fn pairs(&self) -> impl Iterator<Item = (&Section<'a>, &Section<'a>)> {
        self.list.iter().filter_map(|(old, index)| Some((old, &self.output.sections[(*index)?])))
    }

    /// The loaded ones among those that the output has at another address.
    pub fn moved(&self) -> impl Iterator<Item = (&Section<'a>, &Section<'a>)> {
        self.pairs().filter(|(old, now)| old.is_loaded() && old.has_bytes() && now.has_bytes() && old.addr != now.addr)
    }

    /// The header of the original's section at `index`, and the contents that the output has for it.
    pub fn nth(&mut self, index: usize) -> Option<(&mut Section<'a>, &'a [u8])> {
        let (old, index) = self.list.get_mut(index)?;
        Some((old, self.output.contents(&self.output.sections[(*index)?])))
    }

    /// Whether the output still tells the loader what `original` does. A tool like `patchelf` appends to tables and
    /// rewrites the dynamic section.
    pub fn is_unpatched(&self, original: &Image) -> bool {
        let moved: Vec<_> = self.moved().filter(|(old, _)| old.kind != abi::SHT_DYNAMIC).collect();
        let has_moved = |from: u64, to: u64| {
            moved
                .iter()
                .any(|(old, now)| old.span().contains(Addr(from)) && now.addr - old.addr == to.wrapping_sub(from))
        };
        let [old, new] = [original, self.output].map(|image| {
            image.dynamic.entries.iter().copied().filter(|entry| entry.0 != abi::DT_INIT).collect::<Vec<_>>()
        });
        let is_text =
            |section: &Section| section.is_loaded() && section.kind == abi::SHT_STRTAB || section.name == b".interp";
        self.pairs().all(|(old, now)| !is_text(old) || old.size == now.size)
            && old.len() == new.len()
            && old.iter().zip(&new).all(|(old, new)| old.0 == new.0 && (old.1 == new.1 || has_moved(old.1, new.1)))
    }

    /// A symbol of the output as the original would have it; none if the original lacks its section.
    pub fn take_back<'s>(&self, symbol: Symbol<'s>) -> Option<Symbol<'s>> {
        if !(1..abi::SHN_LORESERVE).contains(&symbol.section) {
            return Some(symbol);
        }
        let section = (*self.indices.get(usize::from(symbol.section))?)?;
        let distance = self.list[usize::from(section)].0.addr - self.output.sections[usize::from(symbol.section)].addr;
        Some(Symbol { section, addr: if symbol.is_located() { symbol.addr + distance } else { symbol.addr }, ..symbol })
    }

    /// The index of the original's code section that holds `addr`.
    pub fn code_at(&self, addr: Addr) -> Option<u16> {
        self.list.iter().position(|(old, _)| old.is_code() && old.span().contains(addr)).map(|index| index as u16)
    }

    /// Appends the unloaded sections, the section headers and the trailer. The local ones of `symbols` must come first.
    pub fn append(&self, symbols: &[Symbol], file: &mut Vec<u8>) {
        let symbol_table = if symbols.is_empty() { 0 } else { self.list.len() as u32 };
        let mut entries: Vec<_> = (0..self.list.len()).map(|index| self.entry(index, symbol_table)).collect();
        let table = |name: &'static str, kind| Section { name: name.as_bytes(), kind, align: 1, ..Section::default() };
        if !symbols.is_empty() {
            let (mut bytes, mut names) = (Vec::new(), Strings::new());
            symbols.iter().for_each(|symbol| symbol.write(names.add(symbol.name), &mut bytes));
            let (link, info) = (symbol_table + 1, symbols.partition_point(Symbol::is_local) as u32);
            let header =
                Section { link, info, align: 8, entry_size: Symbol::SIZE, ..table(".symtab", abi::SHT_SYMTAB) };
            entries.extend([(header, bytes.into()), (table(".strtab", abi::SHT_STRTAB), names.0.into())]);
        }
        let (mut names, names_index) = (Strings::new(), entries.len());
        entries.push((table(".shstrtab", abi::SHT_STRTAB), Cow::default()));
        let name_offsets: Vec<_> = entries.iter().map(|(header, _)| names.add(header.name)).collect();
        entries[names_index].1 = names.0.into();

        let mut headers = Vec::new();
        for ((mut header, contents), name_offset) in entries.into_iter().zip(name_offsets) {
            file.pad_to(8);
            if !header.is_loaded() && header.has_bytes() {
                (header.offset, header.size) = (file.len() as u64, contents.len() as u64);
                file.extend_from_slice(&contents);
            }
            header.write(name_offset, &mut headers);
        }
        let offset = Trailer::of(self.output).end(file, &headers);
        let counts = [names_index as u16 + 1, names_index as u16].map(u16::to_le_bytes);
        file[SECTION_TABLE_FIELD].copy_from_slice(&offset.to_le_bytes());
        file[SECTION_COUNT_FIELDS].copy_from_slice(counts.as_flattened());
    }

    /// A header with its links renumbered, and the contents if they are not loaded.
    fn entry(&self, index: usize, symbol_table: u32) -> (Section<'a>, Cow<'a, [u8]>) {
        let (mut header, in_output) = self.list[index];
        let renumbered = |link: u32| match self.output.sections.get(link as usize) {
            Some(linked) if linked.kind == abi::SHT_SYMTAB => symbol_table,
            Some(_) => self.indices[link as usize].map_or(0, u32::from),
            None => 0,
        };
        if index >= self.recorded {
            header.link = renumbered(header.link);
            header.info = if header.has(abi::SHF_INFO_LINK) { renumbered(header.info) } else { header.info };
        } else if header.link as usize >= self.recorded {
            header.link = symbol_table;
        }
        let now = in_output.filter(|_| !header.is_loaded()).map(|index| &self.output.sections[index]);
        (header, now.map_or(&[][..], |now| self.output.contents(now)).into())
    }
}
