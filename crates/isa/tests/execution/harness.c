// Runs single instructions on given states. Reads `struct trial`s, and writes a `struct outcome` for each.
//
// All work is done in a signal handler, whose context sets and shows every register. The instruction stands alone in a
// page of undefined instructions, so a signal follows wherever it goes. A page of data appears when it is first touched.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { PAGE = 4096, WORDS = PAGE / 8, MOST_PAGES = 4 };
static uint8_t *const code_page = (uint8_t *)0x200000000000;
static uint8_t *const code = code_page + PAGE / 2;

struct trial {
    uint8_t bytes[16];
    uint64_t len, registers[32], flags, rest_seed;
    // Memory is a pattern under a mask. The bytes in [kept_start, kept_end) have a seed of their own.
    uint64_t mask, seed, kept_seed, kept_start, kept_end;
};

// The address and value of each changed word follow.
struct outcome {
    uint64_t pc, registers[32], flags, rest_before, rest, changed;
};

static struct trial trial;
static struct outcome outcome;
static uint64_t *pages[MOST_PAGES], originals[MOST_PAGES][WORDS];
static int page_count;

static uint64_t mix(uint64_t seed, uint64_t value) {
    value = (value ^ seed) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    return value ^ value >> 32;
}

static void fill(void *start, size_t size, uint64_t seed) {
    for (size_t i = 0; i < size / 8; i++) ((uint64_t *)start)[i] = mix(seed, i);
}

static uint64_t digest(uint64_t hash, const void *start, size_t size) {
    for (size_t i = 0; i < size / 8; i++) hash = mix(hash, ((const uint64_t *)start)[i]);
    return hash;
}

