//! One sweep over all the old code, for the facts that no single proof can see.

use hotfold_base::{Addr, Span};
use hotfold_elf::unwind::Frames;
use hotfold_elf::{RelocationKind, Section, Symbol};
use hotfold_isa::{Flags, Flow, Insn, Operation, Reference, Role};
use rayon::prelude::*;

use crate::arrivals::Arrivals;
use crate::identity::named_sections;
use crate::{Error, Files};

/// How many instructions may lie between the two halves of an address.
const PAIRING_DISTANCE: usize = 8;

#[derive(Default)]
pub(crate) struct Survey {
    /// The code, cut where each function starts, so each takes in the gap after it.
    /// Sorted, as are the other lists of addresses.
    pub functions: Vec<Span>,
    /// The starts of functions, the ends of named sections and the `watched` addresses, if code or data has them as a value.
    pub pointed_at: Vec<Addr>,
    /// The flags that are read straight after a call, with its target if it is direct.
    pub returned_flags: Vec<(Option<Addr>, Flags)>,
    /// Where only a computed jump can lead, each after the start of its function.
    pub cases: Vec<(Addr, Addr)>,
    pub exclusive_stores: Vec<Addr>,
}

impl Survey {
    /// Has `arrivals` check each function on the way, which saves a second sweep. `watched` is sorted.
    pub fn take(
        files: &Files,
        frames: &Frames,
        symbols: &[Symbol],
        arrivals: &Arrivals,
        watched: &[Addr],
    ) -> Result<Self, Error> {
        let functions = symbols.iter().filter(|symbol| symbol.is_function()).map(|symbol| symbol.addr);
        let functions =
            cut_at(&files.input.code(), functions.chain(frames.fdes.iter().map(|fde| fde.span.start)).collect());
        let code =
            Span::new(functions.first().map_or(Addr(0), |it| it.start), functions.last().map_or(Addr(0), |it| it.end));
        let end = watched.last().map_or(code.end, |&last| code.end.max(last + 1));
        let ends: Vec<_> = named_sections(files.input).iter().map(|section| section.end).collect();
        let is_notable = |addr: &Addr| {
            code.contains(*addr) && functions.binary_search_by_key(addr, |function| function.start).is_ok()
                || ends.contains(addr)
                || watched.last().is_some_and(|last| (watched[0]..=*last).contains(addr))
                    && watched.binary_search(addr).is_ok()
        };

        let parts = functions.par_chunks(1 << 8).map(|functions| {
            let (mut part, mut insns) = (Self::default(), Vec::new());
            for &function in functions {
                insns.clear();
                let described = frames.covering(function.start).map(|fde| fde.span);
                let code = files.input.read(without_padding(files, function, described)).unwrap_or_default();
                files.isa.decode_each(code, function.start, &mut insns);
                arrivals.check_function(function, described.is_some(), &insns)?;
                // What has no unwind entry and does not decode is data.
                let sure = described.map_or(&insns[..], |span| span.select(&insns, |insn| insn.addr));
                if sure.iter().all(|insn| insn.flow != Flow::Invalid) {
                    part.add(files, sure, end, is_notable);
                }
            }
            Ok(part)
        });
        let mut survey = Self::default();
        for part in parts.collect::<Vec<Result<_, Error>>>() {
            let part = part?;
            survey.pointed_at.extend(part.pointed_at);
            survey.returned_flags.extend(part.returned_flags);
            survey.cases.extend(part.cases);
            survey.exclusive_stores.extend(part.exclusive_stores);
        }
        survey.pointed_at.par_extend(stored_addresses(files)?.into_par_iter().filter(is_notable));
        survey.pointed_at.par_sort_unstable();
        survey.pointed_at.dedup();
        Ok(Self { functions, ..survey })
    }

