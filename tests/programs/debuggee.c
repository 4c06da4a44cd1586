// A program to look at under a debugger. "judge" takes a path that "train" does not, and "crash" dies on it.
// The tests find lines by the names in their comments.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NOINLINE __attribute__((noinline))

int debuggee_scale(int value);
void debuggee_tick(void);

volatile int sink;
int *volatile target = (int *)&sink;

static inline __attribute__((always_inline)) void note(int value) {
    sink = value * 5; // inlined
}

NOINLINE void report(int value) {
    printf("rare %d\n", value);
    *target = value;
}

NOINLINE int work(int n, int limit) {
    static int calls;
    int doubled = debuggee_scale(n); // opening
    calls += sink;
    if (n > limit) {
        report(n + limit); // rare
        sink = limit;
    }
    note(doubled); // common
    return doubled + n + limit + calls % 2;
}

int (*volatile indirect)(int, int) = work;

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "train";
    int limit = strcmp(mode, "train") ? 3 : 1 << 30;
    int rounds = strcmp(mode, "train") ? 6 : 3000;
    long sum = 0;
    if (!strcmp(mode, "crash")) target = NULL;
    for (int n = 0; n < rounds; n++) {
        sum += work(n, limit);
        sum += indirect(n, limit);
        debuggee_tick(); // bare call
    }
    printf("%ld\n", sum);
    return 0;
}
