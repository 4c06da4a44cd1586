//! Finds the debug information of an input, wherever it is kept, and writes that of an output in the same way.

use std::ffi::OsString;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotfold_base::{Reader, Span, Writer, hex};
use hotfold_debug::{Changes, MINI_SECTION, Output, Paths, Updated};
use hotfold_elf::write::{Symbols, Unloaded, add_unloaded, debug_file, object_file, symbols_for};
use hotfold_elf::{Image, Note, abi};
use hotfold_records::{AddressMap, Stats, StoredMap, Tallied};

use crate::Progress;
use crate::attributes::Attributes;
use crate::files::{Input, cannot_write, directory_of};
use crate::pending::Pending;

const LINK_SECTION: &str = ".gnu_debuglink";
const SYSTEM_DIRECTORY: &str = "/usr/lib/debug";
/// Lists more directories that are laid out like the system's.
const DIRECTORIES_VARIABLE: &str = "HOTFOLD_DEBUG_PATH";

/// The debug file that belongs to `program`, which lies at `path`, if it has no debug information of its own.
pub(crate) fn find_file(program: &Image, path: &Path) -> Option<Input> {
    if program.sections.iter().any(|section| section.name.ends_with(b"debug_info") && section.has_bytes()) {
        return None;
    }
    let listed = std::env::var_os(DIRECTORIES_VARIABLE).unwrap_or_default();
    let mut roots: Vec<_> = std::env::split_paths(&listed).filter(|root| !root.as_os_str().is_empty()).collect();
    roots.push(SYSTEM_DIRECTORY.into());

    let (id, link) = (program.build_id().map(hex), link_of(program));
    let by_id = id
        .iter()
        .flat_map(|id| roots.iter().map(|root| root.join(format!(".build-id/{}/{}.debug", &id[..2], &id[2..]))));
    let homes = [path.canonicalize().ok(), std::path::absolute(path).ok()].into_iter().flatten();
    let directories = homes.map(|path| directory_of(&path).to_owned()).flat_map(|home| {
        let mirrored: Vec<_> = roots.iter().map(|root| root.join(home.strip_prefix("/").unwrap_or(&home))).collect();
        [home.join(".debug"), home].into_iter().chain(mirrored)
    });
    let by_link = directories.filter_map(|directory| Some(directory.join(link?.0)));
    by_id.chain(by_link).filter_map(|path| Input::open(&path).ok()).find(|file| {
        let Ok(sections) = Unloaded::all(file.bytes()) else { return false };
        let matches = match program.build_id().zip(build_id(&sections)) {
            Some((own, its)) => own == its,
            None => link.is_some_and(|link| link.1 == crc32fast::hash(file.bytes())),
        };
        matches && file.bytes() != program.bytes
    })
}

/// The file name and the checksum in the debug link.
fn link_of<'a>(program: &Image<'a>) -> Option<(&'a Path, u32)> {
    let contents = program.contents(program.section(LINK_SECTION)?);
    let name = Path::new(str::from_utf8(Reader::new(contents).c_string().ok()?).ok()?);
    Some((name.file_name()?.as_ref(), u32::from_le_bytes(*contents.last_chunk()?)))
}

fn build_id<'a>(sections: &'a [Unloaded]) -> Option<&'a [u8]> {
    let notes = sections.iter().filter(|section| section.header.kind == abi::SHT_NOTE);
    let mut notes = notes.flat_map(|section| Note::all(&section.bytes, section.header.align));
    notes.find(|note| note.owner == b"GNU" && note.kind == abi::NT_GNU_BUILD_ID.0).map(|note| note.contents)
}

/// `program` with the symbols of its debug file, unless that has none.
pub(crate) fn with_symbols(program: &Image, debug: &Input) -> Result<Option<Vec<u8>>> {
    let symbols = symbols_for(program, &Unloaded::all(debug.bytes()).with_context(|| debug.name())?);
    Ok((!symbols.is_empty()).then(|| add_unloaded(program.bytes.to_vec(), symbols, Symbols::Keep)).transpose()?)
}

