//! The tables whose entries each name an instruction.
//!
//! Distributions backport freely, so a version number says little. A table has the first of its known layouts under
//! which every entry makes sense.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Encoding, Image};
use hotfold_isa::Flow;

use crate::Error;
use crate::layout::MovedCode;
use crate::loaded::Loaded;
use crate::symbols::{REPLACEMENTS, Symbols};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// An instruction that may fault, and where to go on if it does.
    Exceptions,
    /// The trap of a `BUG` or a `WARN`.
    Bugs,
    /// Instructions that are replaced to suit the processor, and their replacement.
    Alternatives,
    /// The same, to suit the hypervisor.
    Paravirt,
    /// A no-op that may become a jump, or the reverse, and its target.
    StaticKeys,
    /// A call or jump whose target the kernel sets.
    StaticCalls,
    /// A call or jump to the thunk of an indirect one.
    Retpolines,
    /// A jump to the thunk of a return.
    Returns,
    /// A direct call, which may be led to its callee's prefix.
    Calls,
    /// A marker that is overwritten, since no pointer leads to it.
    Seals,
    /// A check of kCFI, which the entry names by its trap.
    Checks,
    /// The hash before a function, which those checks compare with.
    Preambles,
    /// The call to the tracer that opens a function.
    Tracing,
    /// A byte within an instruction: a `lock` prefix, or a constant that is known only at boot.
    Bytes,
    /// A function that has some property, such as that it must not be probed.
    Functions,
}

struct Format {
    name: &'static str,
    bounds: [&'static str; 2],
    kind: Kind,
    /// Of the address that opens each entry.
    encoding: Encoding,
    /// The sizes that an entry has had.
    sizes: &'static [u64],
}

const fn relative(name: &'static str, bounds: [&'static str; 2], kind: Kind, sizes: &'static [u64]) -> Format {
    Format { name, bounds, kind, encoding: Encoding::RELATIVE, sizes }
}

const fn absolute(name: &'static str, bounds: [&'static str; 2], kind: Kind, sizes: &'static [u64]) -> Format {
    Format { name, bounds, kind, encoding: Encoding::ABSOLUTE, sizes }
}

#[rustfmt::skip]
const FORMATS: [Format; 16] = [
    relative("exception table", ["__start___ex_table", "__stop___ex_table"], Kind::Exceptions, &[12]),
    relative("bug table", ["__start___bug_table", "__stop___bug_table"], Kind::Bugs, &[12, 8, 16]),
    relative("alternatives", ["__alt_instructions", "__alt_instructions_end"], Kind::Alternatives, &[12, 13, 14]),
    absolute("paravirt sites", ["__parainstructions", "__parainstructions_end"], Kind::Paravirt, &[16]),
    relative("static keys", ["__start___jump_table", "__stop___jump_table"], Kind::StaticKeys, &[16]),
    relative("static calls", ["__start_static_call_sites", "__stop_static_call_sites"], Kind::StaticCalls, &[8]),
    relative("retpoline sites", ["__retpoline_sites", "__retpoline_sites_end"], Kind::Retpolines, &[4]),
    relative("return sites", ["__return_sites", "__return_sites_end"], Kind::Returns, &[4]),
    relative("call sites", ["__call_sites", "__call_sites_end"], Kind::Calls, &[4]),
    relative("sealed markers", ["__ibt_endbr_seal", "__ibt_endbr_seal_end"], Kind::Seals, &[4]),
    relative("kCFI checks", ["__start___kcfi_traps", "__stop___kcfi_traps"], Kind::Checks, &[4]),
    relative("kCFI preambles", ["__cfi_sites", "__cfi_sites_end"], Kind::Preambles, &[4]),
    relative("SMP locks", ["__smp_locks", "__smp_locks_end"], Kind::Bytes, &[4]),
    absolute("ftrace sites", ["__start_mcount_loc", "__stop_mcount_loc"], Kind::Tracing, &[8]),
    absolute("kprobe blacklist", ["__start_kprobe_blacklist", "__stop_kprobe_blacklist"], Kind::Functions, &[8]),
    absolute("error injection list", ["__start_error_injection_whitelist", "__stop_error_injection_whitelist"], Kind::Functions, &[16]),
];

