// A library whose functions have several versions, a version that is not the default, or none.
#include "fixture.h"
#include <dlfcn.h>

NOINLINE static const char *caller(void) {
    Dl_info info;
    return dladdr(__builtin_return_address(0), &info) && info.dli_sname ? info.dli_sname : "(none)";
}

static const char *(*volatile name)(void) = caller;

NOINLINE int old_scale(int n) { return printf("%s ", name()), n * 2; }
NOINLINE int new_scale(int n) { return printf("%s ", name()), n * 3; }
NOINLINE int old_only(int n) { return printf("%s ", name()), n * 5; }
NOINLINE int late(int n) { return printf("%s ", name()), n * 7; }
NOINLINE int plain(int n) { return printf("%s ", name()), n * 11; }
__asm__(".symver old_scale, scale@V1\n.symver new_scale, scale@@V2\n.symver old_only, retired@V1");

int main(void) { return 0; }
