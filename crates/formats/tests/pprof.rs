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

/// Two samples, at offsets 0x10 and 0x20, with these columns.
fn samples_with(period_type: &str, columns: &[(&str, [u8; 2])]) -> Result<Vec<u64>, ReadError> {
    let strings = ["", "/bin/server", period_type].into_iter().chain(columns.iter().map(|column| column.0));
    let mut bytes: Vec<u8> = (3..).take(columns.len()).flat_map(|name| field(1, &numbers(&[name]))).collect();
    for index in 0..2 {
        let values: Vec<_> = columns.iter().map(|column| column.1[index as usize]).collect();
        bytes.extend(field(2, &[field(1, &[index + 1]), field(2, &values)].concat()));
        bytes.extend(field(4, &numbers(&[u64::from(index) + 1, 9, 0x7010 + 0x10 * u64::from(index)])));
    }
    bytes.extend([field(3, &numbers(&[9, 0x7000, 0x9000, 0, 1])), field(11, &numbers(&[2]))].concat());
    bytes.extend(strings.flat_map(|text| field(6, text.as_bytes())));
    let Foreign::Recording(recording) = read(&bytes)? else { panic!() };
    Ok(recording.files[0].tally.samples.sorted().into_iter().map(|(_, count)| count).collect())
}

#[test]
fn values_come_from_an_event_that_measures_time() {
    assert_eq!(samples_with("cpu", &[("samples", [4, 4]), ("cpu", [90, 30])]).unwrap(), [6, 2]);
    let misses = [("branch-misses_sample", [9, 1]), ("branch-misses_event", [90, 10])];
    let cycles = [("cycles:u_sample", [5, 5]), ("cycles:u_event", [20, 80])];
    assert_eq!(samples_with("", &[misses, cycles].concat()).unwrap(), [2, 8]);
    for (period_type, columns) in
        [("", &misses[..]), ("off_cpu", &[("samples", [1, 1])]), ("", &[("samples", [1, 1]), ("wall", [9, 9])])]
    {
        assert!(samples_with(period_type, columns).unwrap_err().to_string().contains("needs a CPU profile"));
    }
}

#[test]
fn damage_never_causes_a_panic() {
    let clean = profile("cpu", 0x7010);
    let damaged = (0..clean.len())
        .flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| [&clean[..at], &[byte], &clean[at + 1..]].concat()));
    assert!(damaged.filter(|bytes| read(bytes).is_err()).count() > clean.len());
}