/// Each constant has a table of its own.
const CONSTANTS: Format = relative("runtime constants", ["", ""], Kind::Bytes, &[4]);
const KINDS_OF_CONSTANTS: [&str; 3] = ["runtime_ptr_", "runtime_shift_", "runtime_mask_"];

/// This code lies among the data, and refers to nothing outside itself.
const KEXEC_CODE: [&str; 2] = ["__relocate_kernel_start", "__relocate_kernel_end"];

/// Where an entry has its second address, if it has one.
const SECOND_FIELD: u64 = 4;
const TRAP_SIZE: i64 = 2;

pub(crate) struct Table {
    pub kind: Kind,
    pub span: Span,
    encoding: Encoding,
    entry_size: u64,
    /// Sorted by site. Those that only fill the table up are left out.
    pub entries: Vec<Entry>,
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub at: Addr,
    /// One byte, unless the entry gives a length or resumes at its end.
    pub site: Span,
    /// Where else control may go from the site.
    pub target: Option<Addr>,
    pub replacement: Span,
}

impl Entry {
    /// A fault that resumes at the next instruction must still do so in a copy: one handler takes the distance for the
    /// length of the instruction.
    fn joined_to_its_target(self, image: &Image) -> Self {
        const LONGEST_INSN: u64 = 15;
        let (site, mut insns) = (Span::new(self.site.start, self.target.unwrap_or_default()), Vec::new());
        let code = image.read(site).filter(|_| site.len() <= LONGEST_INSN);
        code.into_iter()
            .for_each(|bytes| hotfold_isa::for_machine(image.machine).decode(bytes, site.start, &mut insns));
        if matches!(insns[..], [only] if only.flow == Flow::Next) { Self { site, target: None, ..self } } else { self }
    }
}

/// The check of kCFI that ends with the trap at `trap`. None if it has another shape.
fn check_around(image: &Image, trap: Addr) -> Option<Span> {
    // A target in %r12 takes one more byte.
    [12, 13].into_iter().map(|lead| Span::new(trap.offset(-lead), trap.offset(TRAP_SIZE))).find(|&check| {
        matches!(
            image.read(check),
            Some([0x41, 0xba | 0xbb, _, _, _, _, 0x44 | 0x45, 0x03, .., 0x74, 0x02, 0x0f, 0x0b])
        )
    })
}

pub(crate) fn read_all(image: &Image, symbols: &Symbols) -> Result<Vec<Table>, Error> {
    let fixed =
        FORMATS.iter().filter_map(|format| Some((format, symbols.between(format.bounds[0], format.bounds[1])?)));
    let constants = KINDS_OF_CONSTANTS.iter().flat_map(|stem| symbols.families(stem)).map(|span| (&CONSTANTS, span));
    let mut code = image.code();
    code.extend(symbols.between(KEXEC_CODE[0], KEXEC_CODE[1]));
    let read = |(format, span): (&Format, Span)| {
        let table = format.sizes.iter().find_map(|&size| Table::read(image, &code, format, span, size));
        table.ok_or(Error::UnknownLayout(format.name))
    };
    fixed.chain(constants).filter(|(_, span)| !span.is_empty()).map(read).collect()
}

