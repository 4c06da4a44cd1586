//! hotfold's own profile file: the model, deflated. docs/profiles.md describes it.

use std::io::{self, Read, Write};

use flate2::{Compression, read::ZlibDecoder, write::ZlibEncoder};
use hotfold_base::{Addr, Malformed, Reader, Writer};
use hotfold_records::{Error, Shape, Tally, read_preamble};

use crate::{Build, FunctionProfile, Kind, Profile};

const VERSION: u32 = 1;
/// No profile deflates nearly this well, and a file made to would exhaust the memory.
const MAX_INFLATION: u64 = 200;
const MIN_INFLATED_LIMIT: u64 = 16 << 20;

impl Profile {
    pub const MAGIC: &[u8; 8] = b"HFPROFIL";

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut body = Vec::new();
        body.uleb(self.builds.len() as u64);
        for (id, build) in &self.builds {
            body.blob(id);
            encode_build(build, &mut body);
        }
        out.write_all(Self::MAGIC)?;
        out.write_all(&VERSION.to_le_bytes())?;
        let mut encoder = ZlibEncoder::new(out, Compression::new(2));
        encoder.write_all(&body)?;
        encoder.finish().map(drop)
    }

    pub fn from_native(bytes: &[u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(bytes);
        read_preamble(&mut reader, Self::MAGIC, VERSION)?;
        let (mut body, mut decoder) = (Vec::new(), ZlibDecoder::new(reader.rest()));
        let limit = MIN_INFLATED_LIMIT.max(bytes.len() as u64 * MAX_INFLATION);
        decoder.by_ref().take(limit).read_to_end(&mut body).map_err(|_| Malformed("it is cut short or garbled"))?;
        if decoder.total_in() < reader.rest().len() as u64 {
            return Err(Malformed("there is more after its end; merge profiles with `hotfold convert`").into());
        }
        let builds = Reader::new(&body).list(|reader| Ok((reader.blob()?.to_vec(), decode_build(reader)?)))?;
        Ok(Self { builds: builds.into_iter().collect() })
    }
}

fn encode_build(build: &Build, out: &mut Vec<u8>) {
    out.uleb(build.names.len() as u64);
    for (addr, name) in &build.names {
        out.uleb(addr.0);
        out.blob(name.as_bytes());
    }
    out.uleb(build.functions.len() as u64);
    for FunctionProfile { shape, tallies } in build.functions.values() {
        shape.encode(out);
        out.uleb(tallies.len() as u64);
        for (&kind, tally) in tallies {
            out.push(kind as u8);
            tally.blocks.iter().chain(&tally.edges).for_each(|&count| out.uleb(count));
            out.uleb(tally.calls.len() as u64);
            for (&(offset, callee), &count) in &tally.calls {
                out.uleb(offset.into());
                out.sleb(callee.relative_to(shape.addr));
                out.uleb(count);
            }
        }
    }
}

fn decode_build(reader: &mut Reader) -> Result<Build, Malformed> {
    let names = reader.list(|reader| Ok((Addr(reader.uleb()?), reader.text()?.to_owned())))?;
    let functions = reader.list(|reader| {
        let shape = Shape::decode(reader)?;
        let tallies = reader.list(|reader| decode_tally(reader, &shape))?.into_iter().collect();
        Ok((shape.addr, FunctionProfile { shape, tallies }))
    })?;
    Ok(Build { names: names.into_iter().collect(), functions: functions.into_iter().collect() })
}

fn decode_tally(reader: &mut Reader, shape: &Shape) -> Result<(Kind, Tally), Malformed> {
    let kind = *Kind::ALL.get(usize::from(reader.u8()?)).ok_or(Malformed("a tally is of an unknown kind"))?;
    let mut tally = Tally::zero(shape);
    for count in tally.blocks.iter_mut().chain(&mut tally.edges) {
        *count = reader.uleb()?;
    }
    for _ in 0..reader.count()? {
        tally.add_call(reader.uleb32()?, shape.addr.offset(reader.sleb()?), reader.uleb()?);
    }
    Ok((kind, tally))
}
