//! The pieces of assembly from which programs are generated, for each machine.
//!
//! | In a piece | Stands for |
//! |---|---|
//! | `{d}`, `{s}` | A register with data, to write and to read |
//! | `{t}`, `{u}` | Temporaries, the only registers that hold addresses. `{w}` is the lower half of `{t}` |
//! | `{i}`, `{b}`, `{m}` | A small number, the number of a bit, and the offset of a global cell |
//! | `{c}` | A condition |
//! | `{0}`, `{1}`, `{2}` | The piece's own arguments |
//!
//! No piece leaves a flag that a condition reads undefined, or dependent on an address, unless its field says so.

type Piece = &'static str;
type Choice = &'static [&'static str];

pub struct Dialect {
    pub header: Piece,
    pub scratch: Choice,
    pub callee_saved: Choice,
    /// Groups of conditions. All but the last read one flag.
    pub conditions: &'static [Choice],
    pub keep_flags: Choice,
    pub set_flags: Choice,
    pub read_flags: Choice,
    /// Adds the number in which twins may differ.
    pub add_mark: Piece,

    pub jump: Piece,
    pub branch_on_flags: Piece,
    /// Branches to `{0}` by data alone. The flags are then lost, if `tests_change_flags`.
    pub branch_on_data: Choice,
    pub tests_change_flags: bool,
    /// Sets the register `{0}` to `{1}`.
    pub constant: Piece,
    /// Counts `{0}` down, and branches to `{1}` unless that gives zero.
    pub count_down: Choice,
    /// Puts a case of the table `{0}`, whose first case is `{1}`, in `{t}`.
    pub load_case: Piece,
    /// The table `{0}`, with the first case `{1}` and the cases `{2}`.
    pub table: Piece,
    /// Puts one of the two pointers at `{0}` in `{t}`.
    pub load_pointer: Piece,
    pub jump_to_register: Piece,
    pub call: Piece,
    pub call_register: Piece,
    /// A jump and a call through the pointer at `{0}`, which keep the flags.
    pub through_memory: [Piece; 2],

    /// The bytes that a call and a saved register take on the stack.
    pub return_address: usize,
    pub word: usize,
    /// Whether a function needs a frame to make a call.
    pub link_register: bool,
    pub red_zone: bool,
    pub push: Piece,
    pub pop: Piece,
    /// Saves and restores the frame pointer and any link register, which take one `word`.
    pub enter: Piece,
    pub leave: Piece,
    pub frame_pointer: Piece,
    pub stack_pointer: Piece,
    pub set_frame_pointer: Piece,
    /// Ways to move the stack pointer down and up by `{0}`. All but the first lose the flags.
    pub move_stack: &'static [[Piece; 2]],
    /// Writes and reads the slot at `{0}` from the stack pointer.
    pub store: Piece,
    pub load: Piece,

    /// Keeps a probe's argument in `{t}`.
    pub take_argument: Piece,
    /// Derives the register `{0}` from `{t}`.
    pub seed_register: Piece,
    pub seed_cell: Piece,
    /// Mixes the register, or the cell, `{0}` into `{t}`.
    pub hash_register: Piece,
    pub hash_cell: Piece,
    pub give_result: Piece,
}

pub const X86_64: Dialect = Dialect {
    header: "#include \"probes.h\"",
    scratch: &["%rax", "%rcx", "%rdx", "%rsi", "%rdi", "%r8", "%r9", "%r10", "%r11"],
    callee_saved: &["%rbx", "%r12", "%r13", "%r14"],
    conditions: &[&["c", "nc"], &["z", "nz"], &["s", "ns"], &["o", "no"], &["p", "np"], &["l", "g", "be", "a", "p"]],
    keep_flags: &[
        "lea {i}({d}, {s}, 2), {d}",
        "lea {i}({d}), {d}",
        "not {d}",
        "bswap {d}",
        "mov {s}, cells+{m}(%rip)",
        "mov cells+{m}(%rip), {t}; lea ({d}, {t}), {d}",
        "nop",
    ],
    set_flags: &[
        "add {s}, {d}",
        "sub ${i}, {d}",
        "cmp {s}, {d}",
        "xor ${i}, {d}",
        "neg {d}",
        "add {s}, cells+{m}(%rip)",
        "imul $0x2545f491, {d}, {d}; add {s}, {d}",
    ],
    read_flags: &["lea {i}({d}), {t}; cmov{c} {t}, {d}", "lea 1({d}), {t}; cmov{c} {t}, {d}; inc {d}"],
    add_mark: "lea ?({d}), {d}",

    jump: "jmp {0}",
    branch_on_flags: "j{c} {0}",
    branch_on_data: &["bt ${b}, {s}; jc {0}", "test $15, {s}; jz {0}", "test $7, {s}; jnz {0}"],
    tests_change_flags: true,
    constant: "mov ${1}, {0}",
    count_down: &["dec {0}; jnz {1}", "sub $1, {0}; jg {1}"],
    load_case: "mov {s}, {t}; and $3, {t}; lea {0}(%rip), {u}; movslq ({u}, {t}, 4), {t}; add {u}, {t}",
    table: "OFFSETS {0}, {2}",
    load_pointer: "mov {s}, {t}; and $1, {t}; lea {0}(%rip), {u}; mov ({u}, {t}, 8), {t}",
    jump_to_register: "jmp *{t}",
    call: "call {0}",
    call_register: "call *{t}",
    through_memory: ["jmp *{0}(%rip)", "call *{0}(%rip)"],

    return_address: 8,
    word: 8,
    link_register: false,
    red_zone: true,
    push: "push {0}",
    pop: "pop {0}",
    enter: "SAVE %rbp",
    leave: "RESTORE %rbp",
    frame_pointer: "%rbp",
    stack_pointer: "%rsp",
    set_frame_pointer: "mov %rsp, %rbp",
    move_stack: &[["lea -{0}(%rsp), %rsp", "lea {0}(%rsp), %rsp"], ["sub ${0}, %rsp", "add ${0}, %rsp"]],
    store: "mov {s}, {0}(%rsp)",
    load: "mov {0}(%rsp), {t}; lea ({d}, {t}), {d}",

    take_argument: "lea 1(%rdi), {t}",
    seed_register: "imul $0x2545f491, {t}, {t}; rol $23, {t}; mov {t}, {0}",
    seed_cell: "mov {s}, cells+{0}(%rip)",
    hash_register: "imul $0x2545f491, {t}, {t}; rol $23, {t}; add {0}, {t}",
    hash_cell: "rol $7, {t}; add cells+{0}(%rip), {t}",
    give_result: "mov {t}, %rax",
};

