//! The fields in a boot image's code that depend on the length of its payload.
//!
//! That code has neither symbols nor relocations. But it is position-independent, which its build asserts, and it names
//! what lies across the payload in only these ways:
//!
//! ```text
//! entry code      call   verify_cpu               a distance, forward
//!                 lea    gdt(%ebp), %eax          an offset from the start, whose address is in %ebp or %ebx
//!                 sub    $_end, %ebx              the size in memory
//!                 mov    $_bss, %ecx              the size to copy, where `_bss - 8` is such an offset
//! payload
//! decompressor    lea    input_data(%rip), %rdi   a distance, backward
//!                 sub    $startup_32 - 1b, ...    the same in 32-bit code, after `call 1f; 1: pop %ebx`
//!                 .long  input_len, output_len
//! ```
//!
//! The entry code is a few hundred bytes of assembly. All of it is decoded, and so is all 32-bit code that it or UEFI can
//! reach in the decompressor. The rest is compiled, and swept for distances. An image is refused if any other operand
//! might be an offset, or if bytes that the sweep has stepped over look like a distance.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{ConstantOffsets, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::error::Error;
use crate::headers::{Headers, word};

const UNKNOWN: Error = Error::UnknownLayout("decompressor");
/// The boot protocol puts the 64-bit entry this far after the 32-bit one.
const ENTRY_64: usize = 0x200;
/// A compiler may fold an index of up to this size into the address of the payload.
const PAYLOAD_HEADER_SIZE: usize = 64;
/// The load address and the steps of the page tables are multiples of this, and so are no offsets.
const HUGE_PAGE_SIZE: u64 = 2 << 20;

/// Each field is given by its offset in the file, and is four bytes long.
pub(crate) struct Decompressor {
    /// These grow with the payload.
    pub forward_offsets: BTreeSet<usize>,
    /// These shrink as it grows.
    pub backward_offsets: BTreeSet<usize>,
    pub payload_length: usize,
}

/// An instruction, whose address is its offset in the file.
struct Decoded(Instruction, ConstantOffsets);

impl Decompressor {
    pub fn read(image: &[u8], headers: &Headers) -> Result<Self, Error> {
        let (start, payload) = (headers.code_start, &headers.payload);
        if payload.start <= start + ENTRY_64 || payload.len() <= 2 * PAYLOAD_HEADER_SIZE {
            return Err(UNKNOWN);
        }
        let entry_32: Vec<_> = decode(image, 32, start..start + ENTRY_64).collect();
        let called = entry_32.iter().filter_map(Decoded::distance).map(|(_, target)| target);
        let mut assembly = reachable_32(image, payload.end, called.chain(headers.efi_32_entries.clone()).collect())?;
        assembly.extend(entry_32.into_iter().chain(decode(image, 64, start + ENTRY_64..payload.start)));

        let mut backward_offsets = distances_to(image, payload.end, start..payload.start + PAYLOAD_HEADER_SIZE)?;
        backward_offsets.extend(distances_from_labels(&assembly, payload.end, start));
        let mut forward_offsets = offsets_from_start(&assembly, (payload.end - start) as u64, &backward_offsets)?;
        let distances = assembly.iter().filter_map(Decoded::distance);
        let crossing = distances.filter(|&(field, target)| field < payload.start && target >= payload.end);
        forward_offsets.extend(crossing.map(|(field, _)| field));

        let lengths = [payload.len(), word(image, payload.end - 4)?].map(|length| (length as u32).to_le_bytes());
        let holds_lengths = |&at: &usize| image[at..].starts_with(lengths.as_flattened());
        match Vec::from_iter((payload.end..image.len()).filter(holds_lengths))[..] {
            [payload_length] => Ok(Self { forward_offsets, backward_offsets, payload_length }),
            _ => Err(UNKNOWN),
        }
    }
}

impl Decoded {
    /// The field and the target of a 32-bit distance.
    fn distance(&self) -> Option<(usize, usize)> {
        let Self(insn, offsets) = self;
        let (offset, target) = match insn.op0_kind() {
            OpKind::NearBranch32 | OpKind::NearBranch64 if offsets.immediate_size() == 4 => {
                (offsets.immediate_offset(), insn.near_branch_target())
            }
            _ if insn.is_ip_rel_memory_operand() => (offsets.displacement_offset(), insn.ip_rel_memory_address()),
            _ => return None,
        };
        Some((insn.ip() as usize + offset, target as usize))
    }

    /// The field and the value of a 32-bit displacement that is no distance.
    fn displacement(&self) -> Option<(usize, u64)> {
        let Self(insn, offsets) = self;
        (offsets.displacement_size() == 4 && !insn.is_ip_rel_memory_operand())
            .then(|| (insn.ip() as usize + offsets.displacement_offset(), insn.memory_displacement32().into()))
    }

    /// The same for an immediate.
    fn immediate(&self) -> Option<(usize, u64)> {
        let Self(insn, offsets) = self;
        let is_long = insn.op_kinds().any(|kind| matches!(kind, OpKind::Immediate32 | OpKind::Immediate32to64));
        is_long.then(|| (insn.ip() as usize + offsets.immediate_offset(), insn.immediate32().into()))
    }

    fn is(&self, mnemonic: Mnemonic, destination: Register) -> bool {
        (self.0.mnemonic(), self.0.op0_register()) == (mnemonic, destination)
    }
}

