// Two releases of one service. The second, built with -DNEXT, renames a function, changes one, adds one and drops one.
#include "fixture.h"
#include <stdlib.h>

#ifdef NEXT
#define checksum fingerprint
#endif

static volatile unsigned long sink;

static NOINLINE unsigned long checksum(unsigned long state, long round) {
    for (int bit = 0; bit < 12; bit++) state = state & 1 ? state >> 1 ^ 0x5edb8320 : state >> 1;
    if (round < 0) puts("a negative round");
    return state + round;
}

static NOINLINE void never_called(long round) { printf("impossible in round %ld\n", round); }

#ifdef NEXT
static NOINLINE unsigned long newcomer(unsigned long state) { return state % 1000003 * 31; }
#else
static NOINLINE unsigned long retired(unsigned long state) {
    while (state > 99) sink = state /= 77;
    return state;
}
#endif

static NOINLINE unsigned long handle(unsigned long state, long round) {
    if (round == -7) never_called(round);
    if (round % 3 == 0) state = checksum(state, round);
#ifdef NEXT
    if (round % 5 != 0) state += newcomer(state);
#endif
    for (long step = round % 8; step > 0; step--) sink = state = state * 0x2545f491 + step;
    if (state == 12345) puts("what a coincidence");
    return state;
}

int main(int argc, char **argv) {
    unsigned long state = 1;
    for (long round = 0, rounds = atol(argv[argc - 1]); round < rounds; round++) {
        state = handle(state, round);
#ifndef NEXT
        if (round % 64 == 0) state += retired(state);
#endif
    }
    printf("%lx\n", state);
}
