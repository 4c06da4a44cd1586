//! The unwind rows of one entry, as gimli reads them. The writer has a reader of its own.

use std::cell::OnceCell;
use std::rc::Rc;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameOffset, LittleEndian, Register, RegisterRule, UnwindContext,
    UnwindContextStorage, UnwindExpression, UnwindSection, UnwindTableRow, Vendor,
};
use hotfold_base::{Addr, Machine, Span};
use hotfold_elf::Image;
use hotfold_elf::unwind::{Fde, Frames};

/// Where an entry has the distance to its CIE, and where a CIE has its augmentation.
const CIE_POINTER: usize = 4;
const AUGMENTATION: usize = 9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cfa {
    Register { register: u16, offset: i64 },
    Expression(Rc<[u8]>),
}

/// How to find a register's value in the caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Saved {
    /// At this distance from the canonical frame address.
    At(i64),
    Expression {
        is_value: bool,
        bytes: Rc<[u8]>,
    },
    Other(RegisterRule<usize>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub cfa: Cfa,
    /// Sorted, and without the registers that keep their value.
    pub saved: Rc<[(u16, Saved)]>,
    pub args_size: u64,
    /// Whether it has no return address.
    pub is_outermost: bool,
}

impl Row {
    pub fn rule(&self, register: u16) -> Option<&Saved> {
        self.saved.iter().find(|entry| entry.0 == register).map(|entry| &entry.1)
    }

    /// Each register that lies at a fixed distance from the canonical frame address, with that distance.
    pub fn slots(&self) -> impl Iterator<Item = (u16, i64)> {
        self.saved
            .iter()
            .filter_map(|entry| if let Saved::At(offset) = entry.1 { Some((entry.0, offset)) } else { None })
    }
}

pub(crate) struct Rows {
    pub span: Span,
    /// Each with where it starts. There is at least one.
    list: Vec<(Addr, Row)>,
    /// The places of saved registers in all of them. Sorted.
    slots: OnceCell<Vec<(u16, i64)>>,
}

/// No limit on how many rules a row has, or on how many rows are remembered.
struct Unlimited;

impl UnwindContextStorage<usize> for Unlimited {
    type Rules = Vec<(Register, RegisterRule<usize>)>;
    type Stack = Vec<UnwindTableRow<usize, Self>>;
}

