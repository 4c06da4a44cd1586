// The shape of a boot image: its two headers, and each way in which its code refers across the payload. It does not run.
// PAYLOAD names the compressed kernel, SIZE is that of its contents, and PADDING bytes follow it.
#define OFFSET(symbol) ((symbol) - startup_32)

.text
start:
  .ascii "MZ"
  .org 0x3c; .long pe - start
pe:
  .ascii "PE\0\0"; .short 0x8664, 3; .fill 12; .short sections - optional, 0
optional:
  .short 0x20b, 0; .long OFFSET(data), end - data, 0, efi_entry - start, startup_32 - start
  .org optional + 56; .long end - start
  .org optional + 160
sections:
.macro SECTION name, from, size, stored
  1: .ascii "\name"; .org 1b + 8; .long \size, \from - start, \stored, \from - start; .fill 16
.endm
  SECTION .compat, compat, startup_32-compat, startup_32-compat
  SECTION .text, startup_32, data-startup_32, data-startup_32
  SECTION .data, data, end-data, bss-data

  .org 0x1f1; .byte (startup_32 - start) / 512 - 1
  .org 0x1f4; .long OFFSET(bss) / 16
  .org 0x202; .ascii "HdrS"; .short 0x20f
  .org 0x20e; .short version - start - 512
  .org 0x236; .short 0xf
  .org 0x248; .long OFFSET(payload), payload_end - payload
  .org 0x260; .long 0x400000 + (PADDING + 4095) / 4096 * 4096, OFFSET(handover), OFFSET(kernel_info)
version: .asciz "9.9-fixture (someone) #1"
  .org 0x1000
compat: .byte 1, 8; .short 0x14c; .long efi_entry_32 - start

  .org 0x2000
.code32
startup_32:
  call 1f
1: pop %ebp
  sub $OFFSET(1b), %ebp
  {disp32} lea OFFSET(data)(%ebp), %eax
  call verify_cpu
  {disp32} jnz halt
  mov $0x1000000, %ebx
  sub $OFFSET(end), %ebx
  movl $1, OFFSET(data) + 8(%ebp)
  lea 0x107(%edi), %eax
  add $0x200000, %eax
#ifdef UNKNOWN_OFFSET
  mov $OFFSET(data), %edx
#endif
  lea OFFSET(startup_64)(%ebp), %eax
  lret

  .org startup_32 + 0x200
.code64
startup_64:
  lea startup_32(%rip), %rbp
  sub $OFFSET(end), %ebx
  lea bss - 8(%rip), %rsi
  lea OFFSET(bss) - 8(%rbx), %rdi
  mov $OFFSET(bss), %ecx
  call unpack
  lea OFFSET(unpack)(%rbx), %rax
  jmp *%rax

payload: .incbin PAYLOAD
payload_end: .fill PADDING
  .balign 16, 0

.code32
verify_cpu:
  testl $1, OFFSET(data) + 8(%ebp)
  ret
halt: hlt; jmp halt
handover:
efi_entry_32:
  call 1f
1: pop %ebx
  .byte 0x81, 0xee; .long startup_32 - 1b  // sub $..., %esi
  {disp32} jmp startup_32
  .balign 16, 0x90
.code64
efi_entry:
unpack:
  cmpb $0x1f, payload(%rip)
  lea payload + 4(%rip), %rdi
  mov lengths(%rip), %esi
  lea startup_32(%rip), %rdx
  ret
  .balign 16, 0xcc
kernel_info: .ascii "LToP"; .long 16, 16, 0
lengths: .long payload_end - payload, SIZE

  .balign 4096, 0
data: .fill 512
bss:
end = bss + 0x300000
