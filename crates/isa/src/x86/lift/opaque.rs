//! Lifts any instruction to an uninterpreted function, from what the decoder says that it reads and writes.
//!
//! An instruction counts as a pure function only if it is of a kind that is known to be one. All others are performed.

use std::cell::RefCell;

use iced_x86::{
    CpuidFeature, FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};
use xxhash_rust::xxh3::xxh3_64;

use super::Lifter;
use super::operands::{RSP, general};
use crate::RegSet;
use crate::builder::Results;
use crate::effects::Location;
use crate::x86::flags::{changed, flag_use};

thread_local! {
    static FACTORY: RefCell<InstructionInfoFactory> = RefCell::new(InstructionInfoFactory::new());
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Uses general registers, flags and its memory operand.
    Integer,
    /// Also reads the rest.
    FromVector,
    /// Also reads and writes the rest.
    Vector,
    Performed,
}

impl Lifter<'_> {
    pub(super) fn opaque(&mut self) -> Results {
        if let Some((reads, overwrites, may_write)) = call_to_the_system(self.raw) {
            let function = self.b.function(name(self.raw), &[]);
            let function = self.b.apply_to_all(function, reads, flag_use(self.raw).reads);
            let mut results = self.b.perform(function);
            overwrites.iter().for_each(|reg| self.b.overwrite(&mut results, Location::Reg(reg)));
            may_write.iter().for_each(|reg| self.b.maybe_write(&mut results, Location::Reg(reg)));
            self.b.draw_flags(&mut results, changed(self.raw), flag_use(self.raw));
            return results;
        }
        // The function depends on the address or on what is loaded, and not on the registers that form the address.
        let mut bare = *self.raw;
        bare.set_memory_base(Register::None);
        bare.set_memory_index(Register::None);
        FACTORY.with_borrow_mut(|factory| self.described(factory.info(&bare)))
    }

    fn described(&mut self, info: &InstructionInfo) -> Results {
        let (raw, usage) = (self.raw, flag_use(self.raw));
        let (kind, size) = (kind(raw, info), raw.memory_size().size() as u16);
        let memory = (0..raw.op_count()).find(|&index| raw.op_kind(index) == OpKind::Memory);
        let memory = memory.map(|index| (self.address(), info.op_access(index)));
        let registers = || info.used_registers().iter().filter(|used| used.register().is_gpr());

        let mut function = self.b.function(name(raw), &[]);
        for used in registers().filter(|used| reads(used.access())) {
            let value = self.register(used.register());
            function = self.b.apply(function, value);
        }
        let stack = if uses_shadow_stack(raw) { RegSet::of(RSP) } else { RegSet(0) };
        function = self.b.apply_to_all(function, stack, usage.reads);
        match memory {
            Some((address, _)) if kind == Kind::Performed => function = self.b.apply(function, address),
            Some((address, access)) if reads(access) => {
                let loaded = self.b.load(address, size);
                function = self.b.apply(function, loaded);
            }
            _ => {}
        }

        let mut results = match kind {
            Kind::Integer => Results::of(function),
            Kind::FromVector | Kind::Vector => Results::of(self.b.apply_to(function, Location::Rest)),
            Kind::Performed => self.b.perform(function),
        };
        if kind == Kind::Vector {
            self.b.overwrite(&mut results, Location::Rest);
        }
        if let Some((address, _)) = memory.filter(|memory| kind != Kind::Performed && writes(memory.1)) {
            let value = self.b.draw(&mut results, None);
            self.b.store(address, size, value);
        }
        // Where two operands are one register, the first operand's result stays.
        for used in registers().rev().filter(|used| writes(used.access())) {
            let is_sure = matches!(used.access(), OpAccess::Write | OpAccess::ReadWrite) && !may_write_less(raw);
            let register = if used.register().size() < 4 { used.register() } else { used.register().full_register() };
            let old = (!is_sure).then(|| self.register(register));
            let value = self.b.draw(&mut results, old);
            match used.register().size() {
                4 if !is_sure => self.b.set_reg(general(register), value),
                _ => self.set_register(used.register(), value),
            }
        }
        self.b.draw_flags(&mut results, changed(raw), usage);
        results
    }
}

