use hotfold_base::{Addr, Malformed, Span};
use hotfold_elf::unwind::{CallSite, CieId, Lsda, Rows};
use hotfold_ir::{Instruction, Region};
use hotfold_program::{FunctionId, Program};

/// The unwind data of an original function.
pub(crate) struct OldFrame<'a> {
    pub span: Span,
    pub(super) cie: CieId,
    pub rows: Rows<'a>,
    pub(super) lsda: Option<Lsda<'a>>,
}

impl<'a> OldFrame<'a> {
    pub fn read(program: &Program<'a>, id: FunctionId) -> Result<Option<Self>, Malformed> {
        let Some(fde) = program.fde(&program.functions[id]) else { return Ok(None) };
        let (rows, lsda) = (program.frames.rows(fde)?, Lsda::parse(program.image, fde)?);
        Ok(Some(Self { span: fde.span, cie: fde.cie, rows, lsda }))
    }

    pub fn call_sites(&self, span: Span) -> impl Iterator<Item = &CallSite> {
        let sites = self.lsda.as_ref().map_or(&[][..], |lsda| &lsda.call_sites);
        let first = sites.partition_point(|site| site.span.end <= span.start);
        sites[first..].iter().take_while(move |site| site.span.start < span.end)
    }

    /// The landing pads of the instructions of `region`. Inlined code has that of its call.
    pub(super) fn landing_pads(&self, region: &Region) -> impl Iterator<Item = Addr> {
        let blocks = if self.lsda.is_some() { &region.blocks[..] } else { &[] };
        let span = |instruction: &Instruction| match instruction.insn() {
            Some(insn) if instruction.origin.frame.inlined_at.is_none() => insn.span(),
            _ => Span::sized(instruction.origin.outermost(), 1),
        };
        let spans = blocks.iter().flat_map(|block| &block.instructions).map(span);
        spans.flat_map(|span| self.call_sites(span)).filter_map(|site| site.landing_pad)
    }
}
