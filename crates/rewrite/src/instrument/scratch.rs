//! What a counter may change at each place of a function, and so which form it takes there.

use std::cell::OnceCell;

use hotfold_base::Addr;
use hotfold_elf::unwind::{Cfa, Rows, Rule};
use hotfold_isa::effects::{Effects, Location, Op, Value};
use hotfold_isa::{
    Code, CounterAction, CounterStyle, Flag, Flags, Flow, Insn, Locations, Reg, RegSet, Role, Synthetic,
};
use hotfold_program::{Body, FunctionId, Program, XrefKind};

/// How many instructions are searched for registers that they overwrite, along one path and in all.
const LOOKAHEAD: usize = 20;
const MOST_SEARCHED: usize = 64;
/// An exclusive store lies at most this many instructions after its load.
const LONGEST_RESERVATION: usize = 32;

pub(super) struct Scratch<'s> {
    program: &'s Program<'s>,
    body: &'s Body<'s>,
    /// Before each instruction. Empty if nothing is taken for dead.
    live: Vec<Locations>,
    has_exclusive_store: bool,
    /// A landing pad may be entered from any instruction, with the stack pointer as it is there.
    pub lands_from_anywhere: bool,
    borrows_stack_pointer: OnceCell<bool>,
    rows: OnceCell<Option<Rows<'s>>>,
}

impl<'s> Scratch<'s> {
    pub fn new(
        program: &'s Program<'s>,
        body: &'s Body<'s>,
        trusts_liveness: bool,
        is_cancelled_anywhere: bool,
    ) -> Self {
        let has_pads = program.fde(&program.functions[body.id]).is_some_and(|fde| fde.lsda().is_some());
        let live = if trusts_liveness { program.liveness().in_body(program, body) } else { Vec::new() };
        let has_exclusive_store = has_exclusive_store(body);
        Self {
            program,
            body,
            live,
            has_exclusive_store,
            lands_from_anywhere: is_cancelled_anywhere && has_pads,
            borrows_stack_pointer: OnceCell::new(),
            rows: OnceCell::new(),
        }
    }

    /// The cheapest form of `wanted` for where the original is about to run `addr`. None if no form is safe there.
    pub fn style(&self, addr: Addr, wanted: CounterStyle) -> Option<CounterStyle> {
        let (live, conventions) = (self.live_at(addr), self.program.isa.conventions());
        let spares_carry = wanted.action == CounterAction::Increment && !wanted.sharded;
        let spared = if spares_carry { Flags::of(&[Flag::Carry]) } else { Flags::NONE };
        let keep_flags = wanted.action != CounterAction::Tick && !(live.flags - spared).is_empty();
        let mut style = CounterStyle { keep_flags, ..wanted };
        if self.is_reserved(addr) {
            return None;
        }
        // The verifier searches far to show that a veneer register is dead, so those come last.
        let veneers = if self.ends_in_a_trap(addr) { RegSet(0) } else { conventions.veneer_registers };
        let sources: [&dyn Fn() -> RegSet; 2] = [&|| self.overwritten_from(addr), &|| veneers.without(live.registers)];
        for more in sources {
            if !self.spills(style) {
                return Some(style);
            }
            style.free = style.free.with(more());
        }
        if !self.spills(style) || self.may_use_the_stack() && !self.unwinds_by_register(addr) {
            return Some(style);
        }
        wanted.sharded.then(|| self.style(addr, CounterStyle { sharded: false, ..wanted })).flatten()
    }

    /// Whether added code may write below the stack pointer and its red zone.
    pub fn may_use_the_stack(&self) -> bool {
        let jumps = self.body.xrefs.iter().filter(|xref| xref.kind == XrefKind::Jump);
        !self.lands_from_anywhere
            && !self.borrows_stack_pointer.get_or_init(|| {
                let mut parts: Vec<FunctionId> =
                    jumps.filter_map(|jump| self.program.function_at(jump.source)).collect();
                parts.sort_unstable();
                parts.dedup();
                let decoded = |id: FunctionId| self.program.decode(self.program.functions[id].span);
                borrows_stack_pointer(self.program, &self.body.insns)
                    || parts.into_iter().any(|id| borrows_stack_pointer(self.program, &decoded(id)))
            })
    }

    pub fn live_at(&self, addr: Addr) -> Locations {
        let is_live_elsewhere = || self.live.is_empty() || self.program.liveness().needs_a_value_at(self.program, addr);
        match self.index_of(addr) {
            Some(index) => self.live.get(index).copied().unwrap_or(Locations::ALL),
            None if is_live_elsewhere() => Locations::ALL,
            None => Locations::NONE,
        }
    }

    pub fn is_reserved(&self, addr: Addr) -> bool {
        self.has_exclusive_store && is_reserved(self.body, addr)
    }

    fn index_of(&self, addr: Addr) -> Option<usize> {
        self.body.insns.binary_search_by_key(&addr, |insn| insn.addr).ok()
    }

    fn spills(&self, style: CounterStyle) -> bool {
        let mut code = Code::default();
        self.program.isa.build(&Synthetic::Count { index: 0, style }, &mut code);
        !code.stack_depths.is_empty()
    }

    /// Registers that the next few instructions from `addr` on overwrite before they read them, on every path.
    fn overwritten_from(&self, addr: Addr) -> RegSet {
        let conventions = self.program.isa.conventions();
        let usable = conventions.scratch.with(self.saved_at(addr));
        let kept = conventions.linkage.with(RegSet::of(conventions.frame_pointer)).with(RegSet(!usable.0));
        // Such a signal handler may skip the instruction that overwrites a register.
        if self.live.is_empty() || self.program.edits_interrupted_code() {
            RegSet(0)
        } else {
            self.search(addr, kept, LOOKAHEAD, &mut { MOST_SEARCHED })
        }
    }

