// A few functions with every kind of site that Linux has. boot.c patches and runs them as a kernel would.
#include "tables.h"

.text
.globl _stext, _etext
_stext: NAME _stext
  .fill 16, 1, 0xcc

FUNCTION alternatives, sealed=0
  ALTERNATIVE "mov $1, %eax", "mov $2, %eax"
  // A test of the processor's features: until it is patched, it runs out of line.
  ALTERNATIVE "jmp .Ltest_feature", "jmp .Lwithout"
.Lwith:
  add $10, %eax
  jmp 1f
.Lwithout:
  add $20, %eax
1: ENTRY(paravirt, .quad 1b; .byte 0, 6; .fill 6)
  call *hypervisor(%rip)
  RETURN
END alternatives
.pushsection .altinstr_aux, "ax"
.Ltest_feature:
  testb $1, feature(%rip)
  jz .Lwith
  jmp .Lwithout
.popsection

FUNCTION backtrace
  push %rbx; FRAME 16
  test %edi, %edi
  jz 1f
  sub $32, %rsp; FRAME 48
  CALL backtrace_inner
  add $32, %rsp; FRAME 16
1: pop %rbx; FRAME 8
  RETURN
END backtrace

FUNCTION backtrace_inner, sealed=1
  dec %edi
  jz 1f
  jmp backtrace
1: push %rbx; FRAME 16
  lea -8(%rsp), %rdi
  call .Lunwind
  pop %rbx; FRAME 8
  RETURN
END backtrace_inner

FUNCTION bug
  mov $7, %eax
  test %edi, %edi
  jnz 2f
1: RETURN
2: ENTRY(bugs, .long 2b - ., FORMAT_AND_FILE; .short 1234, 1)
  ud2
  inc %eax
  jmp 1b
END bug

FUNCTION constants
  movabs $0x0123456789abcdef, %rax
1: ENTRY(constants, .long 1b - 8 - .)
  xor $0x12345678, %rax
1: ENTRY(masks, .long 1b - 4 - .)
  lea per_cpu(%rip), %rcx
  add %rcx, %rax
  add feature(, %rdi, 1), %al
  SITE(locks); lock addq $1, counter(%rip)
  RETURN
END constants

.irp name, copy_first, copy_second
FUNCTION \name
  ENTRY(blacklist, .quad \name)
1: movzbl (%rdi), %eax
  test %eax, %eax
  jz 3f
2: movzbl 1(%rdi), %eax
3: RETURN
4: mov $-14, %rax
  jmp 3b
  ENTRY(exceptions, .long 1b - ., 4b - ., 1; .long 2b - ., 3b - ., 2)
END \name
.endr

FUNCTION hypercall
  ud2
  cpuid
  RETURN
END hypercall

FUNCTION indirect
  mov $triple, %r11
  CHECK; SITE(retpolines); call __x86_indirect_thunk_r11
  SITE(static_calls); ENTRY(static_calls, .long feature - .)
  call __SCT__step
  test %edi, %edi
  jz 1f
  mov pointer(%rip), %r11
  CHECK; SITE(retpolines); jmp __x86_indirect_thunk_r11
  int3
1: SITE(static_calls); ENTRY(static_calls, .long feature - .)
  jmp __SCT__step
END indirect

FUNCTION kallsyms
  mov $kallsyms_names, %rax; mov %rax, (%rdi)
  lea kallsyms_offsets(%rip), %rax; mov %rax, 8(%rdi)
  xor %eax, %eax; lea kallsyms_seqs_of_names + 1(%rax), %rax; dec %rax; mov %rax, 16(%rdi)
  RETURN
END kallsyms

FUNCTION keys
  xor %eax, %eax
1: KEY 4f, .byte 0x66, 0x90
2: KEY 3f, jmp 3f
  add $100, %eax
  // Enough that a short key must grow if this comes between it and its target.
  .rept 15; lea 1000(%rax), %eax; .endr
3: KEY keys.cold, .byte 0x0f, 0x1f, 0x44, 0, 0
.Lwarm:
  dec %edi
  jnz 1b
  RETURN
4: inc %eax
  jmp 2b
  .rept 30; lea 1000(%rax), %eax; .endr
  ud2
END keys

