//! The addresses of everything that is added.

use std::borrow::Cow;

use hotfold_base::{Addr, Machine, Span};

use super::headroom::Headroom;
use super::holes::Holes;
use super::interpreter::is_interpreter;
use crate::{Dynamic, Error, Image, abi};

/// What must be known before the new code can have an address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    /// The size of the zero-filled, writable memory to add.
    pub counter_bytes: u64,
    /// Whether [`Additions::init`](super::Additions::init) will be set.
    pub needs_init: bool,
}

/// Where an image will grow.
#[derive(Debug)]
pub struct Extension {
    /// Whole pages, which a file can be mapped over.
    pub counters: Span,
    pub code: Addr,
    pub(super) page: u64,
    pub(super) headroom: Headroom,
    pub(super) holes: Holes,
    /// The new place of a dynamic section that has no room for `DT_INIT`.
    pub(super) dynamic: Option<Span>,
    /// The part of the writable segment that the file holds: that dynamic section, or else a word of zeros, since a
    /// segment with no bytes at all upsets checkers and old loaders.
    pub(super) data: Span,
    /// Whether the file must hold all zeros, and end its last segment with a page.
    pub(super) is_interpreter: bool,
}

impl Extension {
    /// The largest page size that a kernel for `machine` may use.
    pub fn page_size(machine: Machine) -> u64 {
        match machine {
            Machine::X86_64 => 0x1000,
            Machine::Aarch64 => 0x1_0000,
        }
    }

    /// `superseded` are the indices of the sections that will be [added](ReadOnly::add) anew, and whose old bytes nothing needs.
    pub fn plan(image: &Image, growth: Growth, superseded: &[usize]) -> Result<Self, Error> {
        if image.sections.is_empty() {
            return Err(Error::Unsupported("it has no section headers; give the file before they are removed".into()));
        }
        let page = Self::page_size(image.machine);
        let start = (image.span().end + guard_size(image)).align_up(page);
        let needs_slot = growth.needs_init && image.dynamic.value(abi::DT_INIT).is_none();
        let grown_size = (image.dynamic.entries.len() as u64 + 2) * Dynamic::ENTRY_SIZE;
        let outgrown = image.segment(abi::PT_DYNAMIC).is_some_and(|old| needs_slot && old.file_size < grown_size);
        let dynamic = outgrown.then(|| Span::sized(start, grown_size));
        let data = dynamic.unwrap_or(Span::sized(start, growth.counter_bytes.min(8)));
        let counters = Span::sized(data.end.align_up(page), growth.counter_bytes);

        let lacks = [image.segment(abi::PT_GNU_EH_FRAME).is_none(), image.build_id().is_none()];
        let added_headers = 2 + usize::from(counters.end > start) + lacks.into_iter().filter(|&lacks| lacks).count();
        let is_interpreter = is_interpreter(image)?;
        // glibc takes its own loader to be mapped without gaps, and would find that in place of what is mapped there later.
        let holes = if is_interpreter { Holes::default() } else { Holes::find(image, superseded) };
        let pieces: usize = image.loads().iter().map(|load| holes.pieces(load).len()).sum();
        let (headroom, holes) = match Headroom::find(image, added_headers + pieces.saturating_sub(image.loads().len()))
        {
            Ok(headroom) => (headroom, holes),
            Err(_) => (Headroom::find(image, added_headers)?, Holes::default()),
        };
        Ok(Self { counters, code: counters.end.align_up(page), page, headroom, holes, dynamic, data, is_interpreter })
    }

    /// The new writable segment. Empty if there is none.
    pub(super) fn writable(&self) -> Span {
        Span::new(self.data.start, self.counters.end)
    }

    /// Where the output's file has what the input's has at `offset`.
    pub(super) fn file_offset(&self, offset: u64) -> u64 {
        self.holes.offset(offset).wrapping_add(self.headroom.file_shift())
    }

