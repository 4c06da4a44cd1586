// Finds the functions of versioned.c in every way, and prints where they are.
#include "fixture.h"
#include <dlfcn.h>

int scale(int), late(int), plain(int);

static void show(int (*function)(int)) {
    Dl_info info;
    if (function && dladdr(function, &info)) printf("%d at %tx", function(1), (char *)function - (char *)info.dli_fbase);
    puts("");
}

int main(void) {
    show(scale), show(late), show(plain);
    const char *names[] = {"scale", "retired", "late", "plain", "absent"}, *versions[] = {"V1", "V2", "V3"};
    for (size_t name = 0; name < COUNT(names); name++) {
        show(dlsym(RTLD_DEFAULT, names[name]));
        for (size_t version = 0; version < COUNT(versions); version++)
            show(dlvsym(RTLD_DEFAULT, names[name], versions[version]));
    }
}
