//! The text formats: what they mean, that they survive being saved in any way, and what is said of a bad line.

use std::io::Write;

use hotfold_base::{Addr, Random};
use hotfold_formats::fdata::Fdata;
use hotfold_formats::{Foreign, Input, OUTSIDE, ReadError, yaml};

const BRANCHES: &str = "boltedcollection\n1 main 1a 1 do\\ it/1 0 2 70\n0 [unknown] 0 1 main 0 0 1\n\
                        1 main 1a 2 do\\ it/1 0 0 30\n4 main 8 4 table 0 5\n";
const SAMPLES: &str = "no_lbr cpu-clock:u:\n1 main 10 3\n1 work 4 9\n";
const AGGREGATED: &str = "E cycles\nT 1010 2000 2020 5\nB 2020 X:77 4 1\nS 2004 2\nr 1015 1030 6\nS abcd:40 9\n";
const YAML: &str = "---
header:
  profile-version: 1
  binary-name:     'a b'
  profile-flags:   [ lbr ]
  dfs-order:       false
  some-new-key:    { nested: [ 1, 2 ] }
functions:
  - name:            'main(*2)'
    fid:             1
    hash:            0xFF
    exec:            4
    nblocks:         3
    blocks:
      - bid:             0
        insns:           2
        calls:           [ { off: 0x10, fid: 7, cnt: 4 } ]
        succ:            [ { bid: 2, cnt: 3 },
                           { bid: 1, cnt: 1, mis: 1 } ]
...
";

fn read(bytes: impl AsRef<[u8]>) -> Result<Foreign, ReadError> {
    hotfold_formats::read(Input::new(bytes.as_ref())?)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest)
}

#[test]
fn fdata_lines_add_up() {
    let Ok(Foreign::Fdata(fdata)) = read(BRANCHES) else { panic!() };
    assert_eq!(fdata.names, ["main", "do it/1"]);
    assert_eq!(fdata.branches.sorted(), [((None, Some((0, 0))), 1), ((Some((0, 0x1a)), Some((1, 0))), 100)]);
    let Ok(Foreign::Fdata(fdata)) = read(SAMPLES) else { panic!() };
    assert_eq!(fdata.samples.sorted(), [(Some((0, 0x10)), 3), (Some((1, 4)), 9)]);
}

#[test]
fn preaggregated_records_are_sorted_by_build_id() {
    let Ok(Foreign::Recording(recording)) = read(AGGREGATED) else { panic!() };
    let [other, own] = &recording.files[..] else { panic!() };
    assert!(other.has_build_id(&[0xab, 0xcd]) && own.build_id.is_empty());
    let pair = |from, to, count| ((Addr(from), Addr(to)), count);
    let branches = [pair(0x1010, 0x2000, 5), pair(0x2020, OUTSIDE.0, 4), pair(OUTSIDE.0, 0x1015, 6)];
    assert_eq!(own.tally.branches.sorted(), branches);
    assert_eq!(own.tally.runs.sorted(), [pair(0x1015, 0x1030, 6), pair(0x2000, 0x2020, 5)]);
    assert_eq!(own.tally.samples.sorted(), [(Addr(0x2004), 2)]);
}

#[test]
fn yaml_skips_keys_that_it_does_not_know() {
    let Ok(Foreign::Yaml(document)) = read(YAML) else { panic!() };
    let [function] = &document.functions[..] else { panic!() };
    assert_eq!((&function.name[..], function.hash, function.executions), ("main", 0xff, 4));
    assert_eq!(function.blocks[0].calls, [yaml::Call { offset: 0x10, callee: 7, count: 4 }]);
    assert_eq!(function.blocks[0].successors[1], yaml::Successor { block: 1, count: 1 });
}

#[test]
fn any_way_of_saving_reads_like_the_clean_file() {
    for clean in [BRANCHES, SAMPLES, AGGREGATED, YAML] {
        let utf16 = || "\u{feff}".encode_utf16().chain(clean.encode_utf16());
        let (front, back) = clean.as_bytes().split_at(20);
        let variants = [
            clean.replace('\n', "\r\n").into(),
            clean.replace('\n', "\r").into(),
            clean.replace('\n', " \t\n").into(),
            format!("\n \n{}\n", clean.replace('\n', "\n\n")).into(),
            format!("# from the nightly run\n{clean}").into(),
            format!("\u{feff}{clean}").into(),
            clean.trim_end().into(),
            utf16().flat_map(u16::to_le_bytes).collect(),
            utf16().flat_map(u16::to_be_bytes).collect(),
            gzip(format!("\u{feff}{clean}").as_bytes()),
            [gzip(front), gzip(back)].concat(),
            [zstd(front), zstd(back)].concat(),
        ];
        let expected = read(clean).unwrap();
        for (index, variant) in variants.iter().enumerate() {
            assert_eq!(read(variant).unwrap(), expected, "variant {index} of {clean}");
        }
    }
}

#[test]
fn a_bad_line_is_reported_by_its_number() {
    let message = |text: &str| read(text).unwrap_err().to_string();
    assert_eq!(
        message("1 f 0 1 g 0 0 1\r\n\r\n1 f zz 1 g 0 0 1"),
        r#"line 3: expected a hexadecimal offset, found "zz""#
    );
    assert_eq!(message("1 f 0 1 g 0 0"), "line 1: it ends where a count should be");
    assert_eq!(message("no_lbr\n1 f 0 -4"), r#"line 2: expected a count, found "-4""#);
    assert_eq!(message("S 10 1\nS 10 1 1"), r#"line 2: expected the end of the line, found "1""#);
    assert_eq!(message(&YAML.replace("cnt: 3", "cnt: many")), r#"line 18: expected a number, found "many""#);
    assert_eq!(message(" \n"), "it is empty");
}

const AWKWARD_NAMES: [&str; 5] = ["a b", "back\\slash\\", "x: [1], \"y\" #", "0x10", "größe"];

#[test]
fn fdata_round_trips() {
    let mut fdata = Fdata { names: AWKWARD_NAMES.map(String::from).into(), ..Fdata::default() };
    (0..5).for_each(|name| fdata.branches.add((Some((name, 0xf0)), (name > 0).then_some((name, 0))), 1 << 40));
    let mut text = Vec::new();
    fdata.write(&mut text).unwrap();
    assert_eq!(read(text).unwrap(), Foreign::Fdata(fdata));
}

#[test]
fn yaml_round_trips() {
    let Ok(Foreign::Yaml(mut document)) = read(YAML) else { panic!() };
    let named = |name: &str| yaml::Function { name: name.into(), hash: u64::MAX, ..Default::default() };
    document.functions.extend(AWKWARD_NAMES.into_iter().chain(["two\nlines"]).map(named));
    let mut text = Vec::new();
    document.write(&mut text).unwrap();
    assert_eq!(read(text).unwrap(), Foreign::Yaml(document));
}

#[test]
fn damage_never_causes_a_panic() {
    let mut random = Random::new(1);
    let mut refused = 0;
    for clean in [BRANCHES, SAMPLES, AGGREGATED, YAML].iter().cycle().take(8000) {
        let mut bytes = clean.as_bytes().to_vec();
        let (at, from) = (random.below(bytes.len()), random.below(bytes.len()));
        bytes[at] = if random.one_in(2) { bytes[from] } else { random.bits() as u8 };
        bytes.truncate(at + 1 + random.below(2 * clean.len()));
        refused += usize::from(read(bytes).is_err());
    }
    assert!((2000..8000).contains(&refused), "{refused}");
}
