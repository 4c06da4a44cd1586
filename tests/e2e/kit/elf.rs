//! A look into an ELF file that owes nothing to hotfold's own reader.

use std::ops::Range;
use std::path::Path;

use object::read::elf::ElfFile64;
use object::{Object, ObjectSegment, ObjectSymbol};

pub struct Elf {
    pub bytes: Vec<u8>,
}

impl Elf {
    pub fn read(path: &Path) -> Self {
        Self { bytes: super::read(path) }
    }

    pub fn parsed(&self) -> ElfFile64<'_> {
        ElfFile64::parse(self.bytes.as_slice()).unwrap()
    }

    /// The addresses of each symbol in `.symtab` that has this name.
    pub fn symbols(&self, name: &str) -> Vec<Range<u64>> {
        let file = self.parsed();
        let named = file.symbols().filter(|symbol| symbol.name() == Ok(name) && !symbol.is_undefined());
        named.map(|symbol| symbol.address()..symbol.address() + symbol.size()).collect()
    }

    #[track_caller]
    pub fn symbol(&self, name: &str) -> Range<u64> {
        self.symbols(name).pop().unwrap_or_else(|| panic!("no symbol {name}"))
    }

    /// The bytes that are loaded at these addresses.
    #[track_caller]
    pub fn loaded(&self, range: Range<u64>) -> &[u8] {
        let file = self.parsed();
        let bytes =
            file.segments().find_map(|segment| segment.data_range(range.start, range.end - range.start).ok()?);
        bytes.unwrap_or_else(|| panic!("nothing is loaded at {range:#x?}"))
    }
}
