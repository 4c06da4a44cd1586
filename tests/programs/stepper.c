// stepper PROGRAM : single-steps a program, and prints the address of each instruction that it executes.
#include "fixture.h"
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    pid_t child = fork();
    if (child == 0) {
        CHECK(ptrace(PTRACE_TRACEME, 0, NULL, NULL) == 0);
        CHECK(execv(argv[1], argv + 1) == 0);
    }
    int status;
    while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
        struct user_regs_struct registers;
        CHECK(WSTOPSIG(status) == SIGTRAP && ptrace(PTRACE_GETREGS, child, NULL, &registers) == 0);
        printf("%llx\n", registers.rip);
        CHECK(ptrace(PTRACE_SINGLESTEP, child, NULL, NULL) == 0);
    }
    return status != 0;
}