    /// No address from `end` on is notable.
    fn add(&mut self, files: &Files, insns: &[Insn], end: Addr, is_notable: impl Fn(&Addr) -> bool) {
        let mut live = Flags::NONE;
        for (index, insn) in insns.iter().enumerate().rev() {
            if insn.is_call() && !live.is_empty() {
                self.returned_flags.push((insn.destination(), live));
            }
            live = if matches!(insn.flow, Flow::Next | Flow::Branch) {
                (live - insn.flags.overwrites) | insn.flags.reads
            } else {
                Flags::NONE
            };
            match insn.reference {
                Reference::Address => self.pointed_at.extend(Some(insn.target).filter(&is_notable)),
                Reference::Page if insn.target < end => {
                    self.pointed_at.extend(completed(files, &insns[index..]).filter(&is_notable))
                }
                _ if insn.immediate == 0 || files.input.position_independent => {}
                _ => self.pointed_at.extend(Some(Addr(insn.immediate)).filter(&is_notable)),
            }
        }
        if insns.iter().any(|insn| insn.flow == Flow::IndirectJump) {
            let mut targets: Vec<_> = insns.iter().filter_map(Insn::destination).collect();
            targets.sort_unstable();
            let code: Vec<_> = insns.iter().filter(|insn| insn.role != Role::Nop).collect();
            let unreached = code.array_windows().filter(|[before, insn]| {
                !before.continues() && Span::new(before.end(), insn.end()).select(&targets, |&to| to).is_empty()
            });
            self.cases.extend(unreached.map(|[_, case]| (insns[0].addr, case.addr)));
        }
        self.exclusive_stores.extend(insns.iter().filter(|insn| insn.role == Role::Commits).map(|insn| insn.addr));
    }
}

/// `function` without the gap after what is `described`, if that holds only traps.
fn without_padding(files: &Files, function: Span, described: Option<Span>) -> Span {
    let end = described.map_or(function.end, |described| described.end.min(function.end));
    let (gap, trap) = (files.input.read(Span::new(end, function.end)), files.isa.conventions().trap);
    if gap.is_some_and(|gap| gap.chunks(trap.len()).all(|it| it == trap)) {
        Span::new(function.start, end)
    } else {
        function
    }
}

/// The address whose page the first of `insns` forms.
fn completed(files: &Files, insns: &[Insn]) -> Option<Addr> {
    let effect = |insn: &Insn| files.isa.effect(insn, files.input.bytes_from(insn.addr));
    let page = effect(&insns[0]).writes;
    let user =
        insns[1..].iter().take(PAIRING_DISTANCE).map(effect).find(|it| it.reads.with(it.writes).overlaps(page))?;
    match user.operation {
        Operation::Offset { from, by, .. } if page.contains(from) => Some(insns[0].target.offset(by)),
        _ => None,
    }
}

/// Every value in the data that may be an address in the file.
fn stored_addresses(files: &Files) -> Result<Vec<Addr>, Error> {
    let input = files.input;
    if input.position_independent {
        let relative =
            input.relocations()?.into_iter().filter(|relocation| relocation.kind == RelocationKind::Relative);
        return Ok(relative.map(|relocation| Addr(relocation.addend)).collect());
    }
    let is_data =
        |section: &&Section| section.is_loaded() && !section.is_code() && !section.name.starts_with(b".eh_frame");
    let data = input.sections.iter().filter(is_data).filter(|section| section.addr.0.is_multiple_of(8));
    let (words, span) = (data.flat_map(|section| input.contents(section).as_chunks().0), input.span());
    Ok(words.map(|&word| Addr(u64::from_le_bytes(word))).filter(|&addr| span.contains(addr)).collect())
}

/// Cuts `code` at each of `starts`, where an instruction is known to begin.
pub(crate) fn cut_at(code: &[Span], mut starts: Vec<Addr>) -> Vec<Span> {
    starts.extend(code.iter().map(|span| span.start));
    starts.sort_unstable();
    starts.dedup();
    let cut = |span: &Span| {
        let starts = span.select(&starts, |&start| start);
        let ends = starts.iter().copied().skip(1).chain([span.end]);
        starts.iter().zip(ends).map(|(&start, end)| Span::new(start, end))
    };
    code.iter().flat_map(cut).collect()
}
