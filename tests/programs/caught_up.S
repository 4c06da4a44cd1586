// Code in which what a pass adds looks like something that the original does. Each function takes a number.
    .intel_syntax noprefix
    .text
.macro FUNCTION name
    .p2align 4
    .type \name, @function
\name: .cfi_startproc
.endm
.macro END name
    .cfi_endproc
    .size \name, . - \name
.endm
.macro SAVE register
    push \register
    .cfi_adjust_cfa_offset 8
    .cfi_rel_offset \register, 0
.endm
.macro DROP register
    pop \register
    .cfi_adjust_cfa_offset -8
.endm

// It never returns, so the flags that its caller seems to take are not those of the next function.
FUNCTION fails
    push rax
    .cfi_adjust_cfa_offset 8
    call abort@PLT
END fails

FUNCTION zero
    mov rdx, rdi
    xor eax, eax
    test rdx, rdx
    js 1f
    xor esi, esi
    mov eax, esi
1:  ret
END zero

// A late save of rbx is the very store with which the caller then passes rbx on the stack.
FUNCTION saves
    SAVE rbx
    mov rbx, rdi
    test dil, 1
    jz 1f
    imul rbx, rbx
1:  mov rax, rbx
    DROP rbx
    ret
END saves

    .globl main
FUNCTION main
    SAVE rbx
    mov ebx, 100
1:  mov edi, ebx
    call zero
    call saves
    sub rsp, 8
    .cfi_adjust_cfa_offset 8
    push rbx
    .cfi_adjust_cfa_offset 8
    add rsp, 16
    .cfi_adjust_cfa_offset -16
    cmp ebx, 200
    jb 2f
    call fails
2:  je 3f
    dec ebx
    jnz 1b
3:  xor eax, eax
    DROP rbx
    ret
END main
    .section .note.GNU-stack, "", @progbits