FUNCTION label
  mov $1f, %r11
  mov $5, %eax
  jmp __x86_indirect_thunk_r11
1: add $1, %eax
  RETURN
END label

FUNCTION listed
1: mov $8, %eax
  .pushsection .unknown_sites, "a"; .byte 0; .long 1b - .; .popsection
  RETURN
END listed

#ifdef CFI
FUNCTION mismatch
  mov pointer(%rip), %r11
  CHECK 0x1234; SITE(retpolines); call __x86_indirect_thunk_r11
  RETURN
END mismatch

FUNCTION no_check
  mov pointer(%rip), %r11
  .fill 14, 1, 0x90
  SITE(retpolines); call __x86_indirect_thunk_r11
  RETURN
END no_check
#endif

#ifdef NEWEST
.balign 64, 0xcc
FUNCTION placed
  .fill 7, 1, 0x90
  ret
END placed
#endif

.globl __sched_text_start, __sched_text_end
__sched_text_start:
FUNCTION schedule
  CALL triple
  RETURN
END schedule
__sched_text_end:

FUNCTION system_call, sealed=0
  RETURN
END system_call
.pushsection .rodata, "a"
.type sys_call_table, @object; sys_call_table: .quad system_call; .size sys_call_table, 8
.popsection

FUNCTION triple, sealed=0
  lea (%rax, %rax, 2), %eax
#ifdef NEWEST
  RETURN
#else
  ret
  int3
#endif
END triple
.pushsection __ksymtab, "a"; .globl exported; exported: .long triple - ., 0, 0; .popsection

.section .text.thunks, "ax"
.globl __indirect_thunk_start, __indirect_thunk_end
__indirect_thunk_start:
BARE __fentry__; incq traced(%rip); ret; .size __fentry__, . - __fentry__
BARE __x86_return_thunk; incq thunks(%rip); ret; .size __x86_return_thunk, . - __x86_return_thunk
BARE __x86_indirect_thunk_r11; incq thunks(%rip); jmp *%r11; .size __x86_indirect_thunk_r11, . - __x86_indirect_thunk_r11
BARE __SCT__step; incq thunks(%rip); ret; .size __SCT__step, . - __SCT__step
.Lunwind: jmp *unwinder(%rip)
__indirect_thunk_end:

#ifdef NEWEST
.globl its_return_thunk, __x86_indirect_its_thunk_r11
.balign 64, 0xcc; .fill 32, 1, 0xcc
its_return_thunk: ret
.balign 64, 0xcc; .fill 32, 1, 0xcc
__x86_indirect_its_thunk_r11: jmp *%r11
#endif

// Rows that say nothing, as each object file of a kernel leaves some.
.rept 64; FRAME 0; .endr

#ifdef ISOLATED
// The huge page of this code is the one that user space has too.
.globl __entry_text_start, __entry_text_end, pti_init
__entry_text_start: pti_init: ret
__entry_text_end:
#endif

#ifdef RESERVED
.globl __bolt_reserved_start, __bolt_reserved_end
__bolt_reserved_start: .fill RESERVED, 1, 0xcc
__bolt_reserved_end:
#else
.fill PADDING, 1, 0xcc
#endif

.section .text.unlikely, "ax"
.globl __unlikely_text_start, __unlikely_text_end
__unlikely_text_start:
.type keys.cold, @function
keys.cold:
  add $50000, %eax
  jmp .Lwarm
.size keys.cold, . - keys.cold
__unlikely_text_end:
_etext:

.section .init.text, "ax"
BARE start_kernel
  mov $4, %eax
  SITE(locks); lock incq counter(%rip)
  jmp schedule
.size start_kernel, . - start_kernel

.data
.globl feature, counter, traced, thunks, hypervisor, unwinder, pointer
feature: .quad 0
counter: .quad 0
traced: .quad 0
thunks: .quad 0
unwinder: .quad 0
hypervisor: .quad triple
pointer: .quad triple

// The code that kexec copies makes all of the data executable.
.section .kexec, "awx"
.globl __relocate_kernel_start, __relocate_kernel_end
__relocate_kernel_start: SITE(locks); lock incl (%rdi)
__relocate_kernel_end:

.section .percpu, "aw"
.quad 0, triple
.globl per_cpu
per_cpu: .quad 0

FINISH_KALLSYMS
