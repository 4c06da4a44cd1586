//! Writes a perf.data file of one event, which perf itself can read.

use std::io::{self, Seek, SeekFrom, Write};

use hotfold_base::Writer as _;

use super::abi::{self, MAX_BUILD_ID_SIZE, RECORD_HEADER_SIZE, flag, misc, record, sample};
use super::attr::Attr;
use super::event::Mapping;
use crate::Inode;

const ATTR_ENTRY_SIZE: u64 = Attr::SIZE as u64 + 16;
const DATA_START: u64 = abi::FILE_HEADER_SIZE + ATTR_ENTRY_SIZE;
/// The longest path that a record is given.
const MAX_PATH_SIZE: usize = 4095;

/// Until [`Writer::finish`], the file reads as a recording that was cut short.
pub struct Writer<W> {
    out: W,
    attr: Attr,
    data_size: u64,
}

impl<W: Write + Seek> Writer<W> {
    pub fn new(out: W, attr: Attr) -> io::Result<Self> {
        let mut writer = Self { out, attr, data_size: 0 };
        writer.write_header(0)?;
        Ok(writer)
    }

    /// Appends whole records, as the kernel made them.
    pub fn records(&mut self, records: &[u8]) -> io::Result<()> {
        self.data_size += records.len() as u64;
        self.out.write_all(records)
    }

    /// Appends a record of the given type and `misc` flags.
    pub fn record(&mut self, kind: u32, flags: u16, body: &[u8]) -> io::Result<()> {
        self.records(&framed(kind, flags, body)?)
    }

    /// Describes a mapping that existed before the recording began, for which the kernel makes no record.
    pub fn existing_mapping(&mut self, mapping: &Mapping) -> io::Result<()> {
        const READ_AND_EXECUTE: u32 = 5;
        const PRIVATE: u32 = 2;
        let mut body = [mapping.pid; 2].map(u32::to_le_bytes).concat();
        [mapping.start, mapping.length, mapping.file_offset].into_iter().for_each(|field| body.u64(field));
        let (build_id, size) = padded(&mapping.build_id);
        match mapping.inode.filter(|_| size == 0) {
            Some(Inode { device: (major, minor), number, generation }) => {
                [major, minor].into_iter().for_each(|field| body.u32(field));
                [number, generation].into_iter().for_each(|field| body.u64(field));
            }
            None => body.extend(size.to_le_bytes().into_iter().chain(build_id)),
        }
        body.u32(READ_AND_EXECUTE);
        body.u32(PRIVATE);
        body.extend(path_field(&mapping.path));
        let mode = if mapping.pid == Mapping::KERNEL { misc::KERNEL } else { misc::USER };
        let flags = mode | if size > 0 { misc::MMAP_BUILD_ID } else { 0 };
        self.untimed_record(record::MMAP2, flags, body)
    }

    /// Names a thread that existed before the recording began.
    pub fn existing_thread(&mut self, pid: u32, thread: u32, name: &str) -> io::Result<()> {
        self.untimed_record(
            record::COMM,
            0,
            [&pid.to_le_bytes(), &thread.to_le_bytes(), &path_field(name)[..]].concat(),
        )
    }

    fn untimed_record(&mut self, kind: u32, flags: u16, mut body: Vec<u8>) -> io::Result<()> {
        if self.attr.flags & flag::SAMPLE_ID_ALL != 0 {
            let trailer =
                sample::TID | sample::TIME | sample::ID | sample::STREAM_ID | sample::CPU | sample::IDENTIFIER;
            (0..self.attr.fields(trailer)).for_each(|_| body.u64(0));
        }
        self.record(kind, flags, &body)
    }

    /// Says that the buffers of all processors have been emptied once more.
    pub fn end_round(&mut self) -> io::Result<()> {
        self.record(record::FINISHED_ROUND, 0, &[])?;
        self.out.flush()
    }

    /// Completes the file with a table of paths and their build ids.
    pub fn finish(mut self, build_ids: &[(String, Vec<u8>)]) -> io::Result<W> {
        self.end_round()?;
        let mut table = Vec::new();
        for (path, build_id) in build_ids {
            let (build_id, size) = padded(build_id);
            let body = [&(-1i32).to_le_bytes(), &build_id[..], &size.to_le_bytes(), &path_field(path)].concat();
            table.extend(framed(0, misc::USER | misc::BUILD_ID_SIZE, &body)?);
        }
        let index = [DATA_START + self.data_size + 16, table.len() as u64].map(u64::to_le_bytes);
        self.out.write_all(&[index.as_flattened(), &table].concat())?;
        self.out.seek(SeekFrom::Start(0))?;
        self.write_header(1 << abi::BUILD_ID_FEATURE)?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn write_header(&mut self, features: u64) -> io::Result<()> {
        let mut header = abi::MAGIC.to_vec();
        let sections = [abi::FILE_HEADER_SIZE, ATTR_ENTRY_SIZE, DATA_START, self.data_size, 0, 0];
        let fields = [abi::FILE_HEADER_SIZE, ATTR_ENTRY_SIZE].into_iter().chain(sections).chain([features, 0, 0, 0]);
        fields.for_each(|field| header.u64(field));
        header.extend(self.attr.to_bytes());
        // A lone event needs no ids.
        header.u64(DATA_START);
        header.u64(0);
        self.out.write_all(&header)
    }
}

fn framed(kind: u32, flags: u16, body: &[u8]) -> io::Result<Vec<u8>> {
    let size = u16::try_from(RECORD_HEADER_SIZE + body.len()).map_err(io::Error::other)?;
    Ok([&kind.to_le_bytes()[..], &flags.to_le_bytes(), &size.to_le_bytes(), body].concat())
}

fn padded(build_id: &[u8]) -> ([u8; MAX_BUILD_ID_SIZE], u32) {
    (
        std::array::from_fn(|index| build_id.get(index).copied().unwrap_or(0)),
        build_id.len().min(MAX_BUILD_ID_SIZE) as u32,
    )
}

fn path_field(path: &str) -> Vec<u8> {
    let mut field: Vec<_> = path.bytes().take(MAX_PATH_SIZE).chain([0]).collect();
    field.pad_to(8);
    field
}
