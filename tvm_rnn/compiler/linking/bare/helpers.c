// What LLVM calls on the hot path, which is copies and 64-bit division.
#include <stddef.h>
#include <stdint.h>

#define OWN __attribute__((no_builtin, noinline))
#define ALIAS(name, of) __typeof__(of) name __attribute__((alias(#of)))

typedef uint32_t __attribute__((may_alias)) Word;

#ifdef __ARM_FEATURE_MVE
// A tail-predicated loop takes any size, and a vector of bytes any address.
#define FOR_VECTORS(body) "wlstp.8 lr, %[size], 2f\n1:\n" body "\nletp lr, 1b\n2:"

OWN void __aeabi_memcpy(char *to, const char *from, size_t size) {
  __asm__ volatile(FOR_VECTORS("vldrb.u8 q0, [%1], #16\nvstrb.8 q0, [%0], #16")
                   : "+r"(to), "+r"(from) : [size] "r"(size) : "q0", "lr", "memory");
}

OWN void __aeabi_memset(char *to, size_t size, int value) {
  __asm__ volatile("vdup.8 q0, %[value]\n" FOR_VECTORS("vstrb.8 q0, [%0], #16")
                   : "+r"(to) : [size] "r"(size), [value] "r"(value) : "q0", "lr", "memory");
}
#else
// The FPU has the most registers that need no saving.
OWN void __aeabi_memcpy(char *to, const char *from, size_t size) {
  if (!(((uintptr_t)to | (uintptr_t)from) & 3)) {
    for (; size >= 64; size -= 64)
      __asm__ volatile("vldmia %1!, {d0-d7}\nvstmia %0!, {d0-d7}"
                       : "+r"(to), "+r"(from) :: "d0", "d1", "d2", "d3", "d4", "d5", "d6", "d7", "memory");
    for (; size >= 16; size -= 16)
      __asm__ volatile("vldmia %1!, {d0-d1}\nvstmia %0!, {d0-d1}" : "+r"(to), "+r"(from) :: "d0", "d1", "memory");
    for (; size >= 4; to += 4, from += 4, size -= 4) *(Word *)to = *(const Word *)from;
  }
  while (size--) *to++ = *from++;
}

OWN void __aeabi_memset(char *to, size_t size, int value) {
  Word word = (uint8_t)value * 0x01010101u;
  for (; size && (uintptr_t)to & 3; size--) *to++ = value;
  if (size >= 32)
    __asm__ volatile("vmov d0, %2, %2\nvmov d1, %2, %2\nvmov d2, %2, %2\nvmov d3, %2, %2\n"
                     "1: vstmia %0!, {d0-d3}\nsub %1, #32\ncmp %1, #32\nbhs 1b"
                     : "+&r"(to), "+&r"(size) : "r"(word) : "d0", "d1", "d2", "d3", "cc", "memory");
  for (; size >= 4; to += 4, size -= 4) *(Word *)to = word;
  while (size--) *to++ = value;
}
#endif

// Our memcpy goes upwards, and reads each block before it writes it.
OWN void __aeabi_memmove(char *to, const char *from, size_t size) {
  if ((uintptr_t)to - (uintptr_t)from >= size) return __aeabi_memcpy(to, from, size);
  if (!(((uintptr_t)to | (uintptr_t)from | size) & 3))
    for (; size; size -= 4) *(Word *)(to + size - 4) = *(const Word *)(from + size - 4);
  while (size--) to[size] = from[size];
}

OWN void __aeabi_memclr(char *to, size_t size) { __aeabi_memset(to, size, 0); }

#define FOR_ALIGNED(name) ALIAS(name##4, name); ALIAS(name##8, name)
FOR_ALIGNED(__aeabi_memcpy);
FOR_ALIGNED(__aeabi_memmove);
FOR_ALIGNED(__aeabi_memset);
FOR_ALIGNED(__aeabi_memclr);

// A quotient and a remainder. The base calling convention returns a vector in r0 to r3, as these functions must.
typedef uint64_t Division __attribute__((vector_size(16)));
#define DIVIDES OWN __attribute__((pcs("aapcs"))) Division

// Sizes and positions nearly always fit in 32 bits, for which there is an instruction.
DIVIDES __aeabi_uldivmod(uint64_t a, uint64_t b) {
  if (!((a | b) >> 32)) return (Division){(uint32_t)a / (uint32_t)b, (uint32_t)a % (uint32_t)b};
  uint64_t quotient = 0;
  int shift = __builtin_clzll(b | 1) - __builtin_clzll(a | 1);
  if (shift > 0) b <<= shift;
  for (; shift >= 0; shift--, b >>= 1) {
    quotient = 2 * quotient + (a >= b);
    if (a >= b) a -= b;
  }
  return (Division){quotient, a};
}

DIVIDES __aeabi_ldivmod(int64_t a, int64_t b) {
  if (!((a | b) >> 32)) return (Division){(uint32_t)a / (uint32_t)b, (uint32_t)a % (uint32_t)b};
  Division found = __aeabi_uldivmod(a < 0 ? -(uint64_t)a : a, b < 0 ? -(uint64_t)b : b);
  return (Division){(a ^ b) < 0 ? -found[0] : found[0], a < 0 ? -found[1] : found[1]};
}