/// The debug sections of the original that `input` stands for.
pub(crate) fn sections_of(input: &Input) -> Result<Vec<Unloaded<'_>>> {
    let holder = input.debug_file.as_deref().unwrap_or(input);
    let mut sections = Unloaded::all(holder.stored_bytes()).with_context(|| holder.name())?;
    sections.retain(|section| section.header.is_debug() && section.header.has_bytes());
    sections.retain(|section| ![LINK_SECTION, MINI_SECTION].map(str::as_bytes).contains(&section.header.name));
    if Image::parse(input.stored_bytes())?.section(AddressMap::SECTION).is_some() {
        sections = hotfold_debug::original_sections(sections).with_context(|| holder.name())?;
    }
    Ok(sections)
}

/// The counts of `functions` by source line, as LLVM reads them.
pub(crate) fn source_profile(input: &Input, mut functions: Vec<Tallied>) -> Result<String> {
    functions.sort_by_key(|function| function.shape.addr);
    let text = hotfold_debug::source_profile(&sections_of(input)?, &input.image()?, &input.path, &functions);
    let text = text.with_context(|| input.name())?;
    let way_out = "build it with -g, or -gline-tables-only -fdebug-info-for-profiling, and keep any .dwo files";
    ensure!(!text.is_empty(), "{}: no function that ran has debug information; {way_out}", input.name());
    Ok(text)
}

/// An output, and the files that belong beside it.
pub(crate) struct Described {
    pub program: Vec<u8>,
    pub companions: Vec<Companion>,
}

pub(crate) struct Companion {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    /// Of the file that it succeeds.
    pub model: Metadata,
}

impl Companion {
    pub fn write(&self) -> Result<()> {
        std::fs::create_dir_all(directory_of(&self.path)).with_context(|| cannot_write(&self.path))?;
        Pending::holding(&self.path, &self.bytes, &Attributes::permissions(&self.model))?.commit().map(drop)
    }
}

/// Gives `program`, which was made from `input` and will be written to `path`, its debug information.
pub(crate) fn describe(
    input: &Input,
    program: Vec<u8>,
    changes: &Changes,
    path: &Path,
    progress: &dyn Progress,
) -> Result<Described> {
    let (original, output) = (input.image()?, Image::parse(&program)?);
    let (map, name) = (address_map_of(&output)?, path.file_name().unwrap_or_default());
    let map = map.view();
    let warn = |message: &str| progress.warn(&format!("{}: {message}", path.display()));
    let split_units = &std::path::absolute(path)?.with_added_extension("split");
    let written = Output { image: &output, map: &map, changes };
    let updated = sections_of(input).and_then(|sections| {
        let name = || input.debug_file.as_deref().unwrap_or(input).name();
        hotfold_debug::update(sections, &original, Paths { input: &input.path, split_units }, written, &mut |message| {
            warn(&message)
        })
        .with_context(name)
    });
    let Updated { sections, package, split_files } =
        updated.inspect_err(|error| warn(&format!("it gets no debug information: {error:#}"))).unwrap_or_default();

    sframe_gap(&original, &output, &map).iter().for_each(|gap| warn(gap));
    let stored = Image::parse(input.stored_bytes())?;
    let earlier = address_map_of(&stored).ok();
    let earlier = earlier.as_ref().map(StoredMap::view);
    let mut own = Vec::from_iter(hotfold_debug::probe_notes(&stored, earlier.as_ref(), &map)?);
    let mini = hotfold_debug::mini_debug_info((&stored, earlier.as_ref()), &original, written);
    let mini = mini.inspect_err(|error| warn(&format!("{MINI_SECTION} is left out: {error}"))).unwrap_or_default();
    // Tools that find a `.symtab` look for no other.
    let is_stripped = stored.symbols().is_empty() && (mini.is_some() || input.debug_file.is_some());
    let symbols = if is_stripped { Symbols::Strip } else { Symbols::Keep };

    let mut companions = Vec::new();
    for (path, sections) in split_files {
        companions.push(Companion { path, bytes: object_file(&output, sections)?, model: input.metadata.clone() });
    }
    if !package.is_empty() {
        let (bytes, path) =
            (object_file(&output, package)?, companion(path, ".dwp", &input.path.with_added_extension("dwp")));
        if path.file_stem() != Some(name) {
            warn(&format!(
                "to spare the input's, its split units are in {}; debuggers look for them in {}.dwp",
                path.display(),
                name.display()
            ));
        }
        companions.push(Companion { path, bytes, model: input.metadata.clone() });
    }

    let Some(old_file) = &input.debug_file else {
        if let Some((name, _)) = link_of(&original).filter(|_| sections.is_empty())
            && wants_debug_file(&output)
        {
            let places = format!("beside the input or under ${DIRECTORIES_VARIABLE}");
            warn(&format!("it gets no debug file, since {} was not found {places}", name.display()));
        }
        own.extend(sections.into_iter().chain(mini));
        let program = if own.is_empty() { program } else { add_unloaded(program, own, symbols)? };
        return Ok(Described { program, companions });
    };
    let (file, file_path) = (
        debug_file(&output, [own.clone(), sections].into_iter().flatten().collect())?,
        companion(path, ".debug", &old_file.path),
    );
    let mut link = file_path.file_name().unwrap_or_default().as_encoded_bytes().to_vec();
    link.push(0);
    link.pad_to(4);
    link.u32(crc32fast::hash(&file));
    let mut link = Unloaded::new(LINK_SECTION, link);
    link.header.align = 4;
    own.extend([link].into_iter().chain(mini));
    let program = add_unloaded(program, own, symbols)?;
    companions.push(Companion { path: file_path, bytes: file, model: old_file.metadata.clone() });
    Ok(Described { program, companions })
}

