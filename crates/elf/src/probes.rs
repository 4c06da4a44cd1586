//! USDT probes: no-ops that a note names, where a tracer puts its breakpoint.

use hotfold_base::{Addr, Writer};

use crate::{Image, Note};

const OWNER: &[u8] = b"stapsdt\0";
const KIND: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe<'a> {
    pub addr: Addr,
    /// Its semaphore, names and arguments, which hold for a copy too.
    rest: &'a [u8],
}

impl Probe<'_> {
    pub const SECTION: &'static str = ".note.stapsdt";

    pub fn at(self, addr: Addr) -> Self {
        Self { addr, ..self }
    }

    pub fn write(&self, notes: &mut Vec<u8>) {
        [OWNER.len() as u32, 8 + self.rest.len() as u32, KIND].into_iter().for_each(|field| notes.u32(field));
        notes.extend(OWNER);
        notes.u64(self.addr.0);
        notes.extend(self.rest);
        notes.pad_to(4);
    }
}

impl<'a> Image<'a> {
    /// In the order of their notes.
    pub fn probes(&self) -> Vec<Probe<'a>> {
        let notes = self.section(Probe::SECTION).map_or(&[][..], |section| self.contents(section));
        let probes = Note::all(notes, 4).filter(|note| note.kind == KIND).filter_map(|note| {
            let (addr, rest) = note.contents.split_first_chunk()?;
            Some(Probe { addr: Addr(u64::from_le_bytes(*addr)), rest })
        });
        probes.collect()
    }
}
