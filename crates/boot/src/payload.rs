//! What a boot image unpacks: a `vmlinux` without its symbols, and the fields that KASLR must adjust in it.

use hotfold_base::{Addr, Span, Writer};
use hotfold_elf::{Image, Segment, abi};
use hotfold_records::{AddressMap, RunKind};

use crate::error::Error;

#[derive(Clone, PartialEq, Eq)]
pub struct Payload {
    pub elf: Vec<u8>,
    /// The addresses of the 64-bit fields; until Linux 6.14, those of the distances to per-CPU data; and those of the
    /// 32-bit fields. A kernel without KASLR has no lists.
    pub relocations: Vec<Vec<Addr>>,
}

impl Payload {
    /// The lists follow the ELF file. Each opens with a zero, and holds the lower halves of addresses.
    pub(crate) fn parse(mut elf: Vec<u8>) -> Result<Self, Error> {
        let lists = elf.split_off(elf.len() - Image::parse(&elf)?.trailer().len());
        let (words, rest) = lists.as_chunks();
        let address = |&word: &[u8; 4]| Addr(0).offset(i32::from_le_bytes(word).into());
        let mut lists = words.split(|&word| word == [0; 4]).map(|list| list.iter().map(address).collect());
        let (before_first, relocations) = (lists.next(), Vec::from_iter(lists));
        if !rest.is_empty() || before_first != Some(Vec::new()) || ![0, 2, 3].contains(&relocations.len()) {
            return Err(Error::UnknownLayout("relocations"));
        }
        Ok(Self { elf, relocations })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = self.elf.clone();
        for list in &self.relocations {
            bytes.u32(0);
            list.iter().for_each(|field| bytes.u32(field.0 as u32));
        }
        bytes
    }

    /// Fails unless this loads the same bytes at the same addresses as `vmlinux`.
    pub fn check_holds(&self, vmlinux: &Image) -> Result<(), Error> {
        let own = Image::parse(&self.elf)?;
        if own.entry != vmlinux.entry || loads(&own).count() != loads(vmlinux).count() {
            return Err(Error::OtherBuild(vmlinux.span().start));
        }
        for ((left, left_bytes), (right, right_bytes)) in loads(&own).zip(loads(vmlinux)) {
            if left.span() != right.span() || left_bytes != right_bytes {
                let alike = left_bytes.iter().zip(right_bytes).take_while(|(left, right)| left == right).count();
                return Err(Error::OtherBuild(right.addr + alike as u64));
            }
        }
        Ok(())
    }

    /// The payload for `output`, which hotfold has made from the `vmlinux` that this [holds](Self::check_holds).
    pub fn rewritten(&self, output: &Image, map: &AddressMap) -> Result<Self, Error> {
        let mut payload = self.clone();
        for ((old, _), (_, bytes)) in loads(&Image::parse(&self.elf)?).zip(loads(output)) {
            payload.elf[old.offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        let mut copies = Vec::new();
        for fragment in &map.fragments {
            let runs = fragment.runs().map_err(hotfold_elf::Error::from)?.into_iter();
            let copied = runs.filter(|run| run.kind == RunKind::Copy);
            copies.extend(copied.map(|run| (Span::sized(run.of, run.span.len()), run.span.start)));
        }
        copies.sort_unstable();
        for list in &mut payload.relocations {
            for field in list.iter_mut() {
                if let Some((old, new)) = Span::find(&copies, *field, |copy| copy.0).map(|index| copies[index]) {
                    *field = new + (*field - old.start);
                }
            }
            list.sort_unstable();
        }
        Ok(payload)
    }
}

/// With the per-CPU data, which [`Image::loads`] leaves out.
fn loads<'a>(image: &'a Image) -> impl Iterator<Item = (&'a Segment, &'a [u8])> {
    let loads = image.segments.iter().filter(|segment| segment.kind == abi::PT_LOAD && segment.file_size > 0);
    loads.map(|load| (load, &image.bytes[load.offset as usize..][..load.file_size as usize]))
}
