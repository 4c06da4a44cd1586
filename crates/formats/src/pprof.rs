//! pprof's `Profile` message, of which only the addresses and their mappings matter here.

use hotfold_base::{Addr, Malformed, Reader};
use rustc_hash::FxHashMap;

use crate::fitness::Fitness;
use crate::recording::{Files, Location, Tallies, parse_build_id};
use crate::tally::Scale;
use crate::{Dropped, Origin, ReadError, Recording};

// Field numbers of `Profile`.
const SAMPLE_TYPE: u64 = 1;
const SAMPLE: u64 = 2;
const MAPPING: u64 = 3;
const LOCATION: u64 = 4;
const STRING: u64 = 6;
const PERIOD_TYPE: u64 = 11;
const PERIOD: u64 = 12;
const LAST_FIELD: u64 = 15;

/// Where a sample's values say how much time it stands for.
struct Columns {
    weight: usize,
    /// How many interrupts that was, if the profile tells.
    count: Option<usize>,
    /// Else the weight of one interrupt, if the profile tells that.
    period: Option<u64>,
}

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
    period_type: &'a [u8],
    period: u64,
}

pub fn read(bytes: &[u8]) -> Result<Recording, ReadError> {
    let mut profile = Profile::default();
    for field in fields(bytes) {
        match field? {
            (field @ ..=STRING, Value::Bytes(message)) => profile.messages[field as usize].push(message),
            (PERIOD_TYPE, Value::Bytes(message)) => profile.period_type = message,
            (PERIOD, Value::Number(period)) => profile.period = period,
            _ => {}
        }
    }
    let columns = profile.time_columns()?;
    let mut files = Files::default();
    let locations = profile.locations(&mut files)?;
    if !profile.all(SAMPLE).is_empty() && locations.values().all(Option::is_none) {
        let problem = "it names functions but no addresses in files; export it without symbolizing or aggregating";
        return Err(ReadError::Unusable(problem.into()));
    }
    let (mut weights, mut scale, mut least) = (Tallies::default(), Scale::default(), u64::MAX);
    for sample in profile.all(SAMPLE) {
        let values = repeated(sample, 2)?;
        // A negative value, as in the difference of two profiles, is no evidence.
        let value = |column: usize| values.get(column).copied().filter(|&value| value as i64 > 0);
        let Some(weight) = value(columns.weight) else { continue };
        scale.add(columns.count.and_then(value).unwrap_or(0), weight);
        least = least.min(weight);
        let stack: Vec<_> = repeated(sample, 1)?.iter().map(|id| locations.get(id).copied().flatten()).collect();
        weights.add_sample(stack.first().copied().flatten(), weight);
        // Profilers differ on whether a caller's address is the return address or the byte before it.
        for (&callee, caller) in stack.iter().zip(stack.iter().skip(1)) {
            weights.add_frame(caller.map(|(file, addr)| (file, addr.offset(-1))), callee, weight);
        }
    }
    if scale.samples == 0 {
        scale = Scale { samples: 1, weight: columns.period.unwrap_or(least).min(least).into() };
    }
    let mut tallies = Tallies::default();
    tallies.add_rescaled(weights, scale);
    Ok(files.into_recording(tallies, Dropped::default(), Vec::new()))
}

impl Profile<'_> {
    fn all(&self, field: u64) -> &[&[u8]] {
        &self.messages[field as usize]
    }

    fn string(&self, index: u64) -> Result<String, Malformed> {
        let bytes = usize::try_from(index).ok().and_then(|index| self.all(STRING).get(index));
        Ok(String::from_utf8_lossy(bytes.ok_or(Malformed("a name is missing from the string table"))?).into())
    }

    fn type_name(&self, message: &[u8]) -> Result<String, Malformed> {
        numbers(message).and_then(|[name]| self.string(name))
    }

    fn time_columns(&self) -> Result<Columns, ReadError> {
        let names: Vec<_> = self.all(SAMPLE_TYPE).iter().map(|kind| self.type_name(kind)).collect::<Result<_, _>>()?;
        let is_bare_count = |name: &str| matches!(name, "samples" | "sample");
        // A bare count is of the period's event, or else of the event in the next column.
        let period_event = Some(self.type_name(self.period_type)?).filter(|name| !name.is_empty());
        let counted = period_event.iter().chain(&names).find(|name| !is_bare_count(name)).map_or("cpu", String::as_str);
        // Each column's event, and whether it counts interrupts. perf_to_profile has `cycles_sample` and `cycles_event`.
        let columns: Vec<_> = (names.iter())
            .map(|name| match name.strip_suffix("_sample") {
                _ if is_bare_count(name) => (counted, true),
                Some(event) => (event, true),
                None => (name.strip_suffix("_event").unwrap_or(name), false),
            })
            .collect();
        let ranked = columns.iter().enumerate().map(|(index, &(event, is_count))| (index, event, is_count));
        let best = ranked.min_by_key(|&(_, event, is_count)| (std::cmp::Reverse(Fitness::of_name(event)), is_count));
        let Some((weight, event, _)) = best.filter(|&(_, event, _)| Fitness::of_name(event) > Fitness::Poor) else {
            return Err(ReadError::Unusable(format!(
                "it is a pprof profile of {counted:?}; hotfold needs a CPU profile"
            )));
        };
        let count = columns.iter().position(|&column| column == (event, true));
        Ok(Columns { weight, count, period: Some(self.period).filter(|&period| period > 0) })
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
