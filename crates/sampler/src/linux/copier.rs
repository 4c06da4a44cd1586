//! Writes the kernel's records to the file, with what the kernel leaves out: the mappings that were there before.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Seek, Write};
use std::path::Path;

use hotfold_formats::Inode;
use hotfold_formats::perf::abi::flag;
use hotfold_formats::perf::{Attr, Event, Mapping, Writer, for_each_kernel_event};

use super::proc;

type BuildIdOf<'a> = &'a dyn Fn(&Path) -> Option<Vec<u8>>;

pub(super) struct Copier<'a, W> {
    writer: Writer<W>,
    attr: Attr,
    samples: u64,
    lost: u64,
    /// The processes whose mappings the file tells, directly or through a fork.
    known: BTreeSet<u32>,
    build_id_of: BuildIdOf<'a>,
    /// For the mappings that came without one. Each is read at once, since the file may be gone by the end.
    build_ids: BTreeMap<(String, Option<Inode>), Option<Vec<u8>>>,
}

impl<'a, W: Write + Seek> Copier<'a, W> {
    pub fn new(attr: Attr, build_id_of: BuildIdOf<'a>, out: W) -> io::Result<Self> {
        let (writer, known, build_ids) = (Writer::new(out, attr)?, BTreeSet::new(), BTreeMap::new());
        Ok(Self { writer, attr, samples: 0, lost: 0, known, build_id_of, build_ids })
    }

    pub fn knows(&self, pid: u32) -> bool {
        self.known.contains(&pid)
    }

    /// Writes what the kernel would have reported, had the process started during the recording.
    pub fn describe(&mut self, pid: u32) -> io::Result<()> {
        self.known.insert(pid);
        let Some(name) = proc::name(pid) else { return Ok(()) };
        self.writer.existing_thread(pid, pid, &name)?;
        for mut mapping in proc::executable_mappings(pid) {
            mapping.build_id = self.build_id(&mapping).unwrap_or_default();
            self.writer.existing_mapping(&mapping)?;
        }
        Ok(())
    }

    pub fn describe_kernel(&mut self, mapping: &Mapping) -> io::Result<()> {
        self.writer.existing_mapping(mapping)
    }

    fn build_id(&mut self, mapping: &Mapping) -> Option<Vec<u8>> {
        let build_id = self.build_ids.entry((mapping.path.clone(), mapping.inode)).or_default();
        if build_id.is_none() {
            *build_id = proc::way_to(mapping).and_then(|path| (self.build_id_of)(&path));
        }
        build_id.clone()
    }

    /// Appends one round of whole records.
    pub fn copy(&mut self, records: &[u8]) -> io::Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let mut active = BTreeSet::new();
        for_each_kernel_event(records, self.attr, |event| self.note(event, &mut active)).map_err(io::Error::other)?;
        // A process that is moved into a control group brings its mappings along, unreported.
        if self.attr.flags & flag::EXCLUDE_USER == 0 {
            (&active - &self.known).into_iter().try_for_each(|pid| self.describe(pid))?;
        }
        self.writer.records(records)?;
        self.writer.end_round()
    }

    /// Adds the processes that ran to `active`.
    fn note(&mut self, event: Event, active: &mut BTreeSet<u32>) {
        match event {
            Event::Sample(sample) => {
                self.samples += 1;
                active.insert(sample.pid);
            }
            Event::Fork { parent, child } => {
                active.insert(parent);
                self.known.insert(child);
            }
            Event::Exec { pid } => drop(self.known.insert(pid)),
            Event::Lost(count) => self.lost += count,
            Event::Map(mapping) if mapping.build_id.is_empty() => drop(self.build_id(&mapping)),
            _ => {}
        }
    }

    /// Completes the file, and returns how many samples it has and how many records were lost.
    pub fn finish(self) -> io::Result<(u64, u64)> {
        // The table has only paths, so a path that stood for several builds is left out.
        let mut by_path = BTreeMap::<_, BTreeSet<_>>::new();
        for ((path, _), build_id) in self.build_ids {
            by_path.entry(path).or_default().insert(build_id);
        }
        let unambiguous = by_path.into_iter().filter(|(_, build_ids)| build_ids.len() == 1);
        let table: Vec<_> = unambiguous.filter_map(|(path, mut ids)| Some((path, ids.pop_first()??))).collect();
        self.writer.finish(&table)?;
        Ok((self.samples, self.lost))
    }
}
