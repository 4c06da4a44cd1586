//! BOLT's pre-aggregated text: branches, straight-line runs and samples, by link-time address.
//!
//! An address may be written `BUILD_ID:ADDRESS`, so one file can cover several binaries. The addresses that name
//! none are gathered under a file with neither a path nor a build id.

use std::io::BufRead;

use hotfold_base::Addr;

use crate::recording::{Files, Location, Tallies, parse_build_id};
use crate::text::{Fields, for_each_line, hex, unexpected};
use crate::{Dropped, Origin, ReadError, Recording};

pub fn read(source: impl BufRead) -> Result<Recording, ReadError> {
    let (mut files, mut tallies) = (Files::default(), Tallies::default());
    for_each_line(source, |fields| read_record(fields, &mut files, &mut tallies))?;
    Ok(files.into_recording(tallies, Dropped::default(), Vec::new()))
}

fn read_record(fields: &mut Fields, files: &mut Files, tallies: &mut Tallies) -> Result<(), String> {
    let kind = fields.word("a record type")?;
    let mut address = || fields.parsed("a hexadecimal address", |word| parse_location(word, files));
    match kind {
        b"E" => fields.skip_rest(),
        b"S" => {
            let at = address()?;
            tallies.add_sample(at, fields.count("a count")?);
        }
        b"B" => {
            let (from, to) = (address()?, address()?);
            tallies.add_branch(from, to, fields.count("a count")?);
            fields.count("a number of mispredictions")?;
        }
        b"T" | b"R" => {
            let (from, to, last, count) = (address()?, address()?, address()?, fields.count("a count")?);
            tallies.add_branch(from, to, count);
            tallies.add_run(to, last, count);
        }
        b"F" | b"f" | b"r" => {
            let (first, last, count) = (address()?, address()?, fields.count("a count")?);
            tallies.add_run(first, last, count);
            if kind != b"F" {
                tallies.add_branch(None, first, count);
            }
        }
        _ => return Err(unexpected("a record type (E, S, B, T, R, F, f or r)", kind)),
    }
    Ok(())
}

fn parse_location(word: &str, files: &mut Files) -> Option<Location> {
    let (build_id, address) = word.split_once(':').unwrap_or(("", word));
    let address = if address == "-1" { u64::MAX } else { hex(address)? };
    if build_id == "X" || address == 0 || address == u64::MAX {
        return Some(None);
    }
    Some(Some((files.intern("", &parse_build_id(build_id)?, None, Origin::Linked), Addr(address))))
}
