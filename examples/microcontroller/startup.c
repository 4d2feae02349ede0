/* What runs before main. A vendor's start-up file does the same, and can take this one's place. */
#include <stdint.h>

#include "console.h"

#define CCR (*(volatile uint32_t *)0xE000ED14)
#define CPACR (*(volatile uint32_t *)0xE000ED88)

extern uint32_t stack_top[], data_in_flash[], data_start[], data_end[], bss_start[], bss_end[]; /* from sections.ld */
int main(void);

void reset_handler(void) {
  CPACR |= 0xFu << 20; /* Until this, any instruction of the FPU or of Helium faults. */
#ifdef __ARM_FEATURE_MVE
  CCR |= 1u << 19; /* The core remembers where a low-overhead loop starts only with this bit. */
#endif
  __asm__ volatile("dsb\nisb" ::: "memory");

  /* With volatile, the compiler cannot turn these loops into calls of a C library. */
  const uint32_t *from = data_in_flash;
  for (volatile uint32_t *to = data_start; to < data_end;) *to++ = *from++;
  for (volatile uint32_t *to = bss_start; to < bss_end;) *to++ = 0;
  stop(main());
}

static void fault_handler(void) {
  print("fault\n");
  stop(255);
}

/* The other faults are off after a reset, so they come as a HardFault. */
__attribute__((used, section(".vectors"))) static const struct {
  uint32_t *stack;
  void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {stack_top, reset_handler, fault_handler, fault_handler};
