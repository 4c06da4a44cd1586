// The runtime for stack_maps.ll: it expects its caller to be the function that the map describes.
#include "fixture.h"

long managed(long);

NOINLINE long at_safepoint(long n) {
    CHECK((uintptr_t)__builtin_return_address(0) - OPAQUE((uintptr_t)managed) < 32);
    return n * 3;
}

int main(void) {
    long sum = 0;
    for (long n = 0; n < 1000; n++) sum += managed(n);
    printf("%ld\n", sum);
}
