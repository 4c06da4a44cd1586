// Makes a program's unwind table larger than any page, and its index larger than a small one.
    .text
    .rept 600
    .cfi_startproc
    .rept 60
    .cfi_escape 0x2e, 0 // DW_CFA_GNU_args_size. A linker would drop no-ops.
    .endr
    ret
    .cfi_endproc
    .endr
#ifdef __clang__
    // Empty entries: one at the address of the next function, and one alone.
    .cfi_startproc
    .cfi_endproc
    .cfi_startproc
    ret
    .cfi_endproc
    .cfi_startproc
    .cfi_endproc
    ret
#endif
    .section .note.GNU-stack, "", %progbits
