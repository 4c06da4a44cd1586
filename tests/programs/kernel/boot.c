// boot VMLINUX [PAYLOAD] : does to vmlinux.S what Linux does to itself, in a process, and prints what its functions then do.
//
// The kernel is slid to a low address by its relocations, as KASLR would. With the unpacked PAYLOAD of a boot image, only
// the symbols come from VMLINUX. Every patch first checks the bytes that it replaces, so an entry that names the wrong
// place ends the run.
#define _GNU_SOURCE
#include <assert.h>
#include <elf.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <ucontext.h>

#define LINKED 0xffffffff81000000
#define LOADED 0x41000000
#define SLIDE (LOADED - LINKED)

#define ENDBR "\xf3\x0f\x1e\xfa"
#define POISON "\x66\x0f\x1f\0"

typedef uint8_t *At;
static At file;
static Elf64_Shdr *sections, *symtab;

static At find(const char *name) {
  Elf64_Sym *all = (Elf64_Sym *)(file + symtab->sh_offset);
  for (size_t i = 0; i < symtab->sh_size / sizeof *all; i++)
    if (!strcmp((char *)file + sections[symtab->sh_link].sh_offset + all[i].st_name, name))
      return (At)(all[i].st_value + SLIDE);
  return 0;
}

static At symbol(const char *name) {
  assert(find(name));
  return find(name);
}

#define VARIABLE(name) (*(long *)symbol(name))
#define EACH(entry, start, stop, size) for (At entry = symbol(start), end = symbol(stop); entry < end; entry += size)

static At relative(At field) { return field + *(int32_t *)field; }
static At target_of(At jump) { return jump[0] == 0xeb ? jump + 2 + (int8_t)jump[1] : relative(jump + 1) + 4; }

static void put_jump(At at, int opcode, At target) {
  at[0] = opcode;
  *(int32_t *)(at + 1) = target - (at + 5);
}

static void relocate(Elf64_Shdr *table) {
  Elf64_Rela *all = (Elf64_Rela *)(file + table->sh_offset);
  for (Elf64_Rela *r = all; r < all + table->sh_size / sizeof *r; r++) {
    int is_per_cpu = ((Elf64_Sym *)(file + symtab->sh_offset))[ELF64_R_SYM(r->r_info)].st_value < LINKED;
    At field = (At)(r->r_offset + SLIDE);
    switch (ELF64_R_TYPE(r->r_info)) {
      case R_X86_64_64: *(uint64_t *)field += SLIDE; break;
      case R_X86_64_32S: *(uint32_t *)field += SLIDE; break;
      case R_X86_64_PC32: *(uint32_t *)field -= is_per_cpu ? SLIDE : 0; break;
    }
  }
}

// The three lists are read from the end.
static void relocate_by_lists(int32_t *field) {
  while (*--field) *(uint32_t *)(*field + SLIDE) += SLIDE;
  while (*--field) *(uint32_t *)(*field + SLIDE) -= SLIDE;
  while (*--field) *(uint64_t *)(*field + SLIDE) += SLIDE;
}