pub const AARCH64: Dialect = Dialect {
    header: "#include \"aarch64.h\"",
    scratch: &["x0", "x1", "x2", "x3", "x8", "x9", "x14", "x15", "x16", "x17"],
    callee_saved: &["x19", "x20", "x27", "x28"],
    conditions: &[&["cs", "cc"], &["eq", "ne"], &["mi", "pl"], &["vs", "vc"], &["lt", "gt", "ls", "hi"]],
    keep_flags: &[
        "add {d}, {d}, {s}, lsl #1",
        "add {d}, {d}, #{i}",
        "ror {d}, {d}, #{b}",
        "madd {d}, {s}, {s}, {d}",
        "adrp {t}, cells+{m}; str {s}, [{t}, :lo12:cells+{m}]",
        "adrp {t}, cells+{m}; ldr {t}, [{t}, :lo12:cells+{m}]; add {d}, {d}, {t}",
        "nop",
    ],
    set_flags: &["adds {d}, {d}, {s}", "subs {d}, {d}, #{i}", "cmp {d}, {s}", "tst {s}, #3", "negs {d}, {d}"],
    read_flags: &["cinc {d}, {d}, {c}", "cneg {d}, {d}, {c}", "ccmp {d}, {s}, #5, {c}"],
    add_mark: "add {d}, {d}, #?",

    jump: "b {0}",
    branch_on_flags: "b.{c} {0}",
    branch_on_data: &["tbz {s}, #{b}, {0}", "and {t}, {s}, #15; cbz {t}, {0}", "and {t}, {s}, #7; cbnz {t}, {0}"],
    tests_change_flags: false,
    constant: "mov {0}, #{1}",
    count_down: &["sub {0}, {0}, #1; cbnz {0}, {1}", "subs {0}, {0}, #1; b.ne {1}"],
    load_case: "and {t}, {s}, #3; ADDRESS {u}, {0}; ldrh {w}, [{u}, {w}, uxtw #1]; \
                adr {u}, {1}; add {t}, {u}, {w}, sxth #2",
    table: "STEPS {0}, .2byte, {1}, {2}",
    load_pointer: "and {t}, {s}, #1; ADDRESS {u}, {0}; ldr {t}, [{u}, {t}, lsl #3]",
    jump_to_register: "br {t}",
    call: "bl {0}",
    call_register: "blr {t}",
    through_memory: [
        "adrp {u}, {0}; ldr {t}, [{u}, :lo12:{0}]; br {t}",
        "adrp {u}, {0}; ldr {t}, [{u}, :lo12:{0}]; blr {t}",
    ],

    return_address: 0,
    word: 16,
    link_register: true,
    red_zone: false,
    push: "str {0}, [sp, #-16]!",
    pop: "ldr {0}, [sp], #16",
    enter: "ENTER",
    leave: "LEAVE",
    frame_pointer: "x29",
    stack_pointer: "sp",
    set_frame_pointer: "mov x29, sp",
    move_stack: &[["sub sp, sp, #{0}", "add sp, sp, #{0}"]],
    store: "str {s}, [sp, #{0}]",
    load: "ldr {t}, [sp, #{0}]; add {d}, {d}, {t}",

    take_argument: "add {t}, x0, #1",
    seed_register: "mov {u}, #0xf491; mul {t}, {t}, {u}; eor {t}, {t}, {t}, ror #23; mov {0}, {t}",
    seed_cell: "adrp {u}, cells+{0}; str {s}, [{u}, :lo12:cells+{0}]",
    hash_register: "add {t}, {t}, {t}, lsl #5; eor {t}, {0}, {t}, ror #23",
    hash_cell: "adrp {u}, cells+{0}; ldr {u}, [{u}, :lo12:cells+{0}]; eor {t}, {u}, {t}, ror #7",
    give_result: "mov x0, {t}",
};
