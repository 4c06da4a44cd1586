//! perf.data, on recordings that are made up record by record.

use std::io::Cursor;

use hotfold_base::{Addr, Random};
use hotfold_formats::perf::abi::{self, branch, event, flag, misc, record, sample};
use hotfold_formats::perf::{self, Attr, Mapping, Writer};
use hotfold_formats::{DropReason, Inode, OUTSIDE, Origin, Recording};

const BASIC: u64 = sample::IP | sample::TID | sample::TIME;
const TIMER: Attr = Attr {
    kind: event::SOFTWARE,
    config: event::CPU_CLOCK,
    period: 1000,
    sample_type: BASIC,
    read_format: 0,
    flags: flag::SAMPLE_ID_ALL,
    branch_sample_type: 0,
};

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn framed(kind: u32, flags: u16, body: &[u8]) -> Vec<u8> {
    [&words(&[u64::from(kind) | u64::from(flags) << 32 | (body.len() as u64 + 8) << 48]), body].concat()
}

/// Maps 0x1000 bytes, from offset 0x5000 of a file whose path has at most 31 bytes.
fn map(time: u64, pid: u64, start: u64, path: &str) -> Vec<u8> {
    let body = [words(&[pid, start, 0x1000, 0x5000]), format!("{path:\0<32}").into(), words(&[pid, time])];
    framed(record::MMAP, misc::USER, &body.concat())
}

fn hit(time: u64, pid: u64, ip: u64, more: &[u64]) -> Vec<u8> {
    framed(record::SAMPLE, misc::USER, &words(&[&[ip, pid, time], more].concat()))
}

fn task(kind: u32, time: u64, pid: u64, parent: u64) -> Vec<u8> {
    framed(kind, 0, &words(&[pid | parent << 32, pid | parent << 32, time, pid, time]))
}

fn file(attr: Attr, records: &[Vec<u8>]) -> Vec<u8> {
    let mut writer = Writer::new(Cursor::new(Vec::new()), attr).unwrap();
    writer.records(&records.concat()).unwrap();
    writer.finish(&[("/a".into(), vec![1, 2, 3])]).unwrap().into_inner()
}

/// Each event gets its position as its id.
fn pipe(attrs: &[Attr], records: &[Vec<u8>]) -> Vec<u8> {
    let attrs =
        (0..).zip(attrs).flat_map(|(id, attr)| framed(record::ATTR, 0, &[attr.to_bytes(), words(&[id])].concat()));
    [abi::MAGIC.to_vec(), words(&[abi::PIPE_HEADER_SIZE]), attrs.collect(), records.concat()].concat()
}

fn read(bytes: &[u8]) -> Recording {
    perf::read(bytes).unwrap()
}

fn samples(recording: &Recording) -> Vec<(&str, u64, u64)> {
    let files = recording.files.iter();
    files
        .flat_map(|file| file.tally.samples.sorted().into_iter().map(|(at, count)| (file.name(), at.0, count)))
        .collect()
}

fn forking_run() -> Vec<Vec<u8>> {
    vec![
        // The buffer of one processor, then that of another.
        hit(30, 2, 0x10020, &[]),
        hit(60, 2, 0x10030, &[]),
        hit(61, 1, 0x10020, &[]),
        hit(45, 2, 0x10040, &[]),
        map(10, 1, 0x10000, "/a"),
        task(record::FORK, 20, 2, 1),
        framed(record::COMM, misc::COMM_EXEC, &words(&[2, 0, 2, 40])),
        map(50, 2, 0x10000, "/b"),
    ]
}

#[test]
fn samples_follow_forks_and_execs_in_time_order() {
    let recording = read(&file(TIMER, &forking_run()));
    assert_eq!(samples(&recording), [("a", 0x5020, 2), ("b", 0x5030, 1)]);
    assert!(recording.files[0].has_build_id(&[1, 2, 3]) && recording.warnings.is_empty());
    assert_eq!(samples(&read(&pipe(&[TIMER], &forking_run()))), samples(&recording));
}

