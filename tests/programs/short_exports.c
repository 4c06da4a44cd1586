// A library (-DLIBRARY) whose busiest function is too short to make up for a jump at its entry, and its caller.
long square(long), spread(long);

#ifdef LIBRARY
long square(long x) { return x * x * 7 + (x >> 3); }

long spread(long x) {
    long sum = 0;
    for (int shift = 0; shift < 20 + (x & 3); shift++) sum += x >> shift;
    return sum;
}
#else
int main(void) {
    volatile long sum = 0;
    for (long x = 0; x < 100000; x++) sum += x % 64 ? square(x) : spread(x);
}
#endif
