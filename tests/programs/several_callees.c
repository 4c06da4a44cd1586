// One call has two likely targets, and another a callee that hands over to a second. hotfold inlines them all.
#include <stdio.h>

#define WHOLE __attribute__((noipa))

volatile int sink;

WHOLE int likelier(int n) { return n * 3 + sink; }
WHOLE int likely(int n) { return n * 5 - sink; }
WHOLE int second(int n) { return n ^ sink; }

WHOLE int first(int n) {
    sink = n;
    return second(n + 7);
}

int (*volatile targets[4])(int) = {likelier, likelier, likely, likelier};

int main(void) {
    long sum = 0;
    for (int n = 0; n < 4000; n++) {
        sum += targets[n % 4](n);
        sum += first(n);
    }
    printf("%ld\n", sum);
}