impl Table {
    /// None unless entries of this size make sense.
    fn read(image: &Image, code: &[Span], format: &Format, span: Span, entry_size: u64) -> Option<Self> {
        let mut table = Self { kind: format.kind, span, encoding: format.encoding, entry_size, entries: Vec::new() };
        let bytes = image.read(span).filter(|_| span.len().is_multiple_of(entry_size))?;
        let is_code = |span: Span| code.iter().any(|code| code.covers(span));
        let replacements = image.section(REPLACEMENTS).map(|section| section.span()).unwrap_or_default();
        let mut has_only_handlers = table.kind == Kind::Exceptions;
        for (bytes, index) in bytes.chunks(entry_size as usize).zip(0..) {
            if bytes.iter().all(|&byte| byte == 0) {
                continue;
            }
            let entry = table.entry(image, bytes, span.start + index * entry_size)?;
            let makes_sense = is_code(entry.site)
                && entry.target.is_none_or(|target| is_code(Span::sized(target, 1)))
                && (entry.replacement.is_empty() || replacements.covers(entry.replacement))
                && entry.replacement.len() <= entry.site.len();
            table.entries.push(makes_sense.then_some(entry)?);
            // Before Linux 5.16 a third address followed, which sorting the table would spoil.
            let handler = bytes.get(8..).and_then(|third| Encoding::RELATIVE.read(third, entry.at + 8));
            has_only_handlers &= handler.is_some_and(|handler| is_code(Span::sized(handler, 1)));
        }
        table.entries.sort_by_key(|entry| entry.site);
        (!has_only_handlers).then_some(table)
    }

    fn entry(&self, image: &Image, bytes: &[u8], at: Addr) -> Option<Entry> {
        let site = self.encoding.read(bytes, at)?;
        let second = || Encoding::RELATIVE.read(&bytes[SECOND_FIELD as usize..], at + SECOND_FIELD);
        let sized = |start, length_at: usize| Span::sized(start, bytes[length_at].into());
        let plain = Entry { at, site: Span::sized(site, 1), target: None, replacement: Span::default() };
        Some(match self.kind {
            Kind::Exceptions => Entry { target: Some(second()?), ..plain }.joined_to_its_target(image),
            Kind::StaticKeys => Entry { target: Some(second()?), ..plain },
            Kind::Checks => Entry { site: check_around(image, site)?, ..plain },
            Kind::Preambles => Some(plain).filter(|_| matches!(image.bytes_from(site), [0xb8..=0xbf, ..]))?,
            Kind::Paravirt => Entry { site: sized(site, 9), ..plain },
            Kind::Alternatives => {
                // The two lengths follow a feature of two bytes or of four.
                let lengths = bytes.len() & !1;
                Entry { site: sized(site, lengths - 2), replacement: sized(second()?, lengths - 1), ..plain }
            }
            _ => plain,
        })
    }

    pub fn entries_in(&self, span: Span) -> &[Entry] {
        span.select(&self.entries, |entry| entry.site.start)
    }

    /// Makes every entry name the instructions where they are now.
    pub fn write(&self, layout: &MovedCode, out: &mut Loaded) -> Result<(), Error> {
        let moved = self.entries.iter().map(|entry| {
            let site = match self.kind {
                Kind::Functions => layout.block(entry.site.start)?,
                Kind::Checks => layout.byte(entry.site.end.offset(-TRAP_SIZE))?,
                _ => layout.byte(entry.site.start)?,
            };
            Ok((site, entry))
        });
        let mut moved = moved.collect::<Result<Vec<_>, Error>>()?;
        let mut slots: Vec<_> = self.entries.iter().map(|entry| entry.at).collect();
        // The kernel searches these two by address, and trusts its build to have sorted them.
        if matches!(self.kind, Kind::Exceptions | Kind::Tracing) {
            moved.sort_by_key(|&(site, entry)| (site, entry.at));
            slots.sort_unstable();
        }
        for ((site, entry), at) in moved.into_iter().zip(slots) {
            out.copy(Span::sized(entry.at, self.entry_size), at);
            out.put_address(at, self.encoding, site);
            if matches!(self.kind, Kind::Exceptions | Kind::StaticKeys) {
                let target = entry.target.map_or(Ok(site + entry.site.len()), |target| layout.block(target))?;
                out.put_address(at + SECOND_FIELD, Encoding::RELATIVE, target);
            }
        }
        Ok(())
    }
}
