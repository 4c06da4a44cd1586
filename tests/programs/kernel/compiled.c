// A function with debug information, whose frame differs from block to block.
long triple(long);

long compiled(long *values, long count) {
  if (count < 2)
    return count;
  long sum = 0;
  for (long i = 0; i < count; i++)
    if (values[i] & 1)
      sum += triple(values[i]);
    else if (values[i] > 100)
      return triple(sum);
  return sum;
}
