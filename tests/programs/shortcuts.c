// Gives an output a callee that is inlined with its frame, two functions that share a copy, and an old call
// that leads to a copy.
#include <stdio.h>

#define WHOLE __attribute__((noipa))

WHOLE long note(long n) { return printf("%ld\n", n); }

WHOLE long framed(long n) {
#ifdef __x86_64__
    __asm__ volatile(".rept 8; lea 2(%%rdi), %%rbx; .endr" ::: "rbx");
#endif
    return n == 999 ? note(n) * 5 : n + 2;
}

WHOLE long caller(long n) { return framed(n) * 3; }

WHOLE long often(long n) { return n < 0 ? note(n) + 0x123 : caller(n) + 0x123; }
WHOLE long seldom(long n) { return n < 0 ? note(n) + 0x123 : caller(n) + 0x123; }

int main(void) {
    long sum = seldom(1);
    for (long n = 0; n < 1000; n++) sum += often(n);
    printf("%ld\n", sum);
}
