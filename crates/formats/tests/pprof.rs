use hotfold_base::{Addr, Writer};
use hotfold_formats::{Foreign, Input, Origin, ReadError};

/// A message whose fields 1, 2 and so on hold these numbers.
fn numbers(values: &[u64]) -> Vec<u8> {
    let mut message = Vec::new();
    for (field, &value) in (1..).zip(values) {
        message.uleb(field << 3);
        message.uleb(value);
    }
    message
}

fn field(number: u64, bytes: &[u8]) -> Vec<u8> {
    let mut field = Vec::new();
    field.uleb(number << 3 | 2);
    field.blob(bytes);
    field
}

/// One sample worth 30 at a period of 10, in a function that was called from 0x50 bytes further on.
fn profile(sample_type: &str, address: u64) -> Vec<u8> {
    let strings = ["", sample_type, "/bin/server", "c0ffee"].map(|text| field(6, text.as_bytes()));
    let parts = [
        field(1, &numbers(&[1])),
        field(2, &[field(1, &[1, 2]), field(2, &[30])].concat()),
        field(3, &numbers(&[9, 0x7000, 0x9000, 0x1000, 2, 3])),
        field(4, &numbers(&[1, 9, address])),
        field(4, &numbers(&[2, 9, if address == 0 { 0 } else { address + 0x50 }])),
        strings.concat(),
        vec![12 << 3, 10],
    ];
    parts.concat()
}

fn read(bytes: &[u8]) -> Result<Foreign, ReadError> {
    hotfold_formats::read(Input::new(bytes)?)
}

#[test]
fn addresses_become_file_offsets() {
    for (sample_type, count) in [("samples", 30), ("cpu", 3)] {
        let Ok(Foreign::Recording(recording)) = read(&profile(sample_type, 0x7010)) else { panic!() };
        let [file] = &recording.files[..] else { panic!() };
        assert!(file.name() == "server" && file.has_build_id(&[0xc0, 0xff, 0xee]) && file.origin == Origin::File);
        assert_eq!(file.tally.samples.sorted(), [(Addr(0x1010), count)]);
        assert_eq!(file.tally.frames.sorted(), [((Addr(0x105f), Addr(0x1010)), count)]);
    }
}

#[test]
fn addresses_outside_their_mapping_were_normalized_already() {
    let Ok(Foreign::Recording(recording)) = read(&profile("samples", 0x1234)) else { panic!() };
    assert_eq!(recording.files[0].origin, Origin::Linked);
    assert_eq!(recording.files[0].tally.samples.sorted(), [(Addr(0x1234), 30)]);
}

#[test]
fn profiles_of_no_use_say_why() {
    assert!(read(&profile("inuse_space", 0x7010)).unwrap_err().to_string().contains("needs a CPU profile"));
    assert!(read(&profile("samples", 0)).unwrap_err().to_string().contains("no addresses"));
}

#[test]
fn damage_never_causes_a_panic() {
    let clean = profile("cpu", 0x7010);
    let damaged = (0..clean.len())
        .flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| [&clean[..at], &[byte], &clean[at + 1..]].concat()));
    assert!(damaged.filter(|bytes| read(bytes).is_err()).count() > clean.len());
}
