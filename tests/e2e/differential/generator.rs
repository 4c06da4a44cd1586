//! Writes random assembly fixtures that ignore the ABI: every scratch register is live everywhere, and flags cross
//! calls, returns, tables and pointers. Each probe returns a hash of the registers and the global cells.
//!
//! A program terminates, because functions call only earlier ones and loops have a counter that nothing else writes.
//! Its output is fixed, because no address, undefined flag or unwritten slot flows into data. Its unwind rows are
//! exact.

use super::dialect::Dialect;

const FUNCTIONS: usize = 24;
const PROBES: usize = 6;
const CELLS: usize = 4;
/// A function makes no more calls once it may run this many pieces.
const BUDGET: usize = 400;

/// A source for `probes.c` to run. `below(n)` gives a random number in `0..n`.
pub fn generate(dialect: &Dialect, below: &mut dyn FnMut(usize) -> usize) -> String {
    let mut data = dialect.scratch.to_vec();
    let addresses = [(); 2].map(|()| data.remove(below(data.len())));
    let mut generator = Generator {
        conditions: dialect.conditions[below(dialect.conditions.len())],
        flags_cross_calls: below(4) != 0,
        flags_cross_pointers: below(2) == 0,
        dialect,
        below,
        addresses,
        data,
        callees: Vec::new(),
        function: Function::default(),
    };
    let mut source = format!("{}\nDATA cells, .data\n.zero {}\nEND_DATA cells\n", dialect.header, CELLS * 8);
    (0..FUNCTIONS).for_each(|index| source += &generator.family(index));
    (0..PROBES).for_each(|index| source += &generator.probe(index));
    source.replace("; ", "\n    ")
}

/// A place that later functions may go to, and what it expects.
#[derive(Clone, Default)]
struct Callee {
    name: String,
    takes_flags: bool,
    gives_flags: bool,
    stack_argument: bool,
    /// A label inside a function, which is only jumped to.
    is_tail: bool,
    cost: usize,
}

#[derive(Clone)]
struct Frame {
    saved: Vec<&'static str>,
    has_record: bool,
    has_pointer: bool,
    slots: usize,
}

/// The function that is being written. In its text, `@` stands for its name, and `?` for a number in which twins
/// may differ.
#[derive(Default)]
struct Function {
    text: String,
    own: Callee,
    labels: usize,
    /// Whether the flags may be read here.
    has_flags: bool,
    writable: Vec<&'static str>,
    frame: Option<Frame>,
    /// The bytes of stack in use.
    depth: usize,
    /// How often the current piece may run.
    rounds: usize,
    /// Whether a call would destroy a loop's counter or the red zone.
    is_leaf: bool,
    /// A probe has one exit, where the hash is computed.
    is_probe: bool,
}

struct Generator<'a> {
    dialect: &'a Dialect,
    below: &'a mut dyn FnMut(usize) -> usize,
    addresses: [&'static str; 2],
    data: Vec<&'static str>,
    conditions: &'static [&'static str],
    /// Live flags forbid some transformations in the whole file, so some programs do without.
    flags_cross_calls: bool,
    flags_cross_pointers: bool,
    callees: Vec<Callee>,
    function: Function,
}

