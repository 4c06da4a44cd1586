//! Moves records from the kernel's buffers to the file, and notes what the file's end and the summary need.

use std::collections::BTreeMap;
use std::io::{self, Seek, Write};
use std::path::Path;

use hotfold_formats::perf::{Attr, Event, Mapping, Writer, for_each_kernel_event};

use super::proc;
use super::ring::Ring;

type BuildIdOf<'a> = &'a dyn Fn(&Path) -> Option<Vec<u8>>;

pub(super) struct Copier<'a, W> {
    rings: Vec<Ring>,
    writer: Writer<W>,
    attr: Attr,
    samples: u64,
    lost: u64,
    build_id_of: BuildIdOf<'a>,
    /// For the mappings that came without one. Each is read at once, since the file may be gone by the end.
    build_ids: BTreeMap<String, Option<Vec<u8>>>,
}

impl<'a, W: Write + Seek> Copier<'a, W> {
    pub fn new(rings: Vec<Ring>, attr: Attr, build_id_of: BuildIdOf<'a>, out: W) -> io::Result<Self> {
        let writer = Writer::new(out, attr)?;
        Ok(Self { rings, writer, attr, samples: 0, lost: 0, build_id_of, build_ids: BTreeMap::new() })
    }

    /// Writes what the kernel would have reported, had the process started during the recording.
    pub fn describe(&mut self, pid: u32) -> io::Result<()> {
        self.writer.existing_thread(pid, pid, &proc::name(pid)?)?;
        for mut mapping in proc::executable_mappings(pid)? {
            mapping.build_id =
                proc::ways_to(&mapping).iter().find_map(|path| (self.build_id_of)(path)).unwrap_or_default();
            self.writer.existing_mapping(&mapping)?;
        }
        Ok(())
    }

    pub fn describe_kernel(&mut self, mapping: &Mapping) -> io::Result<()> {
        self.writer.existing_mapping(mapping)
    }

    pub fn drain(&mut self) -> io::Result<()> {
        let mut records = Vec::new();
        self.rings.iter_mut().for_each(|ring| ring.drain(&mut records));
        if records.is_empty() {
            return Ok(());
        }
        for_each_kernel_event(&records, self.attr, |event| self.note(event)).map_err(io::Error::other)?;
        self.writer.records(&records)?;
        self.writer.end_round()
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Sample(_) => self.samples += 1,
            Event::Lost(count) => self.lost += count,
            Event::Map(mapping) if mapping.build_id.is_empty() && mapping.path.starts_with('/') => {
                self.build_ids.entry(mapping.path).or_insert_with_key(|path| (self.build_id_of)(Path::new(path)));
            }
            _ => {}
        }
    }

    /// Completes the file, and returns how many samples it has and how many records were lost.
    pub fn finish(self) -> io::Result<(u64, u64)> {
        let build_ids: Vec<_> = self.build_ids.into_iter().filter_map(|(path, id)| Some((path, id?))).collect();
        self.writer.finish(&build_ids)?;
        Ok((self.samples, self.lost))
    }
}
