use hotfold_base::{Addr, Machine};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is a kernel for {0}, and hotfold optimizes only x86-64 kernels")]
    OtherMachine(Machine),
    #[error(
        "it is a kernel without the symbols _stext and _etext; give Linux's unstripped vmlinux, from the build tree or \
         the debug package, and not one that was unpacked from a boot image"
    )]
    NoSymbols,
    #[error("hotfold does not know the layout of this kernel's {0}; it is tested with Linux 6.1, 6.12 and 7.3")]
    UnknownLayout(&'static str),
    #[error(
        "the kernel's text has no room for new code; reserve some in its linker script, between \
         __bolt_reserved_start and __bolt_reserved_end"
    )]
    NoRoom,
    #[error(
        "the kernel's text has no room for new code outside the pages that page-table isolation leaves mapped in user \
         space; reserve some in its linker script, between __bolt_reserved_start and __bolt_reserved_end, or give \
         --force if it will run only on processors that Meltdown does not affect"
    )]
    NoIsolatedRoom,
    #[error(
        "the instruction at {0} is named by one of its tables, and has no copy; leave its function alone with --keep"
    )]
    NoCopy(Addr),
    #[error(transparent)]
    Elf(#[from] hotfold_elf::Error),
    #[error(transparent)]
    Rewrite(#[from] hotfold_rewrite::Error),
}
