//! The addresses of code that the kernel's data holds.
//!
//! The linker's relocations list them, where the build has kept those. Otherwise every word is tried: no number looks
//! like one of a kernel's addresses, and the few that look like a distance to its code only cost a pin.

use hotfold_base::Addr;
use hotfold_elf::{Encoding, Section, abi};
use hotfold_program::{Xref, XrefKind};
use rayon::prelude::*;

use crate::Kernel;
use crate::tables::Kind;

/// The sections of C variables. A pointer to a function in those is there to be called or compared.
const VARIABLES: [&str; 5] = [".data", ".rodata", ".init.data", "__param", "__init_rodata"];
/// Modules get their pointers from these.
const EXPORTS: &str = "__ksymtab";
/// Types, checksums and flags, with no address among them.
const PLAIN_DATA: [&str; 3] = [".BTF", "__kcrctab", "__kflagstab"];

#[derive(Default)]
pub(crate) struct References {
    pub xrefs: Vec<Xref>,
    /// The code that some table names for a purpose which hotfold does not know.
    pub unexplained: Vec<Addr>,
}

struct Field {
    at: Addr,
    target: Addr,
    encoding: Encoding,
}

impl References {
    pub fn find(kernel: &Kernel) -> Self {
        let (mut references, image) = (Self::default(), kernel.image);
        for entry in kernel.table(Kind::Exceptions).iter().flat_map(|table| &table.entries) {
            let fixup = |target| Xref { target, source: entry.at, kind: XrefKind::LandingPad };
            references.xrefs.extend(entry.target.map(fixup));
        }

        let arrays: Vec<_> = kernel.kallsyms.iter().flat_map(|kallsyms| kallsyms.arrays()).collect();
        let known = kernel.tables.iter().map(|table| table.span).chain(kernel.orc.iter().flat_map(|orc| orc.spans()));
        let known: Vec<_> = known.chain(arrays.iter().copied()).collect();
        let matters = |field: &Field| {
            let is_array =
                || field.encoding == Encoding::ABSOLUTE && arrays.iter().any(|array| array.contains(field.target));
            (kernel.text.contains(field.target) || is_array()) && !known.iter().any(|table| table.contains(field.at))
        };
        let data = image.sections.par_iter().enumerate().filter(|(_, section)| {
            section.is_loaded()
                && section.kind == abi::SHT_PROGBITS
                && !section.is_code()
                && !is_in(section, &PLAIN_DATA)
        });
        let fields = data.map(|(index, section)| match image.keeps_static_relocations() {
            true => (section, relocated(kernel, index).filter(matters).collect::<Vec<_>>()),
            false => (section, guessed(kernel, section).filter(matters).collect()),
        });
        for (section, fields) in fields.collect::<Vec<_>>() {
            fields.into_iter().for_each(|field| references.add(section, field));
        }
        references
    }

    fn add(&mut self, section: &Section, Field { at, target, encoding }: Field) {
        let kind = match encoding {
            Encoding::ABSOLUTE if is_in(section, &VARIABLES) => XrefKind::Pointer,
            Encoding::RELATIVE if is_in(section, &[EXPORTS]) => XrefKind::Export,
            _ => return self.unexplained.push(target),
        };
        self.xrefs.push(Xref { target, source: at, kind });
    }
}

fn is_in(section: &Section, families: &[&str]) -> bool {
    families.iter().any(|name| section.name.starts_with(name.as_bytes()))
}

fn relocated(kernel: &Kernel, section: usize) -> impl Iterator<Item = Field> {
    kernel.image.static_relocations(section).into_iter().filter_map(|relocation| {
        let target = kernel.symbols.all.get(relocation.symbol as usize)?.addr.offset(relocation.addend);
        Some(Field { at: relocation.at, target, encoding: relocation.encoding().unwrap_or(Encoding::SHORT) })
    })
}

/// A table with a section of its own may be packed, and so have a distance at any byte. A C variable has none.
fn guessed(kernel: &Kernel, section: &Section) -> impl Iterator<Item = Field> {
    let (bytes, start) = (kernel.image.contents(section), section.addr);
    let fields = move |encoding: Encoding, step| {
        (0..bytes.len()).step_by(step).filter_map(move |offset| {
            let at = start + offset as u64;
            Some(Field { at, target: encoding.read(&bytes[offset..], at)?, encoding })
        })
    };
    let step = if is_in(section, &VARIABLES) || is_in(section, &[EXPORTS]) { 4 } else { 1 };
    // Per-CPU data has no address to count from.
    let is_distance = |field: &Field| {
        kernel.text.contains(field.target)
            && field.at >= kernel.text.start
            && kernel.symbols.variable_at(field.at).is_none()
    };
    fields(Encoding::ABSOLUTE, 1).chain(fields(Encoding::RELATIVE, step).filter(is_distance))
}
