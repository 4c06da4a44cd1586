// launcher MILLIONS : spends its time in a library, in two plug-ins of one name, and in a helper that it starts.
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void library(long);

int main(int argc, char **argv) {
    char self[4096] = {0}, path[8192];
    if (argc < 2 || readlink("/proc/self/exe", self, sizeof self - 1) < 0) return 1;
    const char *home = dirname(dirname(self));
    long rounds = atol(argv[1]) * 1000000;
    library(rounds);
    for (const char *folder = "ab"; *folder; folder++) {
        sprintf(path, "%s/%c/plugin.so", home, *folder);
        void *plugin = dlopen(path, RTLD_NOW);
        if (!plugin) return 2;
        ((void (*)(long))dlsym(plugin, "plugin"))(rounds);
    }
    sprintf(path, "%s/libexec/helper", home);
    execl(path, "helper", argv[1], NULL);
    return 3;
}
