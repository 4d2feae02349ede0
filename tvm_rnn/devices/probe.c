// What a stock TVM server cannot tell or do, as a library that is uploaded to it.
// It makes its own system calls, so that one build serves glibc, musl and Android.
#include <tvm/ffi/c_api.h>

#ifdef __aarch64__
enum { OPENAT = 56, CLOSE = 57, READ = 63, PPOLL = 73, EXIT_GROUP = 94, SCHED_SETAFFINITY = 122 };
enum { SIGALTSTACK = 132, RT_SIGACTION = 134, GETSOCKNAME = 204, GETPEERNAME = 205 };

static long kernel(long number, long a, long b, long c, long d) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
  register long x2 __asm__("x2") = c, x3 __asm__("x3") = d;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
  return x0;
}
#else
enum { OPENAT = 257, CLOSE = 3, READ = 0, PPOLL = 271, EXIT_GROUP = 231, SCHED_SETAFFINITY = 203 };
enum { SIGALTSTACK = 131, RT_SIGACTION = 13, GETSOCKNAME = 51, GETPEERNAME = 52 };

static long kernel(long number, long a, long b, long c, long d) {
  register long r10 __asm__("r10") = d;
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
  return number;
}
#endif

enum { AT_FDCWD = -100, POLLRDHUP = 0x2000, SA_RESTORER = 0x4000000, SA_ONSTACK = 0x8000000 };
enum { SIGILL = 4, SIGTRAP = 5, SIGABRT = 6, SIGBUS = 7, SIGFPE = 8, SIGSEGV = 11 };
enum { AF_INET = 2, AF_INET6 = 10, DESCRIPTORS = 1024 };

// Null where the loader keeps the C library from us, as Android's may.
__attribute__((weak)) unsigned long getauxval(unsigned long type);
__attribute__((weak)) int pthread_create(unsigned long* thread, const void* options, void* (*body)(void*), void* data);

#define EXPORT(name) int __tvm_ffi_##name(void* self, const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result)

static int answer(TVMFFIAny* result, int64_t value) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = value;
  return 0;
}

static const DLTensor* tensor_of(const TVMFFIAny* argument) {
  return argument->type_index == kTVMFFITensor ? (const DLTensor*)(argument->v_obj + 1) : argument->v_ptr;
}

// read_file(path, contents): the number of bytes read, which is 0 for a missing file. Both are tensors of bytes.
EXPORT(read_file) {
  const DLTensor* contents = tensor_of(arguments + 1);
  long file = kernel(OPENAT, AT_FDCWD, (long)tensor_of(arguments)->data, 0, 0), size = 0, more;
  if (file < 0) return answer(result, 0);
  while ((more = kernel(READ, file, (long)contents->data + size, contents->shape[0] - size, 0)) > 0) size += more;
  kernel(CLOSE, file, 0, 0, 0);
  return answer(result, size);
}

// pin(mask): keeps this thread, and those it starts, on the CPUs whose bits are set in a tensor of bytes.
EXPORT(pin) {
  const DLTensor* mask = tensor_of(arguments);
  return answer(result, kernel(SCHED_SETAFFINITY, 0, mask->shape[0], (long)mask->data, 0));
}

// auxiliary(type): an entry of the auxiliary vector, or 0 if it cannot be had this way.
EXPORT(auxiliary) { return answer(result, getauxval ? getauxval(arguments->v_int64) : 0); }

#ifdef __aarch64__
// midr(): the register that names the core.
EXPORT(midr) {
  long value;
  __asm__ volatile("mrs %0, midr_el1" : "=r"(value));
  return answer(result, value);
}
#endif

static void leave(void) { kernel(EXIT_GROUP, 0, 0, 0, 0); }

static void leave_on_crash(void) {
  static char memory[1 << 16];  // the crash may be a stack overflow
  static const struct { void* base; long flags, size; } stack = {memory, 0, sizeof memory};
  static const struct { void (*handler)(void); long flags; void (*restorer)(void); long mask; } action = {
      leave, SA_ONSTACK | SA_RESTORER, leave, 0};
  static const int signals[] = {SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV};
  kernel(SIGALTSTACK, (long)&stack, 0, 0, 0);
  for (unsigned i = 0; i < sizeof signals / sizeof *signals; i++)
    kernel(RT_SIGACTION, signals[i], (long)&action, 0, sizeof action.mask);
}

static void* leave_on_hangup(void* client) {
  struct { int descriptor; short events, seen; } hangup = {(long)client, POLLRDHUP, 0};
  while (kernel(PPOLL, (long)&hangup, 1, 0, 0) < 1) continue;
  leave();
  return 0;
}

static int is_client(long descriptor, int port) {
  struct { uint16_t family, port; char rest[124]; } address;
  int size = sizeof address;
  return !kernel(GETPEERNAME, descriptor, (long)&address, (long)&size, 0) &&
         !kernel(GETSOCKNAME, descriptor, (long)&address, (long)&size, 0) &&
         (address.family == AF_INET || address.family == AF_INET6) && __builtin_bswap16(address.port) == port;
}

// guard(port): ends the session's process, with status 0, when it crashes or its client on `port` hangs up.
// A stock server stops serving after any other status, and waits for ever on a function that hangs.
EXPORT(guard) {
  unsigned long thread;
  leave_on_crash();
  for (long descriptor = 0; pthread_create && descriptor < DESCRIPTORS; descriptor++)
    if (is_client(descriptor, arguments->v_int64)) pthread_create(&thread, 0, leave_on_hangup, (void*)descriptor);
  return answer(result, 0);
}
