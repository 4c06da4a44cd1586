// Two calls of one function, with no access to memory between them.
#define WHOLE __attribute__((noipa))

volatile long sink;

WHOLE long minus_one(void) { return -1; }

#define CALLER(name, condition)              \
    WHOLE long name(long round) {            \
        long result = minus_one();           \
        if (condition) result = minus_one(); \
        return result + sink;                \
    }

CALLER(always, 1)
CALLER(by_result, result < 0)
CALLER(by_argument, round == 500)

int main(void) {
    for (long round = 0; round < 1000; round++) sink += (always(round) + by_result(round) + by_argument(round)) % 7;
    return sink == 1;
}
