//! Conditions, branches, jumps, calls and returns.

use hotfold_base::Addr;
use iced_x86::{Code, ConditionCode, Mnemonic, OpKind, Register};

use super::Lifter;
use super::operands::RSP;
use crate::Flag;
use crate::effects::{Control, Landing, Op, Transfer, Value};

impl Lifter<'_> {
    /// A value that is zero or one, and whether the instruction's condition is its opposite.
    pub(super) fn condition(&mut self) -> (Value, bool) {
        use ConditionCode as C;
        let code = self.raw.condition_code();
        let value = match code {
            C::o | C::no => self.b.flag(Flag::Overflow),
            C::b | C::ae | C::be | C::a => self.b.flag(Flag::Carry),
            C::s | C::ns => self.b.flag(Flag::Sign),
            C::p | C::np => self.b.flag(Flag::Parity),
            C::l | C::ge | C::le | C::g => self.b.less(),
            _ => self.b.flag(Flag::Zero),
        };
        let value = if matches!(code, C::be | C::a | C::le | C::g) { self.b.or_equal(value) } else { value };
        (value, matches!(code, C::no | C::ae | C::ne | C::a | C::ns | C::np | C::ge | C::g))
    }

    pub(super) fn branch(&mut self) -> Control {
        let (condition, negated) = match self.raw.mnemonic() {
            Mnemonic::Jrcxz => (self.register(Register::RCX), true),
            Mnemonic::Jecxz => (self.register(Register::ECX), true),
            Mnemonic::Loop | Mnemonic::Loope | Mnemonic::Loopne => (self.count_down(), false),
            Mnemonic::Xbegin => {
                let mut results = self.opaque();
                (self.b.draw(&mut results, None), false)
            }
            _ => self.condition(),
        };
        Control::Branch { condition, negated, target: Addr(self.raw.near_branch_target()) }
    }

    /// The condition of a `loop`.
    fn count_down(&mut self) -> Value {
        let is_narrow =
            matches!(self.raw.code(), Code::Loop_rel8_64_ECX | Code::Loope_rel8_64_ECX | Code::Loopne_rel8_64_ECX);
        let counter = if is_narrow { Register::ECX } else { Register::RCX };
        let count = self.register(counter);
        let count = self.b.offset(count, -1);
        let count = self.b.low(counter.size() as u8, count);
        self.set_register(counter, count);
        if self.raw.mnemonic() == Mnemonic::Loop {
            return count;
        }
        let (condition, zero) = (self.condition(), self.b.constant(0));
        self.b.select(condition, count, zero)
    }

    pub(super) fn jump(&mut self) -> Control {
        self.transfer_of(Transfer::Jump)
    }

    pub(super) fn call(&mut self) -> Control {
        let control = self.transfer_of(Transfer::Call);
        let next = self.b.op(Op::ReturnAddress(Addr(self.raw.next_ip())));
        self.push(next, 8);
        control
    }

    fn transfer_of(&mut self, kind: Transfer) -> Control {
        if self.raw.op0_kind() == OpKind::NearBranch64 {
            return self.b.direct(kind, Addr(self.raw.near_branch_target()));
        }
        // `notrack` is the prefix of this segment.
        let landing = if self.raw.segment_prefix() == Register::DS { Landing::Unchecked } else { Landing::AnyMarker };
        Control::Transfer { kind, target: self.source(0, 8), landing }
    }

    pub(super) fn ret(&mut self) -> Control {
        let target = match self.raw.code() {
            Code::Retnq | Code::Retnq_imm16 => self.pop(RSP, 8, self.raw.stack_pointer_increment().into()),
            _ => {
                let mut results = self.opaque();
                self.b.draw(&mut results, None)
            }
        };
        Control::Transfer { kind: Transfer::Return, target, landing: Landing::Unchecked }
    }
}
