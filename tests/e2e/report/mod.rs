//! The HTML report, in a real browser.

mod browser;

use self::browser::Browser;
use crate::kit::{Trial, compile, inspect, number, read, scratch, test_file};

pub fn tests() -> Vec<Trial> {
    tests![can_be_searched_and_opened, a_bundle_has_a_view_for_each_file, is_repeatable_and_keeps_to_its_size]
}

const HOSTILE: &str = "</script><img src=x>";

fn can_be_searched_and_opened() {
    let program = compile("workload.cc", "");
    cmd!["objcopy", "--redefine-sym", format!("measure={HOSTILE}").replace("src=", "src-"), program.file].succeeds();
    // objcopy cannot spell a name with an equals sign.
    let mut bytes = read(&program.file);
    let at = bytes.windows(6).position(|part| part == b"src-x>").unwrap();
    bytes[at + 3] = b'=';
    std::fs::write(&program.file, bytes).unwrap();
    let (counts, page) = (program.train(&["train"]), scratch("report.html"));
    hotfold!["report", program.file, "-p", counts, "--skip", "Square4area", "-o", page].succeeds();
    let optimized = inspect(&program.rewrite("optimize", args!["-p", counts, "--skip", "Square4area"]).file);

    let mut browser = Browser::open(&page);
    browser.texts("#staleness .card");
    let taken = browser.texts("#headlines .card:first-child .meter > :last-child");
    let taken: Vec<f64> = taken.iter().map(|text| text.replace(',', "").parse().unwrap()).collect();
    assert_eq!(taken, ["before", "after"].map(|side| number(&optimized, &format!("taken_branches.{side}"))));
    assert_eq!(browser.texts("#pins a"), ["skipped"]);

    browser.type_into("#search", "strip AREA");
    assert_eq!(browser.texts("#functions a"), ["Strip::area(long) const"]);
    browser.type_into("#search", "<img");
    assert_eq!(browser.texts("#functions a"), [HOSTILE]);
    // Of its 2,000 calls, 27 never get past a callee that throws.
    assert_eq!(browser.texts("#functions td:nth-child(3)"), ["1,973"]);
    browser.click("#functions a");
    assert_eq!(browser.texts("dialog[open] h2"), [HOSTILE]);
    for side in ["before", "after"] {
        assert!(browser.texts(&format!("dialog .{side} .title"))[0].ends_with("1,973×"));
        assert!(browser.texts(&format!("dialog .{side} .mnemonic")).contains(&"ret".into()));
    }
    browser.click("dialog .tabs button:last-child");
    browser.click("dialog .before .block");
    assert!(browser.texts("dialog .after .block.chosen b")[0] == "+0x0");
    assert_eq!(browser.evaluate("document.querySelectorAll('img, .mnemonic').length"), 0);
    assert!(browser.complaints.is_empty(), "{:#?}", browser.complaints);
    assert_eq!(browser.requests, [format!("file://{}", page.display())]);
}

fn a_bundle_has_a_view_for_each_file() {
    cmd![test_file("programs/application/build"), "<b>"].succeeds();
    hotfold!["tune", "-o", "fast", "--", "<b>/bin/launcher", "25"].succeeds();
    hotfold!["report", "fast", "-o", "report.html"].succeeds();
    let mut browser = Browser::open(&scratch("report.html"));
    browser.texts("#headlines .card");
    assert!(browser.texts("#files td").contains(&"the kernel".into()));
    let other = browser.texts("#files a")[0].clone();
    assert!(other.contains("<b>") && browser.texts("#name") == browser.texts("#files strong"));
    browser.click("#files a");
    browser.texts("#files a[href='?file=0']");
    browser.texts("#headlines .card");
    assert_eq!(browser.texts("#name"), [other]);
    browser.click("#functions a");
    assert!(!browser.texts("dialog .after .title").is_empty());
    assert!(browser.complaints.is_empty(), "{:#?}", browser.complaints);
}

fn is_repeatable_and_keeps_to_its_size() {
    let program = compile("workload.cc", "static");
    let counts = program.train(&["judge"]);
    let report = |options: &[&str]| {
        let said = hotfold!["report", program.file, "-p", counts, "-o", "page"].args(options).succeeds().stderr;
        (read(scratch("page")), said)
    };
    let (whole, said) = report(&["-j", "1"]);
    assert!(whole == report(&["-j", "5"]).0 && !said.contains("--max-size"));
    let limit = whole.len() - 100;
    let (cut, said) = report(&["--max-size", &(limit as f64 / 1e6).to_string()]);
    assert!(cut.len() <= limit && said.contains("--max-size"), "{said}");
}