#ifdef __x86_64__
enum { UNDEFINED = 0x06, COUNT = 16, DIRECTION = 0x400, YMM_HIGH = 576 };
static const int numbers[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
#define REGISTER(m, i) (m)->gregs[numbers[i]]
#define PC(m) (m)->gregs[REG_RIP]
#define FLAGS(m) (m)->gregs[REG_EFL]

// The size of the frame's xsave area, which the kernel notes in the spare bytes of the legacy part.
static size_t saved_size(mcontext_t *m) { return ((uint32_t *)m->fpregs)[120]; }

static void set_rest(mcontext_t *m) {
    static uint8_t first[1 << 14];
    static size_t size;
    if (!size) memcpy(first, m->fpregs, size = saved_size(m));
    memcpy(m->fpregs, first, size);
    fill(m->fpregs->_xmm, 256, trial.rest_seed);
    fill((uint8_t *)m->fpregs + YMM_HIGH, 256, ~trial.rest_seed);
    ((uint64_t *)m->fpregs)[64] |= 7; // The x87, SSE and AVX parts are in use.
}

static uint64_t rest(mcontext_t *m) {
    uint64_t hash = mix(m->fpregs->mxcsr, FLAGS(m) & DIRECTION);
    hash = digest(digest(hash, &m->fpregs->cwd, 8), m->fpregs->_st, 128 + 256);
    return digest(hash, (uint8_t *)m->fpregs + YMM_HIGH, 256);
}
#else
enum { UNDEFINED = 0, COUNT = 32 };
#define REGISTER(m, i) *((i) < 31 ? &(m)->regs[i] : &(m)->sp)
#define PC(m) (m)->pc
#define FLAGS(m) (m)->pstate

// With vectors of 128 bits, the SVE record repeats the first record's registers, and then has the predicates.
static uint8_t *sve_registers(mcontext_t *m) {
    struct _aarch64_ctx *record = (void *)m->__reserved;
    while (record->magic != SVE_MAGIC) {
        if (!record->magic) abort();
        record = (void *)((uint8_t *)record + record->size);
    }
    return (uint8_t *)record + SVE_SIG_REGS_OFFSET;
}

static void set_rest(mcontext_t *m) {
    struct fpsimd_context *vectors = (void *)m->__reserved;
    vectors->fpsr = vectors->fpcr = 0;
    fill(vectors->vregs, 512, trial.rest_seed);
    fill(sve_registers(m), 512 + 40, trial.rest_seed);
}

static uint64_t rest(mcontext_t *m) {
    struct fpsimd_context *vectors = (void *)m->__reserved;
    return digest(mix(vectors->fpsr, vectors->fpcr), sve_registers(m), 512 + 32);
}
#endif

static int map_page(uint64_t address) {
    uint64_t *page = (uint64_t *)(address & -PAGE);
    int options = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (page_count == MOST_PAGES || address < 1 << 20 || address >> 46) return 0;
    if (mmap(page, PAGE, PROT_READ | PROT_WRITE, options, -1, 0) != page) return 0;
    for (int i = 0; i < WORDS; i++) page[i] = mix(trial.seed, (uint64_t)&page[i]) & trial.mask;
    for (uint64_t at = trial.kept_start; at < trial.kept_end; at++) {
        if (at - (uint64_t)page < PAGE) *(uint8_t *)at = (mix(trial.kept_seed, at & -8) & trial.mask) >> at % 8 * 8;
    }
    memcpy(originals[page_count], page, PAGE);
    pages[page_count++] = page;
    return 1;
}

static void finish(mcontext_t *m) {
    static uint64_t changes[MOST_PAGES * WORDS][2];
    outcome.pc = PC(m), outcome.flags = FLAGS(m), outcome.rest = rest(m), outcome.changed = 0;
    for (int i = 0; i < COUNT; i++) outcome.registers[i] = REGISTER(m, i);
    for (; page_count > 0; munmap(pages[page_count], PAGE)) {
        uint64_t *page = pages[--page_count];
        for (int i = 0; i < WORDS; i++) {
            if (page[i] == originals[page_count][i]) continue;
            changes[outcome.changed][0] = (uint64_t)&page[i];
            changes[outcome.changed++][1] = page[i];
        }
    }
    fwrite(&outcome, sizeof outcome, 1, stdout);
    fwrite(changes, sizeof *changes, outcome.changed, stdout);
}

static void start(mcontext_t *m) {
    if (fread(&trial, sizeof trial, 1, stdin) != 1) exit(0);
    memset(trial.bytes + trial.len, UNDEFINED, sizeof trial.bytes - trial.len);
    if (memcmp(code, trial.bytes, sizeof trial.bytes)) {
        mprotect(code_page, PAGE, PROT_READ | PROT_WRITE);
        memcpy(code, trial.bytes, sizeof trial.bytes);
        mprotect(code_page, PAGE, PROT_READ | PROT_EXEC);
    }
    for (int i = 0; i < COUNT; i++) REGISTER(m, i) = trial.registers[i];
    PC(m) = (uint64_t)code, FLAGS(m) = trial.flags;
    set_rest(m);
    outcome.rest_before = rest(m);
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    mcontext_t *m = &((ucontext_t *)context)->uc_mcontext;
    int lacks_page = signal == SIGSEGV && info->si_code == SEGV_MAPERR && (uint8_t *)PC(m) == code;
    if (lacks_page && map_page((uint64_t)info->si_addr)) return;
    if (trial.len) finish(m);
    start(m);
}

int main(void) {
    static uint8_t stack[1 << 18];
    int options = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (mmap(code_page, PAGE, PROT_READ | PROT_WRITE, options, -1, 0) != code_page) return 1;
    memset(code_page, UNDEFINED, PAGE);
    mprotect(code_page, PAGE, PROT_READ | PROT_EXEC);
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    const int signals[] = {SIGSEGV, SIGILL, SIGBUS, SIGFPE, SIGTRAP};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) sigaction(signals[i], &action, NULL);
    // An instruction that jumps to itself must not hang the test.
    alarm(300);
    raise(SIGILL);
    return 1;
}
