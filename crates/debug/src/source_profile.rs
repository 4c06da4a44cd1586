//! A profile by source line, in the text form that `clang -fprofile-sample-use` reads.
//!
//! ```text
//! function:total:entries
//!  line.discriminator: count callee:calls ...
//!  line.discriminator: inlined_function:total
//!   line: count
//! ```
//!
//! Lines count from the one that declares their function. A line's count is that of its busiest instruction.
//!
//! A discriminator normally packs a base number and a duplication factor, and the profile has the base. With
//! `-enable-fs-discriminator` it is flow-sensitive: the base is its low byte, each later pass over the machine code has
//! bits of its own to tell its copies of a line apart, and the profile has all of it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use gimli::constants::*;
use hotfold_base::{Addr, Span};
use hotfold_elf::Image;
use hotfold_elf::write::Unloaded;
use hotfold_records::{CallKind, Tallied};

use crate::dwarf::{self, Bytes, Declaration, LineTable, Row, Tree, Unit, attributes, code_ranges};
use crate::error::Result;
use crate::sections::Sections;
use crate::split::{Package, SplitUnits};

/// LLVM defines this symbol once a pass has added bits to a discriminator.
const FLOW_SENSITIVE_MARK: &[u8] = b"__llvm_fs_discriminator__";

#[derive(Clone, Copy)]
enum Discriminators {
    Packed,
    FlowSensitive,
    /// gcc numbers them in a way that means nothing to clang.
    Foreign,
}

/// A line within its function, and a discriminator.
type Place = (u16, u32);

#[derive(Default)]
struct Function {
    entries: u64,
    /// With the calls from there, by the address of their callee.
    lines: BTreeMap<Place, (u64, BTreeMap<Addr, u64>)>,
    inlined: BTreeMap<(Place, String), Function>,
}

/// An instruction that starts a row or a block, or that calls.
struct Point {
    row: Row,
    count: u64,
    callee: Option<Addr>,
    /// Whether an inlined function has it.
    is_taken: bool,
}

/// The profile of those `functions` that the debug sections describe, sorted by address. Empty if they describe none.
///
/// The split units of `image` are looked for beside `path`. A function whose unit is not found is left out.
pub fn source_profile(stored: &[Unloaded], image: &Image, path: &Path, functions: &[Tallied]) -> Result<String> {
    let (sections, code) = (Sections::load(stored)?, image.code());
    let is_code = |addr| Span::find(&code, addr, |&span| span).is_some();
    let package = Package::beside(path)?;
    let split = SplitUnits::load(&sections, package.as_ref(), path)?;
    let dwarf = sections.dwarf();
    let parsed: Vec<_> =
        dwarf::headers(&dwarf)?.into_iter().map(|header| Ok(dwarf.unit(header)?)).collect::<Result<_>>()?;
    let units: Vec<_> = parsed.iter().map(|unit: &gimli::Unit<Bytes>| unit.unit_ref(&dwarf)).collect();
    let split_of = |skeleton: &Unit<'_>| split.of(skeleton.header.offset().0);
    let opened = units.iter().map(|skeleton| split_of(skeleton).map(|own| own.open(&dwarf, skeleton.unit)).transpose());
    let opened: Vec<_> = opened.collect::<Result<_>>()?;
    let (mut profile, mut names) = (BTreeMap::<String, Function>::new(), BTreeMap::new());
    let is_flow_sensitive = image.symbols().iter().any(|symbol| symbol.name == FLOW_SENSITIVE_MARK);
    for (&skeleton, own) in units.iter().zip(&opened) {
        let Some(lines) = LineTable::read(&sections, skeleton, is_code)? else { continue };
        let own = own.as_ref().map(|(dwarf, parsed)| [parsed.unit_ref(dwarf)]);
        let (unit, units) = own.as_ref().map_or((skeleton, &units[..]), |own| (own[0], own));
        let tree = Tree::read(unit)?;
        let producer = attributes(unit, tree.0[0].start)?.into_iter().find(|it| it.name() == DW_AT_producer);
        let producer = producer.and_then(|producer| unit.attr_string(producer.value()).ok());
        let is_gcc = producer.is_some_and(|name| name.starts_with(b"GNU"));
        let discriminators = match is_gcc {
            true => Discriminators::Foreign,
            false if is_flow_sensitive || has_unpacked_discriminator(skeleton)? => Discriminators::FlowSensitive,
            false => Discriminators::Packed,
        };
        let reader = UnitReader { units, unit, tree: &tree, discriminators };
        for index in tree.functions() {
            let mut code = code_ranges(unit, &attributes(unit, tree.0[index].start)?)?;
            code.retain(|span| is_code(span.start));
            let Some((entry, (name, line))) = code.first().zip(reader.declaration(index)?) else { continue };
            // The linker may have folded several functions into one, whose counts cannot be told apart.
            if *names.entry(entry.start).or_insert_with(|| name.clone()) != name {
                continue;
            }
            let parts: Vec<_> = code.iter().flat_map(|span| span.select(functions, |it| it.shape.addr)).collect();
            let mut points = points(&parts, &lines, &code);
            if points.iter().any(|point| point.count > 0) {
                let mut function = Function::default();
                let main = parts.iter().find(|part| part.shape.addr == entry.start);
                function.entries = main.and_then(|main| main.tally.blocks.first().copied()).unwrap_or(0);
                reader.add(index, line, &code, &mut points, &mut function)?;
                profile.entry(name).or_default().merge(function);
            }
        }
    }
    let mut text = String::new();
    for (name, function) in &profile {
        _ = writeln!(text, "{name}:{}:{}", function.total(), function.entries);
        function.write(1, &names, &mut text);
    }
    Ok(text)
}

