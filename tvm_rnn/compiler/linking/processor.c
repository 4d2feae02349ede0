// What differs between processors: which extensions one offers, its floating-point mode and its clock.
// `read_features` gives the words that runtime/cpu.py describes, or 0 if the system does not say.
enum { WORDS = 3 };

// Decaying state ends in denormals, which can cost a hundred cycles each.
#if defined(__aarch64__)
static void restore_mode(int64_t mode) { __asm__ volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
static int64_t flush_denormals(void) {
  int64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  restore_mode(1 << 24);  // flush to zero, round to nearest, no traps
  return mode;
}
HELPER int64_t ticks(void) {
  int64_t now;
  __asm__ volatile("isb\nmrs %0, cntvct_el0" : "=r"(now)::"memory");
  return now;
}
#elif defined(__arm__)
static void restore_mode(int64_t mode) { __asm__ volatile("vmsr fpscr, %0" ::"r"((int)mode) : "memory"); }
static int64_t flush_denormals(void) {
  int mode;
  __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
  restore_mode(1 << 24 | (mode & 7 << 16));  // likewise. Helium's loops fault unless those bits keep their value.
  return mode;
}
HELPER int64_t ticks(void) { return 0; }  // a Cortex-A8 has no counter that programs may read
#else
static void restore_mode(int64_t mode) { __builtin_ia32_ldmxcsr(mode); }
static int64_t flush_denormals(void) {
  int64_t mode = __builtin_ia32_stmxcsr();
  restore_mode(0x9FC0 | (mode & 0x3F));  // likewise. Changing the sticky flags would stall the pipeline.
  return mode;
}
HELPER int64_t ticks(void) { return __builtin_ia32_lfence(), __builtin_ia32_rdtsc(); }
#endif

#if __ARM_ARCH_PROFILE == 'M'
HELPER int read_features(uint64_t *word) { return 0; }

#elif defined(__APPLE__)
// Asking is a system call, so it is done as the program starts. Before macOS 12 and iOS 15 these names are unknown.
int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size);
static uint64_t found[WORDS];

static uint64_t offers(const char *name) {
  int value = 0;
  return !sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) && value;
}
__attribute__((constructor)) static void ask_system(void) {
#define FEAT(name) offers("hw.optional.arm.FEAT_" #name)
  found[0] = FEAT(LSE) << 8 | FEAT(FP16) << 10 | FEAT(RDM) << 12 | FEAT(DotProd) << 20;
  found[1] = FEAT(I8MM) << 13 | FEAT(BF16) << 14;
}
HELPER int read_features(uint64_t *word) { return word[1] = found[1], (word[0] = found[0]) != 0; }

#elif defined(__x86_64__)
#include <cpuid.h>

// A virtual machine traps CPUID, so the answer is kept. Threads that race write the same values.
HELPER int read_features(uint64_t *word) {
  static uint64_t found[WORDS], is_known;
  if (!__atomic_load_n(&is_known, __ATOMIC_ACQUIRE)) {
    enum { OSXSAVE = 1 << 27, AVX = 1 << 28, AVX512F = 1 << 16, YMM = 0x06, ZMM = 0xE6 };
    unsigned unused, one = 0, b = 0, c = 0, d = 0, subleaves = 0, a = 0, saved = 0;
    __get_cpuid(1, &unused, &unused, &one, &unused);
    __get_cpuid_count(7, 0, &subleaves, &b, &c, &d);
    if (subleaves) __get_cpuid_count(7, 1, &a, &unused, &unused, &unused);
    if (one & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    if ((saved & YMM) != YMM) one &= ~AVX;  // the system must save the registers too
    if ((saved & ZMM) != ZMM) b &= ~AVX512F;
    const uint64_t words[] = {one | (uint64_t)b << 32, c | (uint64_t)d << 32, a};
    for (int i = 0; i < WORDS; i++) __atomic_store_n(found + i, words[i], __ATOMIC_RELAXED);
    __atomic_store_n(&is_known, 1, __ATOMIC_RELEASE);
  }
  for (int i = 0; i < WORDS; i++) word[i] = __atomic_load_n(found + i, __ATOMIC_RELAXED);
  return 1;
}

#else
// It only reads memory. An archive insists on it, as a static link would not take it from the C library otherwise.
#if !IS_ARCHIVE
__attribute__((weak))
#endif
unsigned long getauxval(unsigned long type);

#if defined(__aarch64__)
// Whether any call has been seen on a big core, or might be on one. A thread may move between cores, so until then this
// keeps asking, but seldom, as the kernel traps the instruction. Threads that race only change when it next asks.
static int has_big_core(uint64_t hwcap) {
  enum { HWCAP_CPUID = 1 << 11, PERIOD = 64 };
  static const uint32_t little[] = {LITTLE_PARTS};
  static int is_found, wait;
  if (!(hwcap & HWCAP_CPUID) || __atomic_load_n(&is_found, __ATOMIC_RELAXED)) return 1;
  int left = __atomic_load_n(&wait, __ATOMIC_RELAXED);
  __atomic_store_n(&wait, left ? left - 1 : PERIOD - 1, __ATOMIC_RELAXED);
  if (left) return 0;
  uint64_t core;
  __asm__ volatile("mrs %0, midr_el1" : "=r"(core));
  for (unsigned i = 0; i < sizeof little / sizeof *little; i++)
    if ((core & 0xFF00FFF0) == little[i]) return 0;  // its maker and part number
  __atomic_store_n(&is_found, 1, __ATOMIC_RELAXED);
  return 1;
}
#endif

HELPER int read_features(uint64_t *word) {
  enum { AT_HWCAP = 16, AT_HWCAP2 = 26 };
#if !IS_ARCHIVE
  if (!getauxval) return 0;
#endif
  word[0] = getauxval(AT_HWCAP);
  word[1] = EVER_NEEDED[1] ? getauxval(AT_HWCAP2) : 0;
#if defined(__aarch64__)
  word[2] = EVER_NEEDED[2] && has_big_core(word[0]);
#endif
  return word[0] != 0;
}
#endif

// The first whose needs the processor meets, or -1. Where nothing is known, the plainest is taken on trust.
static int best_variant(void) {
  uint64_t word[WORDS] = {0};
  if (!(EVER_NEEDED[0] | EVER_NEEDED[1] | EVER_NEEDED[2]) || !read_features(word)) return VARIANTS - 1;
  for (int variant = 0; variant < VARIANTS; variant++) {
    const uint64_t *own = NEEDED[variant];
    if (!((own[0] & ~word[0]) | (own[1] & ~word[1]) | (own[2] & ~word[2]))) return variant;
  }
  return -1;
}
