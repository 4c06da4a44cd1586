// The least program worth rewriting. -DFACTOR makes another build of it.
#include "fixture.h"

#ifndef FACTOR
#define FACTOR 3
#endif

NOINLINE long collatz(long n) {
    long steps = 0;
    if (n < 0) return printf("%ld is negative\n", n);
    for (; n > 1 && steps < 1000; steps++) n = n % 2 ? FACTOR * n + 1 : n / 2;
    return steps;
}

int main(int argc, char **argv) {
    long sum = 0;
    for (long n = judging(argc, argv) ? -2 : 0; n < 1000; n++) sum += collatz(n);
    printf("%ld\n", sum);
}
