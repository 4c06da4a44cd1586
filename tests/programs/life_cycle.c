// life_cycle ENDING [TICKS] : calls `tick` so often, 1000 times by default, and then ends in the named way.
#include "fixture.h"
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static long ticks = 1000;
static volatile long sink;

NOINLINE void tick(void) { sink++; }

static void *run(void *unused) {
    for (long round = 0; round < ticks; round++) tick();
    return unused;
}

int main(int argc, char **argv) {
    const char *ending = argv[1];
    if (argc > 2) ticks = atol(argv[2]);
    run(NULL);
    if (!strcmp(ending, "_exit")) _exit(0);
    if (!strcmp(ending, "kill")) raise(SIGKILL);
    if (!strcmp(ending, "crash")) *OPAQUE((int *)NULL) = 1;
    if (!strcmp(ending, "exec")) execl(argv[0], argv[0], "return", (char *)NULL);
    if (!strcmp(ending, "system")) return system(getenv("THEN")) != 0;
    if (!strcmp(ending, "fork")) {
        if (fork()) wait(NULL);
        run(NULL);
    }
    if (!strcmp(ending, "workers")) {
        for (int index = 0; index < 4; index++)
            if (!fork()) return run(NULL) != NULL;
        while (wait(NULL) > 0) {}
    }
    if (!strcmp(ending, "threads")) {
        pthread_t threads[4];
        for (int index = 0; index < 4; index++) pthread_create(&threads[index], NULL, run, NULL);
        for (int index = 0; index < 4; index++) pthread_join(threads[index], NULL);
    }
}