fn reads(access: OpAccess) -> bool {
    matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

fn writes(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// The registers that the kernel or a hypervisor reads, overwrites, and may write. The stack pointer is among the
/// first, since `clone` comes back on another stack.
fn call_to_the_system(raw: &Instruction) -> Option<(RegSet, RegSet, RegSet)> {
    const ALL: RegSet = RegSet(0xffff);
    match raw.mnemonic() {
        // rax, rdx, rsp, rsi, rdi and r8 to r10; then rax, rcx and r11.
        Mnemonic::Syscall => Some((RegSet(0b0111_1101_0101), RegSet(0b1000_0000_0011), RegSet(0))),
        // rax to rdi; then rax; then r8 to r11, which older kernels clear.
        Mnemonic::Int if raw.immediate8() == 0x80 => Some((RegSet(0xff), RegSet(1), RegSet(0xf00))),
        mnemonic if mnemonic == Mnemonic::Int || raw.flow_control() == FlowControl::Call => {
            Some((ALL, RegSet(0), ALL.without(RegSet::of(RSP))))
        }
        _ => None,
    }
}

/// Without a shadow stack, `rdssp` does nothing. Linux may emulate the others, and then keeps a register's upper half.
fn may_write_less(raw: &Instruction) -> bool {
    uses_shadow_stack(raw) || matches!(raw.mnemonic(), Mnemonic::Sldt | Mnemonic::Smsw | Mnemonic::Str)
}

/// These depend on the depth of calls, for which the stack pointer stands.
fn uses_shadow_stack(raw: &Instruction) -> bool {
    use Mnemonic::{Incsspd, Incsspq, Rdsspd, Rdsspq, Rstorssp, Saveprevssp};
    matches!(raw.mnemonic(), Rdsspd | Rdsspq | Incsspd | Incsspq | Rstorssp | Saveprevssp)
}

fn kind(raw: &Instruction, info: &InstructionInfo) -> Kind {
    use Mnemonic::*;
    let others = || info.used_registers().iter().filter(|used| is_vector(used.register()));
    let has_memory = raw.op_kinds().any(|kind| kind == OpKind::Memory);
    let is_exact = match info.used_memory() {
        [] => !has_memory,
        [used] => has_memory && used.memory_size().size() > 0 && !raw.is_vsib() && raw.op_mask() == Register::None,
        _ => false,
    };
    match raw.mnemonic() {
        _ if !is_exact || raw.is_privileged() => Kind::Performed,
        // A register may number a bit far from the operand.
        Bt | Btc | Btr | Bts if has_memory && raw.op1_kind() == OpKind::Register => Kind::Performed,
        Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => Kind::Performed,
        Adcx | Adox | Andn | Bextr | Blsi | Blsmsk | Blsr | Bsf | Bsr | Bswap | Bt | Btc | Btr | Bts | Bzhi | Clc
        | Cmc | Cmpxchg | Cmpxchg8b | Cmpxchg16b | Crc32 | Imul | Lahf | Lzcnt | Movbe | Movnti | Mul | Mulx | Pdep
        | Pext | Popcnt | Rcl | Rcr | Rol | Ror | Rorx | Sahf | Sal | Sar | Sarx | Shl | Shld | Shlx | Shr | Shrd
        | Shrx | Stc | Tzcnt | Xadd | Xchg => Kind::Integer,
        // These raise no floating-point exception, which would set a bit of the rest.
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Movd | Movq | Movss | Movsd | Movlps | Movhps
        | Pmovmskb | Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa | Vmovdqu | Vmovd | Vmovq | Vmovss | Vmovsd
        | Vpmovmskb
            if others().all(|used| !writes(used.access()) && !used.register().is_mm()) =>
        {
            Kind::FromVector
        }
        Ldmxcsr | Stmxcsr | Vldmxcsr | Vstmxcsr => Kind::Vector,
        _ if others().next().is_some() || is_x87(raw) => Kind::Vector,
        _ => Kind::Performed,
    }
}

fn is_vector(register: Register) -> bool {
    register.is_vector_register() || register.is_k() || register.is_mm() || register.is_st()
}

fn is_x87(raw: &Instruction) -> bool {
    matches!(raw.cpuid_features(), [CpuidFeature::FPU | CpuidFeature::FPU287 | CpuidFeature::FPU387, ..])
}

/// A hash of everything in an instruction but its general registers and its addresses.
pub(super) fn name(raw: &Instruction) -> u64 {
    let mut key = [0; 32];
    key[..2].copy_from_slice(&(raw.code() as u16).to_le_bytes());
    let options = [
        raw.has_lock_prefix(),
        raw.has_repe_prefix(),
        raw.has_repne_prefix(),
        raw.zeroing_masking(),
        raw.is_broadcast(),
        raw.suppress_all_exceptions(),
    ];
    key[2] = options.into_iter().fold(0, |bits, option| bits << 1 | u8::from(option));
    key[3..6].copy_from_slice(&[raw.op_mask() as u8, raw.rounding_control() as u8, raw.segment_prefix() as u8]);
    if raw.is_vsib() {
        let sizes = [raw.memory_index_scale(), raw.memory_displ_size(), raw.memory_base().size() as u32];
        key[6..10].copy_from_slice(&[raw.memory_index() as u8, sizes[0] as u8, sizes[1] as u8, sizes[2] as u8]);
    }
    let mut immediates = 0u64;
    for (index, part) in (0..raw.op_count()).zip(key[10..20].chunks_mut(2)) {
        let register = raw.op_register(index);
        part.copy_from_slice(&[raw.op_kind(index) as u8, if register.is_gpr() { 0 } else { register as u8 }]);
        immediates = raw.try_immediate(index).map_or(immediates, |number| immediates.rotate_left(32) ^ number);
    }
    key[24..].copy_from_slice(&immediates.to_le_bytes());
    xxh3_64(&key)
}