/// Whether the user has asked for a debug file for `output`, by saying where to look. Nobody ships an instrumented copy.
fn wants_debug_file(output: &Image) -> bool {
    let mode = stats_of(output).and_then(|stats| stats.get::<String>("mode"));
    let is_asked_for = std::env::var_os(DIRECTORIES_VARIABLE).is_some_and(|listed| !listed.is_empty());
    is_asked_for && mode.as_deref() != Some("instrumented")
}

fn stats_of(output: &Image) -> Option<Stats> {
    Stats::parse(output.contents(output.section(Stats::SECTION)?)).ok()
}

/// Says so if `.sframe` lacks the copy of a function that it describes.
fn sframe_gap(original: &Image, output: &Image, map: &AddressMap) -> Option<String> {
    original.section(".sframe")?;
    let [Some(old), Some(new)] = [original, output].map(hotfold_rewrite::sframe_code) else {
        return Some(".sframe lacks the copies, since hotfold cannot read it".into());
    };
    let has = |code: &[Span], addr| Span::find(code, addr, |&span| span).is_some();
    let lacking = map.fragments.iter().filter(|it| has(&old, it.function) && !has(&new, it.span.start)).count();
    (lacking > 0).then(|| format!(".sframe lacks {lacking} of the copies, whose frames it cannot describe"))
}

pub(crate) fn address_map_of(output: &Image) -> Result<StoredMap> {
    let section = output.section(AddressMap::SECTION).context("hotfold did not write this file")?;
    Ok(StoredMap::parse(output.contents(section))?)
}

/// `path` with `suffix`, unless that names the input's own file `spared`.
fn companion(path: &Path, suffix: &str, spared: &Path) -> PathBuf {
    let with = |infix: &str| PathBuf::from(OsString::from_iter([path.as_os_str(), infix.as_ref(), suffix.as_ref()]));
    let is_taken = with("").canonicalize().is_ok_and(|taken| spared.canonicalize().is_ok_and(|spared| spared == taken));
    with(if is_taken { ".hotfold" } else { "" })
}