#[test]
fn a_mapping_hides_only_what_it_covers() {
    let maps = [map(1, 1, 0x10000, "/a"), map(2, 1, 0x10800, "/b"), map(3, 1, 0x10000, "//anon")];
    let hits = [hit(4, 1, 0x107ff, &[]), hit(4, 1, 0x10800, &[])];
    assert_eq!(samples(&read(&file(TIMER, &[maps.concat(), hits.concat()]))), [("a", 0x57ff, 1), ("b", 0x5000, 1)]);
}

#[test]
fn kernel_addresses_count_from_its_symbol() {
    let records = [map(0, u32::MAX.into(), 0x5000, "[kernel.kallsyms]_text"), hit(1, 77, 0x5010, &[])];
    let recording = read(&file(TIMER, &records));
    assert_eq!(samples(&recording), [("[kernel.kallsyms]", 0x10, 1)]);
    assert_eq!(recording.files[0].origin, Origin::Symbol("_text".into()));
}

#[test]
fn threads_that_outlive_their_leader_are_not_forgotten() {
    let mut records = vec![map(1, 1, 0x10000, "/a"), task(record::EXIT, 2, 1, 0)];
    for pid in 10..5010 {
        records.extend([task(record::FORK, pid, pid, 1), task(record::EXIT, pid, pid, 1), hit(pid, 1, 0x10000, &[])]);
    }
    assert_eq!(samples(&read(&file(TIMER, &records))), [("a", 0x5000, 5000)]);
}

#[test]
fn of_several_events_only_the_one_that_measures_time_counts() {
    let timer = Attr { sample_type: BASIC | sample::ID, flags: 0, ..TIMER };
    let page_faults = Attr { config: 2, ..timer };
    let records =
        [map(0, 1, 0x10000, "/a"), hit(1, 1, 0x10001, &[0]), hit(2, 1, 0x10002, &[1]), hit(3, 1, 0x10003, &[0])];
    assert_eq!(samples(&read(&pipe(&[page_faults, timer], &records))), [("a", 0x5002, 1)]);
}

#[test]
fn call_chains_are_found_behind_counter_values() {
    let read_format = abi::read::GROUP | abi::read::ID;
    let attr = Attr { sample_type: BASIC | sample::READ | sample::CALLCHAIN, read_format, ..TIMER };
    let (values, chain) = ([2, 7, 7, 7, 7], [4, -512i64 as u64, 0x10010, 0x10200, 0x10300]);
    let recording = read(&file(attr, &[map(0, 1, 0x10000, "/a"), hit(1, 1, 0x10010, &[values, chain].concat())]));
    let frames = [((Addr(0x51ff), Addr(0x5010)), 1), ((Addr(0x52ff), Addr(0x51ff)), 1)];
    assert_eq!(recording.files[0].tally.frames.sorted(), frames);
}

#[test]
fn a_branch_stack_gives_branches_and_the_runs_between_them() {
    let branch_sample_type = branch::ANY | branch::HW_INDEX;
    let attr = Attr { sample_type: BASIC | sample::BRANCH_STACK, branch_sample_type, ..TIMER };
    let stack = [3, 99, 0x10020, 0x10100, 0, 0x99999, 0x10010, 0, 0, 0, 0];
    let records = [map(0, 1, 0x10000, "/a"), hit(1, 1, 0x10108, &stack)];
    let tally = &read(&file(attr, &records)).files[0].tally;
    assert_eq!(tally.branches.sorted(), [((Addr(0x5020), Addr(0x5100)), 1), ((OUTSIDE, Addr(0x5010)), 1)]);
    assert_eq!(tally.runs.sorted(), [((Addr(0x5010), Addr(0x5020)), 1), ((Addr(0x5100), Addr(0x5108)), 1)]);
    assert!(tally.samples.is_empty());

    let conditional_only = Attr { branch_sample_type: 1 << 10 | branch::HW_INDEX, ..attr };
    let tally = &read(&file(conditional_only, &records)).files[0].tally;
    assert!(tally.runs.is_empty() && tally.samples.total() == 1);
}

