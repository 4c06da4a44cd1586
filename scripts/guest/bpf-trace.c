// bpf-trace FUNCTION ADDRESS : attaches BPF programs to the entry and the exit of a function, which it finds in the
// kernel's BTF, and to a tracepoint. Fails unless each one runs, and the first two are told the function's address.
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/btf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static char btf[16 << 20];

static int bpf(int command, union bpf_attr attr) {
  int result = syscall(SYS_bpf, command, &attr, sizeof attr);
  if (result < 0) printf("bpf command %d: %m\n", command), exit(1);
  return result;
}

static int type_id(int wanted_kind, const char *name) {
  // By kind: the size of what follows a type, and of each of its members.
  static const char FIXED[20] = {[1] = 4, [3] = 12, [14] = 4, [17] = 4};
  static const char MEMBER[20] = {[4] = 12, [5] = 12, [6] = 8, [13] = 8, [15] = 12, [19] = 12};
  struct btf_header *header = (struct btf_header *)btf;
  char *at = btf + header->hdr_len + header->type_off, *end = at + header->type_len;
  for (int id = 1; at < end; id++) {
    struct btf_type *type = (struct btf_type *)at;
    int kind = BTF_INFO_KIND(type->info);
    if (kind == wanted_kind && !strcmp(btf + header->hdr_len + header->str_off + type->name_off, name)) return id;
    at += sizeof *type + FIXED[kind] + MEMBER[kind] * BTF_INFO_VLEN(type->info);
  }
  printf("BTF does not have %s\n", name), exit(1);
}

// What the helper returns to a program that is attached there, while a shell does some work.
static uint64_t observe(int attach_type, int id, int helper) {
  int map = bpf(BPF_MAP_CREATE, (union bpf_attr){.map_type = BPF_MAP_TYPE_ARRAY, .key_size = 4, .value_size = 8, .max_entries = 1});
  struct bpf_insn code[] = {
      {BPF_JMP | BPF_CALL, .imm = helper},
      {BPF_LD | BPF_DW | BPF_IMM, BPF_REG_1, BPF_PSEUDO_MAP_VALUE, .imm = map},
      {0},
      {BPF_STX | BPF_DW | BPF_MEM, BPF_REG_1, BPF_REG_0},
      {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_0},
      {BPF_JMP | BPF_EXIT},
  };
  int program = bpf(BPF_PROG_LOAD, (union bpf_attr){.prog_type = BPF_PROG_TYPE_TRACING, .insn_cnt = sizeof code / sizeof *code,
                                                    .insns = (uintptr_t)code, .license = (uintptr_t) "Dual MIT/GPL",
                                                    .expected_attach_type = attach_type, .attach_btf_id = id});
  int link = bpf(BPF_RAW_TRACEPOINT_OPEN, (union bpf_attr){.raw_tracepoint.prog_fd = program});
  system("seq 200 | sort -r | gzip >/tmp/bpf");
  close(link);
  uint64_t key = 0, value = 0;
  bpf(BPF_MAP_LOOKUP_ELEM, (union bpf_attr){.map_fd = map, .key = (uintptr_t)&key, .value = (uintptr_t)&value});
  return value;
}

int main(int, char **argv) {
  fread(btf, 1, sizeof btf, fopen("/sys/kernel/btf/vmlinux", "r"));
  int function = type_id(BTF_KIND_FUNC, argv[1]), tracepoint = type_id(BTF_KIND_TYPEDEF, "btf_trace_sched_switch");
  uint64_t address = strtoull(argv[2], 0, 16);
  uint64_t entry = observe(BPF_TRACE_FENTRY, function, BPF_FUNC_get_func_ip);
  uint64_t exit = observe(BPF_TRACE_FEXIT, function, BPF_FUNC_get_func_ip);
  uint64_t time = observe(BPF_TRACE_RAW_TP, tracepoint, BPF_FUNC_ktime_get_ns);
  printf("entry at %lx, exit from %lx, a switch at %lu ns\n", entry, exit, time);
  return entry != address || exit != address || !time;
}
