// Spends its time where an output's instructions differ most from the original's: in promoted calls, inlined callees with
// side exits, import stubs, a switch, and the padding before short loops.
#include "fixture.h"
#include <stdlib.h>

static volatile unsigned long sink;

NOINLINE unsigned long twice(unsigned long n) { return n * 2; }
NOINLINE unsigned long thrice(unsigned long n) { return n * 3; }
unsigned long (*volatile steps[])(unsigned long) = {twice, twice, twice, thrice};

NOINLINE unsigned long framed(unsigned long n) { return n % 64 == 63 ? mix(n, rand()) + n : n + 1; }

NOINLINE unsigned long choose(unsigned long n) {
    switch (n % 7) {
    case 0: return sink + 1;
    case 1: return sink * 5;
    case 2: return sink ^ n;
    case 3: return sink - n;
    case 4: return sink >> 3;
    case 5: return sink | 9;
    }
    return 0;
}

int main(void) {
    unsigned long sum = 0;
    for (unsigned long round = 0; round < 1500; round++) {
        sum += steps[round % 4](round) + framed(round) + choose(round) + (rand() & 1);
        for (unsigned long step = 0; step <= round % 8; step++) sink = step;
    }
    printf("%lx\n", sum);
}
