//! Finds each function of an old build in the new one.
//!
//! Names come first. The rest are found in rounds, from the surest to the most doubtful, by what they hold and by
//! where they stand: who calls them, and what was linked next to them. Every pair that a round finds is evidence in
//! the next, so in two stripped files the pairing spreads from a few distinctive functions to the plainest.
//!
//! Cost: there is a fixed number of rounds, and each compares a missing function with a few candidates only: the holders of
//! its rare tokens, the callees at matched call sites, and the functions near its expected address.

use std::collections::BTreeMap;

use hotfold_base::Addr;
use hotfold_program::{FunctionId, Program};
use hotfold_records::Shape;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Graph, Token, callee_token, set, token};
use super::shapes::{has_same_graph, paired_calls, shape_of};
use super::summary::Summary;
use super::{blocks, names};
use crate::Build;

/// The score that each round asks for, and by how much it must beat the next candidate's.
const ROUNDS: [(f32, f32); 7] =
    [(0.8, 0.1), (0.8, 0.1), (0.7, 0.1), (0.6, 0.05), (0.6, 0.05), (0.5, 0.03), (0.45, 0.01)];
/// What the evidence adds to the likeness of two functions' contents, which runs from 0 to 1.
const SAME_CODE: f32 = 0.15;
const SAME_CALL_SITES: f32 = 0.5;
const SAME_NAME: f32 = 0.6;
/// The bonus for each matched neighbour at its old distance. It halves with every doubling of the error in that distance.
const SAME_PLACE: f32 = 0.2;
const PLACE_TOLERANCE: f32 = 512.0;
/// How many functions around the expected place are candidates.
const NEARBY: usize = 3;
/// A token that more functions than this hold is too common to suggest candidates.
const MAX_HOLDERS: usize = 40;
/// How many of the candidates that tokens suggest are examined.
const MAX_FOUND: usize = 8;

/// The address in the new build of functions and import stubs of the old.
#[derive(Default)]
pub(super) struct Counterparts {
    addresses: BTreeMap<Addr, Addr>,
    /// In the same build, every address is its own counterpart.
    is_same_build: bool,
}

impl Counterparts {
    pub fn find(build: &Build, program: &Program, is_same_build: bool) -> Self {
        if is_same_build {
            return Self { is_same_build, ..Self::default() };
        }
        let mut found = Self::by_name(build, program);
        let missing = build.functions.values().filter(|function| found.of(function.shape.addr).is_none());
        let missing: Vec<_> = missing.map(|function| &function.shape).collect();
        if !missing.is_empty() {
            Search::new(build, program, &missing, &found).run(&mut found);
        }
        found
    }

    pub fn of(&self, old: Addr) -> Option<Addr> {
        if self.is_same_build { Some(old) } else { self.addresses.get(&old).copied() }
    }

    /// A name must be unique on both sides. Local functions that share one are told apart by their contents.
    fn by_name(build: &Build, program: &Program) -> Self {
        let functions = build.functions.values().map(|function| (function.shape.name.as_bytes(), function.shape.addr));
        let old: Vec<_> = functions.chain(build.names.iter().map(|(&addr, name)| (name.as_bytes(), addr))).collect();
        let symbols = [program.image.symbols(), program.image.dynamic_symbols()].concat();
        let symbols =
            symbols.iter().filter(|symbol| symbol.is_function() && program.function_starting_at(symbol.addr).is_some());
        let new: Vec<_> = symbols.map(|symbol| (symbol.name, symbol.addr)).collect();

        let mut found = Self::default();
        // A library calls its own functions through stubs, which have the same names.
        let stubs = unique(program.imports.iter().map(|import| (import.name, import.stub)));
        for (&addr, name) in build.names.iter().filter(|(addr, _)| !build.functions.contains_key(addr)) {
            found.addresses.extend(stubs.get(name.as_bytes()).copied().flatten().map(|stub| (addr, stub)));
        }
        found.join(&old, &new, |name| name);
        let taken: FxHashSet<_> = found.addresses.values().copied().collect();
        found.join(&old, &new.into_iter().filter(|(_, addr)| !taken.contains(addr)).collect::<Vec<_>>(), names::stem);
        found
    }

