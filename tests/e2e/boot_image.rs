//! Boot images of the small kernel. The assembler, the linker and each compression's own tool say what is right.

use std::path::{Path, PathBuf};

use hotfold_boot::BootImage;
use hotfold_elf::{Image, abi};
use hotfold_verify::{Error, Rule, verify_boot_image};

use crate::kernel::{PADDED, has_moved, link, loader};
use crate::kit::{Cmd, Trial, read, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        each_compression_gives_the_image_that_a_linker_would,
        a_signature_is_removed_with_a_warning,
        a_wrong_image_fails_its_check,
        unfit_images_are_refused,
        no_damaged_header_makes_the_reader_panic,
    ]
}

/// Where the fixture's code starts, and the fields of its headers.
const CODE: usize = 0x2000;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const CERTIFICATES: usize = 0x40 + 168;

const GZIP: &[&str] = &["gzip", "-n", "-9"];

/// A `vmlinux` without relocations, as distributions ship it, and what its boot image unpacks.
fn kernel(name: &str, options: &[&str]) -> (PathBuf, Vec<u8>) {
    let linked = link("linked", options);
    cmd!["objcopy", "--remove-relocations=*", linked, name].succeeds();
    cmd!["objcopy", "--strip-all", linked, "stripped"].succeeds();
    let (bytes, mut payload) = (read(&linked), read(scratch("stripped")));
    let image = Image::parse(&bytes).unwrap();
    let (symbols, all) = (image.symbols(), (0..image.sections.len()).flat_map(|index| image.static_relocations(index)));
    let all: Vec<_> = all.filter(|relocation| image.span().contains(relocation.at)).collect();
    for kind in [abi::R_X86_64_64, abi::R_X86_64_PC32, abi::R_X86_64_32S] {
        let listed = all.iter().filter(|relocation| {
            let is_per_cpu = symbols[relocation.symbol as usize].addr < image.span().start;
            relocation.kind == kind && is_per_cpu == (kind == abi::R_X86_64_PC32)
        });
        payload.extend([0].into_iter().chain(listed.map(|field| field.at.0 as u32)).flat_map(u32::to_le_bytes));
    }
    (scratch(name), payload)
}

/// What `tool` makes of `input`.
fn filtered(tool: &[&str], input: &[u8]) -> Vec<u8> {
    write("filter.in", input);
    cmd!["sh", "-c", "\"$@\" <filter.in >filter.out", "sh"].args(tool).succeeds();
    read(scratch("filter.out"))
}

fn packed(tool: &[&str], contents: &[u8]) -> Vec<u8> {
    let size = (contents.len() as u32).to_le_bytes();
    [&filtered(tool, contents)[..], if tool[0] == "gzip" { &[] } else { &size }].concat()
}

fn image(name: &str, payload: &[u8], padding: usize, options: &[&str]) -> PathBuf {
    write("payload", payload);
    let size = word(payload, payload.len() - 4);
    let defines = [format!("-DSIZE={size}"), format!("-DPADDING={padding}"), "-DPAYLOAD=\"payload\"".into()];
    cmd!["gcc", "-c", test_file("programs/kernel/image.S")].args(defines).args(options).succeeds();
    cmd!["objcopy", "-O", "binary", "-j", ".text", "image.o", name].succeeds();
    let mut bytes = read(scratch(name));
    let (covered, checksum) = bytes.split_last_chunk_mut().unwrap();
    *checksum = (!crc32fast::hash(covered)).to_le_bytes();
    write(name, bytes)
}

fn word(bytes: &[u8], at: usize) -> usize {
    u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize
}

fn optimize(vmlinux: &Path, image: &Path, output: &str) -> Cmd {
    hotfold!["optimize", vmlinux, "--scramble", "1", "--boot-image", image, "-o", output]
}

fn each_compression_gives_the_image_that_a_linker_would() {
    let (vmlinux, contents) = kernel("vmlinux", &[PADDED]);
    let expected = cmd![loader(), scratch("linked")].succeeds();
    let (lz4, xz, zstd) = (&["lz4", "-l", "-9"], &["xz", "--check=crc32", "--x86", "--lzma2"], &["zstd", "-19"]);
    // The zeros after the last stream leave room for the new one.
    let growths = [(GZIP, 0), (lz4, 0), (xz, 0), (zstd, 0), (zstd, 9000)].map(|(tool, zeros)| {
        let mut stock = packed(tool, &contents);
        stock.splice(stock.len() - 4..stock.len() - 4, vec![0; zeros]);
        let old = read(image("vmlinuz", &stock, 0, &[]));
        let outcome = optimize(&vmlinux, &scratch("vmlinuz"), "fast").succeeds();
        assert!(!outcome.stderr.contains("warning"), "{outcome}");

        let new = read(scratch("fast"));
        let payload = &new[CODE + word(&new, PAYLOAD_OFFSET)..][..word(&new, PAYLOAD_LENGTH)];
        let growth = new.len() - old.len();
        let padding = word(&old, PAYLOAD_LENGTH) + growth - payload.len();
        assert!(read(image("relinked", payload, padding, &[])) == new, "{tool:?}");

        let stream = &payload[..payload.len() - if tool[0] == "gzip" { 0 } else { 4 }];
        let (unpacked, symbols) = (write("unpacked", filtered(&[tool[0], "-d"], stream)), scratch("fast.vmlinux"));
        assert!(has_moved(&symbols, "constants") && has_moved(&symbols, "indirect"));
        cmd![loader(), symbols, unpacked].run().assert_same_as(&expected);
        growth
    });
    assert_eq!(growths.map(|growth| growth > 0), [true, true, true, true, false]);
}

