// A little of everything that C++ programs do: virtual calls, containers, a switch and exceptions.
#include "fixture.h"
#include <stdexcept>
#include <vector>

struct Shape {
    virtual ~Shape() {}
    virtual long area(long scale) const = 0;
};
struct Square : Shape {
    long area(long scale) const override { return scale * scale; }
};
struct Strip : Shape {
    long area(long scale) const override {
        if (scale % 50 == 49) throw std::length_error("too long");
        return scale;
    }
};

extern "C" NOINLINE long measure(const Shape &shape, long kind, long scale) {
    std::vector<long> areas(3, shape.area(scale));
    switch (kind) {
    case 0: return areas[0] + 1;
    case 1: return areas[1] * 3;
    case 2: areas.push_back(scale); return areas.size();
    case 3: return shape.area(areas[2] % 100);
    case 4: return areas.at(scale % 4);
    case 5: throw kind;
    }
    return 0;
}

int main(int argc, char **argv) {
    Square square;
    Strip strip;
    const Shape *shapes[] = {&square, &strip, &strip};
    unsigned long digest = 0;
    for (long round = 0, kinds = judging(argc, argv) ? 7 : 4; round < 2000; round++) {
        try {
            digest = mix(digest, measure(*shapes[round % 3], round % kinds, round));
        } catch (const std::exception &error) {
            digest = mix(digest, strlen(error.what()));
        } catch (long kind) {
            digest = mix(digest, kind);
        }
    }
    printf("%lx\n", digest);
}
