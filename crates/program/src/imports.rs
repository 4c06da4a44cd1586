//! The stubs of the procedure linkage table.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, Relocation, RelocationKind, Symbol};
use hotfold_isa::{Isa, Role};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Import<'a> {
    pub stub: Addr,
    /// The word that the stub jumps through.
    pub slot: Addr,
    /// Empty if a resolver of this file chooses the function.
    pub name: &'a [u8],
    /// Whether the loader may bind it to a function of this same file.
    pub may_be_own: bool,
}

const NEVER_RETURN: [&str; 24] = [
    "_Exit",
    "_Unwind_Resume",
    "_ZSt9terminatev",
    "__assert_fail",
    "__assert_perror_fail",
    "__chk_fail",
    "__cxa_bad_cast",
    "__cxa_bad_typeid",
    "__cxa_call_unexpected",
    "__cxa_rethrow",
    "__cxa_throw",
    "__cxa_throw_bad_array_new_length",
    "__fortify_fail",
    "__longjmp_chk",
    "__stack_chk_fail",
    "_exit",
    "_longjmp",
    "abort",
    "err",
    "errx",
    "exit",
    "longjmp",
    "pthread_exit",
    "siglongjmp",
];

impl Import<'_> {
    pub(crate) fn never_returns(&self) -> bool {
        let is_library_throw = self.name.starts_with(b"_ZSt") && self.name.windows(8).any(|part| part == b"__throw_");
        is_library_throw || NEVER_RETURN.iter().any(|name| name.as_bytes() == self.name)
    }
}

/// The ranges that hold stubs. They are not functions, and never change.
pub(crate) fn stub_spans(image: &Image) -> Vec<Span> {
    let holds_stubs = |name: &[u8]| name.starts_with(b".plt") || name == b".iplt";
    let sections = image.sections.iter().filter(|section| section.is_code() && holds_stubs(section.name));
    sections.map(|section| section.span()).collect()
}

/// Sorted by stub. Linkers differ in the size and shape of a stub, so each instruction is tried as the start of one.
pub(crate) fn find<'a>(
    image: &Image<'a>,
    isa: &dyn Isa,
    relocations: &[Relocation],
    symbols: &[Symbol<'a>],
) -> Vec<Import<'a>> {
    let mut imports = Vec::new();
    for span in stub_spans(image) {
        let (bytes, mut insns) = (image.read(span).unwrap_or_default(), Vec::new());
        isa.decode(bytes, span.start, &mut insns);
        imports.extend(insns.iter().enumerate().filter(|(_, insn)| insn.role != Role::Nop).filter_map(
            |(index, insn)| {
                let slot = isa.import_slot(&insns[index..], &bytes[(insn.addr - span.start) as usize..])?;
                let symbol = match Span::sized(slot, 1).select(relocations, |relocation| relocation.at).first()?.kind {
                    RelocationKind::Slot(index) => Some(symbols.get(index as usize)?),
                    _ => None,
                };
                let name = symbol.map_or(&[][..], |symbol| symbol.name);
                Some(Import { stub: insn.addr, slot, name, may_be_own: symbol.is_none_or(Symbol::is_located) })
            },
        ));
    }
    imports.sort_by_key(|import| import.stub);
    imports
}
