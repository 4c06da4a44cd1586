// Functions whose likely paths need none of their saves, and callers that decide a test of a callee or of its result.
#include <stdio.h>

#define WHOLE __attribute__((noipa))

static long table[64];

WHOLE long refill(long *slot, long key) { return *slot = key * 3 + 1; }

WHOLE long lookup(long *slots, long key, long scale) {
    long found = slots[key % 64];
    // Without this, the compiler shrink-wraps the function itself.
#ifdef __x86_64__
    __asm__ volatile("" ::: "rbx", "rbp", "r12");
#else
    __asm__ volatile("" ::: "x19", "x20", "x21");
#endif
    if (__builtin_expect(!found, 0)) return refill(&slots[key % 64], key) * scale + key + slots[0];
    return found + scale;
}

WHOLE long pick(int which, long x) {
    if (which == 7) return refill(table, x);
    return x + 1;
}

int main(int argc, char **argv) {
    // A table of pointers keeps the calls to `lookup` from being promoted and inlined.
    long (*volatile ways[])(long *, long, long) = {lookup, (long (*)(long *, long, long))refill};
    long sum = 0;
    for (long n = 0; n < 20000; n++) sum += ways[n % 2](table, n / 2, argc) + pick(3, n);
    printf("%ld\n", sum);
}
