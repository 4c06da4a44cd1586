//! The places that name an address. Edits are safe only because this list errs on the side of too many.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Relocation, RelocationKind, Symbol, abi};
use rayon::prelude::*;

/// Direct jumps within a function and direct calls to a function's start are too many to list, and need no listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Xref {
    pub target: Addr,
    /// The instruction or the word that holds it; null if it is not in the loaded image.
    pub source: Addr,
    pub kind: XrefKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum XrefKind {
    /// A direct jump or branch from another function.
    Jump,
    Call,
    /// A function symbol, or an entry point that the headers name.
    Export,
    LandingPad,
    /// An entry of a table of offsets from `base`. If `editable`, it may be pointed at a copy of its target.
    Case {
        base: Addr,
        editable: bool,
    },
    /// A word that holds the address of a block. If `stored_at` is given, it may be pointed at a copy there,
    /// provided that every other label with this target is too.
    Label {
        stored_at: Option<Addr>,
    },
    /// The slot of a virtual table. It may be pointed at a copy, at `stored_at`.
    Virtual {
        stored_at: Addr,
    },
    /// An instruction forms the address.
    Address,
    /// An instruction reads or writes there, or a symbol says that it is data.
    Access,
    /// A word that the loader relocates.
    Pointer,
    /// A word of position-dependent data with this value.
    Word,
    /// An instruction of position-dependent code with this constant.
    Constant,
    /// Control might arrive there, for all that is known.
    Suspect,
}

impl XrefKind {
    /// Whether this proves that the target is an instruction at which control can arrive.
    pub fn is_arrival(self) -> bool {
        matches!(
            self,
            Self::Jump | Self::Call | Self::Export | Self::LandingPad | Self::Case { .. } | Self::Label { .. }
        )
    }

    /// Whether an indirect call or jump could get its target from such a reference.
    pub fn is_value(self) -> bool {
        use XrefKind::{Address, Case, Constant, Label, Pointer, Virtual, Word};
        matches!(self, Address | Case { .. } | Constant | Label { .. } | Pointer | Virtual { .. } | Word)
    }

    /// Whether the address may be a number that only looks like one.
    pub fn is_guess(self) -> bool {
        matches!(self, Self::Word | Self::Constant | Self::Suspect)
    }

    /// Whether editing the source can keep control from arriving at the old target.
    pub fn is_editable(self) -> bool {
        matches!(self, Self::Case { editable: true, .. } | Self::Label { stored_at: Some(_) })
    }
}

/// What the headers, the symbols and the data refer to.
pub(crate) fn outside_code(
    image: &Image,
    relocations: &[Relocation],
    symbols: &[Symbol],
    dynamic: &[Symbol],
) -> Vec<Xref> {
    let unloaded = |target, kind| Xref { target, source: Addr(0), kind };
    let entries = [Some(image.entry), image.dynamic.address(abi::DT_INIT), image.dynamic.address(abi::DT_FINI)];
    let mut xrefs: Vec<_> = entries.into_iter().flatten().map(|entry| unloaded(entry, XrefKind::Export)).collect();

    let is_code = |addr| image.load_at(addr).is_some_and(|load| load.is_executable());
    for (symbol, exported) in
        symbols.iter().map(|local| (local, false)).chain(dynamic.iter().map(|other| (other, true)))
    {
        let kind = match symbol.kind {
            _ if !symbol.is_located() => continue,
            _ if symbol.is_function() => XrefKind::Export,
            abi::STT_OBJECT if symbol.size > 0 && is_code(symbol.addr) => XrefKind::Access,
            _ if exported => XrefKind::Pointer,
            _ => continue,
        };
        xrefs.push(unloaded(symbol.addr, kind));
    }

    xrefs.extend(relocations.iter().filter_map(|relocation| {
        let (origin, kind) = match relocation.kind {
            RelocationKind::Relative => (Addr(0), XrefKind::Pointer),
            RelocationKind::Resolver => (Addr(0), XrefKind::Export),
            RelocationKind::Symbol(index) | RelocationKind::Slot(index) => {
                (dynamic.get(index as usize).filter(|symbol| symbol.is_located())?.addr, XrefKind::Pointer)
            }
            RelocationKind::Other => return None,
        };
        Some(Xref { target: origin + relocation.addend, source: relocation.at, kind })
    }));
    if !image.position_independent {
        xrefs.par_extend(plain_data(image).into_par_iter().flat_map_iter(|span| words(image, span)));
    }
    xrefs
}

/// The data that a program may keep addresses in, as opposed to tables for the loader and the unwinder.
fn plain_data(image: &Image) -> Vec<Span> {
    if image.sections.is_empty() {
        return image.loads().iter().map(|load| load.file_span()).collect();
    }
    let kinds = [abi::SHT_PROGBITS, abi::SHT_INIT_ARRAY, abi::SHT_FINI_ARRAY, abi::SHT_PREINIT_ARRAY];
    let is_unwind = |name: &[u8]| name.starts_with(b".eh_frame") || name == b".gcc_except_table";
    let sections = image.sections.iter().filter(|section| section.is_loaded() && kinds.contains(&section.kind));
    sections.filter(|section| !section.is_code() && !is_unwind(section.name)).map(|section| section.span()).collect()
}

/// Without relocations, any aligned word may be an address, and any 32-bit one may be the address of code.
fn words(image: &Image, data: Span) -> Vec<Xref> {
    let (start, whole, code) = (data.start.align_up(4), image.span(), image.code());
    let halves = image.read(Span::new(start, data.end)).unwrap_or_default().as_chunks().0;
    let xrefs = halves.iter().enumerate().filter_map(|(index, &low)| {
        let (source, target) = (start + index as u64 * 4, Addr(u32::from_le_bytes(low).into()));
        if !whole.contains(target) {
            return None;
        }
        match source.0 % 8 == 0 && halves.get(index + 1) == Some(&[0; 4]) {
            true => Some(Xref { target, source, kind: XrefKind::Word }),
            false => Span::find(&code, target, |&span| span).map(|_| Xref { target, source, kind: XrefKind::Suspect }),
        }
    });
    xrefs.collect()
}
