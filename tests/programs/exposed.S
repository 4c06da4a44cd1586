// Functions that are safe to rewrite until one instruction, at a label that starts with `hole_`, becomes another.
#include "../fixtures/probes.h"

#ifdef __x86_64__

// Both sides of the branch get a counter.
.macro COMPARE
    mov $0, %eax
    cmp $5, %edi
    jl 1f
    mov $1, %eax
1:
.endm

FUNCTION returns_flags
    COMPARE
    ret
END returns_flags

FUNCTION kept_caller
    call returns_flags
hole_after_a_return:
    mov %rax, %rcx
hole_for_an_address:
    lea pointer(%rip), %rcx
    ret
END kept_caller

FUNCTION kept_callee
hole_behind_a_pointer:
    mov %rax, %rcx
hole_in_a_callee:
    lea 1(%rdi), %rax
    test %eax, %eax
    ret
END kept_callee

FUNCTION passes_flags
    COMPARE
    call *pointer(%rip)
    ret
END passes_flags

FUNCTION switches
    and $1, %edi
    lea cases(%rip), %rdx
    movslq (%rdx, %rdi, 4), %rax
    add %rdx, %rax
    jmp *%rax
.Leven:
    mov $2, %eax
hole_in_a_case:
    mov %rax, %rcx
    ret
.Lodd:
    mov $3, %eax
    ret
END switches

DATA cases
    .long .Leven - cases, .Lodd - cases
END_DATA cases

.macro SITE name
FUNCTION \name
    call kept_callee
    add $3, %eax
    ret
END \name
.endm
SITE one_site
SITE another_site

// It has no unwind entry, like the hash before a function.
    .p2align 4
    .type prefix, %function
prefix:
    mov $0x12345678, %eax
hole_in_a_prefix:
    ret
    .size prefix, . - prefix

FUNCTION main, 0
    SAVE %rbx
    mov $1000, %ebx
2:  .irp callee, kept_caller, passes_flags, switches, one_site, another_site, prefix, in_a_section
    mov %ebx, %edi
    call \callee
    .endr
    dec %ebx
    jnz 2b
    xor %eax, %eax
    RESTORE %rbx
    ret
END main

.section named, "ax"
FUNCTION in_a_section
    mov $7, %eax
    ret
END in_a_section

DATA pointer, .data
    .quad kept_callee
END_DATA pointer

#else

FUNCTION kept_callee
    hint #34
    ret
END kept_callee

FUNCTION jumps_on
    mov x16, x1
    br x16
END jumps_on

FUNCTION main
    hint #34
    stp x19, x30, [sp, #-16]!
    .cfi_def_cfa_offset 16
    .cfi_offset x19, -16
    .cfi_offset x30, -8
    mov x19, #1000
1:  adr x1, kept_callee
    bl jumps_on
    ldr x1, [sp]
hole_after_a_load:
    add x0, x2, x3
    subs x19, x19, #1
    b.ne 1b
    mov w0, #0
    ldp x19, x30, [sp], #16
    .cfi_def_cfa_offset 0
    .cfi_restore x19
    .cfi_restore x30
    ret
END main

#endif
    .globl main