    /// The registers that calls preserve, but that no unwinder takes from themselves at `addr`. None in a function with
    /// landing pads: an access that faults may lead to one, which can rely on those.
    fn saved_at(&self, addr: Addr) -> RegSet {
        let saved = self.rules_at(addr).filter(|rule| matches!(rule.1, Rule::SavedAt(_)));
        saved
            .filter_map(|rule| self.program.isa.register_of_dwarf(rule.0))
            .map(RegSet::of)
            .fold(RegSet(0), RegSet::with)
    }

    /// Whether an unwinder may need a register that a counter would borrow.
    fn unwinds_by_register(&self, addr: Addr) -> bool {
        self.rules_at(addr).any(|rule| matches!(rule.1, Rule::InRegister(_)))
    }

    fn rules_at(&self, addr: Addr) -> impl Iterator<Item = (u16, Rule<'s>)> {
        let rows = self.rows.get_or_init(|| {
            let fde = self.program.fde(&self.program.functions[self.body.id]).filter(|fde| fde.lsda().is_none())?;
            self.program.frames.rows(fde).ok()
        });
        rows.iter()
            .filter(move |_| self.body.span.contains(addr))
            .flat_map(move |rows| rows.at(addr).rules.iter().copied())
    }

    /// A trap shows every register to its handler.
    fn ends_in_a_trap(&self, addr: Addr) -> bool {
        self.body.block_at(addr).is_some_and(|id| self.body.last_insn(id).flow == Flow::Trap)
    }

    /// `kept` are ruled out. The two numbers are of the instructions left, along this path and in all.
    fn search(&self, addr: Addr, mut kept: RegSet, depth: usize, budget: &mut usize) -> RegSet {
        let (mut free, mut effects) = (RegSet(0), Effects::default());
        let line = self.index_of(addr).map_or(&[][..], |index| &self.body.insns[index..]);
        for (insn, depth) in line.iter().zip((0..depth).rev()) {
            let goes_on = matches!(insn.flow, Flow::Next | Flow::Jump | Flow::Branch) && free.iter().count() < 4;
            if !goes_on || *budget == 0 || !self.program.isa.lift(self.body.bytes_of(insn), insn.addr, &mut effects) {
                break;
            }
            // The models of a prefetch and of a probe's no-op do not say which registers they read.
            if effects.ops.is_empty() && insn.role == Role::Plain {
                break;
            }
            *budget -= 1;
            kept = kept.with(effects.reads().registers);
            free = free.with(effects.writes().registers.without(kept));
            if let Some(target) = insn.destination() {
                let ways = [target].into_iter().chain(insn.continues().then(|| insn.end()));
                let further = ways.map(|way| self.search(way, kept.with(free), depth, budget));
                return free.with(further.reduce(RegSet::within).unwrap_or_default());
            }
        }
        free
    }
}

pub(super) fn has_exclusive_store(body: &Body) -> bool {
    body.insns.iter().any(|insn| insn.role == Role::Commits)
}

/// Whether a path from `addr` reaches an exclusive store before any exclusive load. An added access to memory there may
/// make the store fail for ever.
pub(super) fn is_reserved(body: &Body, addr: Addr) -> bool {
    let mut pending = vec![addr];
    for _ in 0..LONGEST_RESERVATION * 2 {
        let Some(addr) = pending.pop() else { break };
        match body.insns.binary_search_by_key(&addr, |insn| insn.addr).map(|index| &body.insns[index]) {
            Ok(insn) if insn.role == Role::Commits => return true,
            Ok(insn) if insn.role != Role::Reserves && !insn.is_call() => {
                pending.extend(insn.destination().into_iter().chain(insn.continues().then(|| insn.end())));
            }
            _ => {}
        }
    }
    false
}

/// Whether these instructions give the stack pointer a value from anywhere but itself or a frame pointer. It may then
/// walk over data.
fn borrows_stack_pointer(program: &Program, insns: &[Insn]) -> bool {
    let (conventions, mut effects) = (program.isa.conventions(), Effects::default());
    let (stack, frame) = (conventions.stack_pointer, conventions.frame_pointer);
    let (mut uses_frame, mut sets_frame) = (false, false);
    for insn in insns.iter().filter(|insn| insn.flow == Flow::Next) {
        if !program.isa.lift(program.image.bytes_from(insn.addr), insn.addr, &mut effects) {
            continue;
        }
        let comes_from =
            |to, from| effects.written(Location::Reg(to)).map(|value| is_computed_from(&effects, value, from));
        sets_frame |= comes_from(frame, stack) == Some(true);
        if comes_from(stack, stack) == Some(false) {
            if comes_from(stack, frame) == Some(false) {
                return true;
            }
            uses_frame = true;
        }
    }
    // A part that was split off has its prologue elsewhere, and its unwind rows tell of that.
    uses_frame && !sets_frame && insns.first().is_none_or(|first| !has_frame_pointer(program, first.addr))
}

fn has_frame_pointer(program: &Program, addr: Addr) -> bool {
    let rows = program.frames.covering(addr).and_then(|fde| program.frames.rows(fde).ok());
    rows.is_some_and(|rows| match rows.at(addr).cfa {
        Cfa::Register { register, .. } => {
            program.isa.register_of_dwarf(register) == Some(program.isa.conventions().frame_pointer)
        }
        _ => false,
    })
}

fn is_computed_from(effects: &Effects, value: Value, reg: Reg) -> bool {
    match effects[value] {
        Op::Read(location) => location == Location::Reg(reg),
        Op::Load { .. } => false,
        op => op.operands().any(|operand| is_computed_from(effects, operand, reg)),
    }
}
