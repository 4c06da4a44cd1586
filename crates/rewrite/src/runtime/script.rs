//! Writes portable routines in the style of assembly.

use hotfold_isa::routine::{Condition, Label, Operand, Step, Syscall, Var, Width};

#[derive(Default)]
pub(super) struct Script {
    pub steps: Vec<Step>,
    labels: u32,
}

impl Script {
    pub fn label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels)
    }

    pub fn mark(&mut self, label: Label) {
        self.steps.push(Step::Mark(label));
    }

    /// A label for the next step.
    pub fn here(&mut self) -> Label {
        let label = self.label();
        self.mark(label);
        label
    }

    pub fn set(&mut self, var: Var, value: impl Into<Operand>) {
        self.steps.push(Step::Set(var, value.into()));
    }

    pub fn add(&mut self, var: Var, value: impl Into<Operand>) {
        self.steps.push(Step::Add(var, value.into()));
    }

    pub fn subtract(&mut self, var: Var, value: impl Into<Operand>) {
        self.steps.push(Step::Subtract(var, value.into()));
    }

    /// `var = base + offset`
    pub fn set_sum(&mut self, var: Var, base: impl Into<Operand>, offset: impl Into<Operand>) {
        self.set(var, base);
        self.add(var, offset);
    }

    pub fn load(&mut self, var: Var, base: Var, offset: u8) {
        self.steps.push(Step::Load(var, Width::Word, base, offset));
    }

    pub fn store(&mut self, value: impl Into<Operand>, base: Var, offset: u8) {
        self.steps.push(Step::Store(value.into(), Width::Word, base, offset));
    }

    pub fn goto(&mut self, label: Label) {
        self.steps.push(Step::Goto(label));
    }

    pub fn goto_if(&mut self, var: Var, condition: Condition, value: impl Into<Operand>, label: Label) {
        self.steps.push(Step::If(var, condition, value.into(), label));
    }

    /// An argument may be the variable that it is passed in, but no other of [`Var::ARGS`]. A call that may wait
    /// is made again if it is interrupted, and its first argument must then be another variable.
    pub fn system(&mut self, call: Syscall, args: &[Operand]) {
        use Syscall::{Fallocate, Fcntl, LinkAt, OpenAt, Pread, Pwrite, Read, Write};
        const EINTR: i64 = -4;
        let again = self.here();
        Var::ARGS.into_iter().zip(args).for_each(|(var, &value)| self.set(var, value));
        self.steps.push(Step::System(call));
        if matches!(call, Fallocate | Fcntl | LinkAt | OpenAt | Pread | Pwrite | Read | Write) {
            self.goto_if(Var::RESULT, Condition::Equal, EINTR, again);
        }
    }
}
