//! The file around the kernel's records: its header, perf's own records, and the table of build ids.

use std::collections::VecDeque;
use std::io::{self, BufRead, Read};

use hotfold_base::{Malformed, Reader};

use super::abi::{self, RECORD_HEADER_SIZE, misc, record};
use super::attr::{Attr, Attrs};
use super::event::{self, Event};
use super::header::Header;
use super::zstd::Inflater;
use crate::ReadError;

/// The most that is read into memory for the list of events, or of build ids.
const MAX_TABLE_SIZE: u64 = 64 << 20;

pub(super) enum Item {
    /// `size` is that of its record.
    Event { event: Event, time: u64, size: usize },
    /// The recorder has been through the buffers of all processors.
    EndOfRound,
}

#[derive(Default)]
pub(super) struct Summary {
    /// Paths, with the build ids of their files.
    pub build_ids: Vec<(String, Vec<u8>)>,
    pub cut_short: bool,
    /// Whether the file holds the output of Intel PT, or of Arm's ETM or SPE.
    pub has_trace: bool,
}

/// The items of one file, from front to back.
pub(super) struct Records<R> {
    stream: Stream<R>,
    layout: FileHeader,
    inflater: Inflater,
    decoder: Decoder,
    buffer: Vec<u8>,
    is_at_end: bool,
}

impl<R: BufRead> Records<R> {
    pub fn open(source: R) -> Result<Self, ReadError> {
        let (mut stream, mut attrs) = (Stream { source, position: 0 }, Attrs::default());
        let layout = read_header(&mut stream, &mut attrs).map_err(|error| match error {
            error if is_cut_short(&error) => Malformed("it ends before its first sample").into(),
            error => error,
        })?;
        Ok(Self::new(stream, layout, attrs))
    }

    /// A file of nothing but records of this recording's events, as each thread of `perf record --threads` writes.
    pub fn part(&self, source: R) -> Self {
        Self::new(Stream { source, position: 0 }, FileHeader::default(), self.decoder.attrs.clone())
    }

    fn new(stream: Stream<R>, layout: FileHeader, attrs: Attrs) -> Self {
        let summary = Summary { cut_short: layout.is_unfinished, ..Summary::default() };
        let decoder = Decoder { attrs, summary, items: VecDeque::new() };
        Self { stream, layout, inflater: Inflater::default(), decoder, buffer: Vec::new(), is_at_end: false }
    }

    pub fn has_parts(&self) -> bool {
        self.layout.features >> abi::DIRECTORY_FEATURE & 1 != 0
    }

    pub fn is_written_backward(&self) -> bool {
        self.decoder.attrs.any_writes_backward()
    }

    pub fn next_item(&mut self) -> Result<Option<Item>, ReadError> {
        while self.decoder.items.is_empty() && !self.is_at_end {
            if self.inflater.step(&mut |header, body| self.decoder.record(header, body))? {
                continue;
            }
            match self.read_record() {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) if is_cut_short(&error) => self.decoder.summary.cut_short = true,
                Err(error) => return Err(error),
            }
            self.is_at_end = true;
            let is_whole = self.inflater.finish(&mut |header, body| self.decoder.record(header, body))?;
            self.decoder.summary.cut_short |= !is_whole;
        }
        Ok(self.decoder.items.pop_front())
    }

    /// Reads what follows the last item.
    pub fn finish(mut self) -> Result<Summary, ReadError> {
        if !self.decoder.summary.cut_short {
            match read_build_ids(&mut self.stream, &self.layout, &mut self.decoder) {
                Err(error) if is_cut_short(&error) => self.decoder.summary.cut_short = true,
                read => read?,
            }
        }
        Ok(self.decoder.summary)
    }

    /// Returns whether there was one.
    fn read_record(&mut self) -> Result<bool, ReadError> {
        let Self { stream, decoder, buffer, .. } = self;
        let is_over = match self.layout.data_end {
            Some(end) => stream.position >= end,
            None => stream.source.fill_buf()?.is_empty(),
        };
        if is_over {
            return Ok(false);
        }
        let [header] = stream.words()?;
        // A file system fills with zeros what a crash kept from being written.
        if header == 0 {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let header = Header::parse(header.to_le_bytes())?;
        buffer.resize(header.body_size, 0);
        stream.fill(buffer)?;
        let mut reader = Reader::new(buffer);
        match header.kind {
            record::COMPRESSED | record::COMPRESSED2 => {
                let size = if header.kind == record::COMPRESSED { header.body_size as u64 } else { reader.u64()? };
                self.inflater.feed(reader.take(size)?);
            }
            // These two are followed by data that their size leaves out.
            record::AUXTRACE | record::TRACING_DATA => {
                decoder.summary.has_trace |= header.kind == record::AUXTRACE;
                let size = if header.kind == record::AUXTRACE { reader.u64()? } else { reader.u32()?.into() };
                stream.copy_to(stream.position.saturating_add(size), &mut io::sink())?;
            }
            _ => decoder.record(header, buffer)?,
        }
        Ok(true)
    }
}

fn is_cut_short(error: &ReadError) -> bool {
    matches!(error, ReadError::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof)
}

/// A source that can only go forward.
struct Stream<R> {
    source: R,
    position: u64,
}

impl<R: BufRead> Stream<R> {
    fn fill(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.position += buffer.len() as u64;
        self.source.read_exact(buffer)
    }