fn a_signature_is_removed_with_a_warning() {
    let (vmlinux, contents) = kernel("vmlinux", &[PADDED]);
    let unsigned = image("unsigned", &packed(GZIP, &contents), 0, &[]);
    let mut signed = read(&unsigned);
    let place = [signed.len() as u32, 16].map(u32::to_le_bytes);
    signed[CERTIFICATES..][..8].copy_from_slice(place.as_flattened());
    signed.extend([7; 16]);
    let warnings = optimize(&vmlinux, &write("signed", signed), "first").succeeds().stderr;
    assert!(warnings.contains("Secure Boot") && warnings.contains("sbsign --key"), "{warnings}");
    optimize(&vmlinux, &unsigned, "second").succeeds();
    assert!(read(scratch("first")) == read(scratch("second")));
}

fn a_wrong_image_fails_its_check() {
    let (vmlinux, contents) = kernel("vmlinux", &[PADDED]);
    let old = read(image("vmlinuz", &packed(GZIP, &contents), 0, &[]));
    optimize(&vmlinux, &scratch("vmlinuz"), "fast").succeeds();
    let (old, new, output) = (BootImage::parse(&old).unwrap(), read(scratch("fast")), read(scratch("fast.vmlinux")));
    let (stock, right) = (old.unpack().unwrap(), BootImage::parse(&new).unwrap().unpack().unwrap());
    let verdict = |image: &[u8]| verify_boot_image(&old, &stock, image, &Image::parse(&output).unwrap());
    verdict(&new).unwrap();

    assert!(matches!(verdict(&old.repack(&stock).unwrap()), Err(Error::BootImage(_))));
    for list in 0..3 {
        let mut stale = right.clone();
        stale.relocations[list] = stock.relocations[list].clone();
        stale.relocations[0][0] += u64::from(list == 0);
        assert!(matches!(verdict(&old.repack(&stale).unwrap()), Err(Error::Broken { rule: Rule::Relocation, .. })));
    }
    // The offset in the entry code's first `lea`.
    let mut misled = new.clone();
    misled[CODE + 14] ^= 8;
    assert!(matches!(verdict(&misled), Err(Error::Broken { rule: Rule::BootCode, .. })));
}

fn unfit_images_are_refused() {
    let (other, _) = kernel("other", &["-DPADDING=20016"]);
    let (vmlinux, contents) = kernel("vmlinux", &[PADDED]);
    let payload = packed(GZIP, &contents);
    let good = image("vmlinuz", &payload, 0, &[]);
    let refuses = |image: &Path, cause| drop(optimize(&vmlinux, image, "out").fails_with(cause));
    let changed = |at: usize, bytes: &[u8]| {
        let mut file = read(&good);
        file[at..][..bytes.len()].copy_from_slice(bytes);
        write("changed", file)
    };
    let start = CODE + word(&read(&good), PAYLOAD_OFFSET);

    optimize(&other, &good, "out").fails_with("Linux 9.9-fixture, in another build");
    optimize(&loader(), &good, "out").fails_with("it is no kernel");
    optimize(&vmlinux, &good, "vmlinuz").fails_with("fall back on");
    refuses(&vmlinux, "no boot image of Linux");
    refuses(&write("short", &read(&good)[..start + 99]), "cut short");
    refuses(&changed(start, b"BZh"), "bzip2");
    refuses(&changed(start + 200, b"damage"), "does not unpack");
    refuses(&changed(0x206, &[0x10]), "layout of its setup header");
    refuses(&changed(0x40 + 24 + 160, b".reloc\0\0"), "layout of its PE header");
    refuses(&image("odd", &payload, 0, &["-DUNKNOWN_OFFSET"]), "layout of its decompressor");
    refuses(&image("odd", &packed(GZIP, &[&contents[..], &[0; 4]].concat()), 0, &[]), "layout of its relocations");
    assert!(!scratch("out").exists() && !scratch("out.vmlinux").exists());
}

fn no_damaged_header_makes_the_reader_panic() {
    let good = read(image("vmlinuz", &packed(&["lz4", "-l"], &kernel("vmlinux", &[PADDED]).1), 0, &[]));
    let (payload, mut accepted) = (BootImage::parse(&good).unwrap().unpack().unwrap(), 0);
    for (at, value) in (0..0x270).chain(0x1000..0x1008).flat_map(|at| [(at, 0), (at, 0x1f), (at, 0xff)]) {
        let mut damaged = good.clone();
        damaged[at] = value;
        if let Ok(image) = BootImage::parse(&damaged) {
            accepted += usize::from(image.repack(&payload).is_ok());
        }
    }
    assert!((1000..1850).contains(&accepted), "{accepted}");
}
