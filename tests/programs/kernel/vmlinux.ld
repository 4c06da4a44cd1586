/* The shape of a vmlinux: text with padding in it, tables that abut, per-CPU data at zero, and code for booting. */
ENTRY(start_kernel)
PHDRS { text PT_LOAD FLAGS(5); data PT_LOAD FLAGS(6); percpu PT_LOAD FLAGS(6); init PT_LOAD FLAGS(6); note PT_NOTE; }
SECTIONS {
  . = 0xffffffff81000000;
  .text : AT(0x1000000) { *(.text) *(.text.thunks) *(.text.unlikely) } :text =0xcccccccc
  .rodata ALIGN(4096) : { *(.rodata) *(SORT(.rodata.*)) }
  __ksymtab : { *(__ksymtab) }
  .notes : { *(.note.gnu.build-id) } :text :note
  .data ALIGN(4096) : { *(.kexec) *(.data) *(SORT(.data.*)) } :data
  .unknown_sites : { *(.unknown_sites) }
  init_start = ALIGN(4096);
  .data..percpu 0 : AT(0x1800000) { *(.percpu) } :percpu
  .init.text init_start : AT(0x1900000) { *(.init.text) } :init
  .altinstr_aux : { *(.altinstr_aux) }
  .altinstr_replacement : { *(.altinstr_replacement) }
  /DISCARD/ : { *(.note.*) }
}
