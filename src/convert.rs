use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use hotfold_profile::bolt::Names;
use hotfold_profile::{Emphasis, Kind, Matched};
use hotfold_program::Program;
use hotfold_records::Tallied;

use crate::analyzed::Analyzed;
use crate::files::{Input, check_output};
use crate::pending::Pending;
use crate::profiles::Loaded;
use crate::{Profiles, Progress};

/// Merges profiles into one file.
#[derive(Clone, Debug)]
pub struct Convert {
    /// The program that they are about.
    pub input: PathBuf,
    pub output: PathBuf,
    pub profiles: Profiles,
    pub format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// hotfold's own, which merges again and fits later builds
    Hotfold,
    /// BOLT's .fdata
    Fdata,
    /// BOLT's YAML, for llvm-bolt --profile-ignore-hash
    Yaml,
    /// By source line, for clang -fprofile-sample-use; needs debug information
    LlvmSample,
}

/// What the written profile holds.
#[derive(Clone, Copy, Debug)]
pub struct Converted {
    pub functions: usize,
    /// Executed instructions, by instrumentation or branch records.
    pub instructions: u128,
    pub samples: u128,
    pub size: u64,
}

impl Convert {
    pub fn run(&self, progress: &dyn Progress) -> Result<Converted> {
        let input = Input::original(&self.input)?;
        let image = input.image()?;
        check_output(&self.output)?;
        Pending::check_spares(&self.output, &self.input)?;
        progress.phase("analyze");
        let program = Analyzed::new(&image).with_context(|| input.name())?.program;

        progress.phase("read profiles");
        let Loaded { profile, emphasis } = self.profiles.load(&self.input, &program, progress)?;
        let weight = |kind| profile.functions().map(|function| function.weight(kind)).sum::<u128>();
        let (instructions, samples) = (weight(Kind::Counts) + weight(Kind::Branches), weight(Kind::Samples));
        let functions = profile.functions().count();

        progress.phase("write");
        let mut out = Pending::create(&self.output)?;
        let written = if self.format == Format::Hotfold {
            // A profile of this very build needs no matching, which is all that could refuse it.
            let own = profile.builds.get(&image.identity()[..]).filter(|build| !build.functions.is_empty());
            if own.is_none() || self.profiles.max_stale.is_some() {
                self.profiles.matched(profile.clone(), &program, progress)?;
            }
            profile.write(&mut out.writer())
        } else if self.format == Format::LlvmSample {
            let functions = self.profiles.matched(profile, &program, progress)?.settle(&program, &emphasis);
            out.writer().write_all(crate::debug::source_profile(&input, functions)?.as_bytes())
        } else {
            let (kind, functions) =
                of_one_kind(self.profiles.matched(profile, &program, progress)?, &program, &emphasis);
            let (names, binary_name) = (Names::new(&program), self.input.file_name().unwrap_or_default());
            match self.format {
                Format::Yaml => {
                    names.to_yaml(&binary_name.to_string_lossy(), &functions, kind).write(&mut out.writer())
                }
                _ => names.to_fdata(&functions, kind).write(&mut out.writer()),
            }
        };
        Ok(Converted { functions, instructions, samples, size: out.finish(written)? })
    }
}

/// BOLT's formats hold one kind of tally. A lone kind stays raw, and a mix becomes counts.
fn of_one_kind(matched: Matched, program: &Program, emphasis: &Emphasis) -> (Kind, Vec<Tallied>) {
    match matched.kinds()[..] {
        [kind] => (kind, std::mem::take(&mut matched.by_kind()[kind as usize])),
        _ => (Kind::Counts, matched.settle(program, emphasis)),
    }
}
