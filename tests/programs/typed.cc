// Two types, which -fdebug-types-section gives a unit each.
struct Point {
    long x, y;
};

struct Box {
    Point low, high;
};

volatile long sink;

__attribute__((noinline)) long area(const Box *box) {
    long sum = 0;
    for (long x = box->low.x; x < box->high.x; x++) {
        for (long y = box->low.y; y < box->high.y; y++) sum += (x ^ y) % 3 ? x : sink;
    }
    return sum;
}

int main(int argc, char **) {
    for (long round = 0; round < 300; round++) {
        Box box = {{argc, 2}, {round % 9 + 3, 8}};
        sink = area(&box) % 5;
    }
}
