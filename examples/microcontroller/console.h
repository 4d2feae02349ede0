/* Output and exit through semihosting, which QEMU or a debugger serves. On a board without one, these calls fault. */
#ifndef CONSOLE_H
#define CONSOLE_H

static inline void ask_host(int operation, const void *argument) {
  register int r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

static inline void print(const char *text) { ask_host(0x04 /* SYS_WRITE0 */, text); }

static inline void print_number(int number, char ending) {
  char text[13], *start = text + sizeof text;
  unsigned digits = number < 0 ? -(unsigned)number : (unsigned)number;
  *--start = 0;
  *--start = ending;
  do *--start = (char)('0' + digits % 10);
  while (digits /= 10);
  if (number < 0) *--start = '-';
  print(start);
}

static inline void stop(int status) {
  const int reason[] = {0x20026 /* ADP_Stopped_ApplicationExit */, status};
  for (;;) ask_host(0x20 /* SYS_EXIT_EXTENDED */, reason);
}

#endif
