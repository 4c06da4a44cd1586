//! A small freestanding file with every table of Linux, which a loader patches and runs as the kernel would.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use hotfold_base::{Addr, Span};
use hotfold_elf::{Encoding, Image};
use hotfold_formats::perf::abi::{event, misc, record, sample};
use hotfold_formats::perf::{Attr, Mapping, Writer};
use hotfold_records::{AddressMap, RunKind, StoredMap};
use hotfold_verify::{Error, Rule, verify};

use crate::kit::{Elf, Trial, inspect, number, read, read_text, scratch, test_file, write};

pub fn tests() -> Vec<Trial> {
    tests![
        every_table_follows_its_code,
        samples_find_their_way_back,
        what_does_not_fit_stays,
        copies_stay_out_of_the_entry_pages,
        a_skipped_function_keeps_its_bytes,
        relocations_are_not_needed,
        damage_is_found,
        the_newest_layouts_are_followed,
        checks_and_preambles_of_kcfi_move,
        debug_information_describes_the_copies,
        other_kernels_are_refused,
    ]
}

pub const PADDED: &str = "-DPADDING=20000";
/// Where KASLR has put the kernel that is sampled.
const RANDOM_TEXT: u64 = 0xffff_ffff_9a40_0000;

pub fn link(name: &str, options: &[&str]) -> PathBuf {
    let (source, script) = (test_file("programs/kernel/vmlinux.S"), test_file("programs/kernel/vmlinux.ld"));
    let gcc = cmd!["gcc", "-nostdlib", "-static", "-Wl,--emit-relocs,--build-id", "-T", script, source, "-o", name];
    gcc.args(options).succeeds();
    scratch(name)
}

fn scrambled(kernel: &Path, seed: u32, options: &[&str]) -> PathBuf {
    let output = kernel.with_extension(seed.to_string());
    hotfold!["optimize", kernel, "--scramble", seed.to_string(), "-o", output].args(options).succeeds();
    output
}

/// Takes a `vmlinux`, and perhaps the unpacked payload of its boot image.
pub fn loader() -> PathBuf {
    let loader = scratch("boot");
    if !loader.exists() {
        cmd!["gcc", "-pie", "-fPIE", test_file("programs/kernel/boot.c"), "-o", loader].succeeds();
    }
    loader
}

#[track_caller]
fn assert_boots_like(output: &Path, original: &Path) {
    let loader = loader();
    let expected = cmd![loader, original].succeeds();
    assert!(expected.stdout.ends_with("7 traced, 1 thunks\n"), "{expected}");
    cmd![loader, output].run().assert_same_as(&expected);
}

pub fn has_moved(output: &Path, function: &str) -> bool {
    !Elf::read(output).symbols(&format!("{function}.entry")).is_empty()
}

fn every_table_follows_its_code() {
    for kernel in [link("older", &[PADDED]), link("newer", &["-DWIDE_FEATURES", "-DRESERVED=8000"])] {
        for seed in 1..=12 {
            assert_boots_like(&scrambled(&kernel, seed, &[]), &kernel);
        }
        let facts = inspect(&kernel.with_extension("1"));
        let pins = serde_json::json!({ "init-code": 3, "marked-range": 5, "named-by-pointer": 1, "patch-site": 1, "reads-kallsyms": 1, "side-table": 1 });
        assert!(facts["functions"]["pinned"] == pins && number(&facts, "functions.moved") == 12.0, "{facts:#}");
    }
}

fn the_newest_layouts_are_followed() {
    let kernel = link("vmlinux", &[PADDED, "-DNEWEST", "-DWIDE_FEATURES"]);
    for seed in 1..=6 {
        assert_boots_like(&scrambled(&kernel, seed, &[]), &kernel);
    }
    let output = kernel.with_extension("1");
    assert!(["constants", "indirect", "keys.cold", "triple"].iter().all(|function| has_moved(&output, function)));
    assert!(!has_moved(&output, "placed"));
    // A base that has lost its symbol is not taken for that layout.
    cmd!["objcopy", "--strip-symbol=kallsyms_relative_base", link("older", &[PADDED]), "nameless"].succeeds();
    hotfold!["optimize", "nameless", "--scramble", "1", "-o", "out"].fails_with("layout of this kernel's kallsyms");
}

