//! The input and the output, and how to read their code.

use hotfold_base::{Addr, Span};
use hotfold_elf::{Guards, Image};
use hotfold_isa::effects::{Control, Effects, Op};
use hotfold_isa::{Flow, Insn, Isa, Reference, Role};

use crate::kernel::Sites;
use crate::{Error, Require, Rule, require};

pub(crate) const FILE_HEADER_SIZE: u64 = 64;

#[derive(Clone, Copy)]
pub(crate) struct Files<'a> {
    pub input: &'a Image<'a>,
    pub output: &'a Image<'a>,
    pub isa: &'static dyn Isa,
    pub guards: Guards,
    pub kernel: Option<&'a Sites>,
    /// A jump to a weak function that is absent leads to the ELF header, which is no code.
    header_end: Addr,
}

impl<'a> Files<'a> {
    pub fn new(input: &'a Image<'a>, output: &'a Image<'a>, kernel: Option<&'a Sites>) -> Self {
        let header_end = if kernel.is_some() { Addr(0) } else { input.span().start + FILE_HEADER_SIZE };
        Self { input, output, isa: hotfold_isa::for_machine(input.machine), guards: input.guards(), kernel, header_end }
    }

    /// In a kernel, as it is once the kernel has patched it.
    pub fn old_insn(&self, addr: Addr) -> Option<Insn> {
        let mut insn = self.isa.decode_one(self.input.bytes_from(addr), addr).filter(|_| addr >= self.header_end)?;
        self.kernel.iter().for_each(|sites| sites.revise(&mut insn));
        Some(insn)
    }

    pub fn new_insn(&self, addr: Addr) -> Option<Insn> {
        self.isa.decode_one(self.output.bytes_from(addr), addr)
    }

    /// False if there is no instruction at `addr`, or a kernel may make it another.
    pub fn lift_old(&self, addr: Addr, out: &mut Effects) -> bool {
        let bytes = self.input.bytes_from(addr);
        let flow = |insn: Option<Insn>| insn.map(|insn| insn.flow);
        let is_patched = self.kernel.is_some() && flow(self.old_insn(addr)) != flow(self.isa.decode_one(bytes, addr));
        addr >= self.header_end && !is_patched && self.isa.lift(bytes, addr, out)
    }

    /// If `image` has the operation of the input's `insn` at `addr`, and at the same length, what it has for the target.
    pub fn target_of_like(
        &self,
        insn: &Insn,
        image: &Image,
        addr: Addr,
        [old, new]: &mut [Effects; 2],
    ) -> Option<Addr> {
        let (old_bytes, new_bytes) = (self.input.read(insn.span())?, image.read(Span::sized(addr, insn.len.into()))?);
        if matches!(insn.reference, Reference::None | Reference::Displacement)
            && insn.destination().is_none()
            && old_bytes == new_bytes
        {
            return (insn.flow != Flow::Invalid).then_some(insn.target);
        }
        let target = self.isa.decode_one(new_bytes, addr).filter(|copy| copy.len == insn.len)?.target;
        // Where the field is whole bytes, those around it decide the operation.
        let [before, after] = [0..insn.field.into(), usize::from(insn.field) + size_of::<u32>()..old_bytes.len()];
        if insn.field > 0
            && insn.flow == Flow::Next
            && matches!(insn.reference, Reference::Access | Reference::Address)
            && [before, after]
                .into_iter()
                .all(|rest| old_bytes.get(rest.clone()).is_some_and(|it| *it == new_bytes[rest]))
        {
            return Some(target);
        }
        (self.isa.lift(old_bytes, insn.addr, old) && self.isa.lift(new_bytes, addr, new)).then_some(())?;
        let is_like = |(old, new): (&Op, &Op)| match (*old, *new) {
            (Op::ReturnAddress(_), Op::ReturnAddress(_)) => true,
            (Op::Address(from), Op::Address(to)) => (from, to) == (insn.target, target),
            _ => old == new,
        };
        if let Control::Branch { target, .. } = &mut new.control {
            *target = insn.target;
        }
        (old.control == new.control && old.ops.len() == new.ops.len() && old.ops.iter().zip(&new.ops).all(is_like))
            .then_some(target)
    }

    /// An indirect jump to `found` must arrive at a marker if the original's does at `expected`.
    pub fn require_marker(&self, at: Addr, found: Addr, expected: Addr) -> Result<(), Error> {
        let marker = self.old_insn(expected).filter(|insn| insn.role == Role::Marker);
        let old_bytes = marker.and_then(|marker| self.input.read(marker.span())).unwrap_or_default();
        require(self.output.bytes_from(found).starts_with(old_bytes), at, Rule::Guarded)
    }

    pub fn require_traps(&self, span: Span) -> Result<(), Error> {
        let trap = self.isa.conventions().trap;
        let bytes = self.output.read(span).or_break(span.start, Rule::Unmapped)?;
        let mut starts = bytes.chunks(trap.len()).zip((0..).step_by(trap.len()));
        starts.try_for_each(|(bytes, offset)| require(bytes == trap, span.start + offset, Rule::Unmapped))
    }
}
