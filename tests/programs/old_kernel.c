// Prints the bytes that Linux before 6.7 would fail to provide, if it loaded a file as a program's interpreter.
//
// It maps what each segment has in the file, and adds zeros after the highest segment alone, first by writing to the
// rest of that segment's last page.
#include "fixture.h"
#include <elf.h>

int main(int argc, char **argv) {
    FILE *file = fopen(argv[1], "rb");
    Elf64_Ehdr header;
    Elf64_Phdr segment, last = {0};
    unsigned long missing = 0;
    CHECK(argc == 2 && file && fread(&header, sizeof header, 1, file) && !fseek(file, header.e_phoff, SEEK_SET));
    for (int left = header.e_phnum; left-- && fread(&segment, sizeof segment, 1, file);) {
        if (segment.p_type == PT_LOAD) missing += last.p_memsz - last.p_filesz, last = segment;
    }
    unsigned long page = header.e_machine == EM_AARCH64 ? 0x10000 : 0x1000;
    printf("%lu unfilled, %lu unwritable\n", missing, last.p_flags & PF_W ? 0 : -(last.p_vaddr + last.p_filesz) % page);
}
