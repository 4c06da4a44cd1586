//! BOLT's .fdata: branches or samples, by function name and offset.

use std::io::{self, BufRead, Write};

use rustc_hash::FxHashMap;

use crate::text::{Fields, for_each_line, hex, unexpected};
use crate::{Counter, ReadError};

/// An index into [`Fdata::names`] and an offset in that function, or `None` for code outside the binary.
pub type Site = Option<(u32, u64)>;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Fdata {
    /// As BOLT spells them: a local symbol is `name/N`, and a PLT stub is `name@PLT`.
    pub names: Vec<String>,
    /// Jumps, calls and fall-throughs, but no returns.
    pub branches: Counter<(Site, Site)>,
    pub samples: Counter<Site>,
}

pub fn read(source: impl BufRead) -> Result<Fdata, ReadError> {
    let mut parser = Parser::default();
    for_each_line(source, |fields| parser.read_line(fields))?;
    Ok(parser.fdata)
}

#[derive(Default)]
struct Parser {
    fdata: Fdata,
    name_index: FxHashMap<Box<[u8]>, u32>,
    has_samples: bool,
}

impl Parser {
    fn read_line(&mut self, fields: &mut Fields) -> Result<(), String> {
        match fields.word("a symbol kind")? {
            b"no_lbr" => {
                self.has_samples = true;
                fields.skip_rest();
            }
            b"boltedcollection" => {}
            // Accesses to memory.
            b"3" | b"4" | b"5" => fields.skip_rest(),
            kind if self.has_samples => {
                let site = self.site(kind, fields)?;
                self.fdata.samples.add(site, fields.count("a count")?);
            }
            kind => {
                let from = self.site(kind, fields)?;
                let to = self.site(fields.word("a symbol kind")?, fields)?;
                fields.count("a number of mispredictions")?;
                self.fdata.branches.add((from, to), fields.count("a count")?);
            }
        }
        Ok(())
    }

    fn site(&mut self, kind: &[u8], fields: &mut Fields) -> Result<Site, String> {
        if !matches!(kind, b"0" | b"1" | b"2") {
            return Err(unexpected("a symbol kind (0, 1 or 2)", kind));
        }
        let (name, offset) = (fields.word("a name")?, fields.parsed("a hexadecimal offset", hex)?);
        Ok((kind != b"0").then(|| (self.intern(name), offset)))
    }

    fn intern(&mut self, escaped: &[u8]) -> u32 {
        if let Some(&index) = self.name_index.get(escaped) {
            return index;
        }
        let mut bytes = escaped.iter().copied();
        let name: Vec<_> =
            std::iter::from_fn(|| bytes.next().and_then(|byte| if byte == b'\\' { bytes.next() } else { Some(byte) }))
                .collect();
        let index = self.fdata.names.len() as u32;
        self.fdata.names.push(String::from_utf8_lossy(&name).into());
        self.name_index.insert(escaped.into(), index);
        index
    }
}

impl Fdata {
    /// Writes the branches or, if there are none, the samples: one file cannot hold both.
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let names: Vec<_> = self.names.iter().map(|name| escape(name)).collect();
        let write_site = |out: &mut dyn Write, site: Site| match site {
            Some((name, offset)) => write!(out, "1 {} {offset:x} ", names[name as usize]),
            None => write!(out, "0 [unknown] 0 "),
        };
        // BOLT's counts are signed.
        let clamp = |count: u64| count.min(i64::MAX as u64);
        if self.branches.is_empty() {
            writeln!(out, "no_lbr cpu-clock:")?;
            for (site, count) in self.samples.sorted() {
                write_site(out, site)?;
                writeln!(out, "{}", clamp(count))?;
            }
        }
        for ((from, to), count) in self.branches.sorted() {
            write_site(out, from)?;
            write_site(out, to)?;
            writeln!(out, "0 {}", clamp(count))?;
        }
        Ok(())
    }
}

/// The format cannot spell an empty name or a control character, and must not let one start a line of its own.
fn escape(name: &str) -> String {
    let escaped = name.replace('\\', "\\\\").replace(' ', "\\ ").replace(char::is_control, "?");
    if escaped.is_empty() { "?".into() } else { escaped }
}
