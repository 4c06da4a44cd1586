// Reads its own unwind table by its address, or all that lies before the end of its code.
#include <stdio.h>

extern const unsigned char __executable_start[], etext[], frames[] __attribute__((visibility("hidden")));

int main(void) {
    unsigned long sum = 0;
#ifdef WHOLE
    for (const volatile unsigned char *byte = __executable_start; byte < etext; byte++) (void)*byte;
#else
    for (int index = 0; index < 0x10000; index++) sum += frames[index];
#endif
    printf("%lx\n", sum);
}