    fn join<'a, Key: std::hash::Hash + Eq>(
        &mut self,
        old: &[Named<'a>],
        new: &[Named<'a>],
        key: impl Fn(&'a [u8]) -> Key,
    ) {
        let with_key = |&(name, addr): &Named<'a>| (!name.is_empty()).then(|| (key(name), addr));
        let old = unique(old.iter().filter(|(_, addr)| self.of(*addr).is_none()).filter_map(with_key));
        if !old.is_empty() {
            let new = unique(new.iter().filter_map(with_key).filter(|(key, _)| old.contains_key(key)));
            self.addresses.extend(old.iter().filter_map(|(key, &addr)| addr.zip(*new.get(key)?)));
        }
    }

    /// Where a function would be, by the nearest pair on either side of it.
    fn expected_places(&self, old: Addr) -> impl Iterator<Item = Addr> {
        let neighbours = [self.addresses.range(..old).next_back(), self.addresses.range(old + 1..).next()];
        neighbours.into_iter().flatten().map(move |(&from, &to)| to + (old - from))
    }
}

type Named<'a> = (&'a [u8], Addr);

/// The address of each key; none for a key that has several.
fn unique<Key: std::hash::Hash + Eq>(entries: impl Iterator<Item = (Key, Addr)>) -> FxHashMap<Key, Option<Addr>> {
    let mut map = FxHashMap::<Key, Option<Addr>>::default();
    for (key, addr) in entries {
        map.entry(key).and_modify(|sole| *sole = sole.filter(|&sole| sole == addr)).or_insert(Some(addr));
    }
    map
}

struct Search<'a> {
    build: &'a Build,
    program: &'a Program<'a>,
    missing: Vec<(Addr, Summary)>,
    /// For each function of the new build; none once it has a counterpart.
    free: Vec<Option<Summary>>,
    /// For each token of a missing function, the unpaired functions of the new build that hold it.
    holders: FxHashMap<Token, Vec<FunctionId>>,
    /// For each old callee: the functions that the new build calls at the matching call sites, and at how many sites.
    votes: BTreeMap<Addr, BTreeMap<Addr, u32>>,
    has_voted: FxHashSet<Addr>,
}

impl<'a> Search<'a> {
    fn new(build: &'a Build, program: &'a Program<'a>, missing: &[&Shape], found: &Counterparts) -> Self {
        let missing: Vec<_> = missing.par_iter().map(|shape| (shape.addr, Summary::new(shape))).collect();
        let taken: FxHashSet<_> = found.addresses.values().collect();
        let summary = |id: FunctionId| {
            (!taken.contains(&program.functions[id].span.start)).then(|| Summary::new(&shape_of(program, id)))
        };
        let free: Vec<_> = program.function_ids().map(summary).collect();

        let mut holders: FxHashMap<_, _> =
            missing.iter().flat_map(|(_, old)| tokens(old)).map(|token| (token, Vec::new())).collect();
        for (summary, id) in free.iter().zip(0..).filter_map(|(summary, id)| Some((summary.as_ref()?, FunctionId(id))))
        {
            for token in tokens(summary) {
                holders.get_mut(&token).filter(|ids| ids.len() <= MAX_HOLDERS).into_iter().for_each(|ids| ids.push(id));
            }
            for &callee in &summary.callees {
                holders.entry(callee_token(callee)).or_default().push(id);
            }
        }
        holders.retain(|_, ids| (1..=MAX_HOLDERS).contains(&ids.len()));
        Self { build, program, missing, free, holders, votes: BTreeMap::new(), has_voted: FxHashSet::default() }
    }

    fn run(mut self, found: &mut Counterparts) {
        for (least, margin) in ROUNDS {
            self.vote(found);
            let known: FxHashSet<_> = found.addresses.values().copied().collect();
            let best = self.missing.par_iter().filter_map(|(addr, old)| {
                let (score, lead, id) = self.best(*addr, old, found, &known)?;
                (score >= least && lead >= margin).then_some((score, *addr, id))
            });
            let mut best: Vec<_> = best.collect();
            best.sort_by(|a, b| b.0.total_cmp(&a.0));
            for (_, addr, id) in best {
                if self.free[id.index()].take().is_some() {
                    found.addresses.insert(addr, self.program.functions[id].span.start);
                }
            }
            self.missing.retain(|(addr, _)| found.of(*addr).is_none());
        }
        self.vote(found);
    }

    /// Collects votes from the call sites of newly paired functions. A callee that never ran has no other evidence.
    fn vote(&mut self, found: &mut Counterparts) {
        let shapes = self.build.functions.values().map(|function| &function.shape);
        let voters: Vec<_> =
            shapes.filter(|shape| found.of(shape.addr).is_some() && self.has_voted.insert(shape.addr)).collect();
        let votes: Vec<_> = voters.par_iter().filter_map(|shape| self.votes_of(shape, found)).collect();
        for (old, new) in votes.into_iter().flatten() {
            *self.votes.entry(old).or_default().entry(new).or_default() += 1;
        }
        for (&old, votes) in self.votes.iter().filter(|(old, _)| !self.build.functions.contains_key(old)) {
            let total: u32 = votes.values().sum();
            if let Some((&new, _)) = votes.iter().find(|(_, count)| 3 * **count > 2 * total) {
                found.addresses.entry(old).or_insert(new);
            }
        }
    }