static At map(const char *path, size_t *size) {
  struct stat status;
  int descriptor = open(path, O_RDONLY);
  fstat(descriptor, &status);
  return mmap(0, *size = status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
}

static void load(const char *path, const char *payload) {
  size_t size;
  file = map(path, &size);
  At contents = payload ? map(payload, &size) : file;
  int all = PROT_READ | PROT_WRITE | PROT_EXEC;
  assert(mmap((At)LOADED, 1 << 20, all, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == (At)LOADED);
  Elf64_Ehdr *header = (Elf64_Ehdr *)contents;
  Elf64_Phdr *segments = (Elf64_Phdr *)(contents + header->e_phoff);
  for (Elf64_Phdr *s = segments; s < segments + header->e_phnum; s++)
    if (s->p_vaddr >= LINKED) memcpy((At)(s->p_vaddr + SLIDE), contents + s->p_offset, s->p_filesz);
  header = (Elf64_Ehdr *)file;
  sections = (Elf64_Shdr *)(file + header->e_shoff);
  for (symtab = sections; symtab->sh_type != SHT_SYMTAB;) symtab++;
  if (payload) return relocate_by_lists((int32_t *)(contents + size));
  for (Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++)
    if (s->sh_type == SHT_RELA && sections[s->sh_info].sh_addr >= LINKED) relocate(s);
}

// ---- Symbols, as the kernel's own code finds them

static struct { At names; int32_t *offsets; At by_name; } kallsyms;

static At address_of(int index) {
  At *base = (At *)find("kallsyms_relative_base");
  return base ? *base - 1 - kallsyms.offsets[index] : relative((At)&kallsyms.offsets[index]);
}

static char *name_of(int index) {
  static char name[64];
  At entry = kallsyms.names;
  while (index--) entry += 1 + entry[0];
  sprintf(name, "%.*s", entry[0] - 1, entry + 2);
  return name;
}

static char *name_at(At address) {
  int index = *(int *)symbol("kallsyms_num_syms") - 1;
  while (address_of(index) > address) index--;
  return name_of(index);
}

static At look_up(const char *name) {
  for (int low = 0, high = *(int *)symbol("kallsyms_num_syms"); low < high;) {
    int middle = (low + high) / 2, index = kallsyms.by_name[3 * middle + 2], order = strcmp(name, name_of(index));
    if (!order) return address_of(index);
    order < 0 ? (high = middle) : (low = middle + 1);
  }
  assert(!"every name is found");
}

static long call(const char *name, long argument) { return ((long (*)(long))look_up(name))(argument); }

// ---- Faults and unwinding

static void unwind(At *stack) {
  for (At at = *stack++; at >= symbol("_stext") && at < symbol("_etext"); at = stack[-1]) {
    int16_t *state = (int16_t *)symbol("__start_orc_unwind") - 3;
    EACH(row, "__start_orc_unwind_ip", "__stop_orc_unwind_ip", 4) {
      if (relative(row) > at - 1) break;
      state += 3;
    }
    assert(state[0]);
    printf("frame of %d bytes in %s\n", state[0], name_at(at - 1));
    stack += state[0] / 8;
  }
}

static void recover(int signal, siginfo_t *, void *context) {
  At *ip = (At *)&((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
  EACH(trap, "__start___kcfi_traps", "__stop___kcfi_traps", 4)
    if (signal == SIGILL && relative(trap) == *ip) {
      printf("a check fails in %s\n", name_at(*ip));
      *ip += 2;
      return;
    }
  if (signal == SIGILL && !memcmp(*ip - 13, ENDBR, 4)) {
    printf("the preamble of %.6s refuses a call\n", name_at(*ip + 3));
    *ip += 3;
    return;
  }
  int size = symbol("__stop___bug_table") - symbol("__start___bug_table");
  EACH(bug, "__start___bug_table", "__stop___bug_table", size)
    if (signal == SIGILL && relative(bug) == *ip) {
      printf("warning from line %d in %s\n", *(int16_t *)(bug + size - 4), name_at(*ip));
      *ip += 2;
      return;
    }
  At entry = symbol("__start___ex_table");
  while (entry < symbol("__stop___ex_table") && relative(entry) < *ip) entry += 12;
  assert(relative(entry) == *ip);
  *ip = relative(entry + 4);
}

// ---- Patching

static const char NOPS[6][6] = {[2] = "\x66\x90", [5] = "\x0f\x1f\x44\0"};

static At expect(At site, int opcode, const char *target) {
  assert(site[0] == opcode && target_of(site) == symbol(target));
  return site;
}

static void patch_alternatives(void) {
  int size = (symbol("__alt_instructions_end") - symbol("__alt_instructions")) / 2;
  EACH(entry, "__alt_instructions", "__alt_instructions_end", size) {
    At site = relative(entry), replacement = relative(entry + 4);
    assert(site[0] == replacement[0]);
    site[0] == 0xe9 ? put_jump(site, 0xe9, target_of(replacement)) : (void)memcpy(site, replacement, entry[size - 1]);
  }
  EACH(entry, "__parainstructions", "__parainstructions_end", 16) {
    assert(!memcmp(*(At *)entry, "\xff\x15", 2));
    memcpy(*(At *)entry, "\x05\xe8\x03\0\0\x90", 6);  // add $1000, %eax
  }
}

static int has_cfi(void) { return symbol("__cfi_sites") != symbol("__cfi_sites_end"); }

// Turns kCFI into FineIBT, with new hashes.
static void patch_cfi(void) {
  const uint32_t seed = 0x5eed;
  EACH(entry, "__cfi_sites", "__cfi_sites_end", 4) {
    At preamble = relative(entry);
    uint32_t hash = *(uint32_t *)(preamble + 1);
    assert(preamble[0] == 0xb8 && hash);
    // sub $hash, %r10d; je 1f; ud2; 1: nop
    memcpy(preamble, ENDBR "\x41\x81\xea....\x74\x02\x0f\x0b\x90" POISON, 20);
    *(uint32_t *)(preamble + 7) = hash ^ seed;
  }
  EACH(entry, "__retpoline_sites", "__retpoline_sites_end", 4) {
    At check = relative(entry) - 14;
    if (memcmp(check, "\x41\xba", 2)) continue;
    *(uint32_t *)(check + 2) = -*(uint32_t *)(check + 2) ^ seed;
    memcpy(check + 6, "\x49\x83\xeb\x10\x0f\x1f\x40\0", 8);  // sub $16, %r11; nop
  }
}

// No way may be left around a hash, and a function that is found by its name must have the one that its pointer has.
static void check_cfi(void) {
  for (int index = 0; index < *(int *)symbol("kallsyms_num_syms"); index++) assert(memcmp(address_of(index), ENDBR, 4));
  assert(!memcmp(look_up("triple") - 16, (At)VARIABLE("pointer") - 16, 16));
  At sealed = find("backtrace_inner.entry");
  assert(!sealed || !*(uint32_t *)(sealed - 15));
}

static int wants_its_thunk(At site) { return find("its_return_thunk") && !((long)site & 32); }

static void patch(void) {
  patch_alternatives();
  if (has_cfi()) patch_cfi();
  // The handler of this type takes the distance for the length of the instruction.
  EACH(entry, "__start___ex_table", "__stop___ex_table", 12)
    assert(entry[8] != 2 || relative(entry + 4) == relative(entry) + 4);
  EACH(entry, "__return_sites", "__return_sites_end", 4) {
    At site = memcpy(expect(relative(entry), 0xe9, "__x86_return_thunk"), "\xc3\xcc\xcc\xcc\xcc", 5);
    if (wants_its_thunk(site)) put_jump(site, 0xe9, symbol("its_return_thunk"));
  }
  if (find("placed")) assert(look_up("placed")[16] == 0xc3 && !wants_its_thunk(look_up("placed") + 16));
  EACH(entry, "__retpoline_sites", "__retpoline_sites_end", 4) {
    At site = relative(entry);
    assert(site[0] == 0xe8 || site[5] == 0xcc);
    const char *indirect = site[0] == 0xe8 ? "\x41\xff\xd3\x66\x90" : "\x41\xff\xe3\xcc\xcc";
    expect(site, site[0], "__x86_indirect_thunk_r11");
    if (wants_its_thunk(site + 2)) put_jump(site, site[0], symbol("__x86_indirect_its_thunk_r11"));
    else memcpy(site, indirect, 5);
  }
  EACH(entry, "__start_static_call_sites", "__stop_static_call_sites", 8) {
    At site = relative(entry);
    put_jump(expect(site, site[0], "__SCT__step"), site[0], (At)VARIABLE("pointer"));
  }
  EACH(entry, "__call_sites", "__call_sites_end", 4) {
    At site = relative(entry), prefix = target_of(site) - 16;
    if (has_cfi()) break;  // FineIBT has taken the room.
    assert(site[0] == 0xe8 && prefix[0] == 0x90 && !memcmp(prefix, prefix + 1, 15));
    put_jump(site, 0xe8, prefix);
  }
  EACH(entry, "__ibt_endbr_seal", "__ibt_endbr_seal_end", 4) {
    assert(relative(entry) == look_up(strdup(name_at(relative(entry)))));
    memcpy(relative(entry), POISON, 4);
  }
  if (has_cfi()) check_cfi();
  EACH(entry, "__smp_locks", "__smp_locks_end", 4) {
    assert(*relative(entry) == 0xf0);
    *relative(entry) = 0x3e;
  }
  EACH(entry, "__start_runtime_ptr_limit", "__stop_runtime_ptr_limit", 4) *(long *)relative(entry) = 4096;
  EACH(entry, "__start_runtime_mask_limit", "__stop_runtime_mask_limit", 4) *(int *)relative(entry) = 0xff;
  EACH(entry, "__start_mcount_loc", "__stop_mcount_loc", 8) {
    assert(entry == symbol("__start_mcount_loc") || ((At *)entry)[-1] < *(At *)entry);
    memcpy(expect(*(At *)entry, 0xe8, "__fentry__"), NOPS[5], 5);
  }
}

static void flip_keys(void) {
  EACH(entry, "__start___jump_table", "__stop___jump_table", 16) {
    At site = relative(entry), target = relative(entry + 4);
    int size = site[0] == 0x66 || site[0] == 0xeb ? 2 : 5;
    if (memcmp(site, NOPS[size], size)) {
      assert(target_of(site) == target);
      memcpy(site, NOPS[size], size);
    } else if (size == 5) {
      put_jump(site, 0xe9, target);
    } else {
      site[0] = 0xeb, site[1] = target - (site + 2);
      assert(target_of(site) == target);
    }
  }
}

static void trace(const char *name) {
  EACH(entry, "__start_mcount_loc", "__stop_mcount_loc", 8)
    if (*(At *)entry == look_up(name) + 4) put_jump(*(At *)entry, 0xe8, symbol("__fentry__"));
}

static void run(const char *title) {
  VARIABLE("traced") = VARIABLE("thunks") = 0;
  printf("== %s\n", title);
  call("backtrace", 2);
  printf("alternatives %ld\n", call("alternatives", 0));
  for (int warns = 0; warns < 2; warns++) printf("bug %ld\n", call("bug", warns));
  printf("constants %lx\n", call("constants", 0));
  printf("copies %ld %ld %ld\n", call("copy_first", 0), call("copy_second", 0), call("copy_first", (long)"ab"));
  printf("keys %ld\n", call("keys", 3));
  printf("label %ld, listed %ld\n", call("label", 0), call("listed", 0));
  printf("start %ld\n", ((long (*)(void))symbol("start_kernel"))());
  call("indirect", 0);
  call("indirect", 1);
  long traced = VARIABLE("traced"), thunks = VARIABLE("thunks");
  if (has_cfi()) call("mismatch", 0), call("no_check", 0);
  printf("%ld traced, %ld thunks\n", traced, thunks);
}

int main(int, char **argv) {
  load(argv[1], argv[2]);
  struct sigaction action = {.sa_sigaction = recover, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, 0);
  sigaction(SIGILL, &action, 0);
  ((void (*)(void *))symbol("kallsyms"))(&kallsyms);
  VARIABLE("unwinder") = (long)unwind;

  At pointer = (At)VARIABLE("pointer");
  assert(pointer == relative(symbol("exported")) && !memcmp(pointer, ENDBR, 4));
  printf("the pointer is to %.6s\n", name_at(pointer));
  EACH(entry, "__start_kprobe_blacklist", "__stop_kprobe_blacklist", 8) printf("no probes in %s\n", name_at(*(At *)entry));
  run("as linked");
  patch();
  run("patched");
  flip_keys();
  trace("triple");
  run("keys flipped, and triple traced");
}