#[test]
fn samples_weigh_by_their_periods() {
    let attr = Attr { sample_type: BASIC | sample::PERIOD, flags: flag::FREQUENCY, ..TIMER };
    let hits = [(0x10001, 3000), (0x10002, 1000), (0x10003, 1), (0x10003, 1)];
    let hits = hits.map(|(ip, period)| hit(1, 1, ip, &[period])).concat().repeat(10);
    assert_eq!(samples(&read(&file(attr, &[map(0, 1, 0x10000, "/a"), hits]))), [("a", 0x5001, 30), ("a", 0x5002, 10)]);

    // The same event twice, at fixed periods that its samples do not repeat.
    let [often, seldom] =
        [1000, 3000].map(|period| Attr { period, sample_type: BASIC | sample::ID, flags: 0, ..TIMER });
    let hits = [hit(1, 1, 0x10001, &[0]), hit(1, 1, 0x10002, &[1])].concat().repeat(10);
    let recording = read(&pipe(&[often, seldom], &[map(0, 1, 0x10000, "/a"), hits]));
    assert_eq!(samples(&recording), [("a", 0x5001, 5), ("a", 0x5002, 15)]);
}

const CYCLES: Attr = Attr {
    kind: event::HARDWARE,
    config: event::CYCLES,
    sample_type: BASIC | sample::ID | sample::BRANCH_STACK,
    branch_sample_type: branch::ANY,
    flags: 0,
    ..TIMER
};

/// A sample of the event with this id, whose stack has one branch from `from`.
fn stack(id: u64, from: u64) -> Vec<u8> {
    hit(1, 1, 0x10108, &[id, 1, from, 0x10100, 0])
}

#[test]
fn empty_branch_stacks_are_dropped_unless_nearly_all_are() {
    let with_empty = |count| {
        let empty = hit(1, 1, 0x10200, &[0, 0]).repeat(count);
        read(&pipe(&[CYCLES], &[map(0, 1, 0x10000, "/a"), empty, stack(0, 0x10020).repeat(10)]))
    };
    let mostly_full = with_empty(4);
    assert!(samples(&mostly_full).is_empty() && mostly_full.files[0].tally.branches.total() == 10);
    assert_eq!(mostly_full.dropped.sorted(), [(DropReason::EmptyBranchStack, 4)]);
    let mostly_empty = with_empty(1000);
    assert!(mostly_empty.files[0].tally.branches.is_empty() && mostly_empty.files[0].sample_count == 1010);
}

#[test]
fn stacks_come_only_from_the_event_that_best_measures_time() {
    let (misses, raw) = (Attr { config: 5, ..CYCLES }, Attr { kind: event::RAW, config: 0xc4, ..CYCLES });
    let records = [map(0, 1, 0x10000, "/a"), stack(0, 0x10020), stack(1, 0x10030), stack(2, 0x10040)];
    let recording = read(&pipe(&[misses, CYCLES, raw], &records));
    assert_eq!(recording.files[0].tally.branches.sorted(), [((Addr(0x5030), Addr(0x5100)), 1)]);
    assert_eq!(recording.dropped.sorted(), [(DropReason::OtherEvent, 2)]);

    // With BRS, the interrupt comes long after the last branch.
    let tally = &read(&pipe(&[raw], &records[..2])).files[0].tally;
    assert!(tally.branches.total() == 1 && tally.runs.is_empty());

    let faults = Attr { config: 2, sample_type: BASIC | sample::CALLCHAIN, ..TIMER };
    let recording = read(&file(faults, &[map(0, 1, 0x10000, "/a"), hit(1, 1, 0x10010, &[2, 0x10010, 0x10200])]));
    assert!(recording.files[0].tally.frames.is_empty() && recording.warnings[0].contains("does not measure time"));
}

