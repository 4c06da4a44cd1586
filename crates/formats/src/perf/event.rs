//! The kernel's records, decoded.

use hotfold_base::{Malformed, Reader};

use super::abi::{MAX_BUILD_ID_SIZE, branch, misc, read, record, sample};
use super::attr::{Attr, Attrs, Class};
use super::header::Header;
use crate::Inode;

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Sample(Sample),
    /// A sample in a virtual machine, whose addresses mean nothing among those of its host.
    GuestSample,
    Map(Box<Mapping>),
    /// A new process, not a new thread.
    Fork {
        parent: u32,
        child: u32,
    },
    Exec {
        pid: u32,
    },
    /// The end of a process's first thread.
    Exit {
        pid: u32,
    },
    /// This many records did not fit the kernel's buffer.
    Lost(u64),
}

impl Event {
    /// About how many bytes it takes to hold.
    pub(super) fn memory(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Sample(sample) => size_of_val(&*sample.call_chain) + size_of_val(&*sample.branches),
                Self::Map(mapping) => size_of::<Mapping>() + mapping.path.len(),
                _ => 0,
            }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Sample {
    pub pid: u32,
    pub ip: u64,
    /// How many events it stands for.
    pub period: u64,
    pub class: Class,
    /// Innermost first, with the kernel's context markers.
    pub call_chain: Box<[u64]>,
    /// Newest first.
    pub branches: Box<[Branch]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub from: u64,
    pub to: u64,
    pub flags: u64,
}

impl Branch {
    /// False for an unused slot, for a branch on a path that the processor took back, and for one that fell through, as
    /// perf lists them for Arm SPE.
    pub(super) fn was_taken(&self) -> bool {
        const WRONG_PATH: u64 = 1;
        const NOT_TAKEN: u64 = 1 << 33;
        (self.from, self.to) != (0, 0) && self.flags >> 24 & 3 != WRONG_PATH && self.flags & NOT_TAKEN == 0
    }
}

/// Executable memory of a process, or of the kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub pid: u32,
    pub start: u64,
    pub length: u64,
    pub file_offset: u64,
    pub path: String,
    /// Empty if unknown.
    pub build_id: Vec<u8>,
    pub inode: Option<Inode>,
}

impl Mapping {
    /// The pid under which the kernel and its modules are mapped.
    pub const KERNEL: u32 = u32::MAX;
}

/// Decodes a record and its time, unless it is of no interest.
pub(super) fn decode(header: Header, body: &[u8], attrs: &Attrs) -> Result<Option<(u64, Event)>, Malformed> {
    let Header { kind, misc: flags, .. } = header;
    if matches!(flags & misc::MODE, misc::GUEST_KERNEL | misc::GUEST_USER) {
        return Ok((kind == record::SAMPLE).then_some((0, Event::GuestSample)));
    }
    let mut reader = Reader::new(body);
    let event = match kind {
        record::SAMPLE => return decode_sample(&mut reader, attrs.of_sample(body)?).map(Some),
        record::MMAP | record::MMAP2 if flags & misc::MMAP_DATA == 0 => {
            Event::Map(Box::new(decode_mapping(&mut reader, kind, flags)?))
        }
        record::COMM if flags & misc::COMM_EXEC != 0 => Event::Exec { pid: reader.u32()? },
        record::FORK | record::EXIT => match (reader.u32()?, reader.u32()?, reader.u32()?) {
            (pid, _, thread) if pid != thread => return Ok(None),
            (pid, ..) if kind == record::EXIT => Event::Exit { pid },
            (child, parent, _) if flags & misc::FORK_EXEC == 0 && child != parent => Event::Fork { parent, child },
            _ => return Ok(None),
        },
        record::LOST => reader.u64().and_then(|_id| reader.u64()).map(Event::Lost)?,
        _ => return Ok(None),
    };
    Ok(Some((attrs.time_of(body), event)))
}

fn decode_mapping(reader: &mut Reader, kind: u32, flags: u16) -> Result<Mapping, Malformed> {
    let (pid, _thread) = (reader.u32()?, reader.u32()?);
    let (start, length, file_offset) = (reader.u64()?, reader.u64()?, reader.u64()?);
    let (mut build_id, mut inode) = (Vec::new(), None);
    if kind == record::MMAP2 {
        let identity: [u8; 4 + MAX_BUILD_ID_SIZE] = reader.array()?;
        let _protection_and_flags = reader.u64()?;
        let mut fields = Reader::new(&identity);
        let (device, number, generation) = ((fields.u32()?, fields.u32()?), fields.u64()?, fields.u64()?);
        // While one recorder asks for build ids, the kernel leaves the flag set in the records of others, whose
        // fields still hold an inode. So the fields must also have the form of a build id: a size, and zeros after.
        let id = identity[4..].split_at_checked(device.0 as usize);
        match id.filter(|(id, padding)| !id.is_empty() && padding.iter().all(|&byte| byte == 0)) {
            Some((id, _)) if flags & misc::MMAP_BUILD_ID != 0 => build_id.extend(id),
            _ => inode = (number != 0).then_some(Inode { device, number, generation }),
        }
    }
    let path = String::from_utf8_lossy(reader.c_string()?).into();
    Ok(Mapping { pid, start, length, file_offset, path, build_id, inode })
}

/// Takes `count` items of `N` words each.
fn words<'a, const N: usize>(
    reader: &mut Reader<'a>,
    count: u64,
) -> Result<impl Iterator<Item = [u64; N]> + use<'a, N>, Malformed> {
    let words = reader.take(count.saturating_mul(8 * N as u64))?.as_chunks().0;
    Ok(words.as_chunks::<N>().0.iter().map(|item| item.map(u64::from_le_bytes)))
}

fn decode_sample(reader: &mut Reader, attr: &Attr) -> Result<(u64, Event), Malformed> {
    let word = |reader: &mut Reader, field| if attr.fields(field) > 0 { reader.u64() } else { Ok(0) };
    word(reader, sample::IDENTIFIER)?;
    let (ip, pid, time) = (word(reader, sample::IP)?, word(reader, sample::TID)? as u32, word(reader, sample::TIME)?);
    reader.take(8 * attr.fields(sample::ADDR | sample::ID | sample::STREAM_ID | sample::CPU))?;
    let period = if attr.fields(sample::PERIOD) > 0 { reader.u64()? } else { attr.fixed_period() };
    if attr.fields(sample::READ) > 0 {
        skip_counter_values(reader, attr.read_format)?;
    }
    let depth = word(reader, sample::CALLCHAIN)?;
    let call_chain = words(reader, depth)?.map(|[address]| address).collect();
    if attr.fields(sample::RAW) > 0 {
        let size = reader.u32()?;
        reader.take(size.into())?;
    }
    let depth = word(reader, sample::BRANCH_STACK)?;
    if attr.branch_sample_type & branch::HW_INDEX != 0 {
        word(reader, sample::BRANCH_STACK)?;
    }
    let branches = words(reader, depth)?.map(|[from, to, flags]| Branch { from, to, flags }).collect();
    Ok((time, Event::Sample(Sample { pid, ip, period, class: attr.class(), call_chain, branches })))
}

fn skip_counter_values(reader: &mut Reader, format: u64) -> Result<(), Malformed> {
    let size = |mask: u64| 8 * u64::from((format & mask).count_ones());
    let counters = if format & read::GROUP != 0 { reader.u64()? } else { 1 };
    reader.take(size(read::TIMES))?;
    reader.take(counters.saturating_mul(8 + size(read::ID | read::LOST))).map(drop)
}
