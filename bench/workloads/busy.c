// busy threads|forks COUNT : that many threads or forked processes each run the same small loop.
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

__attribute__((noinline)) static unsigned long step(unsigned long state) {
    if (state & 1) __asm__ volatile("" : "+r"(state));
    return state * 5 + 1;
}

static void *work(void *unused) {
    unsigned long state = 1;
    for (long round = 0; round < 200000000; round++) state = step(state);
    return (void *)state;
}

int main(int argc, char **argv) {
    pthread_t threads[256];
    int count = atoi(argv[2]), forks = argv[1][0] == 'f';
    for (int index = 0; index < count && index < 256; index++) {
        if (!forks) pthread_create(&threads[index], NULL, work, NULL);
        else if (!fork()) _exit(!work(NULL));
    }
    for (int index = 0; index < count && index < 256; index++) {
        if (forks) wait(NULL);
        else pthread_join(threads[index], NULL);
    }
}
