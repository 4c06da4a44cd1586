use std::fmt;

use hotfold_base::{Machine, hex};
use hotfold_isa::text::Printer;
use hotfold_isa::{CounterAction, CounterStyle, Deferred, Encoded, Flags, Reg, Source, Synthetic, Target};

use crate::{
    Block, Condition, Counted, Counter, Destination, Edge, Instruction, Mobility, Op, Origin, Region, Terminator,
};

pub fn print(machine: Machine, region: &Region) -> String {
    let mut lines = vec![format!("region {}", region.function)];
    lines.extend(region.has_simple_rows.then(|| "  simple-rows".into()));
    lines.extend(region.frame_sizes.iter().map(|(span, size)| format!("  frame {span} {size}")));
    lines.extend(region.catching.iter().map(|span| format!("  catching {span}")));
    lines.extend(region.lookups.iter().map(|lookup| format!("  lookup {} {}", lookup.load, lookup.jump)));
    lines.extend(region.counters.iter().map(|&Counter { at, of, index, style }| {
        let of = match of {
            Counted::Next => "next".into(),
            Counted::Taken => "taken".into(),
            Counted::Targets { site } => format!("targets {site}"),
        };
        format!("  counter {at} {of} {index}{}", options(style))
    }));
    let names = hotfold_isa::for_machine(machine).conventions().register_names;
    lines.extend(region.deferred.iter().zip(0..).map(|(it, id)| format!("  deferred /{id}{}", deferred(names, it))));

    let mut printer = Printer::new(machine);
    let mut line = |origin: Origin, (text, encoded): (String, Option<Encoded>)| match encoded {
        Some(encoded) => {
            format!("  {:19} {text:35} ; {}", origin.to_string(), printer.print(&encoded.insn, encoded.bytes()))
        }
        None => format!("  {:19} {text}", origin.to_string()),
    };
    for (block, id) in region.blocks.iter().zip(0..) {
        lines.push(heading(block, id));
        lines.extend(block.instructions.iter().map(|it| line(it.origin, instruction(names, it))));
        lines.push(line(block.end, terminator(&block.terminator)));
    }
    lines.join("\n") + "\n"
}

/// `text` after a space, if it `applies`.
fn word(applies: bool, text: impl fmt::Display) -> String {
    if applies { format!(" {text}") } else { String::new() }
}

fn deferred(names: &[&str], deferred: &Deferred) -> String {
    let name = |reg: Reg| names[usize::from(reg.0)];
    let saves = deferred.saves.iter().map(|&(slot, reg)| format!(" [{slot}]={}", name(reg)));
    let moves = deferred.moves.iter().map(|&(to, source)| match source {
        Source::Register(from) => format!(" {}={}", name(to), name(from)),
        Source::LowHalf(from) => format!(" {}=low:{}", name(to), name(from)),
        Source::Constant(number) => format!(" {}={number}", name(to)),
        Source::Stack(offset) => format!(" {}=stack:{offset}", name(to)),
    });
    word(deferred.stack != 0, format!("stack={}", deferred.stack)) + &saves.chain(moves).collect::<String>()
}

fn heading(block: &Block, id: usize) -> String {
    let live: Vec<_> = block.live_flags.iter().map(|flag| format!("{flag:?}").to_lowercase()).collect();
    [
        format!("b{id}: {}", block.origin),
        word(block.is_entry, "entry"),
        word(block.count > 0, format!("count={}", block.count)),
        word(block.align > 1, format!("align={}", block.align)),
        word(block.live_flags != Flags::ALL, format!("live={}", live.join(","))),
    ]
    .concat()
}

