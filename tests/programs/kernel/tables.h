// Assembler macros that make a kernel's tables. Each table is a section whose parts are in the order of their numbers.

.macro TABLE name, start, stop
  .globl \start, \stop
  .pushsection .data.\name\().0, "aw"; .balign 8; \start: .popsection
  .pushsection .data.\name\().2, "aw"; \stop: .popsection
.endm
#define ENTRY(name, fields...) .pushsection .data.name.1, "aw"; fields; .popsection

TABLE alternatives, __alt_instructions, __alt_instructions_end
TABLE blacklist, __start_kprobe_blacklist, __stop_kprobe_blacklist
TABLE bugs, __start___bug_table, __stop___bug_table
TABLE calls, __call_sites, __call_sites_end
TABLE checks, __start___kcfi_traps, __stop___kcfi_traps
TABLE constants, __start_runtime_ptr_limit, __stop_runtime_ptr_limit
TABLE exceptions, __start___ex_table, __stop___ex_table
TABLE keys, __start___jump_table, __stop___jump_table
TABLE locks, __smp_locks, __smp_locks_end
TABLE masks, __start_runtime_mask_limit, __stop_runtime_mask_limit
TABLE orc_ips, __start_orc_unwind_ip, __stop_orc_unwind_ip
TABLE orc_states, __start_orc_unwind, __stop_orc_unwind
TABLE paravirt, __parainstructions, __parainstructions_end
TABLE preambles, __cfi_sites, __cfi_sites_end
TABLE retpolines, __retpoline_sites, __retpoline_sites_end
TABLE returns, __return_sites, __return_sites_end
TABLE seals, __ibt_endbr_seal, __ibt_endbr_seal_end
TABLE static_calls, __start_static_call_sites, __stop_static_call_sites
TABLE tracing, __start_mcount_loc, __stop_mcount_loc

// The instruction that follows is in this table.
#define SITE(name) 90: ENTRY(name, .long 90b - .)
#define RETURN SITE(returns); jmp __x86_return_thunk
#define CALL SITE(calls); call

// CFI adds kCFI. Then most functions are sealed, as in a real kernel.
#ifdef CFI
#define HASH 0x12345678
#define SEALED 1
.macro CHECK hash=HASH
  mov $-\hash, %r10d; add -15(%r11), %r10d; je 89f
  SITE(checks); ud2
  89:
.endm
#else
#define SEALED 0
.macro CHECK hash
.endm
#endif

// NEWEST has the layouts of Linux 7: no base for kallsyms, a format in each bug's entry, and the thunks against ITS.
#ifdef NEWEST
#define OFFSET_OF(name) name - .
#define ARRAY_ALIGN 4
#define FORMAT_AND_FILE 0, 0
#else
#define OFFSET_OF(name) _stext - 1 - name
#define ARRAY_ALIGN 8
#define FORMAT_AND_FILE 0
#endif

// From here on the return address lies this far above the stack pointer, less 8. Zero means that nothing runs here.
.macro FRAME size
  91: ENTRY(orc_ips, .long 91b - .)
  ENTRY(orc_states, .short \size, 0, -5 * (\size > 0))
.endm

// The symbols must come in the order of both their addresses and their names. Each token is one character.
.set symbols, 0
.macro NAME name
  .pushsection .rodata.1.offsets, "a"; .long OFFSET_OF(\name); .popsection
  .pushsection .rodata.3.names, "a"; .byte 93f - 92f; 92: .ascii "T\name"; 93: .popsection
  .pushsection .rodata.5.by_name, "a"; .byte 0, 0, symbols; .popsection
  .set symbols, symbols + 1
.endm

.macro ARRAY part, name
  .globl kallsyms_\name
  .pushsection .rodata.\part, "a"; .balign ARRAY_ALIGN; kallsyms_\name: .popsection
.endm
ARRAY 1.offsets, offsets
ARRAY 3.names, names
ARRAY 5.by_name, seqs_of_names

.macro FINISH_KALLSYMS
#ifndef NEWEST
  ARRAY 2.base, relative_base
  .pushsection .rodata.2.base; .quad _stext; .popsection
#endif
  ARRAY 2.count, num_syms
  .pushsection .rodata.2.count; .long symbols; .popsection
  ARRAY 4.markers, markers
  .pushsection .rodata.4.markers; .long 0; .popsection
  ARRAY 6.tokens, token_table
  ARRAY 7.index, token_index
  .set token, 0
  .rept 256
    .pushsection .rodata.6.tokens; .byte token - (token == 0), 0; .popsection
    .pushsection .rodata.7.index; .short 2 * token; .popsection
    .set token, token + 1
  .endr
.endm

.macro BARE name
  .globl \name; .type \name, @function
  \name:
.endm

.macro FUNCTION name, sealed=SEALED
  .balign 16, 0xcc
  FRAME 8
#ifdef CFI
  BARE __cfi_\name; SITE(preambles); mov $HASH, %eax; .fill 11, 1, 0x90; .size __cfi_\name, 16
#else
  BARE __pfx_\name; .fill 16, 1, 0x90; .size __pfx_\name, 16
#endif
  BARE \name; NAME \name
  .if \sealed
    SITE(seals)
  .endif
  endbr64
  94: ENTRY(tracing, .quad 94b)
  call __fentry__
.endm

.macro END name
  .size \name, . - \name
  FRAME 0
.endm

#ifdef WIDE_FEATURES
#define FEATURE .long
#else
#define FEATURE .short
#endif

.macro ALTERNATIVE original, replacement
  95: \original
  96: ENTRY(alternatives, .long 95b - ., 97f - .; FEATURE 1; .byte 96b - 95b, 98f - 97f)
  .pushsection .altinstr_replacement, "ax"; 97: \replacement
  98: .popsection
.endm

.macro KEY target, bytes:vararg
  99: \bytes
  ENTRY(keys, .long 99b - ., \target - .; .quad feature - .)
.endm
