// Loops, a switch and calls with no C library around them, so that a single-stepped run sees only this code.
#define NOINLINE __attribute__((noipa))

static volatile long sink;

NOINLINE long leaf(long n) { return __builtin_expect(n % 8 == 0, 1) ? n / 8 : (sink = n); }
NOINLINE long other_leaf(long n) { return n + sink; }
static long (*volatile leaves[])(long) = {leaf, other_leaf, other_leaf};

NOINLINE long choose(long n) {
    switch (n % 7) {
    case 0: return leaf(n);
    case 1: sink += 2; break;
    case 2: sink ^= n; break;
    case 3: sink = leaves[n % 3](n); break;
    case 4: sink -= leaf(n + 1); break;
    case 5: sink *= 3; break;
    }
    return n;
}

NOINLINE void loops(void) {
    for (long outer = 0; outer < 20; outer++) {
        for (long inner = 0; inner < outer % 5 * 10; inner++)
            if (__builtin_expect(inner % 10 != 9, 0)) sink = choose(outer + inner);
        sink = leaves[outer % 3](outer);
    }
}

__attribute__((force_align_arg_pointer)) void _start(void) {
    loops();
    __asm__ volatile("syscall" ::"a"(231), "D"(0));
    __builtin_trap();
}
