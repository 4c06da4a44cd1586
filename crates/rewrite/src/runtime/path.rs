//! The part of the start-up code that finds the path of the counts file.
//!
//! The environment comes from `/proc`, and without that from the vectors that the kernel has put on the stack. A set-uid
//! program must not write where its caller says.

use hotfold_isa::routine::Condition::{Below, Equal, Less, NotBelow, NotEqual};
use hotfold_isa::routine::{Label, Step, Syscall, Var, Width};

use super::texts::Text;
use super::writer::{
    A, AT_FDCWD, B, C, CURSOR, FD, FROM, LIMIT, LONGEST_TEXT, O_CLOEXEC, RESULT, SCRATCH, Writer, scratch,
};

const AT_SECURE: i64 = 23;
const VARIABLE: &[u8; 15] = b"HOTFOLD_COUNTS=";
/// Nothing is mapped below this address.
const LOWEST_ADDRESS: i64 = 4096;

/// Where start-up code finds the number and the vector of the program's arguments.
#[derive(Clone, Copy)]
pub(super) enum Arguments {
    OnStack,
    /// As glibc passes them to a library's initializer.
    InRegisters,
    Unknown,
}

impl Writer<'_> {
    /// Leaves the address of the environment's vector in `FROM`, or else a small number. No variable may have changed yet.
    pub fn find_environment(&mut self, arguments: Arguments) {
        let script = &mut self.script;
        match arguments {
            Arguments::OnStack => {
                script.steps.push(Step::EntryStack(B));
                script.load(A, B, 0);
                script.add(B, 8);
            }
            Arguments::InRegisters => script.steps.push(Step::And(A, i64::from(u32::MAX).into())),
            Arguments::Unknown => return script.set(FROM, 0),
        }
        script.steps.push(Step::ShiftLeft(A, 3));
        script.set_sum(FROM, B, A);
        script.add(FROM, 8);
    }

    /// Reads a file into the scratch mapping, from `FROM` up to `LIMIT`. That is nothing if it cannot be read.
    fn read_file(&mut self, path: Text) {
        self.script.system(Syscall::OpenAt, &[AT_FDCWD.into(), self.text(path), O_CLOEXEC.into()]);
        let script = &mut self.script;
        script.set(FD, RESULT);
        script.set_sum(FROM, SCRATCH, scratch::FILE);
        script.set(LIMIT, FROM);
        let (more, end) = (script.here(), script.label());
        script.set_sum(C, SCRATCH, scratch::SIZE - LONGEST_TEXT);
        script.subtract(C, LIMIT);
        script.system(Syscall::Read, &[FD.into(), LIMIT.into(), C.into()]);
        script.goto_if(RESULT, Less, 1, end);
        script.add(LIMIT, RESULT);
        script.goto(more);
        script.mark(end);
        self.close();
    }

    /// Leaves the path at the start of the scratch mapping, and the cursor on its end.
    pub fn choose_path(&mut self) {
        let [without_proc, default, chosen] = std::array::from_fn(|_| self.script.label());
        self.read_file(Text::Auxv);
        self.script.goto_if(FROM, NotBelow, LIMIT, without_proc);
        self.require_trust(FROM, default);
        self.read_file(Text::Environ);
        let (next_variable, skip) = (self.script.here(), self.script.label());
        self.script.goto_if(FROM, NotBelow, LIMIT, default);
        self.test_variable(chosen);
        let script = &mut self.script;
        script.mark(skip);
        script.steps.push(Step::Load(A, Width::Byte, FROM, 0));
        script.add(FROM, 1);
        script.goto_if(A, NotEqual, 0, skip);
        script.goto(next_variable);

        script.mark(without_proc);
        self.search_vector(default, chosen);
        self.script.mark(default);
        self.script.set(FROM, self.text(Text::DefaultPath));
        self.script.mark(chosen);
        self.script.set(CURSOR, SCRATCH);
        self.append(FROM.into());
    }

    /// The auxiliary vector follows that of the environment, after one more zero for each variable that was removed.
    fn search_vector(&mut self, default: Label, chosen: Label) {
        let script = &mut self.script;
        script.set_sum(LIMIT, SCRATCH, scratch::ENVIRONMENT);
        script.load(LIMIT, LIMIT, 0);
        script.goto_if(LIMIT, Below, LOWEST_ADDRESS, default);
        script.set_sum(FROM, LIMIT, -8);
        for goes_on_if in [NotEqual, Equal] {
            let next = script.here();
            script.add(FROM, 8);
            script.load(A, FROM, 0);
            script.goto_if(A, goes_on_if, 0, next);
        }
        self.require_trust(FROM, default);
        let next = self.script.here();
        self.script.load(FROM, LIMIT, 0);
        self.script.goto_if(FROM, Equal, 0, default);
        self.test_variable(chosen);
        self.script.add(LIMIT, 8);
        self.script.goto(next);
    }

    /// Goes on only if the auxiliary vector at `pair` says that the process has gained no privileges.
    fn require_trust(&mut self, pair: Var, otherwise: Label) {
        let script = &mut self.script;
        let next = script.here();
        script.load(A, pair, 0);
        script.load(B, pair, 8);
        script.add(pair, 16);
        script.goto_if(A, Equal, 0, otherwise);
        script.goto_if(A, NotEqual, AT_SECURE, next);
        script.goto_if(B, NotEqual, 0, otherwise);
    }

    /// Goes to `chosen` with `FROM` on the value, if the text there sets the variable.
    fn test_variable(&mut self, chosen: Label) {
        let (other, script) = (self.script.label(), &mut self.script);
        for (&letter, offset) in VARIABLE.iter().zip(0..) {
            script.steps.push(Step::Load(A, Width::Byte, FROM, offset));
            script.goto_if(A, NotEqual, i64::from(letter), other);
        }
        script.add(FROM, VARIABLE.len() as i64);
        script.steps.push(Step::Load(A, Width::Byte, FROM, 0));
        script.goto_if(A, NotEqual, 0, chosen);
        script.mark(other);
    }
}
