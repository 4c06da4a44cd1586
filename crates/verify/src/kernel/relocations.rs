//! The relocations, from which the kernel's build makes the list of fields that follow it to a random address.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Image, StaticRelocation, abi};

use super::{Kernel, Names};
use crate::{Error, Require, Rule, require};

pub(super) fn check(kernel: &Kernel) -> Result<(), Error> {
    let (input, output, copied) = (kernel.files.input, kernel.files.output, kernel.copied());
    let loaded =
        |image: &Image| Vec::from_iter((0..image.sections.len()).filter(|&index| image.sections[index].is_loaded()));
    for (old, new) in loaded(input).into_iter().zip(loaded(output)) {
        let mut found = output.static_relocations(new).into_iter();
        for old in input.static_relocations(old) {
            let class = class(input, &kernel.old_names, &old);
            let copy = Span::find(&copied, old.at, |run| run.0).map(|index| copied[index]);
            if copy.is_none() && kernel.overwriter(old.at).is_some() {
                // It was that of a jump, which needs none, or the build has made the jump a no-op.
                let is_of_a_jump =
                    old.encoding().is_some_and(|field| field.is_relative) && class == Some(Class::Kernel);
                require(is_of_a_jump || old.kind == abi::R_X86_64_NONE, old.at, Rule::Relocation)?;
                continue;
            }
            let at = copy.map_or(old.at, |(run, start)| start + (old.at - run.start));
            let new = found.next().filter(|new| (new.at, new.kind) == (at, old.kind)).or_break(at, Rule::Relocation)?;
            let held = new.encoding().and_then(|field| field.read(output.bytes_from(at), at));
            let expected = held.or_else(|| value(&kernel.old_names, &old));
            let describes =
                value(&kernel.new_names, &new) == expected && self::class(output, &kernel.new_names, &new) == class;
            require(describes, at, Rule::Relocation)?;
        }
        found.try_for_each(|added| require(false, added.at, Rule::Relocation))?;
    }
    Ok(())
}

/// What becomes of a symbol when the kernel slides.
#[derive(PartialEq, Eq)]
enum Class<'a> {
    Kernel,
    PerCpu,
    /// The build tells by its name.
    Absolute(&'a [u8]),
}

fn class<'a>(image: &Image, names: &Names<'a>, relocation: &StaticRelocation) -> Option<Class<'a>> {
    let symbol = names.all.get(relocation.symbol as usize)?;
    Some(match image.sections.get(usize::from(symbol.section)).filter(|_| symbol.is_located()) {
        Some(section) if section.addr == Addr(0) => Class::PerCpu,
        Some(_) => Class::Kernel,
        None => Class::Absolute(symbol.name),
    })
}

fn value(names: &Names, relocation: &StaticRelocation) -> Option<Addr> {
    Some(names.all.get(relocation.symbol as usize)?.addr.offset(relocation.addend))
}
