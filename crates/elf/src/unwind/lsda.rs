//! Exception tables in the format that gcc, clang and rustc share: call sites, then actions, then types.

use hotfold_base::{Addr, Malformed, Reader, Span, Writer};

use super::Fde;
use super::pointer::Encoding;
use crate::Image;

const FOREIGN: Malformed = Malformed("an exception table is in an unknown format");

/// What happens when an exception passes through a range of code. Outside every range, it ends the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallSite {
    pub span: Span,
    pub landing_pad: Option<Addr>,
    /// One more than the offset of its first action; zero for a plain clean-up.
    pub action: u64,
}

#[derive(Clone, Debug)]
pub struct Lsda<'a> {
    /// Ascending and disjoint.
    pub call_sites: Vec<CallSite>,
    /// The action records, which refer only to each other and to what follows.
    pub actions: &'a [u8],
    /// The type of filter 1, 2 and so on; null catches everything.
    pub types: Vec<Addr>,
    /// The lists of types that negative filters name.
    pub specifications: &'a [u8],
    type_encoding: Encoding,
}

impl<'a> Lsda<'a> {
    pub fn parse(image: &Image<'a>, fde: &Fde) -> Result<Option<Self>, Malformed> {
        let Some(addr) = fde.lsda() else { return Ok(None) };
        let bytes = image.bytes_from(addr);
        let mut reader = Reader::new(bytes);
        let pad_base = match Encoding(reader.u8()?) {
            Encoding::OMITTED => None,
            encoding if encoding.is_relative() || !image.position_independent => {
                Some(encoding.pointer(&mut reader, addr)?.target)
            }
            _ => return Err(FOREIGN),
        };
        let type_encoding = Encoding(reader.u8()?);
        let types_end = if type_encoding == Encoding::OMITTED { 0 } else { reader.count()? + reader.position() };
        let site_encoding = Encoding(reader.u8()?);
        let call_sites = call_sites(Reader::new(reader.blob()?), site_encoding, fde.span, pad_base)?;

        let used = Used::by(&call_sites, reader.rest(), &bytes[types_end..])?;
        let absolute_types = !type_encoding.is_relative() && image.position_independent;
        if used.types > 0 && (types_end == 0 || absolute_types) {
            return Err(FOREIGN);
        }
        let types = (1..=used.types).map(|filter| {
            let offset = types_end.checked_sub(filter * type_encoding.size()?).ok_or(FOREIGN)?;
            Ok(type_encoding.pointer(&mut Reader::new(&bytes[offset..]), addr + offset as u64)?.target)
        });
        Ok(Some(Self {
            call_sites,
            actions: &reader.rest()[..used.action_bytes],
            types: types.collect::<Result<_, _>>()?,
            specifications: &bytes[types_end..][..used.specification_bytes],
            type_encoding,
        }))
    }

    pub fn call_site(&self, addr: Addr) -> Option<&CallSite> {
        Span::find(&self.call_sites, addr, |site| site.span).map(|index| &self.call_sites[index])
    }

    /// A table with these actions and types, for other call sites. Their addresses count from the start of their code.
    pub fn encode(&self, call_sites: &[CallSite]) -> Result<EncodedLsda, Malformed> {
        let mut sites = Vec::new();
        for site in call_sites {
            for field in [site.span.start.0, site.span.len(), site.landing_pad.unwrap_or_default().0, site.action] {
                sites.uleb(field);
            }
        }
        let mut body = vec![Encoding::ULEB.0];
        body.blob(&sites);
        body.extend(self.actions);

        let mut bytes = vec![Encoding::OMITTED.0, self.type_encoding.0];
        if self.type_encoding != Encoding::OMITTED {
            body.resize(body.len() + self.types.len() * self.type_encoding.size()?, 0);
            bytes.uleb(body.len() as u64);
        }
        bytes.extend(body);
        let types_end = bytes.len();
        bytes.extend(self.specifications);
        Ok(EncodedLsda { bytes, types_end, types: self.types.clone(), type_encoding: self.type_encoding })
    }
}

fn call_sites(
    mut table: Reader,
    encoding: Encoding,
    code: Span,
    pad_base: Option<Addr>,
) -> Result<Vec<CallSite>, Malformed> {
    let mut sites: Vec<CallSite> = Vec::new();
    while !table.is_empty() {
        let covered = sites.last().map_or(code.start, |site| site.span.end);
        let mut next = || {
            let span = Span::sized(code.start + encoding.number(&mut table)?, encoding.number(&mut table)?);
            let pad = Some(encoding.number(&mut table)?).filter(|&pad| pad != 0);
            let landing_pad = pad.map(|pad| pad_base.unwrap_or(code.start) + pad);
            let site = CallSite { span, landing_pad, action: table.uleb()? };
            if Span::new(covered, code.end).covers(span) { Ok(site) } else { Err(FOREIGN) }
        };
        match next() {
            Ok(site) => sites.push(site),
            // The fragments of a function that clang split share their actions, so each one's table runs on over
            // the headers of the others.
            Err(_) if pad_base.is_some() => break,
            Err(error) => return Err(error),
        }
    }
    sites.retain(|site| !site.span.is_empty());
    Ok(sites)
}

/// How much of the actions, types and specifications is reachable. The format records none of these lengths.
#[derive(Default)]
struct Used {
    action_bytes: usize,
    types: usize,
    specification_bytes: usize,
}

impl Used {
    fn by(call_sites: &[CallSite], actions: &[u8], specifications: &[u8]) -> Result<Self, Malformed> {
        let mut used = Self::default();
        let mut pending: Vec<_> = call_sites.iter().filter_map(|site| (site.action as usize).checked_sub(1)).collect();
        let mut seen = std::collections::BTreeSet::new();
        while let Some(offset) = pending.pop() {
            if !seen.insert(offset) {
                continue;
            }
            let mut record = Reader::new(actions.get(offset..).ok_or(FOREIGN)?);
            used.filter(record.sleb()?, specifications)?;
            let (link_offset, link) = (offset + record.position(), record.sleb()?);
            used.action_bytes = used.action_bytes.max(offset + record.position());
            pending.extend((link != 0).then(|| link_offset.wrapping_add_signed(link as isize)));
        }
        if used.types > u32::MAX as usize { Err(FOREIGN) } else { Ok(used) }
    }

    fn filter(&mut self, filter: i64, specifications: &[u8]) -> Result<(), Malformed> {
        if filter >= 0 {
            self.types = self.types.max(filter as usize);
            return Ok(());
        }
        let offset = !filter as usize;
        let mut list = Reader::new(specifications.get(offset..).ok_or(FOREIGN)?);
        while let filter @ 1.. = list.uleb()? {
            self.types = self.types.max(filter as usize);
        }
        self.specification_bytes = self.specification_bytes.max(offset + list.position());
        Ok(())
    }
}

/// An exception table that lacks only its address.
#[derive(Clone, Debug)]
pub struct EncodedLsda {
    bytes: Vec<u8>,
    types_end: usize,
    types: Vec<Addr>,
    type_encoding: Encoding,
}

impl EncodedLsda {
    /// Appends the table to a section that will be loaded at `origin`, and returns its address.
    pub fn append(&self, section: &mut Vec<u8>, origin: Addr) -> Result<Addr, Malformed> {
        let start = section.len();
        section.extend(&self.bytes);
        for (&target, filter) in self.types.iter().zip(1..) {
            let offset = start + self.types_end - filter * self.type_encoding.size()?;
            self.type_encoding.store(&mut section[offset..], origin + offset as u64, target)?;
        }
        Ok(origin + start as u64)
    }
}