    fn words<const N: usize>(&mut self) -> io::Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.fill(words.as_flattened_mut())?;
        Ok(words.map(u64::from_le_bytes))
    }

    /// Copies everything up to `end` into `out`.
    fn copy_to(&mut self, end: u64, out: &mut impl io::Write) -> Result<(), ReadError> {
        let length = end.checked_sub(self.position).ok_or(Malformed("its sections overlap"))?;
        self.position += io::copy(&mut self.source.by_ref().take(length), out)?;
        if self.position == end { Ok(()) } else { Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()) }
    }

    fn table(&mut self, end: u64) -> Result<Vec<u8>, ReadError> {
        if end.saturating_sub(self.position) > MAX_TABLE_SIZE {
            return Err(Malformed("a table is impossibly large").into());
        }
        let mut table = Vec::new();
        self.copy_to(end, &mut table).map(|()| table)
    }
}

#[derive(Default)]
struct FileHeader {
    /// `None` if the records run to the end of the file.
    data_end: Option<u64>,
    features: u64,
    /// The recorder was killed before it could write the size of the data.
    is_unfinished: bool,
}

/// Reads up to the first record.
fn read_header(stream: &mut Stream<impl BufRead>, attrs: &mut Attrs) -> Result<FileHeader, ReadError> {
    let [magic, size] = stream.words()?;
    match size {
        _ if magic.to_le_bytes() != *abi::MAGIC => return Err(Malformed("it does not start as perf.data does").into()),
        abi::PIPE_HEADER_SIZE => return Ok(FileHeader::default()),
        abi::FILE_HEADER_SIZE => {}
        _ => return Err(Malformed("its header has an unknown size").into()),
    }
    let [entry_size, attrs_start, attrs_size, data_start, data_size, _, _, features, _, _, _] = stream.words()?;
    if attrs_start > data_start {
        let advice = "its parts are not in the usual order; rewrite it with `perf inject -i FILE -o - > NEW`";
        return Err(ReadError::Unusable(advice.into()));
    }
    let front = stream.table(data_start)?;
    let section = |start: u64, size: u64| {
        let mut reader = Reader::new(&front);
        reader.take(start.saturating_sub(abi::FILE_HEADER_SIZE)).and_then(|_| reader.take(size))
    };
    let mut entries = Reader::new(section(attrs_start, attrs_size)?);
    let mut ids_size = 0;
    while !entries.is_empty() {
        let (attr, rest) = Attr::parse(entries.take(entry_size)?)?;
        let mut rest = Reader::new(rest);
        let ids = section(rest.u64()?, rest.u64()?)?;
        ids_size += ids.len();
        if ids_size > front.len() {
            return Err(Malformed("its sections overlap").into());
        }
        attrs.add(attr, ids);
    }
    let is_unfinished = data_size == 0;
    Ok(FileHeader { data_end: (!is_unfinished).then(|| data_start.saturating_add(data_size)), features, is_unfinished })
}

/// Reads the feature section that lists build ids. An index of the sections follows the records.
fn read_build_ids(
    stream: &mut Stream<impl BufRead>,
    layout: &FileHeader,
    decoder: &mut Decoder,
) -> Result<(), ReadError> {
    if layout.data_end.is_none() || layout.features >> abi::BUILD_ID_FEATURE & 1 == 0 {
        return Ok(());
    }
    for _ in 0..(layout.features & ((1 << abi::BUILD_ID_FEATURE) - 1)).count_ones() {
        stream.words::<2>()?;
    }
    let [start, size] = stream.words()?;
    stream.copy_to(start, &mut io::sink())?;
    let table = stream.table(start.saturating_add(size))?;
    let mut reader = Reader::new(&table);
    while !reader.is_empty() {
        let header = Header { kind: record::BUILD_ID, ..Header::parse(reader.array()?)? };
        decoder.record(header, reader.take(header.body_size as u64)?)?;
    }
    Ok(())
}

struct Decoder {
    attrs: Attrs,
    summary: Summary,
    items: VecDeque<Item>,
}

impl Decoder {
    fn record(&mut self, header: Header, body: &[u8]) -> Result<(), Malformed> {
        match header.kind {
            record::ATTR => Attr::parse(body).map(|(attr, ids)| self.attrs.add(attr, ids))?,
            record::BUILD_ID => self.summary.build_ids.push(decode_build_id(header.misc, body)?),
            record::FINISHED_ROUND => self.items.push_back(Item::EndOfRound),
            _ => {
                if let Some((time, event)) = event::decode(header, body, &self.attrs)? {
                    self.items.push_back(Item::Event { event, time, size: RECORD_HEADER_SIZE + body.len() });
                }
            }
        }
        Ok(())
    }
}

fn decode_build_id(flags: u16, body: &[u8]) -> Result<(String, Vec<u8>), Malformed> {
    let mut reader = Reader::new(body);
    let (_pid, id, size) = (reader.u32()?, reader.array::<{ abi::MAX_BUILD_ID_SIZE }>()?, reader.u32()? as u8);
    let size = if flags & misc::BUILD_ID_SIZE != 0 { id.len().min(size.into()) } else { id.len() };
    Ok((String::from_utf8_lossy(reader.c_string()?).into(), id[..size].to_vec()))
}
