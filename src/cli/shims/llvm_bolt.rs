//! `llvm-bolt` and `perf2bolt`, which are one program in LLVM too.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use hotfold::{Convert, Format, Instrument, Keep, Layout, Optimize, Profiles, Progress, shims};
use regex::bytes::Regex;

use super::flags::Flags;
use super::flags::comma_list;
use super::response::read_text;
use crate::cli::shared::use_threads;
use crate::cli::terminal::Terminal;
use crate::cli::{Usage, summary};

const DEFAULT_COUNTS: &str = "/tmp/prof.fdata";
/// The output of a run that is only after a side effect, such as `-w`.
const NOWHERE: &str = "/dev/null";

pub fn run(flags: &Flags, is_perf2bolt: bool, terminal: &Terminal) -> Result<()> {
    let [input] = &flags.operands[..] else {
        bail!(Usage(format!("name exactly one program, not {:?}", flags.operands)));
    };
    let (input, output) = (Path::new(input), flags.value("o").ok_or(Usage("name the output with -o".into()))?);
    let output = Some(PathBuf::from(output)).filter(|_| output != NOWHERE);
    use_threads(number(flags, "thread-count")?.or(flags.is_on("no-threads").then_some(1)))?;
    let paths: Vec<_> = flags.values(&["data", "b", "p", "perfdata"]).map(PathBuf::from).collect();
    let mut binaries: Vec<_> = flags.values(&["profiled-binary"]).map(PathBuf::from).collect();
    binaries.extend((flags.is_on("ignore-build-id") && binaries.is_empty()).then(|| input.into()));
    let max_stale = number(flags, "stale-threshold")?.map(|percent| percent as f64);
    let profiles = (!paths.is_empty()).then_some(Profiles { paths, binaries, max_stale });
    let convert = |output, format| {
        let profiles = profiles.clone().ok_or(Usage("name the profile with -p".into()))?;
        crate::cli::convert::run(&Convert { input: input.into(), output, profiles, format }, terminal)
    };

    if let Some(yaml) = flags.value("w") {
        convert(yaml.into(), Format::Yaml)?;
    }
    let Some(output) = output else { return Ok(()) };
    if is_perf2bolt || flags.is_on("aggregate-only") {
        convert(output, format(flags)?)
    } else if flags.is_on("instrument") {
        instrument(flags, input, output, terminal)
    } else if let Some(profiles) = profiles {
        let optimize = Optimize { input: input.into(), output, layout: Layout::Profiled(profiles), keep: keep(flags)? };
        summary::say(terminal, &optimize.output, &optimize.run(terminal)?);
        Ok(())
    } else {
        shims::copy_unchanged(input, &output)?;
        terminal.warn(&format!("there is no profile (-data), so {} is a plain copy", output.display()));
        Ok(())
    }
}

fn instrument(flags: &Flags, input: &Path, output: PathBuf, terminal: &Terminal) -> Result<()> {
    let (file, keep) = (flags.value("instrumentation-file").unwrap_or(DEFAULT_COUNTS.as_ref()), keep(flags)?);
    let counts = shims::prepare_counts(input, Path::new(file), flags.is_on("instrumentation-file-append-pid"))?;
    let instrument = Instrument { input: input.into(), output, counts: Some(counts), keep, ..Instrument::default() };
    summary::say(terminal, &instrument.output, &instrument.run(terminal)?);
    terminal.say(&format!("  Its runs add to {}.", instrument.counts_path()?.display()));
    Ok(())
}

fn number(flags: &Flags, name: &str) -> Result<Option<usize>, Usage> {
    let Some(value) = flags.value(name) else { return Ok(None) };
    let number = value.to_str().and_then(|digits| digits.parse().ok());
    number.map(Some).ok_or_else(|| Usage(format!("-{name} takes a number, not {}", value.display())))
}

fn format(flags: &Flags) -> Result<Format, Usage> {
    match flags.value("profile-format").map(|format| format.to_string_lossy()).as_deref() {
        None | Some("fdata") => Ok(Format::Fdata),
        Some("yaml") => Ok(Format::Yaml),
        Some(other) => Err(Usage(format!("-profile-format takes fdata or yaml, not {other}"))),
    }
}

/// BOLT matches whole names, and calls a local function `NAME/N`. Here that stands for every function of the name.
fn keep(flags: &Flags) -> Result<Keep> {
    let listed = flags.values(&["skip-funcs"]).flat_map(comma_list);
    let mut patterns: Vec<_> = listed.map(|pattern| pattern.to_string_lossy().into_owned()).collect();
    for file in flags.values(&["skip-funcs-file"]) {
        let text = read_text(Path::new(file))?;
        let text = String::from_utf8_lossy(&text);
        let lines = text.split(['\n', '\r']).map(str::trim);
        patterns.extend(lines.filter(|line| !line.is_empty()).map(String::from));
    }
    let local_suffix = regex::Regex::new(r"/(?:[^/|()\[\]]+/)?(?:\d+|\.[*+]?|\[[\d-]+\][*+]?)")?;
    let compile = |pattern: &String| {
        let whole_name = format!("^(?:{})$", local_suffix.replace_all(pattern, ""));
        Regex::new(&whole_name).map_err(|error| Usage(format!("-skip-funcs={pattern}: {error}")))
    };
    Ok(Keep { names: patterns.iter().map(compile).collect::<Result<_, _>>()?, ..Keep::default() })
}
