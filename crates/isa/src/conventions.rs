use std::ops::RangeInclusive;

use crate::{Reg, RegSet};

/// One encoding of a jump or a conditional branch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    pub size: u8,
    /// The distances from its first byte that it can express.
    pub reach: RangeInclusive<i64>,
}

/// Facts that need no computing.
#[derive(Debug)]
pub struct Conventions {
    /// Every instruction's address is a multiple of this.
    pub instruction_align: u64,
    /// An instruction that traps, as long as `instruction_align`.
    pub trap: &'static [u8],
    /// The forms of an unconditional jump, by rising reach. The last one reaches any copy.
    pub jumps: &'static [Form],
    /// The DWARF number of the stack pointer.
    pub dwarf_stack_pointer: u16,
    pub stack_pointer: Reg,
    /// The names of the general registers, by number.
    pub register_names: &'static [&'static str],
    /// Whether some markers admit an indirect jump, and no call.
    pub has_jump_markers: bool,
    /// Whether compilers write switch tables of distances from a label, and not only from the table itself.
    pub switches_count_from_labels: bool,
    pub frame_pointer: Reg,
    /// How many bytes below the stack pointer may hold data.
    pub red_zone: u32,
    /// The registers of a call's first two arguments.
    pub first_arguments: RegSet,
    /// Where a call leaves its return address; `None` if it pushes it.
    pub link_register: Option<Reg>,
    /// The registers in which `-fsplit-stack` passes two sizes to `__morestack`.
    pub split_stack_sizes: Option<RegSet>,
    /// Whether a subtraction sets the carry flag when it borrows, or else when it does not.
    pub carry_is_borrow: bool,
    /// How far the canonical frame address lies above the stack pointer when a function is entered.
    pub entry_frame_size: i64,
    /// The registers that the ABI lets a callee overwrite. Compilers keep values in them across some calls all the
    /// same, so this may make an analysis more precise but never proves a register free.
    pub scratch: RegSet,
    /// The registers that import stubs overwrite, and that compilers therefore keep no value in across a call.
    pub veneer_registers: RegSet,
    /// The stack pointer, and the link register where there is one. Code that uses neither can be inlined.
    pub linkage: RegSet,
}
