//! pprof's `Profile` message, of which only the addresses and their mappings matter here.

use hotfold_base::{Addr, Malformed, Reader};
use rustc_hash::FxHashMap;

use crate::recording::{Files, Location, parse_build_id};
use crate::{Origin, ReadError, Recording};

// Field numbers of `Profile`.
const SAMPLE_TYPE: u64 = 1;
const SAMPLE: u64 = 2;
const MAPPING: u64 = 3;
const LOCATION: u64 = 4;
const STRING: u64 = 6;
const PERIOD: u64 = 12;
const LAST_FIELD: u64 = 15;

/// The sample types that stand for processor time, best first.
const TIME_TYPES: [&str; 7] = ["samples", "sample", "cpu", "cpu-clock", "task-clock", "cycles", "instructions"];

#[derive(Clone, Copy)]
enum Value<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// The fields of a protocol buffer message, with their numbers.
fn fields(message: &[u8]) -> impl Iterator<Item = Result<(u64, Value<'_>), Malformed>> {
    let mut reader = Reader::new(message);
    std::iter::from_fn(move || {
        (!reader.is_empty()).then(|| {
            let key = reader.uleb()?;
            let value = match key & 7 {
                0 => Value::Number(reader.uleb()?),
                1 => Value::Number(reader.u64()?),
                2 => Value::Bytes(reader.blob()?),
                5 => Value::Number(reader.u32()?.into()),
                _ => return Err(Malformed("a field has an unknown wire type")),
            };
            Ok((key >> 3, value))
        })
    })
}

/// The numbers in fields 1 to `N`.
fn numbers<const N: usize>(message: &[u8]) -> Result<[u64; N], Malformed> {
    let mut numbers = [0; N];
    for field in fields(message) {
        if let (field @ 1.., Value::Number(number)) = field?
            && field <= N as u64
        {
            numbers[field as usize - 1] = number;
        }
    }
    Ok(numbers)
}

/// The values of a repeated field, packed or not.
fn repeated(message: &[u8], wanted: u64) -> Result<Vec<u64>, Malformed> {
    let mut numbers = Vec::new();
    for field in fields(message) {
        match field? {
            (field, _) if field != wanted => {}
            (_, Value::Number(number)) => numbers.push(number),
            (_, Value::Bytes(packed)) => {
                let mut reader = Reader::new(packed);
                while !reader.is_empty() {
                    numbers.push(reader.uleb()?);
                }
            }
        }
    }
    Ok(numbers)
}

/// The format has no magic number. But it has control bytes, as text does not, and starts with a field of its own.
pub(crate) fn looks_like(head: &[u8]) -> bool {
    let is_binary = head.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
    let fits =
        |field| matches!(field, Ok((1..=6 | 11 | 13, Value::Bytes(_)) | (7..=10 | 12..=LAST_FIELD, Value::Number(_))));
    is_binary && !head.trim_ascii_start().starts_with(b"1 ") && fields(head).next().is_some_and(fits)
}

/// A profile's fields, sorted by number: any of them may refer to one that comes later.
#[derive(Default)]
struct Profile<'a> {
    messages: [Vec<&'a [u8]>; STRING as usize + 1],
    period: u64,
}

pub fn read(bytes: &[u8]) -> Result<Recording, ReadError> {
    let mut profile = Profile::default();
    for field in fields(bytes) {
        match field? {
            (field @ ..=STRING, Value::Bytes(message)) => profile.messages[field as usize].push(message),
            (PERIOD, Value::Number(period)) => profile.period = period,
            _ => {}
        }
    }
    let (column, per_sample) = profile.time_column()?;
    let mut files = Files::default();
    let locations = profile.locations(&mut files)?;
    if !profile.all(SAMPLE).is_empty() && locations.values().all(Option::is_none) {
        let problem = "it names functions but no addresses in files; export it without symbolizing or aggregating";
        return Err(ReadError::Unusable(problem.into()));
    }
    for sample in profile.all(SAMPLE) {
        // A negative value, as in the difference of two profiles, is no evidence.
        let value = repeated(sample, 2)?.get(column).copied().filter(|&value| value as i64 > 0).unwrap_or(0);
        let stack: Vec<_> = repeated(sample, 1)?.iter().map(|id| locations.get(id).copied().flatten()).collect();
        let count = value.div_ceil(per_sample);
        files.add_sample(stack.first().copied().flatten(), count);
        // Profilers differ on whether a caller's address is the return address or the byte before it.
        for (&callee, caller) in stack.iter().zip(stack.iter().skip(1)) {
            files.add_frame(caller.map(|(file, addr)| (file, addr.offset(-1))), callee, count);
        }
    }
    Ok(files.into_recording(Vec::new()))
}

impl Profile<'_> {
    fn all(&self, field: u64) -> &[&[u8]] {
        &self.messages[field as usize]
    }

    fn string(&self, index: u64) -> Result<String, Malformed> {
        let bytes = usize::try_from(index).ok().and_then(|index| self.all(STRING).get(index));
        Ok(String::from_utf8_lossy(bytes.ok_or(Malformed("a name is missing from the string table"))?).into())
    }

    /// Which of a sample's values measures time, and how much of it makes one sample.
    fn time_column(&self) -> Result<(usize, u64), ReadError> {
        let mut types = Vec::new();
        for message in self.all(SAMPLE_TYPE) {
            let [name] = numbers(message)?;
            types.push(self.string(name)?);
        }
        // perf_to_profile names its columns after the event: `cycles:u_sample` and `cycles:u_event`.
        let is =
            |name: &str, wanted: &str| name == wanted || name.strip_suffix(wanted).is_some_and(|n| n.ends_with('_'));
        let found =
            TIME_TYPES.iter().find_map(|wanted| Some((types.iter().position(|name| is(name, wanted))?, wanted)));
        match found {
            Some((column, name)) => Ok((column, if name.starts_with("sample") { 1 } else { self.period.max(1) })),
            None => {
                Err(ReadError::Unusable(format!("it is a pprof profile of {types:?}; hotfold needs a CPU profile")))
            }
        }
    }

    fn locations(&self, files: &mut Files) -> Result<FxHashMap<u64, Location>, Malformed> {
        let mut mappings = FxHashMap::default();
        for message in self.all(MAPPING) {
            let [id, start, limit, offset, path, build_id] = numbers(message)?;
            let (path, build_id) = (self.string(path)?, parse_build_id(&self.string(build_id)?).unwrap_or_default());
            let [mapped, linked] =
                [Origin::File, Origin::Linked].map(|origin| files.intern(&path, &build_id, None, origin));
            // Some exporters leave the range open, having turned the addresses into offsets themselves.
            if start > 0 {
                files.list[mapped].mappings.insert((offset, limit.wrapping_sub(start)));
            }
            mappings.insert(id, (start..limit, offset, mapped, linked));
        }
        let locate = |message: &&[u8]| {
            let [id, mapping, address] = numbers(message)?;
            let location = mappings.get(&mapping).filter(|_| address != 0).map(|(range, offset, mapped, linked)| {
                if range.contains(&address) {
                    (*mapped, Addr(address - range.start) + *offset)
                } else {
                    (*linked, Addr(address))
                }
            });
            Ok((id, location))
        };
        self.all(LOCATION).iter().map(locate).collect()
    }
}
