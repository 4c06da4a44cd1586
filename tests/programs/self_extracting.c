// Prints what follows its own ELF image, which it finds from the end of the file or from the end of the headers.
#include "fixture.h"
#include <elf.h>

int main(void) {
    FILE *self = fopen("/proc/self/exe", "rb");
    Elf64_Ehdr header;
    char payload[100] = "";
    CHECK(self && fread(&header, sizeof header, 1, self) == 1);
    CHECK(fseek(self, -8, SEEK_END) == 0 && fread(payload, 8, 1, self) == 1);
    puts(payload);
    CHECK(fseek(self, header.e_shoff + header.e_shnum * header.e_shentsize, SEEK_SET) == 0);
    CHECK(fread(payload, 1, sizeof payload - 1, self) > 0);
    puts(payload);
}