impl Generator<'_> {
    /// A function, and perhaps a twin that is identical or differs in one number.
    fn family(&mut self, index: usize) -> String {
        let [takes_flags, gives_flags] = [(); 2].map(|()| self.flags_cross_calls && self.one_in(3));
        let stack_argument = self.one_in(6);
        self.start(Callee { takes_flags, gives_flags, stack_argument, ..Callee::default() });
        let alignment = self.pick(&["0", "2", "4", "4"]);
        self.emit("FUNCTION @, {0}", &[alignment]);
        let nesting = self.below(4);
        self.block(nesting);
        let tail = Callee { takes_flags: self.function.has_flags, is_tail: true, ..self.function.own.clone() };
        self.emit(".L@_tail:", &[]);
        self.statement(nesting);
        self.exit();
        self.emit("END @", &[]);

        let (name, cost) = (format!("f{index}"), self.function.own.cost);
        if self.one_in(4) {
            self.callees.push(Callee { name: format!(".L{name}_tail"), cost, ..tail });
        }
        let mut members = vec![(name, "1")];
        if self.one_in(3) {
            members.push((format!("twin{index}"), self.pick(&["1", "1", "2"])));
        }
        self.callees.extend(members.iter().map(|(name, _)| Callee { name: name.clone(), ..self.function.own.clone() }));
        members.iter().map(|(name, number)| self.function.text.replace('@', name).replace('?', number)).collect()
    }

    fn probe(&mut self, index: usize) -> String {
        let dialect = self.dialect;
        self.start(Callee::default());
        self.function.is_probe = true;
        self.emit("PROBE @", &[]);
        self.open(Frame { saved: dialect.callee_saved.to_vec(), has_record: true, has_pointer: false, slots: 0 });
        self.emit(dialect.take_argument, &[]);
        let registers = self.function.writable.clone();
        registers.iter().for_each(|register| self.emit(dialect.seed_register, &[register]));
        (0..CELLS).for_each(|cell| self.emit(dialect.seed_cell, &[&(cell * 8).to_string()]));
        self.function.has_flags = false;
        for _ in 0..5 {
            self.function.own.cost = 0;
            self.call();
            self.statement(2);
        }
        self.emit(dialect.constant, &[self.addresses[0], "0"]);
        registers.iter().for_each(|register| self.emit(dialect.hash_register, &[register]));
        (0..CELLS).for_each(|cell| self.emit(dialect.hash_cell, &[&(cell * 8).to_string()]));
        self.emit(dialect.give_result, &[]);
        self.close();
        self.emit("ret; END @", &[]);
        self.function.text.replace('@', &format!("probe{index}")).replace('?', "1")
    }

    fn start(&mut self, own: Callee) {
        let writable = self.data.clone();
        self.function = Function { has_flags: own.takes_flags, own, writable, rounds: 1, ..Function::default() };
    }

    fn block(&mut self, nesting: usize) {
        (0..1 + self.below(3)).for_each(|_| self.statement(nesting));
    }

    fn statement(&mut self, nesting: usize) {
        let (dialect, inner) = (self.dialect, nesting.saturating_sub(1));
        match self.below(if nesting == 0 { 7 } else { 16 }) {
            0 => self.emit_one(dialect.keep_flags, &[]),
            1 => self.emit(dialect.add_mark, &[]),
            2 => self.set_flags(),
            3 => self.read_flags(),
            4 => self.use_slot(),
            5 | 6 => self.call(),
            7 | 8 => self.choice(inner),
            9 => self.repetition(inner),
            10 => self.switch(inner),
            11 => self.red_zone(inner),
            12 => self.early_exit(inner),
            _ => self.framed(inner),
        }
    }

    fn set_flags(&mut self) {
        self.emit_one(self.dialect.set_flags, &[]);
        self.function.has_flags = true;
    }

    fn need_flags(&mut self, are_needed: bool) {
        if are_needed && !self.function.has_flags {
            self.set_flags();
        }
    }

    fn read_flags(&mut self) {
        self.need_flags(true);
        self.emit_one(self.dialect.read_flags, &[]);
    }

    fn after_a_test(&mut self) {
        self.function.has_flags &= !self.dialect.tests_change_flags;
    }

    fn branch(&mut self, label: &str) {
        if self.one_in(2) {
            self.need_flags(true);
            self.emit(self.dialect.branch_on_flags, &[label]);
        } else {
            self.emit_one(self.dialect.branch_on_data, &[label]);
            self.after_a_test();
        }
    }

    fn choice(&mut self, nesting: usize) {
        let [otherwise, join] = [(); 2].map(|()| self.label());
        self.branch(&otherwise);
        let mut other_has_flags = self.function.has_flags;
        self.block(nesting);
        if self.one_in(2) {
            self.emit(self.dialect.jump, &[&join]);
            self.emit("{0}:", &[&otherwise]);
            std::mem::swap(&mut other_has_flags, &mut self.function.has_flags);
            self.block(nesting);
        } else {
            self.emit("{0}:", &[&otherwise]);
        }
        self.emit("{0}:", &[&join]);
        self.function.has_flags &= other_has_flags;
    }

    fn repetition(&mut self, nesting: usize) {
        let (top, rounds, was_leaf) = (self.label(), 2 + self.below(3), self.function.is_leaf);
        let counter = self.function.writable.pop().unwrap();
        self.function.is_leaf |= self.data.contains(&counter);
        self.function.rounds *= rounds;
        self.emit(self.dialect.constant, &[counter, &rounds.to_string()]);
        self.emit("{0}:", &[&top]);
        let had_flags = self.function.has_flags;
        self.block(nesting);
        self.need_flags(had_flags);
        self.emit_one(self.dialect.count_down, &[counter, &top]);
        self.function.rounds /= rounds;
        self.function.is_leaf = was_leaf;
        self.function.writable.push(counter);
    }

    fn switch(&mut self, nesting: usize) {
        let [table, join] = [(); 2].map(|()| self.label());
        let cases = [(); 4].map(|()| self.label());
        self.emit(self.dialect.load_case, &[&table, &cases[0]]);
        self.after_a_test();
        let passes_flags = self.one_in(2);
        self.need_flags(passes_flags);
        self.emit(self.dialect.jump_to_register, &[]);
        let (had_flags, mut all_have_flags) = (self.function.has_flags, true);
        for case in &cases {
            self.emit("{0}:", &[case]);
            self.function.has_flags &= had_flags;
            self.statement(nesting);
            if !self.one_in(4) {
                self.emit(self.dialect.jump, &[&join]);
                all_have_flags &= std::mem::replace(&mut self.function.has_flags, had_flags);
            }
        }
        self.emit("{0}:", &[&join]);
        self.emit(self.dialect.table, &[&table, &cases[0], &cases.join(", ")]);
        self.function.has_flags &= all_have_flags;
    }

    fn red_zone(&mut self, nesting: usize) {
        if !self.dialect.red_zone {
            return self.choice(nesting);
        }
        let slot = self.pick(&["-8", "-16", "-24", "-128"]);
        self.emit(self.dialect.store, &[slot]);
        let was_leaf = std::mem::replace(&mut self.function.is_leaf, true);
        self.block(nesting);
        self.function.is_leaf = was_leaf;
        self.emit(self.dialect.load, &[slot]);
    }

    fn use_slot(&mut self) {
        let slots = self.function.frame.as_ref().map_or(0, |frame| frame.slots);
        let offset = match (self.function.own.stack_argument, slots) {
            (true, _) => self.function.depth + self.dialect.return_address,
            (false, 0) => return self.read_flags(),
            (false, _) => self.below(slots) * 8,
        };
        self.emit_one(&[self.dialect.load, self.dialect.load, self.dialect.store], &[&offset.to_string()]);
    }

    fn framed(&mut self, nesting: usize) {
        if self.function.frame.is_some() || self.function.is_leaf {
            return self.block(nesting);
        }
        let saved = self.dialect.callee_saved[..self.below(4)].to_vec();
        let (has_record, slots) = (!self.one_in(4), self.pick(&[0, 0, 2, 4]));
        let has_pointer = has_record && self.one_in(2);
        self.open(Frame { saved, has_record, has_pointer, slots });
        self.block(nesting);
        self.call();
        self.statement(nesting);
        self.close();
    }

    fn open(&mut self, frame: Frame) {
        let dialect = self.dialect;
        self.function.frame = Some(frame.clone());
        if frame.has_record {
            self.emit(dialect.enter, &[]);
            self.function.depth += dialect.word;
        }
        if frame.has_pointer {
            self.emit(dialect.set_frame_pointer, &[]);
            self.emit(".cfi_def_cfa_register {0}", &[dialect.frame_pointer]);
        }
        for register in frame.saved {
            self.emit(dialect.push, &[register]);
            self.stack_moved(dialect.word as isize);
            self.emit(
                ".cfi_offset {0}, -{1}",
                &[register, &(self.function.depth + dialect.return_address).to_string()],
            );
            self.function.writable.push(register);
        }
        self.move_stack(frame.slots as isize * 8);
        (0..frame.slots).for_each(|slot| self.emit(dialect.store, &[&(slot * 8).to_string()]));
    }

    fn close(&mut self) {
        let Some(frame) = self.function.frame.clone() else { return };
        let dialect = self.dialect;
        self.move_stack(frame.slots as isize * -8);
        for register in frame.saved.iter().rev() {
            self.emit(dialect.pop, &[register]);
            self.stack_moved(-(dialect.word as isize));
            self.emit(".cfi_restore {0}", &[register]);
            self.function.writable.retain(|other| other != register);
        }
        if frame.has_pointer {
            self.emit(".cfi_def_cfa_register {0}", &[dialect.stack_pointer]);
        }
        if frame.has_record {
            self.emit(dialect.leave, &[]);
        }
        (self.function.frame, self.function.depth) = (None, 0);
    }

    fn move_stack(&mut self, down: isize) {
        if down != 0 {
            let way = self.below(self.dialect.move_stack.len());
            self.emit(self.dialect.move_stack[way][usize::from(down < 0)], &[&down.abs().to_string()]);
            self.function.has_flags &= way == 0;
            self.stack_moved(down);
        }
    }

    fn stack_moved(&mut self, down: isize) {
        self.function.depth = self.function.depth.wrapping_add_signed(down);
        if !self.function.frame.as_ref().is_some_and(|frame| frame.has_pointer) {
            self.emit(".cfi_adjust_cfa_offset {0}", &[&down.to_string()]);
        }
    }

    fn call(&mut self) {
        let has_record = self.function.frame.as_ref().is_some_and(|frame| frame.has_record);
        let may_call = !self.function.is_leaf && (has_record || !self.dialect.link_register);
        let callees = self.choose_callees(|callee| may_call && !callee.is_tail);
        if callees.is_empty() {
            return self.emit_one(self.dialect.keep_flags, &[]);
        }
        let arguments = if callees.iter().any(|callee| callee.stack_argument) { self.dialect.word as isize } else { 0 };
        if arguments != 0 {
            let argument = self.pick(&self.data.clone());
            self.emit(self.dialect.push, &[argument]);
            self.stack_moved(arguments);
        }
        self.transfer(&callees, true);
        self.function.has_flags = callees.iter().all(|callee| callee.gives_flags);
        self.move_stack(-arguments);
        if self.function.has_flags && self.one_in(2) {
            self.read_flags();
        }
    }

    fn early_exit(&mut self, nesting: usize) {
        if self.function.is_probe {
            return self.choice(nesting);
        }
        let stay = self.label();
        self.branch(&stay);
        let Function { has_flags, depth, .. } = self.function;
        let (frame, writable) = (self.function.frame.clone(), self.function.writable.clone());
        self.statement(nesting);
        self.emit(".cfi_remember_state", &[]);
        self.exit();
        self.emit(".cfi_restore_state; {0}:", &[&stay]);
        let function = &mut self.function;
        (function.has_flags, function.depth, function.frame, function.writable) = (has_flags, depth, frame, writable);
    }

    /// A return or a tail call.
    fn exit(&mut self) {
        self.close();
        let (gives_flags, is_call) = (self.function.own.gives_flags, self.one_in(3));
        let callees =
            self.choose_callees(|callee| is_call && !callee.stack_argument && (callee.gives_flags || !gives_flags));
        if callees.is_empty() {
            self.need_flags(gives_flags);
            self.emit("ret", &[]);
        } else {
            self.transfer(&callees, false);
        }
    }

    /// One callee to reach directly, two to reach through a pointer, or none if none fits.
    fn choose_callees(&mut self, fits: impl Fn(&Callee) -> bool) -> Vec<Callee> {
        let by_pointer = self.one_in(3);
        let (spent, rounds) = (self.function.own.cost, self.function.rounds);
        let may_point = |callee: &Callee| {
            !callee.is_tail && (self.flags_cross_pointers || !callee.takes_flags && !callee.gives_flags)
        };
        let affordable = self.callees.iter().filter(|callee| spent + callee.cost * rounds < BUDGET);
        let fitting: Vec<_> =
            affordable.filter(|callee| fits(callee) && (!by_pointer || may_point(callee))).cloned().collect();
        let count = if fitting.is_empty() { 0 } else { 1 + usize::from(by_pointer) };
        let callees: Vec<_> = (0..count).map(|_| self.pick(&fitting)).collect();
        self.function.own.cost += rounds * callees.iter().map(|callee| callee.cost).max().unwrap_or(0);
        callees
    }

    fn transfer(&mut self, callees: &[Callee], is_call: bool) {
        let (dialect, takes_flags) = (self.dialect, callees.iter().any(|callee| callee.takes_flags));
        let [first, second] = callees else {
            self.need_flags(takes_flags);
            return self.emit(if is_call { dialect.call } else { dialect.jump }, &[&callees[0].name]);
        };
        let pointers = self.label();
        self.emit("DATA {0}, .data; .quad {1}, {2}; END_DATA {0}", &[&pointers, &first.name, &second.name]);
        let mut piece = dialect.through_memory[usize::from(is_call)];
        if !self.one_in(3) {
            self.emit(dialect.load_pointer, &[&pointers]);
            self.after_a_test();
            piece = if is_call { dialect.call_register } else { dialect.jump_to_register };
        }
        self.need_flags(takes_flags);
        self.emit(piece, &[&pointers]);
    }

    fn label(&mut self) -> String {
        self.function.labels += 1;
        format!(".L@_{}", self.function.labels)
    }

    fn emit_one(&mut self, pieces: &[&str], arguments: &[&str]) {
        let piece = self.pick(pieces);
        self.emit(piece, arguments);
    }

    /// Appends a piece, with a random choice for each of its blanks.
    fn emit(&mut self, piece: &str, arguments: &[&str]) {
        let [t, u] = self.addresses;
        let blanks = [
            ("{d}", self.pick(&self.function.writable.clone()).to_owned()),
            ("{s}", self.pick(&self.data.clone()).to_owned()),
            ("{t}", t.to_owned()),
            ("{u}", u.to_owned()),
            ("{w}", t.replace('x', "w")),
            ("{i}", (1 + self.below(999)).to_string()),
            ("{b}", self.below(64).to_string()),
            ("{m}", (self.below(CELLS) * 8).to_string()),
            ("{c}", self.pick(self.conditions).to_owned()),
        ];
        let mut text = blanks.iter().fold(piece.to_owned(), |text, (blank, value)| text.replace(blank, value));
        for (index, argument) in arguments.iter().enumerate() {
            text = text.replace(&format!("{{{index}}}"), argument);
        }
        self.function.text += &format!("    {text}\n");
        self.function.own.cost += self.function.rounds;
    }

    fn below(&mut self, limit: usize) -> usize {
        (self.below)(limit)
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }
}
