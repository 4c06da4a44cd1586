// A plugin for QEMU 7 and 8 that counts what a guest with one processor executes in its kernel, from one run of the
// address SWITCH to the next. A string instruction counts once, however often it repeats.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

// Debian does not ship QEMU's header.
int qemu_plugin_version = 1;
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*)(unsigned, void *), int flags, void *data);
void qemu_plugin_register_atexit_cb(uint64_t id, void (*)(uint64_t, void *), void *data);
size_t qemu_plugin_tb_n_insns(void *block), qemu_plugin_insn_size(void *instruction);
uint64_t qemu_plugin_tb_vaddr(void *block), qemu_plugin_insn_vaddr(void *instruction);
void *qemu_plugin_tb_get_insn(void *block, size_t index);
const uint8_t *qemu_plugin_insn_data(void *instruction);

// How a block ends.
enum kind { OTHER, JUMP, CALL_OR_RETURN, KINDS };

struct block {
  uint64_t start, last, end, instructions;
  enum kind kind;
};

static uint64_t instructions, taken[KINDS];
static int is_counting;

static enum kind kind_of(const uint8_t *code) {
  while (*code == 0x2e || *code == 0x3e || (*code & 0xf0) == 0x40) code++;
  int indirect = *code == 0xff ? code[1] >> 3 & 7 : 0;
  if (*code == 0xe8 || *code == 0xc3 || indirect == 2) return CALL_OR_RETURN;
  int is_conditional = (*code & 0xf0) == 0x70 || (*code == 0x0f && (code[1] & 0xf0) == 0x80);
  return is_conditional || *code == 0xe9 || *code == 0xeb || indirect == 4 ? JUMP : OTHER;
}

static void executed(unsigned, void *data) {
  static struct block none, *previous = &none;
  struct block *block = data;
  is_counting ^= block->start == SWITCH;
  if (is_counting && (int64_t)block->start < 0) {
    int repeats = block->start == previous->last;
    instructions += block->instructions - repeats;
    taken[previous->kind] += block->start != previous->end && !repeats && (int64_t)previous->start < 0;
  }
  previous = block;
}

static void translated(uint64_t, void *code) {
  size_t count = qemu_plugin_tb_n_insns(code);
  void *last = qemu_plugin_tb_get_insn(code, count - 1);
  uint64_t address = qemu_plugin_insn_vaddr(last);
  struct block *block = malloc(sizeof *block);
  *block = (struct block){qemu_plugin_tb_vaddr(code), address, address + qemu_plugin_insn_size(last), count,
                          kind_of(qemu_plugin_insn_data(last))};
  qemu_plugin_register_vcpu_tb_exec_cb(code, executed, 0, block);
}

static void report(uint64_t, void *) {
  printf("%lu instructions, %lu taken jumps, %lu calls and returns\n", instructions, taken[JUMP], taken[CALL_OR_RETURN]);
}

int qemu_plugin_install(uint64_t id, void *, int, char **) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
  qemu_plugin_register_atexit_cb(id, report, 0);
  return 0;
}
