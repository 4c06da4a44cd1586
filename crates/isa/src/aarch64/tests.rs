use hotfold_base::{Addr, Random};

use super::{Aarch64, Checker};
use crate::check::{Branch, Check, Far, Loaded};
use crate::{
    Code, CounterStyle, Detour, Flag, FlagUse, Flags, Flow, Insn, Isa, OutOfReach, Reference, Reg, Role, ShortReach,
    Shortcuts, Target,
};

const OLD: Addr = Addr(0x40_1234);
const NEW: Addr = Addr(0x90_0ff0);

fn decode(word: u32) -> Insn {
    Checker.first(Loaded { addr: OLD, bytes: &word.to_le_bytes() }).unwrap()
}

/// The bytes that `append` gives at [`NEW`], with every target that is not an address at `other`.
fn link(other: Addr, append: impl FnOnce(&mut Code)) -> Result<Code, OutOfReach> {
    let mut code = Code::default();
    append(&mut code);
    for fixup in &code.fixups {
        let target = if let Target::Fixed(addr) | Target::Code(addr) = fixup.target { addr } else { other };
        Aarch64.patch(fixup.field, &mut code.bytes[fixup.offset as usize..], NEW + fixup.offset.into(), target)?;
    }
    Ok(code)
}

fn loaded(code: &Code) -> Loaded<'_> {
    Loaded { addr: NEW, bytes: &code.bytes }
}

fn random_words() -> impl Iterator<Item = u32> {
    let mut random = Random::new(64);
    std::iter::repeat_with(move || random.bits() as u32).take(200_000)
}

#[test]
fn the_checker_accepts_the_copy_of_any_word() {
    for word in random_words() {
        let (insn, bytes) = (decode(word), word.to_le_bytes());
        Aarch64.effect(&insn, &bytes);
        if matches!(insn.flow, Flow::Jump | Flow::Branch | Flow::Invalid) {
            continue;
        }
        let Ok(code) = link(NEW, |code| Aarch64.copy(&insn, &bytes, code)) else {
            assert!(insn.flow == Flow::Call || insn.reference == Reference::Page, "{word:#x}");
            continue;
        };
        let found = match code.bytes.len() {
            4 => Checker.copy(&insn, &bytes, loaded(&code)),
            _ => Checker.rewritten(&insn, &bytes, loaded(&code)).map(|stub| stub.target),
        };
        assert_eq!(found, Some(insn.target), "{word:#x}");
    }
}

#[test]
fn a_branch_reaches_exactly_as_far_as_its_form_says() {
    for (bytes, index) in
        random_words().filter(|&word| decode(word).flow == Flow::Branch).map(u32::to_le_bytes).zip(0..)
    {
        let inverted = index % 2 == 0 && Aarch64.can_invert(&bytes);
        let to =
            |distance| link(NEW, |code| Aarch64.branch(&bytes, 0, inverted, Target::Fixed(NEW.offset(distance)), code));
        let reach = &Aarch64.branch_forms(&bytes)[0].reach;
        for distance in [*reach.start(), *reach.end()] {
            let found = Checker.branch(Loaded { addr: OLD, bytes: &bytes }, loaded(&to(distance).unwrap()));
            assert_eq!(found, Some(Branch { target: NEW.offset(distance), inverted }));
            assert!(to(distance + distance.signum() * 4).is_err());
        }
    }
}

#[test]
fn no_bit_of_a_counter_can_change_unseen() {
    let counter = Addr(0x80_0128);
    for atomic in [false, true] {
        let style = CounterStyle { keep_flags: true, atomic };
        let code = link(counter, |code| Aarch64.count(Target::Counter(0), style, code)).unwrap();
        let stub = Checker.counter(loaded(&code)).unwrap();
        let depths: Vec<_> = code.stack_depths.iter().map(|&(offset, depth)| (NEW + offset.into(), depth)).collect();
        assert_eq!((stub.target, &stub.stack_depths[..]), (counter, &depths[..]));
        for bit in 0..code.bytes.len() * 8 {
            let mut changed = code.clone();
            changed.bytes[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(Checker.counter(loaded(&changed)).as_ref(), Some(&stub), "bit {bit}");
        }
    }
}

#[test]
fn far_jumps_are_recognised() {
    let (target, through) = (Addr(0x7654_3210), Reg(9));
    for guarded in [false, true] {
        let code = link(NEW, |code| Aarch64.far_jump(Detour { through, guarded }, Target::Code(target), code)).unwrap();
        let end = NEW + Aarch64.far_jump_size();
        assert_eq!(Checker.far(loaded(&code)), Some(Far { end, target, through, is_return: guarded }));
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
            assert_eq!(Checker.erratum(Loaded { addr, bytes: &bytes }), expected.then_some(addr + 4));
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
fn no_bit_of_a_guard_or_a_bypass_can_change_unseen() {
    let words =
        |words: &[u32]| Code { bytes: words.iter().flat_map(|word| word.to_le_bytes()).collect(), ..Code::default() };
    // adrp x16, . ; ldr x17, [x16, #24]; add x16, x16, #24; br x17. Then blr x3.
    let (stub, call) = (words(&[0x9000_0010, 0xf940_0e11, 0x9100_6210, 0xd61f_0220]), words(&[0xd63f_0060]));
    let slot = Addr(NEW.0 & !0xfff) + 24;
    let bypass = link(slot, |code| Aarch64.through_slot(slot, true, code)).unwrap();
    let guard = link(slot, |code| {
        Aarch64.compare(&decode(0xd63f_0060), &call.bytes, Target::Fixed(slot), false, code);
        Aarch64.branch(Aarch64.if_equal(), 0, false, Target::Fixed(slot), code);
    });
    let found = |code: &Code| (Checker.bypass(loaded(&stub), loaded(code)), Checker.guard(loaded(&call), loaded(code)));
    for code in [bypass, guard.unwrap()] {
        assert_ne!(found(&code), (None, None));
        for bit in 0..code.bytes.len() * 8 {
            let mut changed = code.clone();
            changed.bytes[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(found(&changed), found(&code), "{bit}");
        }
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
