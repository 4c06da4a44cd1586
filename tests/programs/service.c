// A service that spins in a tight loop, and runs the named function for each line of its input pipe.
#include "fixture.h"
#include <pthread.h>

static volatile long sink;
static volatile int spinning = 1;

NOINLINE void warm(void) { sink++; }
NOINLINE void serve(void) { sink += 2; }
NOINLINE void *spin(void *unused) {
    while (spinning) {}
    return unused;
}

int main(int argc, char **argv) {
    pthread_t spinner;
    pthread_create(&spinner, NULL, spin, NULL);
    FILE *requests = fopen(argv[1], "r"), *replies = fopen(argv[2], "w");
    for (char line[32]; fgets(line, sizeof line, requests); fflush(replies)) {
        void (*handler)(void) = line[0] == 'w' ? warm : serve;
        for (int round = 0; round < 100; round++) OPAQUE(handler)();
        if (line[0] == 'r' && spinning) spinning = 0, pthread_join(spinner, NULL);
        fputs("done\n", replies);
    }
}