/// Tells a flow-sensitive unit whose mark is missing. Its first discriminator on a line is 1, which packing never yields.
fn has_unpacked_discriminator(unit: Unit) -> Result<bool> {
    let Some(mut rows) = unit.line_program.clone().map(|program| program.rows()) else { return Ok(false) };
    while let Some((_, row)) = rows.next_row()? {
        if row.discriminator() == 1 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Sorted by address. `code` is that of the whole function.
fn points(parts: &[&Tallied], lines: &LineTable, code: &[Span]) -> Vec<Point> {
    let mut points = Vec::new();
    for Tallied { shape, tally } in parts {
        for (block, &count) in shape.blocks.iter().zip(&tally.blocks) {
            let span = Span::sized(shape.addr + block.offset.into(), block.size.into());
            let (before, within) = lines.rows_over(span);
            let lasting = within.chunk_by(|a, b| a.addr == b.addr).filter_map(|rows| rows.last().copied());
            let rows = before.map(|row| row.at(span.start)).into_iter().chain(lasting);
            points.extend(rows.map(|row| Point { row, count, callee: None, is_taken: false }));
        }
        // A direct call runs as often as its block, and so may have no count of its own.
        let direct = shape.calls.iter().filter(|site| site.kind != CallKind::Branch);
        let direct =
            direct.filter_map(|site| Some(((site.offset, site.callee?), *tally.blocks.get(site.block as usize)?)));
        let calls: BTreeMap<_, _> = direct.chain(tally.calls.iter().map(|(&call, &count)| (call, count))).collect();
        for ((offset, callee), count) in calls {
            let addr = shape.addr + offset.into();
            let is_call = callee == code[0].start || !code.iter().any(|span| span.contains(callee));
            let row = lines.row_at(addr).filter(|_| is_call && count > 0);
            points.extend(row.map(|row| Point { row: row.at(addr), count, callee: Some(callee), is_taken: false }));
        }
    }
    points.retain(|point| point.row.line != 0);
    points.sort_by_key(|point| point.row.addr);
    points
}

struct UnitReader<'r, 'a> {
    units: &'r [Unit<'a>],
    unit: Unit<'a>,
    tree: &'r Tree<'a>,
    discriminators: Discriminators,
}

impl UnitReader<'_, '_> {
    /// Gives `function` the points in `code`. It is the entry at `index`, and is declared on line `first`.
    fn add(
        &self,
        index: usize,
        first: u32,
        code: &[Span],
        points: &mut [Point],
        function: &mut Function,
    ) -> Result<()> {
        self.add_inlined(index, first, points, function)?;
        for span in code {
            let start = points.partition_point(|point| point.row.addr < span.start);
            for point in points[start..].iter_mut().take_while(|point| point.row.addr < span.end) {
                if std::mem::replace(&mut point.is_taken, true) {
                    continue;
                }
                let (place, copies) = self.place(point.row.line, first, point.row.discriminator);
                let (count, calls) = function.lines.entry(place).or_default();
                *count = point.count.saturating_mul(copies).max(*count);
                point.callee.into_iter().for_each(|callee| add(calls.entry(callee).or_default(), point.count));
            }
        }
        Ok(())
    }

    fn add_inlined(&self, parent: usize, first: u32, points: &mut [Point], function: &mut Function) -> Result<()> {
        for child in self.tree.children(parent) {
            if self.tree.0[child].tag() == DW_TAG_lexical_block {
                self.add_inlined(child, first, points, function)?;
            } else if self.tree.0[child].tag() == DW_TAG_inlined_subroutine
                && let Some((name, line)) = self.declaration(child)?
            {
                let attributes = attributes(self.unit, self.tree.0[child].start)?;
                let find = |name| attributes.iter().find(|it| it.name() == name)?.parsed.udata_value();
                let [call, discriminator] =
                    [DW_AT_call_line, DW_AT_GNU_discriminator].map(|name| find(name).unwrap_or(0));
                let mut inlined = Function::default();
                self.add(child, line, &code_ranges(self.unit, &attributes)?, points, &mut inlined)?;
                if inlined.total() > 0 {
                    let place = self.place(call as u32, first, discriminator as u32).0;
                    function.inlined.entry((place, name)).or_default().merge(inlined);
                }
            }
        }
        Ok(())
    }

    /// Also says how many runs of the source one run of the code stands for, as it does in an unrolled loop.
    fn place(&self, line: u32, first: u32, discriminator: u32) -> (Place, u64) {
        let (number, copies) = match self.discriminators {
            Discriminators::Packed => {
                let (base, rest) = component(discriminator);
                (base, component(rest).0.max(1))
            }
            Discriminators::FlowSensitive => (discriminator, 1),
            Discriminators::Foreign => (0, 1),
        };
        ((line.wrapping_sub(first) as u16, number), copies.into())
    }

    /// The name that the compiler knows a function by, and the line that declares it.
    fn declaration(&self, index: usize) -> Result<Option<(String, u32)>> {
        let Declaration { name, linkage_name, line } = Declaration::of(self.units, self.tree.0[index].start)?;
        // The format has no way to quote.
        let is_word = |name: &&str| {
            name.starts_with(|first: char| !first.is_ascii_digit() && !"#![".contains(first))
                && !name.contains(|letter: char| letter.is_whitespace() || letter.is_control())
        };
        let name = linkage_name.or(name).and_then(|name| str::from_utf8(name).ok()).filter(is_word);
        Ok(name.zip(line).map(|(name, line)| (name.to_owned(), line as u32)))
    }
}

/// The first of the numbers that LLVM packs into a discriminator, and the rest. Each takes 1, 7 or 14 bits.
fn component(packed: u32) -> (u32, u32) {
    match (packed & 1 != 0, packed & 0x40 != 0) {
        (true, _) => (0, packed >> 1),
        (false, false) => (packed >> 1 & 0x1f, packed >> 7),
        (false, true) => (packed >> 1 & 0x1f | packed >> 2 & 0xfe0, packed >> 14),
    }
}

fn add(sum: &mut u64, count: u64) {
    *sum = sum.saturating_add(count);
}

impl Function {
    fn total(&self) -> u64 {
        let counts = self.lines.values().map(|line| line.0).chain(self.inlined.values().map(Self::total));
        counts.fold(0, u64::saturating_add)
    }

    /// Adds another instance of the same source.
    fn merge(&mut self, other: Self) {
        add(&mut self.entries, other.entries);
        for (place, (count, calls)) in other.lines {
            let line = self.lines.entry(place).or_default();
            add(&mut line.0, count);
            calls.into_iter().for_each(|(callee, count)| add(line.1.entry(callee).or_default(), count));
        }
        other.inlined.into_iter().for_each(|(site, inlined)| self.inlined.entry(site).or_default().merge(inlined));
    }

    /// Calls to functions without debug information are left out: many have no call in the source, as `memcpy`.
    fn write(&self, depth: usize, names: &BTreeMap<Addr, String>, text: &mut String) {
        let label = |(line, discriminator): Place| match discriminator {
            0 => format!("{:depth$}{line}:", ""),
            _ => format!("{:depth$}{line}.{discriminator}:", ""),
        };
        for (&place, (count, calls)) in &self.lines {
            let calls = calls.iter().filter_map(|(callee, count)| Some(format!(" {}:{count}", names.get(callee)?)));
            _ = writeln!(text, "{} {count}{}", label(place), calls.collect::<String>());
        }
        for ((place, name), inlined) in &self.inlined {
            _ = writeln!(text, "{} {name}:{}", label(*place), inlined.total());
            inlined.write(depth + 1, names, text);
        }
    }
}
