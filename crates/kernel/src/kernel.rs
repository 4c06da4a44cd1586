use hotfold_base::{Addr, Machine, Span};
use hotfold_elf::Image;
use hotfold_program::Program;
use hotfold_rewrite::Plan;

use crate::Error;
use crate::kallsyms::Kallsyms;
use crate::layout::MovedCode;
use crate::orc::Orc;
use crate::room::Room;
use crate::symbols::Symbols;
use crate::tables::{self, Entry, Kind, Table};

/// What a kernel says of its own code.
pub struct Kernel<'a> {
    pub(crate) image: &'a Image<'a>,
    pub(crate) symbols: Symbols<'a>,
    /// The code that stays after booting.
    pub(crate) text: Span,
    pub(crate) tables: Vec<Table>,
    pub(crate) orc: Option<Orc>,
    pub(crate) kallsyms: Option<Kallsyms<'a>>,
    pub(crate) room: Room,
    /// The part of the text whose padding is no room.
    pub(crate) barred: Option<Span>,
}

impl<'a> Kernel<'a> {
    pub(crate) fn read(image: &'a Image<'a>) -> Result<Self, Error> {
        if image.machine != Machine::X86_64 {
            return Err(Error::OtherMachine(image.machine));
        }
        let symbols = Symbols::new(image);
        let text = symbols.between("_stext", "_etext").filter(|&text| image.read(text).is_some());
        let text = text.ok_or(Error::NoSymbols)?;
        let tables = tables::read_all(image, &symbols)?;
        let (orc, kallsyms) = (Orc::read(image, &symbols)?, Kallsyms::read(image, &symbols, text)?);
        Ok(Self { image, symbols, text, tables, orc, kallsyms, room: Room::default(), barred: None })
    }

    /// Puts the fragments of `plan` in the room that there is.
    pub(crate) fn place<'p>(&self, program: &Program, plan: &'p Plan) -> Result<MovedCode<'p>, Error> {
        MovedCode::new(program, &self.symbols, self.room.clone(), plan)
    }

    pub(crate) fn table(&self, kind: Kind) -> Option<&Table> {
        self.tables.iter().find(|table| table.kind == kind)
    }

    pub(crate) fn entries_in(&self, kind: Kind, span: Span) -> &[Entry] {
        self.table(kind).map_or(&[], |table| table.entries_in(span))
    }

    pub(crate) fn is_sealed(&self, function: Addr) -> bool {
        !self.entries_in(Kind::Seals, Span::sized(function, 1)).is_empty()
    }
}
