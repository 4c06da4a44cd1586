// A function that is called only through a pointer, and whose argument is then known only from its caller.
#define WHOLE __attribute__((noinline))

volatile long sink;

WHOLE void stop_here(void) { sink += 2; }

void (*volatile stoppers[])(void) = {stop_here, stop_here};

WHOLE long first(long amount) {
    sink += amount;
    stoppers[sink & 1]();
    return sink;
}

WHOLE long second(long amount) { return sink -= amount; }

// The pointer outlives each call, so the compiler can say where that has gone.
WHOLE long twice(long (*way)(long)) { return way(8001) + way(8003) + (way == second); }

long (*volatile ways[])(long) = {first, second};

int main(void) {
    for (int round = 0; round < 200; round++) sink = twice(ways[round % 2]);
}
