// What inspected.c calls. The compiler cannot inline any of it there.
extern volatile long sink, limit;
void rare(long reason);

// It saves registers, and has a variable on the stack.
long mix(long seed, long factor) {
    long product = seed * factor;
    volatile long spilled = product + 11;
    if (seed > limit) {
        rare(seed + 40000);
        product += seed + factor;
    }
    sink = product; // stop
    return product + spilled + seed;
}

// By the time it calls, its arguments are known only from its caller.
__attribute__((noinline)) long settle(long amount, long unit) {
    for (int turn = 0; turn < 2; turn++) sink += amount * unit + sink * sink % 1009 + sink % 7;
    if (limit < 1000) rare(60000);
    return sink;
}

long relay(long token, long weight) {
    return settle(token + 1, weight);
}

long twin(long only) {
    for (int turn = 0; turn < 2; turn++) rare(only);
    return sink;
}

long other_twin(long only) {
    for (int turn = 0; turn < 2; turn++) rare(only);
    return sink;
}