fn checks_and_preambles_of_kcfi_move() {
    let kernel = link("vmlinux", &[PADDED, "-DCFI", "-DNEWEST"]);
    let printed = cmd![loader(), kernel].succeeds().stdout;
    assert!(
        printed.contains("a check fails in mismatch") && printed.contains("preamble of triple refuses"),
        "{printed}"
    );
    for seed in 1..=6 {
        assert_boots_like(&scrambled(&kernel, seed, &[]), &kernel);
    }
    let output = kernel.with_extension("1");
    assert!(["backtrace_inner", "indirect", "mismatch", "triple"].iter().all(|function| has_moved(&output, function)));
    assert!(!has_moved(&output, "no_check"));

    let (old, new) = (read(&kernel), Elf::read(&output));
    let (input, addr) = (Image::parse(&old).unwrap(), |name: &str| Addr(new.symbol(name).start));
    let damaged = |span: Span| {
        let mut bytes = new.bytes.clone();
        bytes[input.file_offset(span.start).unwrap() as usize..][..span.len() as usize]
            .copy_from_slice(input.read(span).unwrap());
        verify(&input, &Image::parse(&bytes).unwrap()).is_err()
    };
    assert!(damaged(Span::new(addr("__cfi_sites"), addr("__cfi_sites_end"))));
    assert!(damaged(Span::new(addr("__start___kcfi_traps"), addr("__stop___kcfi_traps"))));
    assert!(damaged(Span::sized(addr("__cfi_backtrace_inner"), 16)));

    let mut other = old.clone();
    let entry = addr("__start___kcfi_traps");
    let trap = Encoding::RELATIVE.read(input.bytes_from(entry), entry).unwrap();
    other[input.file_offset(trap).unwrap() as usize - 2] = 0x75;
    hotfold!["optimize", write("other", other), "--scramble", "1", "-o", "out"].fails_with("kernel's kCFI checks");
}

/// The line and the unwind row of each address, as binutils read them.
fn descriptions(file: &Path, addresses: &[Addr]) -> Vec<(String, String)> {
    let lines = cmd!["addr2line", "-fe", file].args(addresses.iter().map(|addr| format!("{:x}", addr.0))).succeeds();
    let frames = cmd!["readelf", "--debug-dump=frames-interp", file].succeeds().stdout;
    let rows = frames.lines().filter(|row| row.starts_with("ffffffff8")).map(|row| {
        let fields: Vec<_> = row.split_whitespace().collect();
        (Addr(u64::from_str_radix(fields[0], 16).unwrap()), fields[1..].join(" "))
    });
    let rows = BTreeMap::from_iter(rows);
    let lines = Vec::from_iter(lines.stdout.lines().map(|line| line.split(" (discriminator").next().unwrap()));
    let row = |addr: &Addr| rows.range(..=addr).next_back().map(|row| row.1.clone()).unwrap_or_default();
    lines.chunks(2).zip(addresses).map(|(place, addr)| (place.join(" "), row(addr))).collect()
}

fn debug_information_describes_the_copies() {
    let options = ["-c", "-g", "-O2", "-mcmodel=kernel", "-fno-pie", "-fno-asynchronous-unwind-tables"];
    cmd!["gcc", test_file("programs/kernel/compiled.c"), "-o", "compiled.o"].args(options).succeeds();
    let kernel = link("vmlinux", &[PADDED, "compiled.o"]);
    let output = scrambled(&kernel, 1, &[]);
    let (bytes, function) = (read(&output), Addr(Elf::read(&kernel).symbol("compiled").start));
    let image = Image::parse(&bytes).unwrap();
    let map = StoredMap::parse(image.contents(image.section(AddressMap::SECTION).unwrap())).unwrap();
    let map = map.view();
    let runs = map.fragments.iter().find(|fragment| fragment.function == function).unwrap().runs().unwrap();
    let copied = runs.iter().filter(|run| run.kind == RunKind::Copy);
    let (old, new): (Vec<_>, Vec<_>) =
        copied.flat_map(|run| (0..run.span.len()).map(|offset| (run.of + offset, run.span.start + offset))).unzip();
    let expected = descriptions(&kernel, &old);
    assert!(expected.iter().any(|(place, row)| place.ends_with("compiled.c:10") && !row.starts_with("rsp+8 ")));
    assert_eq!(descriptions(&output, &new), expected);
}

