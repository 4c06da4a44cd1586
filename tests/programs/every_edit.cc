// Small, and gives an output every kind of added code and of edit.
#include <cstdio>

#define WHOLE extern "C" __attribute__((noipa))

static int total;

WHOLE void add(int n) {
    if (n % 7 == 6) throw n;
    total += n;
}

WHOLE void choose(int n, void (*then)(int)) {
    switch (n % 12) {
    case 0: then(1); break;
    case 1: add(total & 3); break;
    case 2: total ^= 5; break;
    case 3: total *= 3; break;
    case 4: add(n); total -= 2; break;
    case 5: total >>= 1; break;
    case 6: then(n); total += 9; break;
    case 7: total |= 64; break;
    case 8: total += n * n; break;
    case 9: total &= 0xfff; break;
    case 10: total -= n; break;
    }
    total++;
}

WHOLE int guarded(int n) {
    try {
        choose(n, add);
        return 0;
    } catch (int thrown) {
        return thrown;
    }
}

int main() {
    int caught = 0;
    for (int n = 0; n < 100; n++) caught += guarded(n);
    std::printf("%d %d\n", total, caught);
}
