// The callee gets at its return address in a way that the analysis misses, and the loop around its call invites unrolling.
#include "../fixtures/probes.h"

FUNCTION call_site
    lea 8(%rsp), %rax
    mov -8(%rax), %rax
    ret
END call_site

// Returns 1 if the call has had two return addresses.
    .globl main
FUNCTION main
    SAVE %rbx
    mov $1000, %ebx
    xor %edx, %edx
    xor %esi, %esi
1:  call call_site
    test %rdx, %rdx
    cmovz %rax, %rdx
    xor %rdx, %rax
    or %rax, %rsi
    dec %ebx
    jnz 1b
    xor %eax, %eax
    test %rsi, %rsi
    setnz %al
    RESTORE %rbx
    ret
END main
