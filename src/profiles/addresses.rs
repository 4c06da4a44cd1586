//! Other tools' profiles, which need the binary. They are added up by address, and attributed to blocks once.

use std::cell::OnceCell;
use std::path::Path;

use anyhow::{Context, Result, bail};
use hotfold_formats::fdata::Fdata;
use hotfold_formats::yaml::Document;
use hotfold_formats::{OUTSIDE, Tally, parse_build_id};
use hotfold_profile::bolt::{Names, Resolved};
use hotfold_profile::{Build, Fit, Kind, Listing, Prior, Profile, translation};
use hotfold_program::Program;
use hotfold_records::BlockCounts;

use super::sources::Source;
use crate::Progress;
use crate::analyzed::Analyzed;
use crate::debug::address_map_of;
use crate::files::Input;

/// The share of a profile that may fail to fit the binary before there is a warning, and before it is refused.
const NOTABLE_MISFIT: f64 = 0.01;
const FATAL_MISFIT: f64 = 0.4;

/// The profiles of one build.
pub(super) struct Addresses<'a> {
    pub binary: &'a Path,
    pub program: &'a Program<'a>,
    pub progress: &'a dyn Progress,
    names: OnceCell<Names<'a>>,
    /// One for each [`Listing`].
    pub recorded: Tally,
    from_bolt: Tally,
    /// What the outputs that were sampled were laid out for.
    pub priors: Vec<Prior>,
    /// What needs no attributing: profiles of other builds, and the counts that outputs remember.
    others: Profile,
    /// How many recorded samples those builds have in their functions.
    placed: u128,
}

impl<'a> Addresses<'a> {
    pub fn new(binary: &'a Path, program: &'a Program<'a>, progress: &'a dyn Progress) -> Self {
        let (recorded, from_bolt, priors, others) = Default::default();
        Self { binary, program, progress, names: OnceCell::new(), recorded, from_bolt, priors, others, placed: 0 }
    }

