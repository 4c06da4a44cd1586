use std::iter::Peekable;
use std::str::{FromStr, SplitWhitespace};

use hotfold_base::{Addr, Machine, Span};
use hotfold_isa::{
    Comparison, CounterAction, CounterStyle, Deferred, Encoded, Flag, Flow, Isa, Reg, RegSet, Source, Synthetic, Target,
};

use crate::{
    Block, BlockId, Condition, Counted, Counter, DeferredId, Edge, FrameState, Instruction, Lookup, Mobility, Op,
    Origin, Region, Terminator,
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: expected {expected}")]
pub struct Error {
    line: usize,
    expected: Expected,
}

/// What was not found.
type Expected = &'static str;

/// The regions in `text`, in order.
pub fn parse(machine: Machine, text: &str) -> Result<Vec<Region>, Error> {
    let (isa, mut regions) = (hotfold_isa::for_machine(machine), Vec::new());
    for (text, line) in text.lines().zip(1..) {
        let mut words = Words::new(text);
        let parsed = parse_line(isa, &mut words, &mut regions).and_then(|()| words.finish());
        parsed.map_err(|expected| Error { line, expected })?;
    }
    let is_whole = |region: &Region| {
        let edges = region.blocks.iter().flat_map(|it| it.terminator.edges().chain(it.terminator.cases().to_vec()));
        edges.filter_map(Edge::block).all(|id| id.index() < region.blocks.len())
    };
    match regions.iter().all(is_whole) {
        true => Ok(regions),
        false => Err(Error { line: text.lines().count(), expected: "a block for each edge" }),
    }
}

fn parse_line(isa: &dyn Isa, words: &mut Words, regions: &mut Vec<Region>) -> Result<(), Expected> {
    let Ok(first) = words.word() else { return Ok(()) };
    if first == "region" {
        regions.push(Region { function: words.span()?, ..Region::default() });
        return Ok(());
    }
    let region = regions.last_mut().ok_or("a region")?;
    match first {
        "frame" => region.frame_sizes.push((words.span()?, words.number()?)),
        "simple-rows" => region.has_simple_rows = true,
        "deferred" if words.has(&format!("/{}", region.deferred.len())) => region.deferred.push(deferred(isa, words)?),
        "catching" => region.catching.push(words.span()?),
        "lookup" => region.lookups.push(Lookup { load: words.addr()?, jump: words.addr()? }),
        "counter" => {
            let (at, of) = (
                words.addr()?,
                match words.word()? {
                    "next" => Counted::Next,
                    "taken" => Counted::Taken,
                    "targets" => Counted::Targets { site: words.number()? },
                    _ => return Err("next, taken or targets"),
                },
            );
            region.counters.push(Counter { at, of, index: words.number()?, style: words.style()? });
        }
        _ if first == format!("b{}:", region.blocks.len()) => region.blocks.push(heading(words)?),
        _ if first.starts_with('b') => return Err("blocks that are numbered in order"),
        _ => {
            let (origin, name) = (origin(first)?, words.word()?);
            let block = region.blocks.last_mut().ok_or("a block")?;
            match terminator(isa, name, origin, words)? {
                Some(terminator) => (block.terminator, block.end) = (terminator, origin),
                None => {
                    let op = op(isa, name, origin, words)?;
                    block.instructions.push(Instruction {
                        op,
                        origin,
                        is_fixed: words.has("fixed"),
                        is_unique: words.has("unique"),
                        mobility: match () {
                            () if words.has("sinks") => Mobility::Sinks,
                            () if words.has("feeds-branch") => Mobility::FeedsBranch,
                            () => Mobility::Stays,
                        },
                    });
                }
            }
        }
    }
    Ok(())
}

fn deferred(isa: &dyn Isa, words: &mut Words) -> Result<Deferred, Expected> {
    let reg = |name| register(isa, name);
    let mut deferred = Deferred::default();
    while let Ok(word) = words.word() {
        let (place, value) = word.split_once('=').ok_or("a place and its value, as in rbx=rdi")?;
        let source = || match value.split_once(':') {
            Some(("low", name)) => reg(name).map(Source::LowHalf),
            Some(("stack", offset)) => number(offset).map(Source::Stack),
            _ => number(value).map(Source::Constant).or_else(|_| reg(value).map(Source::Register)),
        };
        match place.strip_prefix('[').and_then(|slot| slot.strip_suffix(']')) {
            Some(slot) => deferred.saves.push((number(slot)?, reg(value)?)),
            None if place == "stack" => deferred.stack = number(value)?,
            None => deferred.moves.push((reg(place)?, source()?)),
        }
    }
    Ok(deferred)
}

fn register(isa: &dyn Isa, name: &str) -> Result<Reg, Expected> {
    let number = isa.conventions().register_names.iter().position(|&known| known == name);
    number.map(|number| Reg(number as u8)).ok_or("a register")
}

fn heading(words: &mut Words) -> Result<Block, Expected> {
    let mut block = Block::new(origin(words.word()?)?, Vec::new(), Terminator::Leave);
    block.is_entry = words.has("entry");
    while let Ok(setting) = words.word() {
        let flag =
            |name| Flag::ALL.into_iter().find(|flag| format!("{flag:?}").eq_ignore_ascii_case(name)).ok_or("a flag");
        match setting.split_once('=') {
            Some(("count", count)) => block.count = number(count)?,
            Some(("align", align)) => block.align = number(align)?,
            Some(("live", flags)) => {
                block.live_flags = flags.split_terminator(',').map(flag).collect::<Result<_, _>>()?
            }
            _ => return Err("count=, align= or live="),
        }
    }
    Ok(block)
}

fn terminator(isa: &dyn Isa, name: &str, origin: Origin, words: &mut Words) -> Result<Option<Terminator>, Expected> {
    let branch = |condition, words: &mut Words| {
        Ok::<_, Expected>(Terminator::Branch { condition, taken: words.edge()?, next: words.edge()? })
    };
    Ok(Some(match name {
        "leave" => Terminator::Leave,
        "switch" => Terminator::Switch(std::iter::from_fn(|| words.word().ok().map(edge)).collect::<Result<_, _>>()?),
        "jump" => Terminator::Jump(words.edge()?),
        "branch" => branch(Condition::Of(words.encoded(isa, origin)?), words)?,
        "if-equal" => branch(Condition::Equal, words)?,
        _ => return Ok(None),
    }))
}

fn op(isa: &dyn Isa, name: &str, origin: Origin, words: &mut Words) -> Result<Op, Expected> {
    Ok(Op::Synthetic(match name {
        "copy" => return Ok(Op::Copy(words.encoded(isa, origin)?)),
        "rewritten" => return Ok(Op::Rewritten(words.encoded(isa, origin)?)),
        "compensation" => return Ok(Op::Compensation(words.encoded(isa, origin)?)),
        "nop" => Synthetic::Nop,
        "reserve-slot" => Synthetic::ReserveSlot,
        "release-slot" => Synthetic::ReleaseSlot,
        "call" => Synthetic::Call(words.addr()?),
        "call-into-frame" => Synthetic::CallIntoFrame { target: words.addr()?, slot: words.number()? },
        "call-through" | "jump-through" => {
            Synthetic::ThroughSlot { slot: words.addr()?, is_call: name == "call-through" }
        }
        "call-instead" => Synthetic::CallInstead(words.encoded(isa, origin)?.into()),
        "compare" => Synthetic::Compare(Box::new(Comparison {
            transfer: words.encoded(isa, origin)?,
            expected: if words.has("copy-of") { Target::Code(words.addr()?) } else { Target::Fixed(words.addr()?) },
            is_loaded_as_linked: words.has("absolute"),
            precedes_call: words.has("before-call"),
            spare: words.has("spare").then(|| register(isa, words.word()?)).transpose()?,
        })),
        "count" => Synthetic::Count { index: words.number()?, style: words.style()? },
        "change-shard" => Synthetic::ChangeShard,
        "record-target" => {
            Synthetic::RecordTarget { transfer: words.encoded(isa, origin)?.into(), site: words.number()? }
        }
        "look-up" => Synthetic::LookUp(words.encoded(isa, origin)?.into()),
        "jump-to-looked-up" => Synthetic::JumpToLookedUp,
        _ => return Err("an instruction or a terminator"),
    }))
}

/// The words of one line, up to its comment.
pub struct Words<'t>(Peekable<SplitWhitespace<'t>>);

