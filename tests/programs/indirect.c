// A call through a pointer that mostly goes one way, in a loop that the compiler duplicates.
static volatile long sink;
__attribute__((noinline)) void often(void) { sink += 1; }
__attribute__((noinline)) void seldom(void) { sink -= 1; }
void (*volatile table[2])(void) = {seldom, often};

__attribute__((noinline)) void unrolled(long count) {
#pragma clang loop unroll_count(4)
    for (long i = 0; i < count; i++)
        if (sink & 1) often();
}

int main(void) {
    for (long i = 0; i < 10000; i++)
        table[i % 10 != 0]();
    unrolled(1000);
    seldom();
}
