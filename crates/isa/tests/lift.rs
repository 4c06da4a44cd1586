//! What a proof relies on besides the model's truth: which instructions lift alike, and which do not.

use hotfold_base::{Addr, Machine};
use hotfold_isa::effects::{Control, Effects, Landing, Location, Op};
use hotfold_isa::{Memory, Reg};

const AT: Addr = Addr(0x40_0000);
const RSP: Reg = Reg(4);

fn lift(machine: Machine, bytes: &[u8], addr: Addr) -> Effects {
    let mut effects = Effects::default();
    assert!(hotfold_isa::for_machine(machine).lift(bytes, addr, &mut effects), "{bytes:02x?}");
    effects
}

fn x86(bytes: &[u8]) -> Effects {
    lift(Machine::X86_64, bytes, AT)
}

fn arm(word: u32) -> Effects {
    lift(Machine::Aarch64, &word.to_le_bytes(), AT)
}

#[test]
fn a_copy_at_another_address_lifts_to_the_same_operations() {
    // lea, addsd, lock inc, div and an indirect jump, each relative to rip.
    for start in [&[0x48, 0x8d, 0x05][..], &[0xf2, 0x0f, 0x58, 0x05], &[0xf0, 0xff, 0x05], &[0xf7, 0x35], &[0xff, 0x25]]
    {
        let at = |moved: u8| lift(Machine::X86_64, &[start, &[0x70 - moved, 0, 0, 0]].concat(), AT + u64::from(moved));
        assert_eq!(at(0), at(0x31));
    }
}

#[test]
fn opposite_branches_differ_in_their_negation_alone() {
    let x86 = (0..16).step_by(2).map(|code| (x86(&[0x70 | code, 4]), x86(&[0x0f, 0x81 | code, 0, 0, 0, 0])));
    let conditions = (0..14).step_by(2).map(|code| (arm(0x5400_0040 | code), arm(0x5400_0041 | code)));
    let tests = [0xb400_0040, 0x3608_0040].map(|word| (arm(word), arm(word | 1 << 24)));
    for (first, second) in x86.chain(conditions).chain(tests) {
        let Control::Branch { condition, negated, target } = first.control else { panic!("{first:?}") };
        assert_eq!((first.ops, Control::Branch { condition, negated: !negated, target }), (second.ops, second.control));
    }
}

#[test]
fn a_transfer_says_which_marker_it_needs() {
    let cases = [
        (x86(&[0xff, 0xe0]), Landing::AnyMarker),       // jmp rax
        (x86(&[0x3e, 0xff, 0xd0]), Landing::Unchecked), // notrack call rax
        (arm(0xd61f_0000), Landing::JumpMarker),        // br x0
        (arm(0xd61f_0220), Landing::AnyMarker),         // br x17
        (arm(0xd63f_0200), Landing::CallMarker),        // blr x16
        (arm(0xd65f_0200), Landing::Unchecked),         // ret x16
    ];
    for (effects, expected) in cases {
        assert!(matches!(effects.control, Control::Transfer { landing, .. } if landing == expected), "{effects:?}");
    }
}

#[test]
fn an_atomic_access_has_an_address_and_differs_from_the_plain_one() {
    // inc and lock inc; ldr and ldxr; str and stlr.
    let pairs = [
        (x86(&[0xff, 0x00]), x86(&[0xf0, 0xff, 0x00])),
        (arm(0xf940_0020), arm(0xc85f_7c20)),
        (arm(0xf900_0020), arm(0xc89f_fc20)),
    ];
    for (plain, atomic) in pairs {
        assert!(plain.accesses().count() > 0 && plain.accesses().eq(atomic.accesses()));
        assert_ne!(plain.ops, atomic.ops);
        assert!(!atomic.ops.iter().any(|op| matches!(op, Op::Perform(_) | Op::Write(Location::Rest, _))));
    }
}

#[test]
fn the_stack_is_described_by_the_registers_before() {
    let slot = |offset| Memory { base: Some(RSP), index: None, scale: 1, offset };
    let pop = x86(&[0x8f, 0x44, 0x24, 0x08]); // pop [rsp+8]
    assert_eq!(Vec::from_iter(pop.accesses()), [(slot(0), 8, false), (slot(16), 8, true)]);
    assert_eq!(pop.stack_step(RSP), Some(8));
    let spill = x86(&[0x0f, 0x29, 0x44, 0x24, 0x10]); // movaps [rsp+16], xmm0
    assert_eq!((Vec::from_iter(spill.accesses()), spill.stack_step(RSP)), (vec![(slot(16), 16, true)], Some(0)));
    assert_eq!(x86(&[0x48, 0x83, 0xec, 0x18]).stack_step(RSP), Some(-24)); // sub rsp, 24
    assert_eq!(x86(&[0xc9]).stack_step(RSP), None); // leave
    assert_eq!(arm(0xa9be_7bfd).stack_step(Reg(31)), Some(-32)); // stp x29, x30, [sp, -32]!
}

#[test]
fn a_literal_load_differs_from_its_long_form_in_the_address_alone() {
    // Of w, x and sw; then of s, d and q.
    let literals = [0x1800_0040, 0x5800_0040, 0x9800_0040, 0x1c00_0040, 0x5c00_0040, 0x9c00_0040];
    let through_x16 = [0xb940_0200, 0xf940_0200, 0xb980_0200, 0xbd40_0200, 0xfd40_0200, 0x3dc0_0200];
    for (literal, long) in literals.map(arm).into_iter().zip(through_x16.map(arm)) {
        assert_eq!((literal.ops[0], long.ops[0]), (Op::Address(AT + 8), Op::Read(Location::Reg(Reg(16)))));
        assert_eq!(literal.ops[1..], long.ops[1..]);
    }
}
