// Gives the kernel memory that ends too soon, in each way that it copies from and to a program, and expects it to notice.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FAULTS(...) failures += (syscall(__VA_ARGS__) != -1 || errno != EFAULT) && puts("no fault in " #__VA_ARGS__)

int main(void) {
  char *page = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *bad = page + 4096;
  int failures = 0, ends[2], zeros = open("/dev/zero", O_RDONLY);
  mprotect(bad, 4096, PROT_NONE);
  pipe(ends);
  bad[-1] = 'x';
  FAULTS(SYS_read, zeros, bad, 64);
  FAULTS(SYS_write, ends[1], bad, 64);
  FAULTS(SYS_writev, ends[1], bad, 2);
  FAULTS(SYS_open, bad - 1, O_RDONLY);
  FAULTS(SYS_execve, "/bin/busybox", bad, 0);
  FAULTS(SYS_fstat, zeros, bad - 8);
  FAULTS(SYS_getdents64, open("/", O_RDONLY), bad, 512);
  FAULTS(SYS_futex, bad, FUTEX_WAIT_PRIVATE, 0, 0);
  FAULTS(SYS_poll, bad, 1, 0);
  FAULTS(SYS_time, bad);
  return failures;
}