fn decode(image: &[u8], bitness: u32, range: Range<usize>) -> impl Iterator<Item = Decoded> {
    let bytes = image.get(range.clone()).unwrap_or_default();
    let mut decoder = Decoder::with_ip(bitness, bytes, range.start as u64, DecoderOptions::NONE);
    std::iter::from_fn(move || {
        let insn = decoder.can_decode().then(|| decoder.decode())?;
        Some(Decoded(insn, decoder.get_constant_offsets(&insn)))
    })
}

/// The 32-bit code from `floor` on that direct jumps and calls reach from `pending`.
fn reachable_32(image: &[u8], floor: usize, mut pending: Vec<usize>) -> Result<Vec<Decoded>, Error> {
    let (mut seen, mut code) = (BTreeSet::new(), Vec::new());
    while let Some(at) = pending.pop() {
        if at < floor || !seen.insert(at) {
            continue;
        }
        let Decoded(insn, offsets) = decode(image, 32, at..image.len()).next().ok_or(UNKNOWN)?;
        let (next, target) = (insn.next_ip() as usize, insn.near_branch_target() as usize);
        match insn.flow_control() {
            _ if insn.is_invalid() => return Err(UNKNOWN),
            FlowControl::Next | FlowControl::IndirectCall => pending.push(next),
            FlowControl::Call | FlowControl::ConditionalBranch => pending.extend([next, target]),
            FlowControl::UnconditionalBranch => pending.push(target),
            _ => {}
        }
        code.push(Decoded(insn, offsets));
    }
    Ok(code)
}

/// The operands from `floor` on that lead to `start` from a label whose address the code has taken with a call.
fn distances_from_labels(code: &[Decoded], floor: usize, start: usize) -> Vec<usize> {
    let calls =
        code.iter().filter(|Decoded(insn, _)| insn.is_call_near() && insn.near_branch_target() == insn.next_ip());
    let labels = calls.map(|call| call.0.next_ip() as usize).filter(|&label| label >= floor);
    let distances: Vec<_> = labels.map(|label| u64::from(start.wrapping_sub(label) as u32)).collect();
    let operands = code.iter().flat_map(|insn| insn.displacement().into_iter().chain(insn.immediate()));
    operands.filter(|(field, value)| *field >= floor && distances.contains(value)).map(|(field, _)| field).collect()
}

/// The fields of `code` that count from the start of the entry code to `floor` or beyond. Those in `known` do not.
fn offsets_from_start(code: &[Decoded], floor: u64, known: &BTreeSet<usize>) -> Result<BTreeSet<usize>, Error> {
    let sizes = code.iter().filter(|insn| insn.is(Mnemonic::Sub, Register::EBX)).filter_map(Decoded::immediate);
    let end = sizes.map(|(_, size)| size).max().filter(|&end| end > floor).ok_or(UNKNOWN)?;
    let displacements: Vec<_> = code.iter().filter_map(Decoded::displacement).map(|(_, value)| value).collect();
    // Such an offset may also be subtracted, to find the start.
    let is_negated = |value: u64| (floor..=end).contains(&(value as u32).wrapping_neg().into());

    let mut fields = BTreeSet::new();
    for insn in code {
        let is_from_start =
            matches!(insn.0.memory_base(), Register::EBP | Register::EBX | Register::RBP | Register::RBX);
        let is_size = |value: u64| {
            insn.is(Mnemonic::Sub, Register::EBX) && value == end
                || insn.is(Mnemonic::Mov, Register::ECX) && displacements.contains(&value.wrapping_sub(8))
        };
        let displacement = insn.displacement().map(|(field, value)| (field, value, is_from_start));
        let immediate = insn.immediate().map(|(field, value)| (field, value, is_size(value)));
        for (field, value, is_offset) in
            displacement.into_iter().chain(immediate).filter(|operand| !known.contains(&operand.0))
        {
            let is_beyond = (floor..=end).contains(&value);
            if is_beyond && is_offset {
                fields.insert(field);
            } else if (is_beyond || is_negated(value)) && !value.is_multiple_of(HUGE_PAGE_SIZE) {
                return Err(UNKNOWN);
            }
        }
    }
    Ok(fields)
}

/// The fields from `floor` on that hold a distance to one of `targets`. There is one at least, which finds the payload.
fn distances_to(image: &[u8], floor: usize, targets: Range<usize>) -> Result<BTreeSet<usize>, Error> {
    let distances = decode(image, 64, floor..image.len()).filter_map(|insn| insn.distance());
    let fields: BTreeSet<_> =
        distances.filter(|(_, target)| targets.contains(target)).map(|(field, _)| field).collect();

    // A sweep may be out of step where 32-bit code or data lies among the functions.
    let mut lookalikes =
        image[floor..].array_windows().zip(floor + 2..).filter(|&(&[first, second, a, b, c, d], at)| {
            let takes_distance =
                matches!((first, second), (_, 0xe8 | 0xe9) | (0x0f, 0x80..=0x8f)) || second & 0xc7 == 5;
            takes_distance && targets.contains(&(at + 4).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]) as isize))
        });
    let is_complete = !fields.is_empty() && lookalikes.all(|(_, at)| fields.contains(&at));
    if is_complete { Ok(fields) } else { Err(UNKNOWN) }
}
