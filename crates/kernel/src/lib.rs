//! Linux's tables, as constraints on a plan and as edits after it. Knows nothing of profile formats.
//!
//! The kernel patches its own text and looks up its own addresses, in tables that have no room to grow. So a function
//! is not copied in part, as a program's is. It moves whole, into the padding of the text, and its original is
//! *retired*: filled with traps, but for a jump where a pointer may still lead. Each entry of a table then follows its
//! instruction, and each function keeps one tracing site, which every call passes through.
//!
//! Two tables need more entries all the same. The unwinder's ([`orc`]) has enough that say nothing. The symbol table
//! ([`kallsyms`]) puts what no longer fits in the padding too.
//!
//! ```text
//! Image -> Kernel -> Program (`sites`, `references`, `pins`) -> Plan (`choose`) -> `layout` -> bytes (`output`)
//! ```

mod cfi;
mod choose;
mod kallsyms;
mod layout;
mod loaded;
mod orc;
mod output;
mod pins;
mod references;
mod relocations;
mod retire;
mod room;
mod sites;
mod symbols;
mod tables;

use hotfold_base::{Addr, Machine, Span};
use hotfold_elf::Image;
use hotfold_program::{Constraints, Options, Program};

use crate::kallsyms::Kallsyms;
use crate::orc::Orc;
use crate::references::References;
use crate::room::Room;
use crate::sites::Sites;
use crate::symbols::Symbols;
use crate::tables::{Entry, Kind, Table};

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
        "the instruction at {0} is named by one of its tables, and has no copy; leave its function alone with --keep"
    )]
    NoCopy(Addr),
    #[error(transparent)]
    Elf(#[from] hotfold_elf::Error),
    #[error(transparent)]
    Rewrite(#[from] hotfold_rewrite::Error),
}

/// What a kernel says of its own code.
pub struct Kernel<'a> {
    image: &'a Image<'a>,
    symbols: Symbols<'a>,
    /// The code that stays after booting.
    text: Span,
    tables: Vec<Table>,
    orc: Option<Orc>,
    kallsyms: Option<Kallsyms<'a>>,
    room: Room,
}

impl<'a> Kernel<'a> {
    /// The tables of `image`, and its functions as they behave once the kernel has patched them.
    pub fn analyze(image: &'a Image<'a>, options: &Options) -> Result<(Self, Program<'a>), Error> {
        let mut kernel = Self::read(image)?;
        let (References { xrefs, unexplained }, sites) = (References::find(&kernel), Sites::new(&kernel.tables));
        let functions = kernel.symbols.functions(image);
        let revise = Box::new(move |insns: &mut [_]| sites.revise(insns));
        let constraints = Constraints { functions, xrefs, revise, moves_whole: true, constants_are_addresses: true };
        let program =
            Program::constrained(image, constraints, options, |program| pins::find(&kernel, program, &unexplained))?;
        kernel.room = Room::find(&kernel, &program);
        Ok((kernel, program))
    }

    fn read(image: &'a Image<'a>) -> Result<Self, Error> {
        if image.machine != Machine::X86_64 {
            return Err(Error::OtherMachine(image.machine));
        }
        let symbols = Symbols::new(image);
        let text = symbols.between("_stext", "_etext").filter(|&text| image.read(text).is_some());
        let text = text.ok_or(Error::NoSymbols)?;
        let tables = tables::read_all(image, &symbols)?;
        let (orc, kallsyms) = (Orc::read(image, &symbols)?, Kallsyms::read(image, &symbols, text)?);
        Ok(Self { image, symbols, text, tables, orc, kallsyms, room: Room::default() })
    }

    fn table(&self, kind: Kind) -> Option<&Table> {
        self.tables.iter().find(|table| table.kind == kind)
    }

    fn entries_in(&self, kind: Kind, span: Span) -> &[Entry] {
        self.table(kind).map_or(&[], |table| table.entries_in(span))
    }

    fn is_sealed(&self, function: Addr) -> bool {
        !self.entries_in(Kind::Seals, Span::sized(function, 1)).is_empty()
    }
}
