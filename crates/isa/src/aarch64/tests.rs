use hotfold_base::{Addr, Random};

use super::Aarch64;
use crate::{Code, Flag, FlagUse, Flags, Flow, Insn, Isa, OutOfReach, Role, Target};

const OLD: Addr = Addr(0x40_1234);
const NEW: Addr = Addr(0x90_0ff0);

fn decode(word: u32) -> Insn {
    super::decode::instruction(&word.to_le_bytes(), OLD)
}

/// The bytes that `append` gives at [`NEW`].
fn link(append: impl FnOnce(&mut Code)) -> Result<Code, OutOfReach> {
    let mut code = Code::default();
    append(&mut code);
    for fixup in &code.fixups {
        let Target::Fixed(target) = fixup.target else { panic!("{fixup:?}") };
        Aarch64.patch(fixup.field, &mut code.bytes[fixup.offset as usize..], NEW + fixup.offset.into(), target)?;
    }
    Ok(code)
}

fn random_words() -> impl Iterator<Item = u32> {
    let mut random = Random::new(64);
    std::iter::repeat_with(move || random.bits() as u32).take(200_000)
}

#[test]
fn a_branch_reaches_exactly_as_far_as_its_form_says() {
    for (bytes, index) in
        random_words().filter(|&word| decode(word).flow == Flow::Branch).map(u32::to_le_bytes).zip(0..)
    {
        let inverted = index % 2 == 0 && Aarch64.can_invert(&bytes);
        let to = |distance| link(|code| Aarch64.branch(&bytes, 0, inverted, Target::Fixed(NEW.offset(distance)), code));
        let reach = &Aarch64.branch_forms(&bytes)[0].reach;
        for distance in [*reach.start(), *reach.end()] {
            let found = super::decode::instruction(&to(distance).unwrap().bytes, NEW);
            assert_eq!((found.flow, found.target), (Flow::Branch, NEW.offset(distance)));
            assert!(to(distance + distance.signum() * 4).is_err());
        }
    }
}

#[test]
fn the_erratum_needs_the_end_of_a_page() {
    // adrp x0; ldr x1, [sp]; perhaps a nop or a ret; ldr x2, [x0, #8]
    for (between, strikes) in [(None, true), (Some(0xd503_201f), true), (Some(0xd65f_03c0), false)] {
        let words = [0xd503_201f, 0x9000_0000, 0xf940_03e1].into_iter().chain(between).chain([0xf940_0402]);
        let bytes: Vec<_> = words.flat_map(u32::to_le_bytes).collect();
        for addr in (0x1fe0..0x2010).step_by(4).map(Addr) {
            let expected = strikes && [0x1ff4, 0x1ff8].contains(&addr.0);
            assert_eq!(Aarch64.is_safe_at(&bytes, addr), !expected, "{addr}");
        }
    }
}

#[test]
fn flag_readers_are_told_from_their_neighbours() {
    let (none, all) = (Flags::NONE, super::flags::NZCV);
    let uses = [
        (0x1e7e_0020, none, all),                                   // fjcvtzs w0, d1
        (0x1e7e_1001, none, none),                                  // fmov d1, #-1.0
        (0xd53b_4200, all, none),                                   // mrs x0, nzcv
        (0xd53b_d040, none, none),                                  // mrs x0, tpidr_el0
        (0x9a82_8020, Flags::of(&[Flag::Carry, Flag::Zero]), none), // csel x0, x1, x2, hi
        (0xba02_0020, Flags::of(&[Flag::Carry]), all),              // adcs x0, x1, x2
    ];
    for (word, reads, overwrites) in uses {
        assert_eq!(decode(word).flags, FlagUse { reads, overwrites }, "{word:#x}");
    }
}

#[test]
fn a_multiplication_must_wait_for_a_load_or_not_follow_it() {
    const MADD: u32 = 0x9b02_0c20; // madd x0, x1, x2, x3
    let pairs = [
        (0xf900_00a4, MADD, true),         // str x4, [x5]
        (0xf900_00a1, MADD, true),         // str x1, [x5]
        (0xf940_00a4, MADD, true),         // ldr x4, [x5]
        (0xf940_00a1, MADD, false),        // ldr x1, [x5]
        (0xa8c1_0ff0, MADD, false),        // ldp x16, x3, [sp], #16
        (0x9100_0484, MADD, false),        // add x4, x4, #1
        (0xf900_00a4, 0x9b02_7c20, false), // mul x0, x1, x2
        (0xf900_00a4, 0x1b02_0c20, false), // madd w0, w1, w2, w3
    ];
    for (first, second, strikes) in pairs {
        let code = [first, second].map(u32::to_le_bytes).concat();
        assert_eq!(Aarch64.hazards(&code), Vec::from_iter(strikes.then_some(4)), "{first:#x} {second:#x}");
    }
}

#[test]
fn roles_are_told_from_their_neighbours() {
    let roles = [
        (0xc85f_fc20, Role::Reserves), // ldaxr x0, [x1]
        (0x085f_7c20, Role::Reserves), // ldxrb w0, [x1]
        (0xc87f_0c22, Role::Reserves), // ldxp x2, x3, [x1]
        (0xc804_fc20, Role::Commits),  // stlxr w4, x0, [x1]
        (0xc824_0823, Role::Commits),  // stxp w4, x3, x2, [x1]
        (0xd503_3f5f, Role::Plain),    // clrex
        (0xc8df_fc20, Role::Plain),    // ldar x0, [x1]
        (0xc8e0_fc41, Role::Plain),    // casal x0, x1, [x2]
        (0x4860_fc82, Role::Plain),    // caspal x0, x1, x2, x3, [x4]
        (0xd503_245f, Role::Marker),   // bti c
        (0xd503_237f, Role::Marker),   // pacibsp
        (0xd503_23bf, Role::Plain),    // autiasp
    ];
    for (word, role) in roles {
        assert_eq!(decode(word).role, role, "{word:#x}");
    }
}
