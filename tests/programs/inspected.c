// A program whose every variable a debugger is asked for. With an argument, it takes paths that its training does not.
// The tests stop at the lines that are marked.
#include <stdio.h>

#define NOINLINE __attribute__((noinline))

long mix(long seed, long factor);
long relay(long token, long weight);
long twin(long only);
long other_twin(long only);

volatile long sink, limit = 1L << 40;
volatile int rounds = 4000, finished;

NOINLINE void rare(long reason) {
    sink += reason; // stop
}

static inline __attribute__((always_inline)) long fold(long low, long high) {
    sink = low; // stop
    return low ^ high;
}

NOINLINE long scan(long start, long stride, int count) {
    volatile long on_stack = start + 7000;
    long total = 100000;
    for (int step = 0; step < count; step++) {
        long mixed = mix(start + step, stride);
        if (mixed & 2) {
            total += twin(mixed);
            sink = 3;
        } else {
            total -= other_twin(mixed);
        }
        total = fold(total, mixed);
        on_stack += step; // stop
    }
    return total + on_stack;
}

int main(int argc, char **argv) {
    if (argc > 1) rounds = 2, limit = 502;
    for (int round = 0; round < rounds; round++) {
        sink = scan(500 + round, 31, 3 + finished);
        sink = relay(9001, 77);
    }
    finished = 1;
    printf("%ld\n", sink);
    return 0;
}
