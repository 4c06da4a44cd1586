// app FILE : the program that the manual's examples optimize. Without a file, it is a server that never ends.
#include <stdio.h>
#include <unistd.h>

long digest(long sum, int letter);

int main(int argc, char **argv) {
    long sum = 0;
    for (; argc < 2; usleep(1000)) sum = digest(sum, 'a');
    FILE *input = fopen(argv[1], "r");
    if (!input) return 1;
    for (int letter; (letter = getc(input)) != EOF;) sum = digest(sum, letter);
    printf("%ld\n", sum);
    // It waits for a device, as it were, so that `compare` fills its time with few rounds.
    usleep(20000);
}
