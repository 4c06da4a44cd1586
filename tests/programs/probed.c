// USDT probes where a rewriter could lose one: under the entry jump, and as the last instruction of a block.
#include <stdio.h>

#define PROBE(name, value)                              \
    __asm__ volatile("1: nop\n"                         \
                     ".pushsection .note.stapsdt, \"\", @note\n" \
                     ".balign 4\n"                      \
                     ".long 8, 3f - 2f, 3\n"            \
                     ".asciz \"stapsdt\"\n"             \
                     "2: .quad 1b, base, 0\n"           \
                     ".asciz \"test\", \"" name "\", \"8@%0\"\n" \
                     "3: .balign 4\n"                   \
                     ".popsection" ::"r"(value))

__asm__(".pushsection .stapsdt.base, \"aR\", @progbits\nbase: .byte 0\n.popsection");

volatile long sink;

__attribute__((noinline)) void traced(long n) {
    PROBE("early", n * 2);
    if (n & 1) {
        sink = n;
        PROBE("odd", n);
    }
    sink += printf("%ld\n", n);
}

int main(void) {
    for (long n = 0; n < 6; n++) traced(n);
}