impl<'t> Words<'t> {
    pub fn new(line: &'t str) -> Self {
        Self(line.split(';').next().unwrap_or_default().split_whitespace().peekable())
    }

    pub fn word(&mut self) -> Result<&'t str, Expected> {
        self.0.next().ok_or("another word")
    }

    /// Takes the next word if it is this one.
    pub fn has(&mut self, word: &str) -> bool {
        self.0.next_if_eq(&word).is_some()
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T, Expected> {
        number(self.word()?)
    }

    pub fn addr(&mut self) -> Result<Addr, Expected> {
        addr(self.word()?)
    }

    fn span(&mut self) -> Result<Span, Expected> {
        let (start, end) = self.word()?.split_once('-').ok_or("two addresses, as in 0x10-0x20")?;
        Ok(Span::new(addr(start)?, addr(end)?))
    }

    fn style(&mut self) -> Result<CounterStyle, Expected> {
        let actions = [("tick", CounterAction::Tick), ("pause", CounterAction::Pause)];
        Ok(CounterStyle {
            action: actions.into_iter().find(|action| self.has(action.0)).unwrap_or_default().1,
            keep_flags: self.has("keep-flags"),
            atomic: self.has("atomic"),
            sharded: self.has("sharded"),
            free: RegSet(if self.has("free") { self.number()? } else { 0 }),
        })
    }

    fn edge(&mut self) -> Result<Edge, Expected> {
        edge(self.word()?)
    }

    fn encoded(&mut self, isa: &dyn Isa, origin: Origin) -> Result<Encoded, Expected> {
        let digits = self.word()?;
        let bytes = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok());
        let (bytes, mut insns): (Vec<_>, _) = (bytes.collect::<Option<_>>().ok_or("hexadecimal bytes")?, Vec::new());
        isa.decode_each(&bytes, origin.addr, &mut insns);
        match insns[..] {
            [insn] if insn.flow != Flow::Invalid => Ok(Encoded::new(insn, &bytes)),
            _ => Err("one whole instruction"),
        }
    }

    fn finish(&mut self) -> Result<(), Expected> {
        self.0.next().map_or(Ok(()), |_| Err("the end of the line"))
    }
}

fn number<T: FromStr>(word: &str) -> Result<T, Expected> {
    word.parse().map_err(|_| "a number")
}

fn addr(word: &str) -> Result<Addr, Expected> {
    word.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok()).map(Addr).ok_or("an address")
}

fn origin(word: &str) -> Result<Origin, Expected> {
    let (word, deferred) = word.split_once('/').map_or((word, None), |(rest, id)| (rest, Some(id)));
    let deferred = deferred.map(number).transpose()?.map(DeferredId);
    let (place, depth) = word.split_once('+').unwrap_or((word, "0"));
    let (own, call) = place.split_once('@').map_or((place, None), |(own, call)| (own, Some(call)));
    Ok(Origin {
        addr: addr(own)?,
        frame: FrameState { inlined_at: call.map(addr).transpose()?, depth: number(depth)?, deferred },
    })
}

fn edge(word: &str) -> Result<Edge, Expected> {
    let (to, count) = word.split_once(':').ok_or("an edge, as in b1:10")?;
    match to.strip_prefix('b') {
        Some(id) => Ok(Edge::to_block(BlockId(number(id)?), number(count)?)),
        None => Ok(Edge::to_code(addr(to)?, number(count)?)),
    }
}