    fn votes_of(&self, old: &Shape, found: &Counterparts) -> Option<Vec<(Addr, Addr)>> {
        let is_missing = |callee: Addr| found.of(callee).is_none();
        old.calls.iter().find(|site| site.callee.is_some_and(is_missing))?;
        let new = shape_of(self.program, self.program.function_starting_at(found.of(old.addr)?)?);
        let known: FxHashSet<_> = old.calls.iter().filter_map(|site| found.of(site.callee?)).collect();
        let sites = if has_same_graph(old, &new) {
            old.calls.iter().zip(&new.calls).collect()
        } else {
            let new_graph = Graph::new(&new, |callee| known.get(&callee).copied());
            paired_calls(old, &new, &blocks::pair(&Graph::new(old, |callee| found.of(callee)), &new_graph))
        };
        let callees = sites.into_iter().filter_map(|(old, new)| old.callee.zip(new.callee));
        Some(callees.filter(|&(old, new)| is_missing(old) && !known.contains(&new)).collect())
    }

    /// The best candidate's score, its lead over the next, and its id.
    fn best(
        &self,
        addr: Addr,
        old: &Summary,
        found: &Counterparts,
        known: &FxHashSet<Addr>,
    ) -> Option<(f32, f32, FunctionId)> {
        let callees = set(old.callees.iter().filter_map(|&callee| found.of(callee)).map(callee_token));
        let (places, votes): (Vec<_>, _) = (found.expected_places(addr).collect(), self.votes.get(&addr));
        let score = |id: FunctionId| {
            let (new, start) = (self.free[id.index()].as_ref()?, self.program.functions[id].span.start);
            let new_callees =
                set(new.callees.iter().filter(|callee| known.contains(callee)).copied().map(callee_token));
            let nearness = |place: &Addr| PLACE_TOLERANCE / (PLACE_TOLERANCE + place.0.abs_diff(start.0) as f32);
            let backing =
                votes.and_then(|votes| Some(*votes.get(&start)? as f32 / (votes.values().sum::<u32>() as f32 + 0.5)));
            let evidence = SAME_CODE * f32::from(old.hash == new.hash)
                + SAME_CALL_SITES * backing.unwrap_or(0.0)
                + SAME_NAME * old.name_likeness(new).map_or(0.0, |likeness| likeness - 0.25)
                + SAME_PLACE * places.iter().map(nearness).sum::<f32>();
            Some((old.likeness(&callees, new, &new_callees) + evidence, id))
        };
        let mut candidates = self.holding(tokens(old).chain(callees.iter().copied()));
        candidates.extend(
            votes.into_iter().flat_map(BTreeMap::keys).filter_map(|&new| self.program.function_starting_at(new)),
        );
        for &place in &places {
            let at = self.program.functions.partition_point(|function| function.span.start < place);
            candidates.extend((at.saturating_sub(NEARBY)..self.free.len().min(at + NEARBY)).map(FunctionId::new));
        }
        candidates.sort_unstable();
        candidates.dedup();
        let mut scores: Vec<_> = candidates.into_iter().filter_map(score).collect();
        scores.sort_by(|a, b| b.0.total_cmp(&a.0));
        let &(best, id) = scores.first()?;
        Some((best, best - scores.get(1).map_or(0.0, |next| next.0), id))
    }

    /// The free functions that have the most of these tokens, and the rarest.
    fn holding(&self, tokens: impl Iterator<Item = Token>) -> Vec<FunctionId> {
        let mut scores = FxHashMap::<FunctionId, usize>::default();
        for ids in tokens.filter_map(|token| self.holders.get(&token)) {
            for &id in ids.iter().filter(|id| self.free[id.index()].is_some()) {
                *scores.entry(id).or_default() += 4 * MAX_HOLDERS / ids.len();
            }
        }
        let mut ranked: Vec<_> = scores.into_iter().collect();
        ranked.sort_unstable_by_key(|&(id, score)| (std::cmp::Reverse(score), id));
        ranked.into_iter().take(MAX_FOUND).map(|(id, _)| id).collect()
    }
}

fn tokens(summary: &Summary) -> impl Iterator<Item = Token> {
    let name = token([summary.words.iter().copied().map(u64::from).sum(), 0]);
    [&summary.anchors, &summary.blocks, &summary.words]
        .into_iter()
        .flatten()
        .copied()
        .chain([token([summary.hash, 1]), name])
}