    fn names(&self) -> &Names<'a> {
        self.names.get_or_init(|| Names::new(self.program))
    }

    /// Returns the kinds of tallies that the profile holds.
    pub fn add_fdata(&mut self, source: &Source, fdata: &Fdata) -> Result<Vec<Kind>> {
        let tally = self.of_bolt(source, self.names().resolve_fdata(fdata))?;
        Ok(add_weighted(&mut self.from_bolt, tally, source.weight))
    }

    /// One that names another build, or names none and does not fit this one, is kept for matching.
    pub fn add_yaml(&mut self, source: &Source, document: &Document) -> Result<Vec<Kind>> {
        let build_id = parse_build_id(&document.build_id).filter(|id| !id.is_empty());
        let is_own = build_id.as_ref().map(|id| is_same_code(id, &self.program.image.identity()));
        let resolved = (is_own != Some(false)).then(|| self.names().resolve_yaml(document));
        let fits = |resolved: &Resolved| is_own.is_some() || misfit(fit_of(resolved)) <= NOTABLE_MISFIT;
        if let Some(resolved) = resolved.filter(fits) {
            let tally = self.of_bolt(source, resolved)?;
            return Ok(add_weighted(&mut self.from_bolt, tally, source.weight));
        }
        let (id, build) = Build::from_yaml(document, build_id);
        let mut profile = Profile { builds: [(id, build)].into() };
        let kinds = profile.kinds();
        profile.multiply(source.weight);
        self.others.merge(profile);
        Ok(kinds)
    }

    /// Adds the counts that the output at `path` was laid out for.
    pub fn add_remembered(&mut self, source: &Source, path: &Path) -> Result<Vec<Kind>> {
        let file = Input::open(path)?;
        let image = file.image()?;
        let Some(counts) = image.section(BlockCounts::SECTION) else {
            bail!("it is a program, not a profile; only an output of `optimize` or `tune` can stand for its profile");
        };
        let stored = address_map_of(&image)?;
        let map = stored.view();
        let prior = Prior::new(BlockCounts::parse(image.contents(counts))?, &map);
        let add = |build: &mut Addresses| {
            let mut profile = Profile::from_prior(build.program, &prior);
            profile.multiply(source.weight);
            build.others.merge(profile);
            Ok(())
        };
        match map.original_id == &*self.program.image.identity() {
            true => add(self)?,
            false => self.on_other_build(&Input::original(path)?, add)?,
        }
        Ok(vec![Kind::Counts])
    }

    /// Lets `fill` add the profiles of another build, whose original `file` is.
    pub fn on_other_build(&mut self, file: &Input, fill: impl FnOnce(&mut Addresses) -> Result<()>) -> Result<()> {
        let image = file.image()?;
        let program = Analyzed::new(&image).with_context(|| file.name())?.program;
        let mut build = Addresses::new(&file.path, &program, self.progress);
        fill(&mut build)?;
        self.placed += build.attribute(&mut self.others)?;
        Ok(())
    }

    fn of_bolt(&self, source: &Source, resolved: Resolved) -> Result<Tally> {
        if resolved.tally.is_empty() && resolved.lost == 0 {
            bail!("it is empty: it has no counts");
        }
        let (fit, tally) = (fit_of(&resolved), resolved.tally);
        if let Some(warning) = self.check(fit, "in functions")? {
            self.progress.warn(&format!("{}: {warning}", source.name()));
        }
        Ok(tally)
    }

    /// Refuses a profile that mostly does not fit, and returns a warning for one that partly does not.
    fn check(&self, fit: Fit, place: &str) -> Result<Option<String>> {
        let share = misfit(fit);
        let misfit =
            format!("{:.0}% of the counts are {place} that {} does not have", share * 100.0, self.binary.display());
        if share > FATAL_MISFIT {
            bail!(
                "it is a profile of another program or build: {misfit}; give the binary that was profiled with --profiled-binary"
            );
        }
        Ok((share > NOTABLE_MISFIT).then(|| format!("{misfit}; is it the build that was profiled?")))
    }

    /// Returns how many of the recorded samples, on this build and the others, lie in a function.
    pub fn attribute(self, profile: &mut Profile) -> Result<u128> {
        let samples = |profile: &Profile| profile.functions().map(|it| it.weight(Kind::Samples)).sum::<u128>();
        let before = samples(profile);
        self.add_tally(profile, &self.recorded, Listing::Taken)?;
        let placed = self.placed + samples(profile) - before;
        self.add_tally(profile, &self.from_bolt, Listing::Edges)?;
        self.priors.iter().for_each(|prior| profile.add_prior(self.program, prior));
        profile.merge(self.others);
        Ok(placed)
    }

    fn add_tally(&self, profile: &mut Profile, tally: &Tally, listing: Listing) -> Result<()> {
        if !tally.is_empty()
            && let Some(warning) = self.check(profile.add_addresses(self.program, tally, listing), "on instructions")?
        {
            self.progress.warn(&warning);
        }
        Ok(())
    }
}

/// Returns the kinds of tallies that `tally` holds.
pub(super) fn add_weighted(sum: &mut Tally, mut tally: Tally, weight: u64) -> Vec<Kind> {
    let kinds = [(Kind::Branches, tally.branches.is_empty()), (Kind::Samples, tally.samples.is_empty())];
    tally.multiply(weight);
    if sum.is_empty() {
        *sum = tally;
    } else {
        sum.add_mapped(&tally, Some);
    }
    kinds.into_iter().filter(|&(_, is_absent)| !is_absent).map(|(kind, _)| kind).collect()
}

/// BOLT writes a profile that it has translated under the id of its output, which differs in one bit.
fn is_same_code(profiled: &[u8], own: &[u8]) -> bool {
    profiled == own || translation::is_bolt_id_of(profiled, own)
}

fn fit_of(Resolved { tally, lost }: &Resolved) -> Fit {
    let found = tally.branches.iter().filter(|((from, _), _)| *from != OUTSIDE).map(|branch| u128::from(branch.1));
    Fit { plausible: found.sum::<u128>() + u128::from(tally.samples.total()), impossible: (*lost).into() }
}

fn misfit(fit: Fit) -> f64 {
    fit.impossible as f64 / (fit.plausible + fit.impossible).max(1) as f64
}
