//! Exception tables in the format that gcc, clang and rustc share: call sites, then actions, then types.

use hotfold_base::{Addr, Extent, Malformed, Offset, Reader, Span, Writer};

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

/// A [`CallSite`] of a fragment that has no address yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewCallSite {
    pub extent: Extent,
    pub landing_pad: Option<Offset>,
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
        let header = Header::read(bytes, addr)?;
        let is_absolute = |encoding: Encoding| encoding != Encoding::OMITTED && !encoding.is_relative();
        if header.base_encoding.is_indirect() || is_absolute(header.base_encoding) && image.position_independent {
            return Err(FOREIGN);
        }
        let call_sites = call_sites(&header, bytes, addr, fde.span)?;
        let (type_encoding, actions) = (header.type_encoding, &bytes[(header.call_sites.end - addr) as usize..]);
        let types_end = header.types_end.map_or(0, |end| (end - addr) as usize);

        let used = Used::by(&call_sites, actions, &bytes[types_end..])?;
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
            actions: &actions[..used.action_bytes],
            types: types.collect::<Result<_, _>>()?,
            specifications: &bytes[types_end..][..used.specification_bytes],
            type_encoding,
        }))
    }

    pub fn call_site(&self, addr: Addr) -> Option<&CallSite> {
        Span::find(&self.call_sites, addr, |site| site.span).map(|index| &self.call_sites[index])
    }

    /// A table with these actions and types, for other call sites.
    pub fn encode(&self, call_sites: &[NewCallSite]) -> Result<EncodedLsda, Malformed> {
        let mut sites = Vec::new();
        for site in call_sites {
            let pad = site.landing_pad.unwrap_or_default();
            for field in [site.extent.start.0.into(), site.extent.len(), pad.0.into(), site.action] {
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

/// What opens a table.
struct Header {
    base_encoding: Encoding,
    /// What landing pads count from, if not from the start of the code.
    pad_base: Option<Addr>,
    type_encoding: Encoding,
    types_end: Option<Addr>,
    site_encoding: Encoding,
    /// Where the call sites are. The actions start at their end.
    call_sites: Span,
}

impl Header {
    /// `bytes` are loaded at `addr`. Every address in the result but `pad_base` lies within them.
    fn read(bytes: &[u8], addr: Addr) -> Result<Self, Malformed> {
        let mut reader = Reader::new(bytes);
        let extent = |reader: &mut Reader| {
            let size = reader.count()? as u64;
            Ok(Span::sized(addr + reader.position() as u64, size))
        };
        let base_encoding = Encoding(reader.u8()?);
        let pad_base = (base_encoding != Encoding::OMITTED).then(|| base_encoding.pointer(&mut reader, addr));
        let pad_base = pad_base.transpose()?.map(|pointer| pointer.target);
        let type_encoding = Encoding(reader.u8()?);
        let types = (type_encoding != Encoding::OMITTED).then(|| extent(&mut reader)).transpose()?;
        let (types_end, site_encoding) = (types.map(|types| types.end), Encoding(reader.u8()?));
        Ok(Self { base_encoding, pad_base, type_encoding, types_end, site_encoding, call_sites: extent(&mut reader)? })
    }

    /// Whether `bytes`, at `addr` among the call sites, open the table of another fragment of the same function.
    ///
    /// When clang splits a function into sections, each fragment gets a header and call sites, and all share the
    /// actions and types after the last. Since a header finds the actions at the end of its call sites, it counts the
    /// later fragments' tables among those. Only a header that agrees in every field shows where its own end.
    fn is_followed_at(&self, bytes: &[u8], addr: Addr) -> bool {
        const MOST_PADDING: usize = 3;
        let shared = |it: &Self| {
            (it.base_encoding, it.pad_base, it.type_encoding, it.types_end, it.site_encoding, it.call_sites.end)
        };
        let zeros = bytes.iter().take(MOST_PADDING).take_while(|&&byte| byte == 0).count();
        let starts = (0..=zeros).filter(|&padding| bytes.get(padding) == Some(&self.base_encoding.0));
        let mut headers = starts.filter_map(|padding| Self::read(&bytes[padding..], addr + padding as u64).ok());
        headers.any(|next| shared(&next) == shared(self))
    }
}

/// The call sites of `code`, from a table whose `bytes` are loaded at `addr`.
fn call_sites(header: &Header, bytes: &[u8], addr: Addr, code: Span) -> Result<Vec<CallSite>, Malformed> {
    let bytes = &bytes[(header.call_sites.start - addr) as usize..];
    let (mut table, encoding) = (Reader::new(&bytes[..header.call_sites.len() as usize]), header.site_encoding);
    let mut sites: Vec<CallSite> = Vec::new();
    while !table.is_empty() {
        let at = table.position();
        let ends_here = header.is_followed_at(&bytes[at..], header.call_sites.start + at as u64);
        let covered = sites.last().map_or(code.start, |site| site.span.end);
        let mut next = || {
            let span = Span::sized(code.start + encoding.number(&mut table)?, encoding.number(&mut table)?);
            let pad = Some(encoding.number(&mut table)?).filter(|&pad| pad != 0);
            let landing_pad = pad.map(|pad| header.pad_base.unwrap_or(code.start) + pad);
            let site = CallSite { span, landing_pad, action: table.uleb()? };
            if Span::new(covered, code.end).covers(span) { Ok(site) } else { Err(FOREIGN) }
        };
        match (next(), ends_here) {
            // A header without a base is so short that, in a very long function, a call site could look like one.
            (Ok(site), true) if header.pad_base.is_none() && !site.span.is_empty() => return Err(FOREIGN),
            (_, true) => break,
            (site, false) => sites.push(site?),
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