impl Rows {
    /// None if gimli cannot read the entry, or finds it to be for other code.
    pub fn read(image: &Image, fde: &Fde) -> Option<Self> {
        let (bytes, offset) = with_its_cie(image, fde.addr)?;
        let mut section = EhFrame::new(&bytes, LittleEndian);
        section.set_address_size(8);
        section.set_vendor(if image.machine == Machine::Aarch64 { Vendor::AArch64 } else { Vendor::Default });
        let bases = BaseAddresses::default().set_eh_frame(fde.addr.0.wrapping_sub(offset as u64));
        let entry = section.fde_from_offset(&bases, EhFrameOffset(offset), EhFrame::cie_from_offset).ok()?;
        (Span::sized(Addr(entry.initial_address()), entry.len()) == fde.span).then_some(())?;

        let (mut context, mut list) = (UnwindContext::<usize, Unlimited>::new_in(), Vec::<(Addr, Row)>::new());
        let (mut table, mut saved) = (entry.rows(&section, &bases, &mut context).ok()?, Vec::new());
        let expression =
            |it: &UnwindExpression<usize>| bytes.get(it.offset..it.offset + it.length).unwrap_or_default().into();
        while let Some(row) = table.next_row().ok()? {
            saved.clear();
            saved.extend(row.registers().filter_map(|(register, rule)| {
                let rule = match rule {
                    RegisterRule::SameValue | RegisterRule::Constant(0) => return None,
                    RegisterRule::Offset(offset) => Saved::At(*offset),
                    RegisterRule::Expression(it) => Saved::Expression { is_value: false, bytes: expression(it) },
                    RegisterRule::ValExpression(it) => Saved::Expression { is_value: true, bytes: expression(it) },
                    other => Saved::Other(other.clone()),
                };
                Some((register.0, rule))
            }));
            saved.sort_unstable_by_key(|entry| entry.0);
            let cfa = match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Cfa::Register { register: register.0, offset: *offset }
                }
                CfaRule::Expression(it) => Cfa::Expression(expression(it)),
            };
            let is_outermost = row.register(entry.cie().return_address_register()) == Some(RegisterRule::Undefined);
            let shared = list.last().map(|last| &last.1.saved).filter(|last| ***last == *saved).cloned();
            let saved = shared.unwrap_or_else(|| saved.as_slice().into());
            list.push((Addr(row.start_address()), Row { cfa, saved, args_size: row.saved_args_size(), is_outermost }));
        }
        (!list.is_empty()).then_some(Self { span: fde.span, list, slots: OnceCell::new() })
    }

    /// Whether any row has `register` at this distance from the canonical frame address.
    pub fn saves(&self, register: u16, offset: i64) -> bool {
        let slots = self.slots.get_or_init(|| {
            let mut slots: Vec<_> = self.list.iter().flat_map(|row| row.1.slots()).collect();
            slots.sort_unstable();
            slots
        });
        slots.binary_search(&(register, offset)).is_ok()
    }

    /// The row at `addr`, and all the addresses that it is for.
    pub fn at(&self, addr: Addr) -> (&Row, Span) {
        let next = self.list.partition_point(|row| row.0 <= addr).max(1);
        let (start, row) = &self.list[next - 1];
        (row, Span::new(*start, self.list.get(next).map_or(self.span.end, |next| next.0.min(self.span.end))))
    }
}

/// The rows of the input's functions, read as they are asked for.
pub(crate) struct OldRows<'a> {
    image: &'a Image<'a>,
    frames: &'a Frames<'a>,
    /// The last to be asked for comes first.
    recent: Vec<Rc<Rows>>,
}

impl<'a> OldRows<'a> {
    const MOST_KEPT: usize = 16;

    pub fn new(image: &'a Image<'a>, frames: &'a Frames<'a>) -> Self {
        Self { image, frames, recent: Vec::new() }
    }

    pub fn keep(&mut self, rows: Rc<Rows>) {
        self.recent.truncate(Self::MOST_KEPT);
        self.recent.insert(0, rows);
    }

    pub fn covering(&mut self, addr: Addr) -> Option<&Rows> {
        match self.recent.iter().position(|rows| rows.span.contains(addr)) {
            Some(index) => self.recent[..=index].rotate_right(1),
            None => self.keep(Rows::read(self.image, self.frames.covering(addr)?)?.into()),
        }
        Some(&self.recent[0])
    }
}

/// A section that has only the entry at `addr`, after its CIE, and the offset of that entry.
///
/// gimli refuses the letters for AArch64's second key and for tagged stacks. Like `S`, they have no data and change no row.
fn with_its_cie(image: &Image, addr: Addr) -> Option<(Vec<u8>, usize)> {
    let record = |addr| image.read(Span::sized(addr, 4 + image.integer(addr, 4)?));
    let pointer = addr + CIE_POINTER as u64;
    let cie = record(Addr(pointer.0.checked_sub(image.integer(pointer, 4)?)?))?;
    let mut bytes = [cie, record(addr)?].concat();
    bytes
        .get_mut(cie.len() + CIE_POINTER..)?
        .first_chunk_mut()
        .map(|field| *field = ((cie.len() + CIE_POINTER) as u32).to_le_bytes())?;
    let letters = bytes.get_mut(AUGMENTATION..cie.len())?.iter_mut().take_while(|letter| **letter != 0);
    letters.filter(|letter| matches!(letter, b'B' | b'G')).for_each(|letter| *letter = b'S');
    Some((bytes, cie.len()))
}
