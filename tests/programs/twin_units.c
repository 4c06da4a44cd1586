// Compiled twice, as a header would be. Each unit has its own `scramble`, and hotfold folds the two into one copy.
#include <stdio.h>

static __attribute__((noipa)) unsigned twist(unsigned value) {
    return value * 31 + 7;
}

static __attribute__((noipa)) unsigned scramble(unsigned value) {
    for (int round = 0; round < 3; round++) {
        value ^= value >> 5;
        if (value & 1)
            value += twist(value);
        value *= 9;
    }
    return value;
}

#ifdef OTHER_UNIT
unsigned other(unsigned value) {
    return scramble(value) + 1;
}
#else
unsigned other(unsigned value);

int main(int argc, char **argv) {
    unsigned value = 1;
    for (int round = 0; round < 100000; round++) {
        value += argc > 1 || round % 3 == 0 ? other(value) : round;
        value += argc == 1 || round % 3 == 0 ? scramble(value) : round;
    }
    printf("%u\n", value);
}
#endif