    /// Opens the read-only segment, which follows code of this size.
    pub fn read_only<'a>(&self, image: &Image<'a>, code_size: u64) -> ReadOnly<'a> {
        let start = (self.code + code_size).align_up(self.page);
        let left_out = image.sections.iter().enumerate().filter(|(_, section)| self.holes.hold(section));
        let left_out = left_out.map(|(index, section)| (section.name, index)).collect();
        let mut segment = ReadOnly { span: Span::sized(start, 0), tables: Vec::new(), left_out };
        if image.build_id().is_none() {
            let header = [4, NEW_BUILD_ID_SIZE as u32, abi::NT_GNU_BUILD_ID.0].map(u32::to_le_bytes);
            segment.push(Role::BuildId, [header.as_flattened(), b"GNU\0", &[0; NEW_BUILD_ID_SIZE]].concat().into());
        }
        segment
    }

    /// Ends the read-only segment with the input's tables that move: those that have `grown`, and those that the
    /// program headers push out.
    pub(super) fn close<'a>(&self, image: &Image<'a>, segment: &mut ReadOnly<'a>, grown: Vec<(usize, Vec<u8>)>) {
        if let Headroom::Slide { evicted, .. } = &self.headroom {
            for &index in evicted.iter().filter(|&&index| grown.iter().all(|table| table.0 != index)) {
                segment.push(Role::Moved(index), image.contents(&image.sections[index]).into());
            }
        }
        grown.into_iter().for_each(|(index, bytes)| segment.push(Role::Moved(index), bytes.into()));
        if self.is_interpreter {
            // In a section, since strip cuts a segment down to its sections.
            let start = segment.next_addr();
            segment.add(".hotfold.padding", vec![0; ((start + 1).align_up(self.page) - start) as usize]);
        }
    }
}

/// eu-elflint takes a relocation to write as many bytes as its symbol has, and objects if those reach the new code.
fn guard_size(image: &Image) -> u64 {
    const LARGEST: u64 = 1 << 20;
    image.dynamic_symbols().iter().map(|symbol| symbol.size.saturating_add(8)).max().unwrap_or(0).min(LARGEST)
}

pub(super) const NEW_BUILD_ID_SIZE: usize = 16;

/// The new read-only segment, filled one table at a time.
pub struct ReadOnly<'a> {
    pub(super) span: Span,
    pub(super) tables: Vec<Table<'a>>,
    /// The names and indices of the input's sections that lie in holes.
    left_out: Vec<(&'a [u8], usize)>,
}

pub(super) struct Table<'a> {
    pub role: Role,
    pub addr: Addr,
    pub bytes: Cow<'a, [u8]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// The section of the input with this index.
    Moved(usize),
    BuildId,
    /// A new section. One of the input that has this name gives it up.
    New(&'static str),
}

impl Table<'_> {
    pub fn span(&self) -> Span {
        Span::sized(self.addr, self.bytes.len() as u64)
    }
}

impl<'a> ReadOnly<'a> {
    /// Of every section in it.
    pub const ALIGN: u64 = 8;

    /// The address that the next section will get.
    pub fn next_addr(&self) -> Addr {
        self.span.end.align_up(Self::ALIGN)
    }

    /// Adds a section, unless it is empty. If the input's section of that name is left out, this takes over its header.
    pub fn add(&mut self, name: &'static str, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.push(self.role_of(name), bytes.into());
        }
    }

    pub(super) fn role_of(&self, name: &'static str) -> Role {
        self.left_out.iter().find(|old| old.0 == name.as_bytes()).map_or(Role::New(name), |old| Role::Moved(old.1))
    }

    fn push(&mut self, role: Role, bytes: Cow<'a, [u8]>) {
        let table = Table { role, addr: self.next_addr(), bytes };
        self.span.end = table.span().end;
        self.tables.push(table);
    }

    pub(super) fn find(&self, role: Role) -> Option<&Table<'a>> {
        self.tables.iter().find(|table| table.role == role)
    }
}
