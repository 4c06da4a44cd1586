use super::Aarch64;
use super::assemble::{BR, put, set_address, two};
use crate::{Code, Detour, Reg, RegSet, ShortReach, Target};

/// The one indirect jump that needs no `bti` at its target. It is mispredicted, so it is the last resort.
const RET: u32 = 0xd65f_0000;

impl ShortReach for Aarch64 {
    fn far_jump(&self, detour: Detour, target: Target, code: &mut Code) {
        set_address(detour.through.0, target, code);
        put(two(if detour.guarded { RET } else { BR }, 0, detour.through.0), code);
    }

    fn far_jump_size(&self) -> u64 {
        12
    }

    /// x0 to x17.
    fn detour_registers(&self) -> RegSet {
        RegSet(0x3_ffff)
    }

    fn veneer_register(&self) -> Reg {
        Reg(16)
    }
}
