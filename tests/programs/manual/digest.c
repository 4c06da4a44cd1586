// The library of app.c.
long digest(long sum, int letter) {
    for (long n = letter; n > 1; sum++) n = n % 2 ? 3 * n + 1 : n / 2;
    return sum;
}