#[test]
fn mappings_may_come_long_after_their_samples() {
    let round = [hit(5, 1, 0x10001, &[]).repeat(20_000), framed(record::FINISHED_ROUND, 0, &[])].concat();
    // As `--tail-synthesize` describes a process, and as `--overwrite` dumps its buffers.
    for (time, flags) in [(0, TIMER.flags), (1, TIMER.flags | flag::WRITE_BACKWARD)] {
        let recording = read(&file(Attr { flags, ..TIMER }, &[round.repeat(5), map(time, 1, 0x10000, "/a")]));
        assert_eq!(samples(&recording), [("a", 0x5001, 100_000)]);
    }
}

#[test]
fn the_table_of_build_ids_says_nothing_of_a_path_with_two_files() {
    let recorded = |numbers: &[u64]| {
        let mut writer = Writer::new(Cursor::new(Vec::new()), TIMER).unwrap();
        for (pid, &number) in (1..).zip(numbers) {
            let inode = Some(Inode { device: (8, 1), number, generation: 77 });
            let mapping = Mapping { pid, start: 0x10000, length: 1, path: "/a".into(), inode, ..Mapping::default() };
            writer.existing_mapping(&mapping).unwrap();
            writer.records(&hit(1, pid.into(), 0x10000, &[])).unwrap();
        }
        let files = read(&writer.finish(&[("/a".into(), vec![1])]).unwrap().into_inner()).files;
        files.into_iter().map(|file| (file.inode.unwrap().number, file.build_id)).collect::<Vec<_>>()
    };
    assert_eq!(recorded(&[5, 5]), [(5, vec![1])]);
    assert_eq!(recorded(&[5, 6]), [(5, vec![]), (6, vec![])]);
}

#[test]
fn an_inode_that_is_flagged_as_a_build_id_stays_an_inode() {
    let fields = words(&[1, 0x10000, 0x1000, 0, 8 | 1 << 32, 4711, 99, 5]);
    let body = [fields, b"/b\0\0\0\0\0\0".into(), words(&[1, 0])].concat();
    let records = [framed(record::MMAP2, misc::USER | misc::MMAP_BUILD_ID, &body), hit(1, 1, 0x10000, &[])];
    let file = &read(&file(TIMER, &records)).files[0];
    assert!(file.build_id.is_empty() && file.inode == Some(Inode { device: (8, 1), number: 4711, generation: 99 }));
}

fn compressed(records: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let stream = ruzstd::encoding::compress_to_vec(&records.concat()[..], ruzstd::encoding::CompressionLevel::Fastest);
    stream.chunks(24).map(|payload| framed(record::COMPRESSED, 0, payload)).collect()
}

#[test]
fn compressed_records_may_straddle_payloads() {
    assert_eq!(read(&file(TIMER, &compressed(&forking_run()))), read(&file(TIMER, &forking_run())));
}

#[test]
fn a_recording_that_was_cut_short_yields_its_whole_records() {
    let records = [map(0, 1, 0x10000, "/a"), hit(1, 1, 0x10001, &[]), hit(2, 1, 0x10001, &[])];
    let whole = file(TIMER, &records);
    let second_sample = whole.windows(32).position(|window| window == records[2]).unwrap();
    for length in second_sample..whole.len() {
        let recording = read(&whole[..length]);
        assert_eq!(samples(&recording), [("a", 0x5001, 1 + u64::from(length >= second_sample + 32))]);
        assert!(recording.warnings[0].contains("cut short"));
    }
}

#[test]
fn damage_never_causes_a_panic() {
    let mut random = Random::new(1);
    let clean = [file(TIMER, &forking_run()), pipe(&[TIMER, TIMER], &compressed(&forking_run()))];
    let mut refused = 0;
    for mut bytes in clean.into_iter().cycle().take(10_000) {
        for _ in 0..3 {
            let at = random.below(bytes.len());
            bytes[at] = [0, 0xff, random.bits() as u8][random.below(3)];
        }
        refused += usize::from(perf::read(&bytes[..]).is_err());
    }
    assert!((1000..10_000).contains(&refused), "{refused}");
}