/// A recording of `kernel` at a random address, with samples all over these functions.
fn record(kernel: &Path, functions: &[&str]) -> PathBuf {
    let (elf, path) = (Elf::read(kernel), kernel.with_added_extension("perf"));
    let (text, build_id) = (elf.symbol("_stext").start, Image::parse(&elf.bytes).unwrap().build_id().unwrap().to_vec());
    let attr = Attr { kind: event::SOFTWARE, sample_type: sample::IP | sample::TID, ..Attr::default() };
    let mut writer = Writer::new(File::create(&path).unwrap(), attr).unwrap();
    let (pid, start, name) = (Mapping::KERNEL, RANDOM_TEXT, "[kernel.kallsyms]_stext".into());
    writer
        .existing_mapping(&Mapping {
            pid,
            start,
            length: 1 << 20,
            file_offset: start,
            path: name,
            build_id,
            inode: None,
        })
        .unwrap();
    for function in functions {
        // The marker, the tracing site and what follows them.
        for addr in [0, 4, 9].repeat(50).into_iter().map(|offset| elf.symbol(function).start + offset) {
            let fields = [addr - text + RANDOM_TEXT, 1].map(u64::to_le_bytes);
            writer.record(record::SAMPLE, misc::KERNEL, fields.as_flattened()).unwrap();
        }
    }
    writer.finish(&[]).unwrap();
    path
}

fn samples_find_their_way_back() {
    let (kernel, next) = (link("vmlinux", &[PADDED]), link("next", &["-DPADDING=30000"]));
    let (first, hot) = (scratch("first"), ["keys", "backtrace", "alternatives"]);
    let assert_follows_profile = |output: &Path, original: &Path| {
        assert!(hot.iter().all(|function| has_moved(output, function)) && !has_moved(output, "bug"));
        assert!(number(&inspect(output), "coverage") > 0.99);
        assert_boots_like(output, original);
    };
    let samples = record(&kernel, &hot);
    hotfold!["optimize", kernel, "-p", samples, "-o", first].succeeds();
    assert_follows_profile(&first, &kernel);
    hotfold!["report", kernel, "-p", samples, "-o", "report.html"].succeeds();
    assert!(read_text(scratch("report.html")).contains("from-0"));

    let samples = record(&first, &hot);
    hotfold!["optimize", kernel, "-p", samples, "--profiled-binary", first, "-o", "again"].succeeds();
    assert_follows_profile(&scratch("again"), &kernel);
    let for_next = || hotfold!["optimize", next, "-p", samples, "--profiled-binary", first, "-o", "next.fast"];
    for_next().fails_with("give the vmlinux that it was made from");
    for_next().arg("--profiled-binary").arg(&kernel).succeeds();
    assert_follows_profile(&scratch("next.fast"), &next);
}

fn what_does_not_fit_stays() {
    let kernel = link("tight", &["-DRESERVED=900"]);
    for seed in 1..=6 {
        let output = scrambled(&kernel, seed, &[]);
        let [moved, left] = ["functions.moved", "functions.without_room"].map(|key| number(&inspect(&output), key));
        assert!(moved > 0.0 && left > 0.0 && moved + left == 12.0, "{moved} moved, and {left} left");
        assert_boots_like(&output, &kernel);
    }
    let full = link("full", &["-DPADDING=64"]);
    hotfold!["optimize", full, "--scramble", "1", "-o", "out"].fails_with("__bolt_reserved_start");
}

fn copies_stay_out_of_the_entry_pages() {
    const HUGE_PAGE: u64 = 2 << 20;
    let roomy = link("roomy", &["-DISOLATED", &format!("-DPADDING={}", HUGE_PAGE + 40_000)]);
    let output = Elf::read(&scrambled(&roomy, 1, &[]));
    let page = |name| output.symbol(name).start / HUGE_PAGE;
    assert!(page("backtrace") > page("__entry_text_start"));

    let tight = link("tight", &["-DISOLATED", PADDED]);
    hotfold!["optimize", tight, "--scramble", "1", "-o", "out"].fails_with("page-table isolation");
    assert_boots_like(&scrambled(&tight, 1, &["--force"]), &tight);
}

fn a_skipped_function_keeps_its_bytes() {
    let kernel = link("vmlinux", &[PADDED]);
    let output = scrambled(&kernel, 1, &["--skip", r"^(keys\.cold|backtrace)$"]);
    let [old, new] = [&kernel, &output].map(|file| Elf::read(file));
    for span in ["keys.cold", "backtrace"].map(|function| old.symbol(function)) {
        assert_eq!(old.loaded(span.clone()), new.loaded(span));
    }
    // The first jumps into the middle of its parent, and the second only calls.
    assert!(!has_moved(&output, "keys") && has_moved(&output, "backtrace_inner"));
    assert_boots_like(&output, &kernel);
}

/// The build of a newer kernel removes them.
fn relocations_are_not_needed() {
    let (kernel, bare) = (link("vmlinux", &[PADDED]), scratch("bare"));
    cmd!["objcopy", "--remove-relocations=*", kernel, bare].succeeds();
    assert!(hotfold!["optimize", bare, "--scramble", "1", "-o", "bare.fast"].succeeds().stderr.contains("KASLR"));
    let [with, without] = [scrambled(&kernel, 1, &[]), scratch("bare.fast")].map(|file| Elf::read(&file));
    for (start, end) in [("_stext", "_etext"), ("feature", "__stop_mcount_loc")] {
        let span = with.symbol(start).start..with.symbol(end).start;
        assert!(with.loaded(span.clone()) == without.loaded(span), "they differ after {start}");
    }
}

