// helper MILLIONS : works. helper who : says what it takes itself for. helper daemon MILLIONS : detaches, works and
// waits for a signal. Any other first argument is a script of which it is the interpreter.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

void helper(long);

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "who")) {
        char self[4096] = {0}, name[16];
        prctl(PR_GET_NAME, name);
        return readlink("/proc/self/exe", self, sizeof self - 1) < 0 || printf("%s %s %s\n", self, name, argv[0]) < 0;
    }
    if (strcmp(argv[1], "daemon")) return helper(atol(argv[1]) * 1000000), 0;
    if (daemon(1, 1)) return 1;
    helper(atol(argv[2]) * 1000000);
    sleep(120);
}