/// The text, and the machine instruction that it names.
fn instruction(names: &[&str], instruction: &Instruction) -> (String, Option<Encoded>) {
    let with = |name: &str, encoded: &Encoded, rest: String| {
        (format!("{name} {}{rest}", hex(encoded.bytes())), Some(*encoded))
    };
    let plain = |text: String| (text, None);
    let (text, encoded) = match &instruction.op {
        Op::Copy(encoded) => with("copy", encoded, String::new()),
        Op::Rewritten(encoded) => with("rewritten", encoded, String::new()),
        Op::Compensation(encoded) => with("compensation", encoded, String::new()),
        Op::Synthetic(synthetic) => match synthetic {
            Synthetic::Nop => plain("nop".into()),
            Synthetic::ReserveSlot => plain("reserve-slot".into()),
            Synthetic::ReleaseSlot => plain("release-slot".into()),
            Synthetic::Call(target) => plain(format!("call {target}")),
            Synthetic::CallIntoFrame { target, slot } => plain(format!("call-into-frame {target} {slot}")),
            Synthetic::ThroughSlot { slot, is_call: true } => plain(format!("call-through {slot}")),
            Synthetic::ThroughSlot { slot, is_call: false } => plain(format!("jump-through {slot}")),
            Synthetic::CallInstead(jump) => with("call-instead", jump, String::new()),
            Synthetic::Compare(it) => {
                let expected = match it.expected {
                    Target::Code(addr) => format!(" copy-of {addr}"),
                    Target::Fixed(addr) => format!(" {addr}"),
                    other => format!(" {other:?}"),
                };
                let options = word(it.is_loaded_as_linked, "absolute") + &word(it.precedes_call, "before-call");
                let spare = it.spare.map(|reg| format!(" spare {}", names[usize::from(reg.0)])).unwrap_or_default();
                with("compare", &it.transfer, expected + &options + &spare)
            }
            Synthetic::Count { index, style } => plain(format!("count {index}{}", options(*style))),
            Synthetic::ChangeShard => plain("change-shard".into()),
            Synthetic::RecordTarget { transfer, site } => with("record-target", transfer, format!(" {site}")),
            Synthetic::LookUp(load) => with("look-up", load, String::new()),
            Synthetic::JumpToLookedUp => plain("jump-to-looked-up".into()),
        },
    };
    let marks = [
        word(instruction.is_fixed, "fixed"),
        word(instruction.is_unique, "unique"),
        word(instruction.mobility == Mobility::Sinks, "sinks"),
        word(instruction.mobility == Mobility::FeedsBranch, "feeds-branch"),
    ];
    (text + &marks.concat(), encoded)
}

fn terminator(terminator: &Terminator) -> (String, Option<Encoded>) {
    match terminator {
        Terminator::Leave => ("leave".into(), None),
        Terminator::Switch(cases) => (cases.iter().fold("switch".into(), |text, case| format!("{text} {case}")), None),
        Terminator::Jump(edge) => (format!("jump {edge}"), None),
        Terminator::Branch { condition: Condition::Equal, taken, next } => (format!("if-equal {taken} {next}"), None),
        Terminator::Branch { condition: Condition::Of(branch), taken, next } => {
            (format!("branch {} {taken} {next}", hex(branch.bytes())), Some(*branch))
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.addr)?;
        self.frame.inlined_at.iter().try_for_each(|call| write!(f, "@{call}"))?;
        (self.frame.depth > 0).then(|| write!(f, "+{}", self.frame.depth)).transpose()?;
        self.frame.deferred.iter().try_for_each(|id| write!(f, "/{}", id.0))
    }
}

impl fmt::Display for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to {
            Destination::Block(id) => write!(f, "b{}:{}", id.0, self.count),
            Destination::Code(addr) => write!(f, "{addr}:{}", self.count),
        }
    }
}

fn options(CounterStyle { action, keep_flags, atomic, sharded, free }: CounterStyle) -> String {
    let words = [
        word(action == CounterAction::Tick, "tick"),
        word(action == CounterAction::Pause, "pause"),
        word(keep_flags, "keep-flags"),
        word(atomic, "atomic"),
        word(sharded, "sharded"),
        word(!free.is_empty(), format!("free {}", free.0)),
    ];
    words.concat()
}
