// busy MILLISECONDS [fork|thread] : works for this much processor time, and prints a digest that does not depend on it.
#include "fixture.h"
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile unsigned long sink;

NOINLINE void never_runs(unsigned long value) { printf("%lx\n", value); }

// Too short to get many samples of its own.
NOINLINE unsigned long brief(unsigned long value) { return value + 1; }

NOINLINE unsigned long churn(unsigned long digest) {
    for (int round = 0; round < 20000; round++) {
        if (round % 512 != 0) {
            for (int step = 0; step < 3; step++) digest = mix(digest, sink++ & 0);
        } else {
            digest = brief(digest);
        }
    }
    return digest;
}

static void *work(void *milliseconds) {
    clock_t end = clock() + atol(milliseconds) * (CLOCKS_PER_SEC / 1000);
    while (clock() < end)
        if (churn(1) == 0) never_runs(sink);
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t thread;
    if (argc == 2) {
        work(argv[1]);
    } else if (strcmp(argv[2], "thread") == 0) {
        CHECK(pthread_create(&thread, NULL, work, argv[1]) == 0 && pthread_join(thread, NULL) == 0);
    } else if (fork() == 0) {
        work(argv[1]);
        _exit(0);
    }
    wait(NULL);
    printf("%lx\n", churn(2));
}
