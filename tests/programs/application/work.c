// Some work with a rare path in the middle of its loop, so that a new layout gains. Each file that is built from this
// gets its own NAME and SEED.
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>

static volatile unsigned long sink;

// A rewritten file has a second segment of code.
static int count_code(struct dl_phdr_info *file, size_t size, void *count) {
    int segments = 0, is_ours = 0;
    for (const ElfW(Phdr) *it = file->dlpi_phdr; it < file->dlpi_phdr + file->dlpi_phnum; it++) {
        segments += it->p_type == PT_LOAD && it->p_flags & PF_X;
        is_ours |= it->p_type == PT_LOAD && (ElfW(Addr))&sink - file->dlpi_addr - it->p_vaddr < it->p_memsz;
    }
    if (is_ours) *(int *)count = segments;
    return is_ours;
}

// With no rounds, it says whether its file is tuned.
void NAME(long rounds) {
    unsigned long state = SEED;
    for (long round = 0; round < rounds; round++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        if (__builtin_expect(state >> 56 == 0, 1)) sink += state;
        state ^= state >> 29;
    }
    int segments = 0;
    dl_iterate_phdr(count_code, &segments);
    if (rounds) printf("%lx\n", state);
    else puts(segments > 1 ? "tuned" : "stock");
    fflush(stdout);
}