fn damage_is_found() {
    let kernel = link("vmlinux", &[PADDED]);
    let (old, new) = (read(&kernel), Elf::read(&scrambled(&kernel, 1, &[])));
    let (input, output) = (Image::parse(&old).unwrap(), Image::parse(&new.bytes).unwrap());
    let verdict = |offset: u64, bytes: &[u8]| {
        let mut damaged = new.bytes.clone();
        damaged[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        match verify(&input, &Image::parse(&damaged).unwrap()) {
            Err(Error::Broken { rule, .. }) => Some(rule),
            Err(Error::Unproved(all)) => Some(all[0].rule),
            other => other.map(|_| None).unwrap(),
        }
    };
    let undone = |span: Span| verdict(output.file_offset(span.start).unwrap(), input.read(span).unwrap());
    let addr = |name: &str| Addr(new.symbol(name).start);

    let sections = [
        "___bug_table",
        "___ex_table",
        "_static_call_sites",
        "_mcount_loc",
        "_kprobe_blacklist",
        "_runtime_ptr_limit",
        "_runtime_mask_limit",
    ];
    let lists = [
        "alt_instructions",
        "parainstructions",
        "return_sites",
        "retpoline_sites",
        "call_sites",
        "smp_locks",
        "ibt_endbr_seal",
    ];
    let sections = sections.map(|name| [format!("__start{name}"), format!("__stop{name}")]);
    for [start, end] in sections.into_iter().chain(lists.map(|name| [format!("__{name}"), format!("__{name}_end")])) {
        assert_eq!(undone(Span::new(addr(&start), addr(&end))), Some(Rule::Entry), "{start}");
    }
    let keys = Span::new(addr("__start___jump_table"), addr("__stop___jump_table"));
    assert!(matches!(undone(keys), Some(Rule::Successor(_))));
    let orc = Span::new(addr("__start_orc_unwind_ip"), addr("__stop_orc_unwind"));
    assert!(matches!(undone(orc), Some(Rule::UnwindRow(_))));
    assert_eq!(undone(Span::sized(addr("kallsyms"), 32)), Some(Rule::Kallsyms));
    assert_eq!(undone(Span::sized(addr("kallsyms_num_syms"), 4)), Some(Rule::Kallsyms));
    assert_eq!(undone(Span::sized(addr("keys").offset(-16), 16)), Some(Rule::Retired));
    assert_eq!(verdict(output.file_offset(addr("counter")).unwrap(), &[1]), Some(Rule::Changed));
    let relocations = [&input, &output].map(|image| image.section(".rela.text").unwrap());
    assert_eq!(verdict(relocations[1].offset, &input.contents(relocations[0])[..240]), Some(Rule::Relocation));
}

fn other_kernels_are_refused() {
    let kernel = link("vmlinux", &[PADDED]);
    let refuses =
        |file: &Path, cause| drop(hotfold!["optimize", file, "--scramble", "1", "-o", "out"].fails_with(cause));
    let changed = |offset: u64, bytes: &[u8]| {
        let mut file = read(&kernel);
        file[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        write("changed", file)
    };
    const MACHINE_FIELD: u64 = 18;
    refuses(&changed(MACHINE_FIELD, &object::elf::EM_AARCH64.0.to_le_bytes()), "a kernel for AArch64");
    let elf = Elf::read(&kernel);
    let offset = |name| Image::parse(&elf.bytes).unwrap().file_offset(Addr(elf.symbol(name).start)).unwrap();
    for (symbol, table) in
        [("__alt_instructions", "alternatives"), ("kallsyms_markers", "kallsyms"), ("__start_orc_unwind_ip", "ORC")]
    {
        refuses(&changed(offset(symbol), &[0x55; 4]), table);
    }
    cmd!["strip", kernel, "-o", "stripped"].succeeds();
    refuses(&scratch("stripped"), "unstripped vmlinux");
    cmd!["gcc", "-c", PADDED, test_file("programs/kernel/vmlinux.S"), "-o", "module.ko"].succeeds();
    refuses(&scratch("module.ko"), "kernel module");
    refuses(&scrambled(&kernel, 1, &[]), "does not hold its original");
    hotfold!["instrument", kernel, "-o", "out"].fails_with("perf record -a");
}
