// strays HOW : runs a function whose flow does not add up, because of threads, longjmp, exceptions or a kill. The
// blocks that never run each start with the same rare instruction.
#include "fixture.h"
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static volatile int zero, sink;
static jmp_buf escape;
static char how;

#define MARKER "mov $0x4e455652, %%eax\n"
#define NEVER() asm volatile("test %0, %0\njz 1f\n" MARKER "1:" ::"r"(zero) : "eax", "cc")
#define NEVER_OR_ELSE() asm volatile("test %0, %0\njz 1f\n" MARKER "jmp 2f\n1: inc %%eax\n2:" ::"r"(zero) : "eax", "cc")

static NOINLINE void interrupt(long round) {
    if (how == 'l' && round % 3 == 0) longjmp(escape, 1);
    if (how == 'e' && round % 3 == 0) throw round;
    if (how == 'k' && round == 300) raise(SIGKILL);
}

extern "C" NOINLINE void subject(long round) {
    NEVER();
    if (round & 1) {
        sink = 1;
        NEVER_OR_ELSE();
    }
    interrupt(round);
    NEVER_OR_ELSE();
    if (round & 2) {
        interrupt(round + 1);
        NEVER();
    }
    sink = 2;
    NEVER();
}

static void *run(void *rounds) {
    for (volatile long round = 0; round < (long)rounds; round = round + 1) {
        try {
            if (how != 'l' || !setjmp(escape)) subject(round);
        } catch (long) {
        }
    }
    return nullptr;
}

int main(int, char **argv) {
    how = argv[1][0];
    if (how != 't') return run((void *)3000) != nullptr;
    pthread_t threads[4];
    for (pthread_t &thread : threads) pthread_create(&thread, nullptr, run, (void *)1000000);
    for (pthread_t &thread : threads) pthread_join(thread, nullptr);
}
